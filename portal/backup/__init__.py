"""Backs up a running site into one file, and restores it. docs/backups.md describes the format."""


class BackupError(Exception):
    """A backup or restore has failed. The message names the cause."""
