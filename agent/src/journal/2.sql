-- Of the box's own login, as the broker last told it, and a digest of the name and password that it then took.
ALTER TABLE journal ADD COLUMN incarnation TEXT;
ALTER TABLE journal ADD COLUMN credential TEXT;

ALTER TABLE command ADD COLUMN incarnation TEXT;   -- of its sender; NULL stands for any
ALTER TABLE command ADD COLUMN finished_on INTEGER; -- since 1970, if the box knew the date
DROP INDEX command_by_id;
CREATE INDEX command_by_id ON command (sender, id) WHERE id IS NOT NULL;
