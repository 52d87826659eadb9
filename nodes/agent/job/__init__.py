"""Running one attempt: the shepherd process and all that it does."""
