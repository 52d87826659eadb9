"""The controller's side of the agent protocol: persistent links, and one-off node queries."""
