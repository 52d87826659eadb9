"""Saving a running site in one file, and bringing it back. docs/backups.md has the format."""


class BackupError(Exception):
    """One message, which names the cause."""
