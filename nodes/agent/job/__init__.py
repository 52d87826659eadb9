"""Running one attempt on a node: the shepherd process, its event loop and its helpers."""
