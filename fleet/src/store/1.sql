-- Times are milliseconds since 1970. Blobs are CBOR.
CREATE TABLE box (name TEXT PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID;

CREATE TABLE job (
  number INTEGER PRIMARY KEY AUTOINCREMENT, -- never reused: it names a courier's files
  id TEXT,
  sender TEXT NOT NULL,
  agent TEXT NOT NULL,
  action TEXT NOT NULL,
  digest TEXT NOT NULL,
  sent INTEGER NOT NULL,
  deadline INTEGER NOT NULL,
  status TEXT NOT NULL,
  finished INTEGER,
  from_agent INTEGER NOT NULL DEFAULT 0, -- the outcome is the agent's own word, which nothing corrects
  orphaned INTEGER NOT NULL DEFAULT 0,   -- bit 0: its sender's login has been removed; bit 1: its agent's
  copies BLOB NOT NULL,                  -- the copies of the command that may yet reach the agent
  caller BLOB NOT NULL,
  args BLOB NOT NULL,
  outcome BLOB,                          -- the final reply without its output
  stdout BLOB,
  stderr BLOB
);
CREATE INDEX job_by_id ON job (id, agent);
CREATE INDEX job_by_agent ON job (agent);
CREATE INDEX job_by_sender ON job (sender);
CREATE INDEX job_not_ok ON job (status) WHERE status != 'ok';

CREATE TABLE token (login TEXT PRIMARY KEY, expires INTEGER NOT NULL, invitation BLOB NOT NULL) WITHOUT ROWID;

-- Who has joined with a token, by the hash of the secret that it made.
CREATE TABLE joined (
  token TEXT NOT NULL,
  hash TEXT NOT NULL,
  name TEXT NOT NULL,
  complete INTEGER NOT NULL,
  PRIMARY KEY (token, hash)
) WITHOUT ROWID;

CREATE TABLE run (sender TEXT NOT NULL, id TEXT NOT NULL, plan TEXT NOT NULL, started INTEGER NOT NULL, PRIMARY KEY (sender, id)) WITHOUT ROWID;

CREATE TABLE note (
  sender TEXT NOT NULL,
  run TEXT NOT NULL,
  step TEXT NOT NULL,
  agent TEXT NOT NULL,
  retries INTEGER NOT NULL,
  outcome TEXT,
  PRIMARY KEY (sender, run, step, agent)
) WITHOUT ROWID;
