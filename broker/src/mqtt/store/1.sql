-- Times are milliseconds since 1970, and NULL for never.
CREATE TABLE login (name TEXT PRIMARY KEY, role TEXT NOT NULL, hash TEXT NOT NULL) WITHOUT ROWID;

CREATE TABLE session (
  key INTEGER PRIMARY KEY,
  login TEXT NOT NULL,
  client_id TEXT NOT NULL,
  expiry_s INTEGER NOT NULL,
  ends INTEGER,             -- NULL also while its client is connected
  unclaimed INTEGER NOT NULL -- made for an addressee that has not connected yet
);

CREATE TABLE subscription (
  session INTEGER NOT NULL,
  filter TEXT NOT NULL,
  qos INTEGER NOT NULL,
  no_local INTEGER NOT NULL,
  retain_as_published INTEGER NOT NULL,
  id INTEGER,
  PRIMARY KEY (session, filter)
) WITHOUT ROWID;

-- QoS 2 packet ids that a client has published under and not yet released.
CREATE TABLE received (session INTEGER NOT NULL, packet_id INTEGER NOT NULL, PRIMARY KEY (session, packet_id)) WITHOUT ROWID;

-- One row for each message and receiver. It has no index, so that a commit appends to as few pages as it can.
CREATE TABLE message (
  id INTEGER PRIMARY KEY,
  session INTEGER NOT NULL,
  -- Bits 0 to 15: the packet id, or 0 if it has never been sent. Bit 16: QoS 2, and its PUBREC has come.
  -- Bit 24 is always set, which keeps the column's width and so lets an update stay in place.
  progress INTEGER NOT NULL,
  flags INTEGER NOT NULL,         -- QoS in bits 0 and 1, retain in bit 2; bit 3: addressed, and published by its author
  expires INTEGER,
  subscription_ids BLOB NOT NULL, -- 4 bytes each, big-endian
  topic TEXT NOT NULL,
  properties BLOB NOT NULL,       -- as in an MQTT 5 PUBLISH, less expiry, alias and subscription identifiers
  payload BLOB NOT NULL
);

CREATE TABLE retained (topic TEXT PRIMARY KEY, qos INTEGER NOT NULL, expires INTEGER, properties BLOB NOT NULL, payload BLOB NOT NULL);
