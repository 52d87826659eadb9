"""Importing past accounting, as a stream. Each batch is whole, so an import that is cut short
is finished by repeating it."""

import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from datetime import date
from itertools import islice
from uuid import UUID
from zoneinfo import ZoneInfo

from django.db import connection
from django.utils import timezone

from scheduling.accounting import days, ledger
from scheduling.accounting.days import divide
from scheduling.config import cluster_config
from scheduling.db.locking import scheduler_lock
from scheduling.importing import pbs, sacct, sge
from scheduling.importing.names import Names
from scheduling.importing.report import Report
from scheduling.importing.runs import ImportedRun, Reader
from scheduling.importing.sources import FileError, Source
from scheduling.importing.storing import Entry, Store
from scheduling.models import ImportedRecord, Queue
from scheduling.planner.cluster import UNLIMITED

READERS: dict[str, tuple[str, Reader]] = {
    "sacct": ("slurm", sacct.read),
    "pbs": ("pbs", pbs.read),
    "sge": ("sge", sge.read),
}
BATCH = 200
MAX_BAD_AT_START = 100  # Then it is another kind of file.
# SQLite has no queue for its lock: a writer that waits tries again ten times a second.
_PAUSE_SECONDS = 0.11
_MADE = {
    "users": "New users, with no Unix account and no sign-in",
    "projects": "New projects, with no members",
    "queues": "New queues, closed",
}


def _hours(seconds: float) -> str:
    return f"{seconds / 3600:,.2f}"


class History:
    def __init__(self, kind: str, zone: ZoneInfo | None, project: str, author: str) -> None:
        self.kind, (self.system, self.reader) = kind, READERS[kind]
        self.zone, self.author = zone or timezone.get_default_timezone(), author
        self.names, self.report = Names(project), Report(all_or_nothing=False)
        self.counts, self.passed, self.doubts = Counter[str](), Counter[str](), Counter[str]()
        self.cores, self.gpus = Counter[tuple[str, date]](), Counter[tuple[str, date]]()
        self.wall = self.cpu = 0.0

    def run(
        self, sources: Sequence[Source], *, apply: bool, progress: Callable[[int], None]
    ) -> Report:
        before, runs = ledger.balances(today := days.today()), self._runs(sources)
        # What has been met is kept in a temporary file, since there may be millions.
        with closing(sqlite3.connect("")) as met:
            met.execute("CREATE TABLE met (key PRIMARY KEY) WITHOUT ROWID")
            try:
                while batch := list(islice(runs, BATCH)):
                    entries = self._new(batch, met)
                    if apply and entries:
                        entries = self._store(entries)
                    for entry in entries:
                        self._count(entry, met)
                    self.counts["known"] += len(batch) - len(entries)
                    self.counts["read"] += len(batch)
                    progress(self.counts["read"])
            finally:
                if self.report.is_applied:
                    with scheduler_lock():
                        cluster_config.announce_change()  # The loop reads the books again.
        self._describe()
        more = [(*key, self.cores[key], self.gpus[key]) for key in self.cores if not apply]
        self._compare(before, ledger.balances(today, more=more))
        return self.report

    def _runs(self, sources: Sequence[Source]) -> Iterator[ImportedRun]:
        for source in sources:
            sound = bad = 0
            try:
                # Job names are bytes in whatever encoding their owners used.
                for line, found in self.reader(source.lines(errors="replace"), self.zone):
                    if isinstance(found, ValueError):
                        self.report.add_bad_line(source.name, line, found)
                        if (bad := bad + 1) == MAX_BAD_AT_START and not sound:
                            raise FileError(f"its first {bad} lines are bad, so the rest is unread")
                        continue
                    sound += 1
                    if isinstance(found, ImportedRun):
                        yield found
                    else:
                        self.passed[found] += 1
            except FileError as error:
                self.report.add_bad_line(source.name, error.line, error)

    @staticmethod
    def _stored(keys: list[list[UUID]]) -> set[UUID]:
        found = ImportedRecord.objects.filter(key__in=[key for own in keys for key in own])
        return set(found.values_list("key", flat=True))

    @staticmethod
    def _is_first(met: sqlite3.Connection, key: str | bytes) -> bool:
        return met.execute("INSERT OR IGNORE INTO met VALUES (?)", [key]).rowcount == 1

    def _new(self, batch: list[ImportedRun], met: sqlite3.Connection) -> list[Entry]:
        keys = [run.keys(self.system) for run in batch]
        stored = self._stored(keys)
        return [
            Entry(run, own, *self.names.resolve(run))
            for run, own in zip(batch, keys, strict=True)
            if stored.isdisjoint(own) and all(self._is_first(met, key.bytes) for key in own)
        ]

    def _store(self, entries: list[Entry]) -> list[Entry]:
        if self.report.is_applied and connection.vendor == "sqlite":
            time.sleep(_PAUSE_SECONDS)
        with scheduler_lock() as scheduler_state:
            stored = self._stored([entry.keys for entry in entries])  # By another import, just now.
            entries = [entry for entry in entries if stored.isdisjoint(entry.keys)]
            Store(scheduler_state, self.system, self.names, self.author).take(entries)
        self.report.is_applied = True
        return entries

    def _count(self, entry: Entry, met: sqlite3.Connection) -> None:
        run = entry.run
        self.report.has_news = True
        self.wall += run.seconds
        self.cpu += run.cpu_seconds
        self.counts["parts" if run.is_part else "runs" if run.started else "unstarted"] += 1
        self.doubts.update(run.warnings if run.started else ())
        if not run.is_part:
            self.counts["jobs"] += self._is_first(met, f"{run.original_id} {run.user}")
            for day, seconds, _ in divide(int(run.seconds), run.started or run.ended, run.ended):
                self.cores[entry.project, day] += run.ncpus * seconds
                self.gpus[entry.project, day] += run.ngpus * seconds

    def _describe(self) -> None:
        report, counts, days = self.report, self.counts, [day for _, day in self.cores]
        report.totals = {"Jobs": f"{counts['jobs']:,}", "Runs": f"{counts['runs']:,}"}
        for key, title in (
            ("unstarted", "Records that never started"),
            ("parts", "Slave records of parallel jobs"),
            ("known", "Records imported before, or repeated"),
        ):
            report.totals |= {title: f"{counts[key]:,}"} if counts[key] else {}
        if days:
            cores, gpus = self.cores.total(), self.gpus.total()
            report.totals |= {
                "Days": f"{min(days)} to {max(days)}",
                "Core-hours": f"{_hours(cores)} ({cores:,} core-seconds)",
                "GPU-hours": f"{_hours(gpus)} ({gpus:,} GPU-seconds)",
                "Wall clock": f"{self.wall:,.0f} s",
                "CPU time": f"{self.cpu:,.3f} s",
            }
        if self.kind == "sacct":
            report.totals["Time zone of the files"] = str(self.zone)
        by_project = defaultdict[str, int](int)
        for (project, _), seconds in self.cores.items():
            by_project[project] += seconds
        for project, seconds in sorted(by_project.items()):
            report.add("Core-hours by project", f"{project}: {_hours(seconds)}")
        for kind, title in _MADE.items():
            if self.names.new[kind]:
                report.add(title, ", ".join(sorted(self.names.new[kind])))
        for why, count in self.passed.items():
            report.add("Lines passed over", f"{why}: {count:,}")
        for doubt, count in self.doubts.items():
            report.add("Check", f"{doubt}: {count:,}")
        if self.names.new["queues"] and not Queue.objects.filter(enabled=True).exists():
            report.add("Check", "The site has no open queue. Make one, and make it the default.")

    def _compare(
        self, before: dict[str, tuple[int, int]], after: dict[str, tuple[int, int]]
    ) -> None:
        for project in sorted({project for project, _ in self.cores} & before.keys()):
            now = after.get(project, before[project])
            for unit, old, new in zip(("core", "GPU"), before[project], now, strict=True):
                if old != new and old < UNLIMITED // 2:
                    stop = ", so its jobs will wait for more" * (new <= 0)
                    text = f"{project}: {unit}-hours left go from {_hours(old)} to {_hours(new)}"
                    self.report.add("Current allocations", text + stop)
