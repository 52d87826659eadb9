"""The REST API. docs/api.md describes it."""
