"""Importing another system's past accounting, in constant memory.

Each batch of records is one transaction, and known records are skipped. So an import that was cut
short is finished by running it again.
"""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from datetime import date
from itertools import islice
from uuid import UUID
from zoneinfo import ZoneInfo

from django.utils import timezone

from scheduling.accounting import balances, days
from scheduling.accounting.days import divide
from scheduling.config import cluster_config
from scheduling.config.settings_log import Part
from scheduling.core import charging
from scheduling.core.charging import COST_UNITS, Cost
from scheduling.db.locking import scheduler_lock
from scheduling.importing import pbs, sacct, sge
from scheduling.importing.names import NameMapper
from scheduling.importing.report import Report
from scheduling.importing.runs import ImportedRun, Reader
from scheduling.importing.sources import FileError, Source
from scheduling.importing.storing import BatchWriter, ImportEntry
from scheduling.models import ImportedRecord, Queue
from scheduling.planner.cluster import UNLIMITED

# For each kind of file: the dialect of its jobs, and its reader.
READERS: dict[str, tuple[str, Reader]] = {
    "sacct": ("slurm", sacct.read),
    "pbs": ("pbs", pbs.read),
    "sge": ("sge", sge.read),
}
BATCH_SIZE = 100  # Records for each hold of the scheduler lock.
MAX_BAD_AT_START = 100  # A file that starts with this many bad lines is of another kind.
_NEW_NAME_TITLES = {
    "users": "New users, with no Unix account and no sign-in",
    "projects": "New projects, with no members",
    "queues": "New queues, closed",
}


def _format_hours(seconds: float) -> str:
    return f"{seconds / 3600:,.2f}"


class HistoryImporter:
    """One import of accounting files, with the totals for its report."""

    def __init__(self, kind: str, zone: ZoneInfo | None, project: str, author: str) -> None:
        self.kind = kind
        self.system, self.reader = READERS[kind]
        self.zone = zone or timezone.get_default_timezone()
        self.author = author
        self.names = NameMapper(project)
        self.report = Report(all_or_nothing=False)
        self.counts = Counter[str]()
        self.skipped = Counter[str]()  # Lines, by the reason for skipping them.
        self.warnings = Counter[str]()
        self.core_seconds = Counter[tuple[str, date]]()  # By project and day, as is the next.
        self.gpu_seconds = Counter[tuple[str, date]]()
        self.wall_seconds = 0.0
        self.cpu_seconds = 0.0

    def run(
        self, sources: Sequence[Source], *, apply: bool, progress: Callable[[int], None]
    ) -> Report:
        """Read the files, and store them if `apply` is set. `progress` gets the count of runs."""
        today = days.today()
        before = balances.by_project(today)
        runs = self._read_runs(sources)
        # The keys seen so far are kept in a temporary file, since there may be millions.
        with closing(sqlite3.connect("")) as seen:
            seen.execute("CREATE TABLE seen (key PRIMARY KEY) WITHOUT ROWID")
            try:
                while batch := list(islice(runs, BATCH_SIZE)):
                    entries = self._new_entries(batch, seen)
                    if apply and entries:
                        entries = self._store(entries)
                    for entry in entries:
                        self._add_to_totals(entry, seen)
                    self.counts["known"] += len(batch) - len(entries)
                    self.counts["read"] += len(batch)
                    progress(self.counts["read"])
            finally:
                if self.report.is_applied:
                    with scheduler_lock():
                        # This makes the scheduler read the ledger again.
                        cluster_config.announce_change(Part.BUDGETS)
        self._fill_report()
        unstored_charges = []
        if not apply:
            for (project, day), seconds in self.core_seconds.items():
                cost = Cost(seconds, self.gpu_seconds[project, day])
                unstored_charges.append(balances.DayCharge(project, day, cost))
        self._report_balances(before, balances.by_project(today, extra=unstored_charges))
        return self.report

    def _read_runs(self, sources: Sequence[Source]) -> Iterator[ImportedRun]:
        """Yield the runs in the files. Bad lines go into the report; skipped ones are counted."""
        for source in sources:
            good = bad = 0
            try:
                # Job names are bytes in whatever encoding their owners used.
                for line, record in self.reader(source.lines(errors="replace"), self.zone):
                    if isinstance(record, ValueError):
                        self.report.add_bad_line(source.name, line, record)
                        bad += 1
                        if bad == MAX_BAD_AT_START and not good:
                            raise FileError(f"its first {bad} lines are bad, so the rest is unread")
                        continue
                    good += 1
                    if isinstance(record, ImportedRun):
                        yield record
                    else:
                        self.skipped[record] += 1
            except FileError as error:
                self.report.add_bad_line(source.name, error.line, error)

    @staticmethod
    def _stored_keys(keys: list[list[UUID]]) -> set[UUID]:
        records = ImportedRecord.objects.filter(
            key__in=[key for run_keys in keys for key in run_keys]
        )
        return set(records.values_list("key", flat=True))

    @staticmethod
    def _is_first_sight(seen: sqlite3.Connection, key: str | bytes) -> bool:
        return seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", [key]).rowcount == 1

    def _new_entries(self, batch: list[ImportedRun], seen: sqlite3.Connection) -> list[ImportEntry]:
        """Return the runs that are neither in the database nor earlier in this import."""
        keys = [run.keys(self.system) for run in batch]
        stored = self._stored_keys(keys)
        return [
            ImportEntry(run, run_keys, *self.names.resolve(run))
            for run, run_keys in zip(batch, keys, strict=True)
            if stored.isdisjoint(run_keys)
            and all(self._is_first_sight(seen, key.bytes) for key in run_keys)
        ]

    def _store(self, entries: list[ImportEntry]) -> list[ImportEntry]:
        """Store a batch, and return those of its entries that were still new."""
        with scheduler_lock() as scheduler_state:
            # Another import may have stored some of them meanwhile.
            stored = self._stored_keys([entry.keys for entry in entries])
            entries = [entry for entry in entries if stored.isdisjoint(entry.keys)]
            BatchWriter(scheduler_state, self.system, self.names, self.author).store(entries)
        self.report.is_applied = True
        return entries

    def _add_to_totals(self, entry: ImportEntry, seen: sqlite3.Connection) -> None:
        run = entry.run
        self.report.has_news = True
        self.wall_seconds += run.seconds
        self.cpu_seconds += run.cpu_seconds
        if run.is_part:
            self.counts["parts"] += 1
        else:
            self.counts["runs" if run.started else "unstarted"] += 1
        if run.started:
            self.warnings.update(run.warnings)
        if not run.is_part:
            if self._is_first_sight(seen, f"{run.original_id} {run.user}"):
                self.counts["jobs"] += 1
            for day, seconds, _ in divide(int(run.seconds), run.started or run.ended, run.ended):
                cost = charging.cost(charging.Rate(run.ncpus, run.ngpus), seconds)
                self.core_seconds[entry.project, day] += cost.core_seconds
                self.gpu_seconds[entry.project, day] += cost.gpu_seconds

    def _fill_report(self) -> None:
        report = self.report
        counts = self.counts
        charged_days = [day for _, day in self.core_seconds]
        report.totals = {"Jobs": f"{counts['jobs']:,}", "Runs": f"{counts['runs']:,}"}
        for key, title in (
            ("unstarted", "Records that never started"),
            ("parts", "Slave records of parallel jobs"),
            ("known", "Records imported before, or repeated"),
        ):
            if counts[key]:
                report.totals[title] = f"{counts[key]:,}"
        if charged_days:
            cores, gpus = self.core_seconds.total(), self.gpu_seconds.total()
            report.totals |= {
                "Days": f"{min(charged_days)} to {max(charged_days)}",
                "Core-hours": f"{_format_hours(cores)} ({cores:,} core-seconds)",
                "GPU-hours": f"{_format_hours(gpus)} ({gpus:,} GPU-seconds)",
                "Wall clock": f"{self.wall_seconds:,.0f} s",
                "CPU time": f"{self.cpu_seconds:,.3f} s",
            }
        if self.kind == "sacct":
            report.totals["Time zone of the files"] = str(self.zone)
        by_project = defaultdict[str, int](int)
        for (project, _), seconds in self.core_seconds.items():
            by_project[project] += seconds
        for project, seconds in sorted(by_project.items()):
            report.add("Core-hours by project", f"{project}: {_format_hours(seconds)}")
        for kind, title in _NEW_NAME_TITLES.items():
            if self.names.new[kind]:
                report.add(title, ", ".join(sorted(self.names.new[kind])))
        for reason, count in self.skipped.items():
            report.add("Lines passed over", f"{reason}: {count:,}")
        for warning, count in self.warnings.items():
            report.add("Check", f"{warning}: {count:,}")
        if self.names.new["queues"] and not Queue.objects.filter(enabled=True).exists():
            report.add("Check", "The site has no open queue. Make one, and make it the default.")

    def _report_balances(self, before: dict[str, Cost], after: dict[str, Cost]) -> None:
        """Report how the import changes the balance of each project that has an allocation."""
        for project in sorted({project for project, _ in self.core_seconds} & before.keys()):
            current = after.get(project, before[project])
            for unit, old, new in zip(COST_UNITS, before[project], current, strict=True):
                if old != new and old < UNLIMITED // 2:
                    consequence = ", so its jobs will wait for more" if new <= 0 else ""
                    change = f"from {_format_hours(old)} to {_format_hours(new)}"
                    text = f"{project}: {unit}-hours left go {change}"
                    self.report.add("Current allocations", text + consequence)
