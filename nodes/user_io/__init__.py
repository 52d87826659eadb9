"""Reading and writing users' files through a node."""
