"""Starting a job's processes: their environment, limits and scratch space, and site scripts."""
