-- Retained messages are now in retained.db. Those in this file's table `retained` move there when it is opened.
-- In a message's `flags`, bit 4: it is addressed, and another session of its addressee has a copy too.
SELECT 1;
