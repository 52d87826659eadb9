"""The long-lived process of a node. It talks to the controller and starts the shepherds."""
