"""Starting a process of a job: its environment, limits, scratch space and the site's scripts."""
