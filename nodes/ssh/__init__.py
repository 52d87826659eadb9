"""Reaching a node over SSH, and running the agent there."""
