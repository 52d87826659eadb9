"""The agent's state on the node's disk: the spool, and the commands that read it."""
