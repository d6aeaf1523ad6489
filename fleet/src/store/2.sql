-- Times are now stamps: the number of a boot in bits 43 and up, and the milliseconds since that boot below.
-- The times of format 1 are those of boot 0, which began in 1970 and ended with its last job.
CREATE TABLE boot (number INTEGER PRIMARY KEY, id TEXT NOT NULL, date INTEGER, began INTEGER NOT NULL, lasted INTEGER NOT NULL);
INSERT INTO boot SELECT 0, '', 0, 0, min(ifnull(max(sent), 0), 1000 * unixepoch()) FROM job;

CREATE TABLE store (
  identity TEXT,   -- of the file, which tells the original from a copy
  gap INTEGER      -- when jobs last went missing that their boxes may still remember
);
INSERT INTO store VALUES (NULL, NULL);

ALTER TABLE job ADD COLUMN incarnation TEXT;                     -- of its sender
ALTER TABLE job ADD COLUMN pruned INTEGER NOT NULL DEFAULT 0;    -- only its id and outcome are left
ALTER TABLE job ADD COLUMN box_told INTEGER NOT NULL DEFAULT 0;  -- that it is overdue, or was closed without the box
CREATE INDEX job_pruned ON job (finished) WHERE pruned;
