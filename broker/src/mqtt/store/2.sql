-- Times are now stamps: the number of a boot in bits 43 and up, and the milliseconds since that boot below.
-- The times of format 1 are those of boot 0, which began in 1970.
CREATE TABLE boot (number INTEGER PRIMARY KEY, id TEXT NOT NULL, date INTEGER, began INTEGER NOT NULL, lasted INTEGER NOT NULL);
INSERT INTO boot VALUES (0, '', 0, 0, 0);

-- The keys of sessions and messages below this may have been used.
CREATE TABLE key_floor (key INTEGER NOT NULL);
INSERT INTO key_floor VALUES (1);

-- NULL in the rows of format 1.
ALTER TABLE login ADD COLUMN incarnation TEXT;
ALTER TABLE message ADD COLUMN checksum INTEGER;  -- CRC-32 of its expiry, topic, properties and payload
ALTER TABLE retained ADD COLUMN checksum INTEGER;
