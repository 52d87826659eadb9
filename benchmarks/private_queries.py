"""What db/prepared_queries.py and db/bulk_upsert.py save over the stock ORM calls, in CPU time.

    python -m benchmarks.private_queries [sqlite] [postgresql]

The real scheduler and database run jobs on a stand-in node. The figures are this process's CPU time
plus that of its PostgreSQL backend, so they hold on a busy machine. The variants alternate.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import django
import pytest
from django.apps import apps
from django.core.management import call_command
from django.db import connection, transaction
from django.db.backends.postgresql.base import ServerBindingCursor
from django.db.models import F

from tests.support.servers import Postgres

CORES = 16
ROUNDS = 10
JOBS_PER_ROUND = 10
SIZES = (1, CORES, 200)  # One job, a node's worth of tasks, and the most ids of a prepared query.
MODULES = ("prepared_queries", "bulk_upsert")


def stock_write(rows, sums=()):
    """Do what `bulk_upsert.write` does, with public calls."""
    if not (rows := list(rows)):
        return
    model = type(rows[0])
    names = [field.attname for field in model._meta.concrete_fields if not field.primary_key]
    if sums:  # `bulk_create` can replace a stored value, but cannot add to it.
        for row in rows:
            same = model.objects.filter(**{n: getattr(row, n) for n in names if n not in sums})
            if not same.update(**{name: F(name) + getattr(row, name) for name in sums}):
                row.save()
    elif all(row.pk is None for row in rows):
        model.objects.bulk_create(rows)
    else:
        model.objects.bulk_create(
            rows, update_conflicts=True, update_fields=names, unique_fields=["pk"]
        )


def stock_query(prepared_query):
    """Return a function that evaluates the plain queryset behind a prepared query."""

    def rows(*arguments, **named):
        if [] in arguments:  # This shortcut needs nothing private, so the stock call has it too.
            return []
        return list(prepared_query.__wrapped__(*arguments, **named))

    return rows


def stock_run(sql, values=()):
    """Do what `prepared_queries.run` does, with Django's cursor."""
    with connection.cursor() as cursor:
        cursor.execute(sql, values or None)
        return cursor.fetchall() if cursor.description else []


@contextmanager
def replaced(module_names, write=stock_write, server_side_binding=False):
    """Replace the functions of these modules by the stock calls, wherever they were imported."""
    from scheduling.db import bulk_upsert, prepared_queries

    own_write = bulk_upsert.write
    prepared_code = prepared_queries.prepared(list).__code__
    with pytest.MonkeyPatch.context() as patch:
        for module in [m for name, m in sys.modules.items() if name.startswith("scheduling.")]:
            for name, value in list(vars(module).items()):
                if "bulk_upsert" in module_names and value is own_write:
                    patch.setattr(module, name, write)
                is_prepared = type(value) is type(own_write) and value.__code__ is prepared_code
                if "prepared_queries" in module_names and is_prepared:
                    patch.setattr(module, name, stock_query(value))
        if "prepared_queries" in module_names:
            patch.setattr(prepared_queries, "run", stock_run)
        if server_side_binding:  # What Django's database option of this name does.
            patch.setattr(connection.connection, "cursor_factory", ServerBindingCursor)
        yield


class CpuClock:
    """The CPU time of this process and of its database backend, in milliseconds."""

    def __init__(self):
        self.backend = None
        if connection.vendor == "postgresql":
            [(pid,)] = stock_run("SELECT pg_backend_pid()")
            self.backend = Path(f"/proc/{pid}/schedstat")

    def now(self):
        backend_ns = int(self.backend.read_text().split()[0]) if self.backend else 0
        return (time.process_time_ns() + backend_ns) / 1e6

    @contextmanager
    def timing(self, samples, count=1):
        began = self.now()
        yield
        samples.append((self.now() - began) / count)


def run_jobs(loop, clock, samples):
    """Start jobs in three ways, and add the cost of each start to `samples`."""

    def finish_running():
        for run in loop.links.runs:
            run.end(exit_code=0)
        loop.run_until_idle()

    for _ in range(JOBS_PER_ROUND):
        with clock.timing(samples["from submission to start"]):
            first = loop.submit("-t 10")
            loop.run_until_idle()
        loop.submit(f"-t 10 -d afterok:{first}")
        loop.run_until_idle()
        with clock.timing(samples["from a job's end to the next start"]):
            finish_running()
        assert len(loop.links.runs) == 1
        finish_running()
    with clock.timing(samples[f"a task of an array, {CORES} at a time"], 4 * CORES):
        array = loop.submit(f"-t 10 -a 1-{4 * CORES}")
        loop.run_until_idle()
        while loop.links.runs:
            finish_running()
    assert loop.states(array) == ["completed"]


def print_sizes(loop, clock):
    """Print how many rows the writes of those jobs have."""
    from scheduling.db.bulk_upsert import write

    sizes = Counter()

    def counting_write(rows, sums=()):
        if rows := list(rows):
            sizes[len(rows)] += 1
        write(rows, sums)

    with replaced(["bulk_upsert"], counting_write):
        run_jobs(loop, clock, defaultdict(list))
    print("Writes, by their number of rows:", dict(sorted(sizes.items())))


def compare_starts(loop, clock):
    variants = {"as it is": partial(replaced, ())}
    variants |= {f"without {name}": partial(replaced, [name]) for name in MODULES}
    variants["without both"] = partial(replaced, MODULES)
    if connection.vendor == "postgresql":
        variants["without prepared_queries, with server-side binding"] = partial(
            replaced, ["prepared_queries"], server_side_binding=True
        )
    samples = {name: defaultdict(list) for name in variants}
    for _ in range(ROUNDS):
        for name, variant in variants.items():
            with variant():
                run_jobs(loop, clock, samples[name])
    for path, own_samples in samples.pop("as it is").items():
        own = statistics.median(own_samples)
        print(f"{path}: {own:.2f} ms")
        for name, by_path in samples.items():
            stock = statistics.median(by_path[path])
            print(f"    {name}: {stock:.2f} ms ({stock / own - 1:+.0%})")


def compare_statements(clock):
    from scheduling.db.bulk_upsert import write
    from scheduling.db.prepared_queries import prepared

    job_model, event_model = (apps.get_model("scheduling", name) for name in ("Job", "Event"))
    read = prepared(lambda ids: job_model.objects.filter(id__in=ids))
    variants = {"own": (read, write), "stock": (stock_query(read), stock_write)}
    for size in SIZES:
        jobs = list(job_model.objects.order_by("id")[:size])
        assert len(jobs) == size
        samples = defaultdict(lambda: defaultdict(list))
        for _ in range(4 * ROUNDS):
            for name, (read_rows, write_rows) in variants.items():
                events = [event_model(job=job, at=job.ended_at, kind="ended") for job in jobs]
                with transaction.atomic():
                    with clock.timing(samples["read jobs"][name]):
                        read_rows([job.id for job in jobs])
                    with clock.timing(samples["update jobs"][name]):
                        write_rows(jobs)
                    with clock.timing(samples["insert events"][name]):
                        write_rows(events)
        for what, by_variant in samples.items():
            own, stock = (statistics.median(by_variant[name]) for name in variants)
            print(f"{what}, {size} at once: {own:.2f} ms; stock {stock:.2f} ms")


def measure():
    """Measure on the database that the environment names, in a temporary home."""
    django.setup()
    from django.conf import settings

    from tests.support.loop import Loop

    settings.PRIVATE_DIR.mkdir(parents=True, exist_ok=True)
    call_command("migrate", verbosity=0)
    loop = Loop(clock=None)  # No job here needs time to pass.
    loop.apply(
        users=[{"name": "owner", "account": "owner"}],
        projects=[{"name": "ocean", "members": ["owner"]}],
        nodes=[{"name": "n01", "cpus": CORES, "mem": "64GB", "local": True}],
        queues=[{"name": "batch"}],
    )
    loop.run_until_idle()
    clock = CpuClock()
    print_sizes(loop, clock)
    compare_starts(loop, clock)
    compare_statements(clock)


def measure_in_subprocess(database_url):
    environment = {
        "DJANGO_SETTINGS_MODULE": "tests.settings",
        "FAIRWAY_TEST_DATABASE": database_url,
    }
    command = [sys.executable, "-c", f"from {__spec__.name} import measure; measure()"]
    subprocess.run(command, env=os.environ | environment, check=True)


def main(databases):
    if "sqlite" in databases:
        print("SQLite", flush=True)
        measure_in_subprocess("")
    if "postgresql" in databases:
        print("PostgreSQL", flush=True)
        with tempfile.TemporaryDirectory(prefix="fairway-") as directory:
            Path(directory).chmod(0o755)
            postgres = Postgres(Path(directory, "postgres"))
            try:
                measure_in_subprocess(postgres.new_database())
            finally:
                postgres.stop()


if __name__ == "__main__":
    main(sys.argv[1:] or ["sqlite", "postgresql"])
