"""Telling users and admins that the server's disk is full, or that its database is away."""

import errno
import os
import sqlite3

import psycopg
from django import db

from portal.config import home

FULL = "the disk of Fairway's server is full; try again once an admin has made room"
DATABASE_FULL = "the disk of Fairway's database is full; try again once an admin has made room"
AWAY = "Fairway's database does not answer; try again in a moment"


def explain(error: BaseException) -> str:
    """Nothing, for an error of any other kind."""
    if isinstance(error, OSError):
        return FULL if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    cause = error.__cause__ if isinstance(error, db.Error) else None
    if isinstance(cause, sqlite3.OperationalError):
        # With no room for its shared memory, SQLite tells only of an error of I/O.
        code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
        is_full = code == sqlite3.SQLITE_IOERR and not os.statvfs(home.PRIVATE).f_bavail
        return DATABASE_FULL if is_full or code == sqlite3.SQLITE_FULL else ""
    if isinstance(cause, psycopg.OperationalError):
        state = cause.sqlstate or "08"  # The client's own errors are of the connection.
        if isinstance(cause, psycopg.errors.DiskFull):
            return DATABASE_FULL
        return AWAY if state.startswith(("08", "57P")) else ""
    return ""
