"""Restores a backup into an empty database, in one transaction, leaving a site ready to start."""

import secrets
from collections.abc import Iterator
from pathlib import Path

from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.db import DataError, IntegrityError, connection
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder

from nodes.ssh.keys import create_once
from portal.backup import BackupError, after_restore, databases, file
from portal.backup.saving import Progress
from portal.config import home
from portal.models import Rehearsal
from portal.server import schema_upgrade
from scheduling.core.errors import excerpt, printable

# The tables that have rows as soon as they are migrated.
_NEVER_EMPTY = {"django_migrations", "django_content_type", "auth_permission"}
_NEVER_EMPTY |= {"scheduling_site", "scheduling_turn", "scheduling_outlook"}


def check(backup: file.Reader) -> dict[str, int]:
    """Read a whole backup without changing anything, and return each table's row count."""
    return {
        table.table: sum(map(len, batches))
        for _, table, batches in _tables(backup, _models_in_backup(backup.header))
    }


def refuse_unless_empty() -> None:
    """Raise BackupError unless the database is empty.

    One that some command has migrated, and that was never used, counts as empty.
    """
    ours = {model._meta.db_table for model in apps.get_models(include_auto_created=True)}
    for table in sorted(set(connection.introspection.table_names()) - _NEVER_EMPTY):
        if table not in ours or databases.has_rows(table):
            name = connection.settings_dict["NAME"]
            advice = "make a new one" if connection.vendor == "postgresql" else "use another home"
            raise BackupError(f"the database {name} is not empty: {advice}")


def restore(backup: file.Reader, progress: Progress, *, is_rehearsal: bool) -> list[str]:
    """Rebuild the database from a backup, and return notes for the admin.

    The tables are made as they were at the backup's release, loaded, and then migrated forward.
    """
    header = backup.header
    database = databases.current()
    models = _models_in_backup(header)
    _refuse_other_sites_home(header)
    with database.rebuilding():
        progress("Making the tables")
        if not MigrationRecorder(connection).applied_migrations().keys() <= {*header.migrations}:
            database.drop(connection.introspection.table_names())
        _migrate(header.migrations)
        try:
            _load(database, backup, models, progress)
        except (DataError, IntegrityError) as error:
            reason = "; ".join(printable(line)[:300] for line in str(error).splitlines())
            raise BackupError(f"this database refuses some of its rows: {reason}") from None
        progress("Migrating")
        if _migrate(MigrationLoader(None).graph.leaf_nodes()):
            call_command("migrate", verbosity=0, skip_checks=True)  # Gives new models permissions.
        _write_private_file(home.PRIVATE / "secret", header.secret)
        Rehearsal.objects.all().delete()
        if is_rehearsal:
            Rehearsal.objects.create()
            return after_restore.prepare_rehearsal(header)
        notes = _install_ssh_key(header.ssh_key)
        progress("Asking the nodes what they have run since")
        return notes + after_restore.prepare_for_service(header)


def _refuse_other_sites_home(header: file.Header) -> None:
    """Raise BackupError if another site has run from this home.

    The site's own home is accepted, as when only its database is lost or is being moved.
    """
    signs_of_use = [home.ADDRESS, home.HANDOVER_SOCKET]
    if connection.vendor != "sqlite":
        signs_of_use.append(home.PRIVATE / "fairway.sqlite3")
    if header.secret != settings.SECRET_KEY and any(path.exists() for path in signs_of_use):
        raise BackupError(f"{home.HOME} is not empty: another site has run from it")


def _models_in_backup(header: file.Header) -> dict[str, databases.Model]:
    loader = MigrationLoader(None)
    try:
        schema_upgrade.refuse_unknown(loader, header.migrations)
    except schema_upgrade.NewerSchemaError as error:
        raise BackupError(f"it {error}") from None
    return databases.models_at(loader, header.migrations)


def _migrate(targets: list[tuple[str, str]]) -> bool:
    """Apply these migrations and those they depend on, and return whether any was missing."""

    def after_each(step: str, *_: object) -> None:
        if step == "apply_success" and connection.vendor == "postgresql":
            # PostgreSQL cannot alter a table that has deferred constraint checks pending.
            connection.check_constraints()

    executor = MigrationExecutor(connection, after_each)
    graph = executor.loader.graph
    needed = {step for key in targets if key in graph.nodes for step in graph.forwards_plan(key)}
    plan = executor.migration_plan(graph.leaf_nodes())
    plan = [
        (migration, backwards)
        for migration, backwards in plan
        if (migration.app_label, migration.name) in needed
    ]
    if plan:
        executor.migrate(None, plan)
    return bool(plan)


def _tables(
    backup: file.Reader, models: dict[str, databases.Model]
) -> Iterator[tuple[databases.Model, file.Table, Iterator[list[list[object]]]]]:
    """Yield the backup's tables with their models, checking that they match its migrations."""
    missing = dict(models)
    for table, batches in backup.tables():
        model = missing.pop(table.table, None)
        if not model or sorted(table.columns) != sorted(databases.column_types(model)):
            name = printable(excerpt(table.table))
            raise BackupError(f"it is damaged: its table {name} is not as its migrations made it")
        yield model, table, batches
    if missing:
        raise BackupError(f"it is damaged: it lacks the table {min(missing)}")


def _load(
    database: databases.Database,
    backup: file.Reader,
    models: dict[str, databases.Model],
    progress: Progress,
) -> None:
    databases.empty(models)
    with database.in_bulk(list(models)):
        for model, table, batches in _tables(backup, models):
            progress(f"Restoring {table.table}")
            database.load(model, table.columns, batches)
            if table.last_id:
                database.set_last_id(model, table.last_id)
        progress("Building indexes")


def _write_private_file(path: Path, text: str) -> None:
    """Replace a file atomically with one that only this account can read."""
    temporary = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
    create_once(temporary, text.encode())
    temporary.replace(path)


def _install_ssh_key(text: str) -> list[str]:
    """Install the backup's SSH key, keeping a copy of any other, and return notes for the admin."""
    path = settings.SSH_KEY_FILE
    notes = []
    if text and path.exists() and path.read_text() != text:
        kept = path.with_suffix(".before-restore")
        _write_private_file(kept, path.read_text())
        notes.append(
            f"The site's SSH key has replaced this home's, which is now {kept}. "
            "A node that was prepared with that one must be prepared again."
        )
    if text:
        _write_private_file(path, text)
    return notes
