"""Turns the errors of a full disk or an unreachable database into messages for users and admins."""

import errno
import os
import sqlite3

import psycopg
from django import db

from portal.config import home

DISK_FULL = "the disk of Fairway's server is full; try again once an admin has made room"
DATABASE_FULL = "the disk of Fairway's database is full; try again once an admin has made room"
DATABASE_UNREACHABLE = "Fairway's database does not answer; try again in a moment"


def explain(error: BaseException) -> str:
    """Return the message for an outage, or "" if the error is of any other kind."""
    if isinstance(error, OSError):
        return DISK_FULL if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    cause = error.__cause__ if isinstance(error, db.Error) else None
    if isinstance(cause, sqlite3.OperationalError):
        # If the disk has no space for its shared-memory file, SQLite reports only an I/O error.
        code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
        is_full = code == sqlite3.SQLITE_IOERR and not os.statvfs(home.PRIVATE).f_bavail
        return DATABASE_FULL if is_full or code == sqlite3.SQLITE_FULL else ""
    if isinstance(cause, psycopg.OperationalError):
        # An error with no SQLSTATE is the client's own, about the connection. Class 08 is a
        # connection failure, and 57P a server that is shutting down or starting.
        state = cause.sqlstate or "08"
        if isinstance(cause, psycopg.errors.DiskFull):
            return DATABASE_FULL
        return DATABASE_UNREACHABLE if state.startswith(("08", "57P")) else ""
    return ""
