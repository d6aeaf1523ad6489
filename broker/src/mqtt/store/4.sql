-- A login's name may now be any printable text.
-- What the last import has found in Mosquitto, whatever has become of it here. The next brings only what differs.
CREATE TABLE imported_login (name TEXT PRIMARY KEY, hash TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE imported_retained (topic TEXT PRIMARY KEY, digest TEXT NOT NULL) WITHOUT ROWID;

CREATE TABLE former_name (name TEXT NOT NULL, login TEXT NOT NULL, PRIMARY KEY (name, login)) WITHOUT ROWID;

-- To be published after a crash, unless their clients come back.
CREATE TABLE will (
  key TEXT PRIMARY KEY,      -- a digest of its login and its message
  login TEXT NOT NULL,
  client_id TEXT NOT NULL,
  topic TEXT NOT NULL,
  properties BLOB NOT NULL,
  payload BLOB NOT NULL,
  checksum INTEGER NOT NULL,
  qos INTEGER NOT NULL,
  retain INTEGER NOT NULL,
  expiry_s INTEGER,          -- counts from when it is published
  wait_s INTEGER NOT NULL    -- how long after a start its client has to come back
);
