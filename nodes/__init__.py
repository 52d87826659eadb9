"""Nodes and the links to them. This app runs processes and knows nothing of queues or dialects."""
