-- A command may now be an errand. Those that were sent after a config wait for it.
CREATE INDEX command_push ON command (seq) WHERE state < 2 AND action = 'config-push';
