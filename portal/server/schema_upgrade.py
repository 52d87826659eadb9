"""Migrates the database to this release's schema, in one process at a time."""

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

LOCK = 0x46414953  # The key of a PostgreSQL advisory lock. Leader election uses the one before.
SHUTDOWN_SECONDS = 3  # How long to wait for a site that was stopped a moment ago.


class NewerSchemaError(Exception):
    """The data is from a newer release.

    The text completes "the database ..." or "the backup ...".
    """


class InUseError(Exception):
    """An earlier release is still using the database. The text completes "the database ..."."""


@contextmanager
def lock(*, shared: bool = False) -> Iterator[None]:
    """Keep other processes from migrating during the block. Only PostgreSQL has a `shared` lock."""
    if connection.vendor != "postgresql":
        # Lock before connecting, since SQLite does not wait for a process that is creating its
        # file.
        directory = os.open(home.PRIVATE, os.O_RDONLY)
        try:
            fcntl.flock(directory, fcntl.LOCK_EX)
            yield
        finally:
            os.close(directory)
        return
    suffix = "_shared" if shared else ""
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT pg_advisory_lock{suffix}({LOCK})")
        try:
            yield
        finally:
            with suppress(DatabaseError):  # If the connection broke, the lock has gone with it.
                cursor.execute(f"SELECT pg_advisory_unlock{suffix}({LOCK})")


def refuse_unknown(loader: MigrationLoader, applied: Iterable[tuple[str, str]]) -> None:
    """Raise NewerSchemaError if this release does not know one of the applied migrations."""
    on_disk = loader.disk_migrations
    squashed = {(app, name) for migration in on_disk.values() for app, name in migration.replaces}
    if unknown := sorted(set(applied) - on_disk.keys() - squashed):
        raise NewerSchemaError(
            f"is from a newer release than this one, {VERSION}, which does not know its "
            f"migration {excerpt('.'.join(unknown[0]))}: install that release or a later one"
        )


def _is_behind() -> bool:
    executor = MigrationExecutor(connection)
    refuse_unknown(executor.loader, executor.loader.applied_migrations)
    return bool(executor.migration_plan(executor.loader.graph.leaf_nodes()))


def _where_running() -> str:
    """Return where the site is running, as part of a message, or "" if it is not."""
    if any(map(processes.is_running, home.LOCKS)):
        return f"from {home.HOME}"
    return "on another controller" if election.has_leader() else ""


def refuse_if_in_use() -> None:
    """Raise InUseError if the database needs migrating while the site is running.

    This release's services start only on a migrated database, so any running service is older.
    """
    deadline = time.monotonic() + SHUTDOWN_SECONDS
    while (where := _where_running()) and _is_behind():
        if time.monotonic() > deadline:
            raise InUseError(
                f"must be migrated for this release, but an earlier one is still running {where}: "
                "stop Fairway on every controller first. Jobs run on meanwhile"
            )
        time.sleep(0.1)


def migrate() -> None:
    """Apply any missing migrations. Raises NewerSchemaError and InUseError."""
    with lock(shared=True):
        if not _is_behind():
            return
    with lock():
        if _is_behind():  # Another process may have migrated while this one waited.
            refuse_if_in_use()
            call_command("migrate", verbosity=0, skip_checks=True)
