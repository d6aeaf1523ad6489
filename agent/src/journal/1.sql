-- Blobs other than output are CBOR. Times are in milliseconds.
CREATE TABLE journal (
  id TEXT NOT NULL,
  age INTEGER NOT NULL,          -- how long the agent has run in all, as of the last commit
  epoch INTEGER NOT NULL,        -- `epoch + age` is a time since 1970 that has certainly passed
  output_bytes INTEGER NOT NULL
);
INSERT INTO journal VALUES (lower(hex(randomblob(10))), 0, 0, 0);

CREATE TABLE command (
  seq INTEGER PRIMARY KEY,
  sender TEXT NOT NULL,
  id TEXT,                       -- NULL if it has none, or if another command has it
  action TEXT NOT NULL,
  digest TEXT NOT NULL,
  state INTEGER NOT NULL,        -- 0 queued, 1 started, 2 finished
  parallel INTEGER NOT NULL,
  finished_at INTEGER,           -- the journal's age
  pending BLOB,                  -- until it is finished: its arguments, deadline, callers and starts
  reply BLOB                     -- from then on: its final reply without the output
);
CREATE UNIQUE INDEX command_by_id ON command (sender, id) WHERE id IS NOT NULL;
CREATE INDEX command_open ON command (state, parallel) WHERE state < 2;

CREATE TABLE output (seq INTEGER PRIMARY KEY, stdout BLOB NOT NULL, stderr BLOB NOT NULL);

-- Final replies that the broker has not taken yet.
CREATE TABLE outbox (key INTEGER PRIMARY KEY AUTOINCREMENT, seq INTEGER NOT NULL, caller BLOB NOT NULL);

-- Commands from a drive. Another process may put them here.
CREATE TABLE inbox (key INTEGER PRIMARY KEY, command BLOB NOT NULL);
