"""Types and rules that every layer uses. Nothing here imports Django."""
