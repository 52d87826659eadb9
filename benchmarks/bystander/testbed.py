"""The site on which the cases run, and the means by which a case acts on it and checks it.

| queue | nodes | for |
|---|---|---|
| `bystander` | The real one | The bystander, for whom a limit on `real` keeps cores free. |
| `real` | The real one | The heavy user's jobs that must really run. |
| `wide`, `closing` | Stand-ins | Those that need many cores. |
| `full` | One stand-in, which a job fills | Those that wait. |
"""

import os
import signal
import sqlite3
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import psycopg

from benchmarks import stand_ins
from benchmarks.bystander import memory
from benchmarks.processes import cpu_seconds, megabytes, process_tree
from benchmarks.with_site import real_node
from scheduling.indices import MAX_TASKS
from tests.support.servers import Postgres, Smtp
from tests.support.site import SQLITE_FILE, Guest, Shell, Site
from tests.support.templates import Templates

BRIEF = "-t 1"  # With this option of sbatch, a job on a stand-in node ends as soon as it starts.
WAITING_NAME = "align"
SET_UP_SECONDS = 600
IDLE_CORES = 0.35  # A controller that uses less has nothing to do but to serve the bystander.
_SITE_FILE = """
[site]
max_array_size = {max_tasks}
kill_delay = "00:00:02"

[[queues]]
name = "bystander"
nodes = ["n01"]
users = ["{bystander}"]

[[queues]]
name = "real"
nodes = ["n01"]

[[queues]]
name = "wide"
nodes = {wide_nodes}

[[queues]]
name = "closing"
nodes = {wide_nodes}

[[queues]]
name = "full"
nodes = ["full"]

[[limits]]
name = "real"
queue = "real"
cores = 24

[[projects]]
name = "ocean"
members = ["{heavy}", "{bystander}"]
"""
# For each table, the column that names the job, and the columns that differ in a copy.
_COPIED_TABLES = {
    "scheduling_job": ("id", {"id": "n", "submit_key": "''"}),
    "scheduling_task": ("job_id", {"job_id": "n"}),
    "scheduling_payload": ("job_id", {"job_id": "n"}),
}


class CaseError(Exception):
    """A case did not have its effect, or not in time."""


def expect(is_so: object, problem: str) -> None:
    if not is_so:
        raise CaseError(problem)


class Machine:
    """What all testbeds share: two Unix users, PostgreSQL, and a migrated database of each kind."""

    def __init__(self, stack: ExitStack) -> None:
        self._root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fairway-")))
        self._root.chmod(0o755)
        self._paths_made = 0
        self.heavy = Guest(self.path(), "heavy")
        stack.callback(self.heavy.remove)
        self.bystander = Guest(self.path(), "bystander")
        stack.callback(self.bystander.remove)
        self._postgres = Postgres(self.path())
        stack.callback(self._postgres.stop)
        self._templates = Templates(self, self._root)

    def path(self) -> Path:
        self._paths_made += 1
        return self._root / str(self._paths_made)

    def new_site(self, database: str, smtp: Smtp) -> Site:
        if database == "sqlite":
            site = Site(self.path(), smtp=smtp)
            self._templates.fill_sqlite(site)
        else:
            site = Site(self.path(), self._postgres.new_database(), smtp)
            self._templates.fill_postgresql(self._postgres, site)
        del site.environment["FAIRWAY_WEB_WORKERS"]
        return site


class Testbed:
    """A running site, on which the heavy user has `waiting_ids` in the queue `full`."""

    def __init__(self, machine: Machine, database: str) -> None:
        self.smtp = Smtp()
        self.site = machine.new_site(database, self.smtp)
        self.heavy = self._shell(machine.heavy)
        self.bystander = self._shell(machine.bystander)
        self.waiting_ids = range(0)
        self.waiting_megabytes = 0.0  # What the waiting jobs take in the loop.
        self.leaderless: list[tuple[float, float]] = []  # From each leader's end to the next one.
        self.allow(SET_UP_SECONDS)

    def _shell(self, user: Guest) -> Shell:
        (directory := self.site.directory / user.name).mkdir()
        return Shell(self.site, directory, user.name)

    # Starting and stopping

    @contextmanager
    def running(self, waiting: int, node_count: int) -> Iterator["Testbed"]:
        stand_ins.prepare(self.site)
        with ExitStack() as stack:
            stack.callback(self.site.close)
            stack.enter_context(stand_ins.answering(self.site, brief_seconds=60))
            stack.callback(self.smtp.start().stop)
            stack.callback(self._stop)
            self.site.up(self._site_file(node_count), SET_UP_SECONDS)
            self.bystander.submit("sbatch -p full --exclusive -t 1-0 --wrap 'sleep 1d'")
            if waiting:
                self._add_waiting_jobs(waiting)
            self.bystander("sbatch -p bystander --wait -o /dev/null --wrap true && squeue --me")
            self.wait_until_digested()
            yield self

    def _site_file(self, node_count: int) -> str:
        names = [f"s{n}" for n in range(1, node_count + 1)]
        users = {"heavy": self.heavy.account, "bystander": self.bystander.account}
        text = _SITE_FILE.format(**users, max_tasks=MAX_TASKS, wide_nodes=names)
        return text + real_node(self.site, cores=48) + stand_ins.nodes(["full", *names])

    def _add_waiting_jobs(self, count: int) -> None:
        """Submit one job, and copy its rows while the site is down."""
        options = f"-q full -N {WAITING_NAME} -p 10 -l walltime=1:00:00"
        model = self.heavy.submit(f"qsub {options}", "#!/bin/sh\ntrue\n")
        self.wait(lambda: self.count_jobs(f"id = {model} AND wait_code != ''"), "a wait reason")
        before = megabytes(memory.loop_pid(self.site))
        self.site.down()
        self.waiting_ids = range(model, model + count)
        self._copy_job(model, self.waiting_ids[1:])
        self.site.up(seconds=SET_UP_SECONDS)
        self.wait_until_digested()
        self.waiting_megabytes = megabytes(memory.loop_pid(self.site)) - before

    def _copy_job(self, model: int, ids: range) -> None:
        numbers = f"""WITH RECURSIVE numbers(n) AS (
            SELECT {ids.start} UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {ids.stop})"""
        with self._database() as database:
            if self.site.database_url:
                database.execute("SET session_replication_role = replica")  # No checks of keys.
            for table, (key, changes) in _COPIED_TABLES.items():
                described = database.execute(f"SELECT * FROM {table} LIMIT 0").description
                columns = [column[0] for column in described if column[0] != "id"]
                values = {name: f'"{name}"' for name in columns} | changes
                names = ", ".join(f'"{name}"' for name in values)
                database.execute(
                    f"INSERT INTO {table} ({names}) {numbers} SELECT {', '.join(values.values())}"
                    f" FROM numbers, {table} WHERE {key} = {model}"
                )
                database.execute(f"ANALYZE {table}")
            database.execute(
                f"UPDATE scheduling_turn SET next_number = {ids.stop},"
                f" submitted_tasks = submitted_tasks + {len(ids)}"
            )
            database.commit()

    def _stop(self) -> None:
        """Stop the site with its jobs, and kill it if a case has left it hanging."""
        if self.site.process and self.site.process.poll() is None:
            processes = process_tree(self.site.process.pid)
            try:
                self.site.down()
            except subprocess.TimeoutExpired:
                for pid in processes:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                self.site.process.wait()

    # Acting

    def allow(self, seconds: float) -> None:
        """Set the time after which commands and waits raise `CaseError`."""
        self._deadline = time.monotonic() + seconds

    @property
    def _seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.01)

    def attempt(self, command: str) -> subprocess.CompletedProcess[str]:
        """Run a line in the heavy user's shell, which may fail."""
        self.heavy.write("command", command)
        process = self.heavy.start(f"exec timeout {self._seconds_left:.2f} bash -e command")
        stdout, stderr = process.communicate()
        expect(time.monotonic() < self._deadline - 0.01, f"timed out in `{command[:40]}`")
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def run(self, command: str) -> str:
        """Run a line in the heavy user's shell, and return its output."""
        done = self.attempt(command)
        expect(done.returncode == 0, f"`{command[:40]}` failed: {done.stderr.strip()[:200]}")
        return done.stdout

    def sbatch(self, options: str) -> int:
        return int(self.run(f"sbatch --parsable -o /dev/null {options}"))

    def fairway(self, *arguments: object) -> None:
        """Run `fairway` as an admin."""
        command = ["timeout", f"{self._seconds_left:.2f}", *self.site.command(*arguments)]
        done = subprocess.run(command, env=self.site.environment, capture_output=True, text=True)
        problem = done.stderr.strip()[-200:] or f"status {done.returncode}"
        expect(done.returncode == 0, f"`fairway {arguments[0]}` failed: {problem}")

    def apply(self, text: str) -> None:
        self.fairway("site", "apply", self.site.site_file(text))

    def replace_leader(self) -> None:
        """Kill the loop, and wait until its successor leads."""
        query = "SELECT epoch FROM scheduling_turn"
        epoch = self.value(query)
        killed_at = time.time()
        os.kill(memory.loop_pid(self.site), signal.SIGKILL)
        self.wait(lambda: self.value(query) > epoch, "a new leader", pause=0.02)
        self.leaderless.append((killed_at, time.time()))

    def cancel_new_jobs(self) -> None:
        """Cancel what the heavy user has submitted since the set-up."""
        is_new = f"id >= {self.waiting_ids.stop} AND ended_at IS NULL"
        if ids := self._rows(f"SELECT id FROM {self._heavy_jobs} AND {is_new}"):
            self.run(f"scancel {' '.join(str(job_id) for (job_id,) in ids)}")
            self.wait(lambda: not self.count_jobs(is_new), "the case's jobs to be cancelled")

    # Checking

    @contextmanager
    def _database(self) -> Iterator[Any]:
        url, path = self.site.database_url, self.site.home / SQLITE_FILE
        with closing(psycopg.connect(url) if url else sqlite3.connect(path, 60)) as database:
            yield database

    def _rows(self, query: str) -> list[tuple[Any, ...]]:
        with self._database() as database:
            return list(database.execute(query))

    def value(self, query: str) -> Any:
        return self._rows(query)[0][0]

    @property
    def _heavy_jobs(self) -> str:
        return f"scheduling_job WHERE account = '{self.heavy.account}'"

    def count_jobs(self, condition: str) -> int:
        """Count the heavy user's jobs that meet a condition in SQL."""
        return int(self.value(f"SELECT count(*) FROM {self._heavy_jobs} AND {condition}"))

    def job_field(self, job_id: int, column: str) -> Any:
        return self.value(f"SELECT {column} FROM scheduling_job WHERE id = {job_id}")

    def wait(
        self, condition: Callable[[], object], what: str, within: float = 0, pause: float = 0.25
    ) -> None:
        """Wait for a condition, for `within` seconds or else for all the time that is left."""
        deadline = time.monotonic() + min(within or self._seconds_left, self._seconds_left)
        while not condition():
            expect(time.monotonic() < deadline, f"timed out waiting for {what}")
            time.sleep(pause)

    def wait_until_digested(self) -> None:
        """Wait until the loop has read its inbox, and the controller is all but idle."""
        inbox = "SELECT count(*) FROM scheduling_inbox"
        self.wait(lambda: self._is_idle() and not self.value(inbox), "an idle site", pause=0)

    def _is_idle(self) -> bool:
        seconds = 0.6
        before = self._cpu_seconds()
        time.sleep(seconds)
        used = sum(total - before.get(pid, 0) for pid, total in self._cpu_seconds().items())
        # On a busy machine, a process that has work to do gets only a share of a core.
        is_busy = os.getloadavg()[0] > 2 * len(os.sched_getaffinity(0))
        return used < IDLE_CORES * (0.5 if is_busy else 1) * seconds

    def _cpu_seconds(self) -> dict[int, float]:
        totals = {}
        for pid in process_tree(self.site.process.pid):
            with suppress(OSError):
                totals[pid] = cpu_seconds(pid)
        return totals
