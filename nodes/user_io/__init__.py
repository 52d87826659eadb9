"""Reading and writing users' files through a node: the client of nodes/agent/file_ops."""
