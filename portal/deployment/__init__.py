"""A site in production: the files that set it up, and the checks of it."""
