"""Connecting to a node over SSH, installing the agent there, and running it."""
