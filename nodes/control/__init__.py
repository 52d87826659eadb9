"""The controller's conversations with the agents' daemons."""
