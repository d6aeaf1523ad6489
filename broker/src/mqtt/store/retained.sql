CREATE TABLE retained (
  topic TEXT PRIMARY KEY,
  qos INTEGER NOT NULL,
  expires INTEGER,           -- a stamp, of a boot that broker.db lists
  properties BLOB NOT NULL,
  payload BLOB NOT NULL,
  checksum INTEGER,
  login TEXT                 -- who has set it; NULL if it has come from broker.db
);
