"""The state of the nodes: what is in use, draining, and health."""
