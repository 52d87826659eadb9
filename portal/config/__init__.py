"""Paths, URLs and logging: the configuration that is read before Django starts."""
