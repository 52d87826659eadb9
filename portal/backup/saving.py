"""A backup is of the tables as they are: it never migrates, so it can come before an upgrade."""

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


def _less_environments(
    payloads: Iterator[file.Rows], models: dict[str, databases.Model]
) -> Iterator[file.Rows]:
    """Without those that are due to be erased, as they may be in a site that has been stopped."""
    site = models["scheduling_site"]._default_manager.values().get()
    # The database may be an earlier release's, which has no such setting.
    if (days := site.get("keep_environment_days", Site().keep_environment_days)) is None:
        yield from payloads
        return
    jobs = models["scheduling_job"]._default_manager
    recent = jobs.exclude(ended_at__lt=timezone.now() - timedelta(days=days))
    kept = set(recent.values_list("id", flat=True))
    columns = list(databases.kinds(models[_PAYLOADS]))
    job, script, launch = map(columns.index, ("job_id", "script", "launch_json"))
    for rows in payloads:
        changed = [list(row) for row in rows]
        for row in changed:
            if row[job] not in kept:
                text = bytes(row[script]).decode("utf-8", "surrogateescape")
                row[launch] = environments.erased(row[launch], text)
        yield [tuple(row) for row in changed]


def save(to: IO[bytes], progress: Progress) -> dict[str, int]:
    """Returns how many rows each table had."""
    database, key, counts = databases.current(), settings.SSH_KEY_FILE, dict[str, int]()

    def batches(name: str, model: databases.Model) -> Iterator[file.Rows]:
        counts[name] = 0
        found = database.read(model)
        for rows in _less_environments(found, models) if name == _PAYLOADS else found:
            counts[name] += len(rows)
            progress(f"Saving {name}: {counts[name]:,} rows")
            yield rows

    def tables() -> Iterator[tuple[file.Table, Iterator[file.Rows]]]:
        for name, model in sorted(models.items()):
            last_id = database.last_id(model) if model._meta.auto_field else 0
            columns = list(databases.kinds(model))
            yield file.Table(table=name, columns=columns, last_id=last_id), batches(name, model)

    made_at = timezone.now()
    with database.snapshot():
        loader = MigrationLoader(connection)
        schema_upgrade.refuse_unknown(loader, applied := sorted(loader.applied_migrations))
        if "scheduling_site" not in (models := databases.models_at(loader, applied)):
            raise BackupError(f"the database of {home.HOME} holds no site")
        header = file.Header(
            made_at=made_at,
            home=str(home.HOME),
            time_zone=settings.TIME_ZONE,
            migrations=applied,
            secret=settings.SECRET_KEY,
            ssh_key=key.read_text() if key.exists() else "",
        )
        file.write(to, header, tables())
    return counts
