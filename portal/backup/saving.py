"""Writes a backup of the tables as they are. It never migrates, so it can precede an upgrade."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import IO

from django.conf import settings
from django.db import connection
from django.db.migrations.loader import MigrationLoader
from django.utils import timezone

from portal.backup import BackupError, databases, file
from portal.config import home
from portal.server import schema_upgrade
from scheduling.lifecycle import environments
from scheduling.models import Site

Progress = Callable[[str], None]
_PAYLOADS = "scheduling_payload"


def _without_expired_environments(
    payloads: Iterator[file.Rows], models: dict[str, databases.Model]
) -> Iterator[file.Rows]:
    """Yield payload rows with the job environments erased that are past their retention.

    A site that has been stopped may not have erased them yet.
    """
    site = models["scheduling_site"]._default_manager.values().get()
    # The database may be an earlier release's, which has no such setting.
    days = site.get("keep_environment_days", Site().keep_environment_days)
    if days is None:
        yield from payloads
        return
    jobs = models["scheduling_job"]._default_manager
    recent = jobs.exclude(ended_at__lt=timezone.now() - timedelta(days=days))
    kept = set(recent.values_list("id", flat=True))
    columns = list(databases.column_types(models[_PAYLOADS]))
    job_column, script_column, launch_column = map(
        columns.index, ("job_id", "script", "launch_json")
    )
    for rows in payloads:
        changed = [list(row) for row in rows]
        for row in changed:
            if row[job_column] not in kept:
                text = bytes(row[script_column]).decode("utf-8", "surrogateescape")
                row[launch_column] = environments.without_variables(row[launch_column], text)
        yield [tuple(row) for row in changed]


def save(out: IO[bytes], progress: Progress) -> dict[str, int]:
    """Write a backup of one consistent snapshot, and return each table's row count."""
    database = databases.current()
    key = settings.SSH_KEY_FILE
    counts: dict[str, int] = {}

    def batches(name: str, model: databases.Model) -> Iterator[file.Rows]:
        counts[name] = 0
        source = database.read(model)
        if name == _PAYLOADS:
            source = _without_expired_environments(source, models)
        for rows in source:
            counts[name] += len(rows)
            progress(f"Saving {name}: {counts[name]:,} rows")
            yield rows

    def tables() -> Iterator[tuple[file.Table, Iterator[file.Rows]]]:
        for name, model in sorted(models.items()):
            last_id = database.last_id(model) if model._meta.auto_field else 0
            columns = list(databases.column_types(model))
            yield file.Table(table=name, columns=columns, last_id=last_id), batches(name, model)

    made_at = timezone.now()
    with database.snapshot():
        loader = MigrationLoader(connection)
        applied = sorted(loader.applied_migrations)
        schema_upgrade.refuse_unknown(loader, applied)
        models = databases.models_at(loader, applied)
        if "scheduling_site" not in models:
            raise BackupError(f"the database of {home.HOME} holds no site")
        header = file.Header(
            made_at=made_at,
            home=str(home.HOME),
            time_zone=settings.TIME_ZONE,
            migrations=applied,
            secret=settings.SECRET_KEY,
            ssh_key=key.read_text() if key.exists() else "",
        )
        file.write(out, header, tables())
    return counts
