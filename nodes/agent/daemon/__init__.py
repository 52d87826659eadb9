"""The daemon: the node's long-lived process, which serves the controller and starts shepherds."""
