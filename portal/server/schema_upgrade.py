"""Bringing the database to this release's tables, one process at a time."""

import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from django.core.management import call_command
from django.db import DatabaseError, connection
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader

from portal import VERSION
from portal.config import home
from portal.monitoring import processes
from scheduling.core.errors import excerpt
from scheduling.db import election

LOCK = 0x46414953  # One of PostgreSQL's advisory locks. The leader has the one before.
LEAVING_SECONDS = 3  # For the processes of a site that was stopped a moment ago.


class NewerError(Exception):
    """Its text completes "the database ..." or "the backup ..."."""


class InUseError(Exception):
    """Its text completes "the database ..."."""


@contextmanager
def lock(*, shared: bool = False) -> Iterator[None]:
    """No other process migrates meanwhile. Only on PostgreSQL can the lock be `shared`."""
    if connection.vendor != "postgresql":
        # Taken before connecting: SQLite does not wait for another who is making its file.
        directory = os.open(home.PRIVATE, os.O_RDONLY)
        try:
            fcntl.flock(directory, fcntl.LOCK_EX)
            yield
        finally:
            os.close(directory)
        return
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT pg_advisory_lock{'_shared' * shared}({LOCK})")
        try:
            yield
        finally:
            with suppress(DatabaseError):  # It has gone with the connection.
                cursor.execute(f"SELECT pg_advisory_unlock{'_shared' * shared}({LOCK})")


def refuse_unknown(loader: MigrationLoader, applied: Iterable[tuple[str, str]]) -> None:
    on_disk = loader.disk_migrations
    squashed = {(app, name) for each in on_disk.values() for app, name in each.replaces}
    if unknown := sorted(set(applied) - on_disk.keys() - squashed):
        raise NewerError(
            f"is from a newer release than this one, {VERSION}, which does not know its "
            f"migration {excerpt('.'.join(unknown[0]))}: install that release or a later one"
        )


def _is_behind() -> bool:
    executor = MigrationExecutor(connection)
    refuse_unknown(executor.loader, executor.loader.applied_migrations)
    return bool(executor.migration_plan(executor.loader.graph.leaf_nodes()))


def _where_running() -> str:
    if any(map(processes.is_running, home.LOCKS)):
        return f"from {home.HOME}"
    return "on another controller" if election.has_leader() else ""


def refuse_if_in_use() -> None:
    """Services of this release start only once the database is migrated, so any other is older."""
    deadline = time.monotonic() + LEAVING_SECONDS
    while (where := _where_running()) and _is_behind():
        if time.monotonic() > deadline:
            raise InUseError(
                f"must be migrated for this release, but an earlier one is still running {where}: "
                "stop Fairway on every controller first. Jobs run on meanwhile"
            )
        time.sleep(0.1)


def migrate() -> None:
    with lock(shared=True):
        if not _is_behind():
            return
    with lock():
        if _is_behind():  # Else another has done it meanwhile.
            refuse_if_in_use()
            call_command("migrate", verbosity=0, skip_checks=True)
