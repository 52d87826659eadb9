"""A long history for a site on PostgreSQL, made by copying one job that really ran."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg
import requests

from tests.support.servers import ME, Postgres
from tests.support.site import Shell, Site

DAYS = 1095
_WHEN = f"now() - ({{count}} - n) * interval '{DAYS} days' / {{count}} - interval '1 day'"
# Users come in turn for some hours each, as people submit in batches.
_USER = "({users})[1 + (n / 50) % {user_count}]"
_ACCOUNT = "({accounts})[1 + (n / 50) % {user_count}]"
_QUEUE = "(ARRAY['cpu', 'long', 'gpu'])[1 + n % 7 % 3]"
_SECONDS = "(n::bigint * 7919 % 20000)"
_COPIES = {
    "job": {
        **{"id": "n", "owner_id": _USER, "submit_key": "''", "name": "'run' || n % 1000"},
        "account": _ACCOUNT,
        **{"core_seconds": _SECONDS, "idle_core_seconds": f"{_SECONDS} / (2 + n % 9)"},
        **dict.fromkeys(("submitted_at", "started_at", "ended_at"), _WHEN),
    },
    "task": {"id": "n", "job_id": "n", "ended_at": _WHEN},
    "attempt": {
        **{"id": "n", "job_id": "n", "task_id": "n", "queue": _QUEUE, "running_seconds": _SECONDS},
        **dict.fromkeys(("dispatched_at", "started_at", "ended_at"), _WHEN),
    },
    "charge": {
        **{"id": "n", "job_id": "n", "attempt_id": "n", "user_id": _USER, "queue": _QUEUE},
        **{"day": f"({_WHEN})::date", "core_seconds": _SECONDS, "wait_seconds": "n % 60"},
    },
}
_SUMS = """
    DELETE FROM scheduling_usage;
    INSERT INTO scheduling_usage (project_id, user_id, day, queue, core_seconds, gpu_seconds,
        weight, runs, wait_seconds, waits_minute, waits_quarter, waits_hour, waits_shift,
        waits_day, waits_longer)
    SELECT project_id, user_id, day, queue, sum(core_seconds), 0, sum(core_seconds), count(*),
        sum(wait_seconds), count(*), 0, 0, 0, 0, 0
    FROM scheduling_charge GROUP BY 1, 2, 3, 4"""
_INDEXES = """
    SELECT indexrelid::regclass::text, pg_get_indexdef(indexrelid) FROM pg_index
    WHERE indrelid = %s::regclass AND NOT indisunique"""


@contextmanager
def _without_indexes(database: psycopg.Connection, table: str) -> Iterator[None]:
    """Drop a table's indexes meanwhile: building one is far quicker than adding rows to it."""
    indexes = dict(database.execute(_INDEXES, [table]).fetchall())
    for name in indexes:
        database.execute(f"DROP INDEX {name}")
    yield
    for definition in indexes.values():
        database.execute(definition)


def fill(url: str, count: int) -> None:
    """The site must have run job 1 and no other. The copies are shared among all its users."""
    with psycopg.connect(url, autocommit=True) as database:
        database.execute("SET session_replication_role = replica")  # No checks of foreign keys.
        users = dict(database.execute("SELECT id, username FROM auth_user").fetchall())
        facts = {"count": count, "users": f"ARRAY{[*users]}", "user_count": len(users)}
        facts["accounts"] = f"ARRAY{[*users.values()]}"
        with database.transaction():
            for name, changes in _COPIES.items():
                table = f"scheduling_{name}"
                columns = [c.name for c in database.execute(f"SELECT * FROM {table}").description]
                values = ", ".join(changes.get(c, f'"{c}"').format(**facts) for c in columns)
                rows = f"SELECT {values} FROM {table}, generate_series(2, {count}) n"
                with _without_indexes(database, table):
                    database.execute(f"INSERT INTO {table} {rows}")
                database.execute(f"SELECT setval(pg_get_serial_sequence('{table}', 'id'), {count})")
            database.execute(_SUMS)
            database.execute(f"UPDATE scheduling_turn SET next_number = {count + 1}")
        database.execute("VACUUM ANALYZE")


@contextmanager
def site_with(
    count: int, *, node: str = "", project: str = ""
) -> Iterator[tuple[Site, requests.Session]]:
    """A running site with that many jobs in the project `ocean`, and its admin's session."""
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fairway-")))
        root.chmod(0o755)
        stack.callback((postgres := Postgres(root / "postgres", durable=False)).stop)
        stack.callback((site := Site(root / "site", url := postgres.new_database())).close)
        members = [ME, *(f"user{n}" for n in range(49))]
        site.up(
            f'[[nodes]]\nname = "n01"\n{node}\n{site.node_keys(ssh=False)}'
            f'[[projects]]\nname = "ocean"\n{project}\nmembers = {members}'
        )
        Shell(site, root).finish("sbatch --wrap true")
        site.down()
        fill(url, count)
        session = stack.enter_context(requests.Session())
        session.trust_env = False
        session.get(site.up().link)
        yield site, session
