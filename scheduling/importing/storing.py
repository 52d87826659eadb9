"""Past runs become finished jobs, tasks and attempts, with their charges.

No state moves here, so the loop need not hear of it. A job's runs may come in any order, over many
batches and imports.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from uuid import UUID

from django.utils import timezone

from scheduling.accounting import ledger
from scheduling.core import states
from scheduling.core.errors import printable
from scheduling.core.jobspec import Chunk, JobSpec
from scheduling.core.states import FINISHED, State
from scheduling.db.bulk_upsert import write
from scheduling.dialects import DIALECTS
from scheduling.importing.names import Names
from scheduling.importing.runs import ImportedRun
from scheduling.indices import IndexSet
from scheduling.lifecycle import task_reasons
from scheduling.lifecycle.attempts import ABORTS
from scheduling.models import (
    Attempt,
    Event,
    ImportedJob,
    ImportedRecord,
    Job,
    Payload,
    SchedulerState,
    Task,
)

# Ids come round again. A record this far from a job's own times is of another job.
SAME_JOB_WITHIN = timedelta(days=30)
_CLOCK_SKEW = timedelta(minutes=1)
_NO_LAUNCH = json.dumps({"arguments": [], "environment": {}, "named": {}})
_COPIED = (
    *("ncpus", "ngpus", "mem_bytes", "walltime_seconds", "cause", "exit_code", "signal"),
    *("cpu_seconds", "peak_mem_bytes", "peak_vmem_bytes"),
)
_ENDS = {
    "cancelled": "Cancelled",
    "walltime": "Killed at the end of its walltime",
    "memory": "Killed for using more than its memory",
    "launch": "Could not start",
    "lost": "Ended by a fault of its node",
    "requeue": "Stopped, to be run again; no later run has been imported",
}


class Entry(NamedTuple):
    run: ImportedRun
    keys: list[UUID]
    user: str
    project: str
    queue: str


def _moment(stamp: float) -> datetime:
    return datetime.fromtimestamp(stamp, UTC)


def _ending(run: ImportedRun) -> tuple[State, str]:
    if run.cause == "exit" and run.exit_code == 0:
        return State.COMPLETED, ""
    text = f"Exited with status {run.exit_code}" if run.exit_code else "Failed"
    text = _ENDS.get(run.cause, f"Killed by signal {run.signal}" if run.signal else text)
    return State.CANCELLED if run.cause == "cancelled" else State.FAILED, text


class Store:
    """For one batch of new records, with the turn."""

    def __init__(
        self, scheduler_state: SchedulerState, system: str, names: Names, author: str
    ) -> None:
        self.scheduler_state, self.system, self.names, self.author = (
            scheduler_state,
            system,
            names,
            author,
        )
        self.known: defaultdict[str, list[Job]] = defaultdict(list)  # By original id.
        self.tasks: dict[tuple[int, int], Task] = {}  # By job and first index.
        self.indices: dict[int, IndexSet] = {}
        self.singles: defaultdict[int, list[int]] = defaultdict(list)  # Not yet in `indices`.
        self.jobs: dict[int, Job] = {}
        self.changed: dict[int, Task] = {}
        self.made: list[ImportedJob] = []
        self.attempts: list[Attempt] = []
        self.firsts: set[int] = set()  # Of the attempts, by identity.
        self.records: list[ImportedRecord] = []

    def take(self, entries: Sequence[Entry]) -> None:
        self.names.create_missing()
        self._load([entry.run for entry in entries])
        for entry in entries:
            run, attempt = entry.run, None
            if not run.is_part:
                attempt = self._add(self._job(entry), entry)
            first, *others = (ImportedRecord(key=key) for key in entry.keys)
            first.attempt, first.sums = attempt, run.sums
            if run.is_part:
                first.awaits, first.started_at = _awaited(run), _moment(run.started or run.ended)
            self.records += [first, *others]
        self._save()
        self._join_parts([e.run for e in entries if e.run.parallel_environment or e.run.is_part])

    def _load(self, runs: list[ImportedRun]) -> None:
        rows = ImportedJob.objects.filter(original_id__in={run.original_id for run in runs})
        for row in rows.select_related("job").order_by("job"):
            if row.job.dialect == self.system:
                self.known[row.original_id].append(row.job)
                self.indices[row.job_id] = IndexSet.parse(row.job.array or "0")
        # Large arrays are not read whole: only the tasks that the batch comes back to.
        wanted = defaultdict(set)
        for run in runs:
            index = run.indices.first if run.indices else 0
            for job in self.known[run.original_id]:
                if index in self.indices[job.id]:
                    wanted[job.id].add(index)
        found = Task.objects.filter(job__in=wanted, first_index__in=set().union(*wanted.values()))
        self.tasks = {(task.job_id, task.first_index): task for task in found}

    def _find(self, run: ImportedRun) -> list[Job]:
        since, until = _moment(run.submitted), _moment(run.ended)
        return [
            job
            for job in self.known[run.original_id]
            if (job.account, bool(job.array)) == (printable(run.user[:64]), bool(run.indices))
            and job.submitted_at - SAME_JOB_WITHIN < until
            and since < (job.ended_at or since) + SAME_JOB_WITHIN
        ]

    def _job(self, entry: Entry) -> Job:
        run, project = entry.run, self.names.projects[entry.project]
        if job := next((job for job in self._find(run) if job.project_id == project), None):
            return job
        spec = JobSpec(self.system, name=printable(run.name[:255]) or "unnamed", rerunnable=False)
        spec.imported = f"{DIALECTS[self.system].title} job {run.original_id}"
        spec.labels = {"comment": spec.imported}
        spec.labels |= {"account": printable(run.label)} if run.label else {}
        spec.queues, spec.project = [entry.queue], entry.project
        spec.chunks, spec.gpus_per_job = [Chunk(ncpus=run.ncpus)], run.ngpus
        spec.min_nodes, spec.mem_per_job_bytes = max(len(run.hosts), 1), run.mem_bytes or None
        spec.walltime_seconds, spec.array = run.walltime_seconds, str(run.indices or "")
        job = Job(
            id=self.scheduler_state.next_number,
            account=printable(run.user[:64]),
            project_id=project,
        )
        job.owner_id, job.queue_id = self.names.users[entry.user], self.names.queues[entry.queue]
        job.submitted_at, job.ended_at = _moment(run.submitted), _moment(run.ended)
        job.set_spec(spec)
        self.scheduler_state.next_number += 1
        self.known[run.original_id].append(job)
        self.indices[job.id] = IndexSet()
        self.made.append(ImportedJob(job=job, original_id=run.original_id))
        return job

    def _task(self, job: Job, indices: IndexSet) -> Task | None:
        """Tasks that never started share a row, which gives up any that turn out to have run."""
        task = self.tasks.get((job.id, indices.first))
        if len(indices) > 1:
            if not (indices := indices - self._all_indices(job)):
                return None
            self.indices[job.id] |= indices
        elif task and len(task.indices) == 1:
            task.job = job
            return task
        elif indices.first in self.indices[job.id]:
            for row in Task.objects.filter(job=job.id, runs=0):
                self.tasks.setdefault((job.id, row.first_index), row)
            rows = (row for row in self.tasks.values() if row.job_id == job.id)
            shared = next(row for row in rows if indices.first in row.indices)
            self._count(job, shared, -1)
            del self.tasks[job.id, shared.first_index]
            shared.indices -= indices
            shared.first_index = shared.indices.first
            self.tasks[job.id, shared.first_index] = self.changed[id(shared)] = shared
            self._count(job, shared, 1)
        else:
            self.singles[job.id].append(indices.first)
        task = Task(job=job, indices=indices, first_index=indices.first)
        self.tasks[job.id, indices.first] = task
        return task

    def _all_indices(self, job: Job) -> IndexSet:
        self.indices[job.id] |= IndexSet.of(*self.singles.pop(job.id, ()))
        return self.indices[job.id]

    @staticmethod
    def _count(job: Job, task: Task, sign: int) -> None:
        name, size = f"{task.state}_count", sign * len(task.indices)
        setattr(job, name, getattr(job, name) + size)
        job.aborted_count += size * (task.cause in ABORTS)

    def _add(self, job: Job, entry: Entry) -> Attempt | None:
        run, ended = entry.run, _moment(entry.run.ended)
        if not (task := self._task(job, run.indices or IndexSet.of(0))):
            return None
        self.jobs[job.id], self.changed[id(task)] = job, task
        job.submitted_at = min(job.submitted_at, _moment(run.submitted))
        job.ended_at = max(job.ended_at or ended, ended)
        # Grid Engine gives a failed start no end, and its qacct lists it all the same.
        attempt = self._attempt(job, task, entry) if run.started or run.sums else None
        last = (task.ended_at, task.cause != "requeue")
        if not task.ended_at or (ended, run.cause != "requeue") >= last:
            if task.ended_at:
                self._count(job, task, -1)
            task.state, task.message = _ending(run)
            task.cause, task.ended_at = run.cause, ended
            self._count(job, task, 1)
            status = attempt.exit_status if attempt else None
            if not job.array:
                job.exit_status, job.reason = status, task.message
                job.queue_id = self.names.queues[entry.queue]
            elif status is not None and run.cause != "requeue":
                job.exit_status = max(status, job.exit_status or 0)
        return attempt

    def _attempt(self, job: Job, task: Task, entry: Entry) -> Attempt:
        run, hosts = entry.run, entry.run.hosts or ["unknown"]
        attempt = Attempt(job=job, task=task, queue=entry.queue, epoch=0, placement=[])
        for position, host in enumerate(hosts):  # The records do not all say who had what.
            later = len(hosts) - 1 - position
            cores, gpus = (run.ncpus + later) // len(hosts), (run.ngpus + later) // len(hosts)
            amounts = {"cpus": cores, "mem": run.mem_bytes // len(hosts), "gpus": gpus}
            place = {"node": 0, "name": printable(host), "boot": "", "cores": cores}
            attempt.placement.append(place | {"chunks": [], "amounts": amounts})
        for name in _COPIED:
            setattr(attempt, name, getattr(run, name))
        attempt.parallel_environment = printable(run.parallel_environment[:64])
        attempt.dispatched_at = _moment(run.started or run.ended)
        attempt.ended_at = attempt.measured_at = _moment(run.ended)
        attempt.running_seconds = run.seconds
        if run.started:
            attempt.started_at = started = attempt.dispatched_at
            job.started_at = min(job.started_at or started, started)
            task.runs += 1
            self.firsts.update([id(attempt)] * (task.runs == 1))
            task.freed_at = task.freed_at or _moment(run.eligible or run.submitted)
        self.attempts.append(attempt)
        return attempt

    def _save(self) -> None:
        for job in self.jobs.values():
            if job.array:
                job.spec.array = str(self._all_indices(job))
                job.set_spec(job.spec)
            job.live_tasks = []
            job.state = states.job_state([s for s in FINISHED if getattr(job, f"{s}_count")])
            job.reason = task_reasons.job_reason(job) if job.array else job.reason
        ledger.add_to_jobs(self.attempts)
        for rows in (self.jobs.values(), self.made, self.changed.values(), self.attempts):
            write(rows)
        write(self.records)
        write(Payload(job=row.job, script="", launch_json=_NO_LAUNCH) for row in self.made)
        facts = {"at": timezone.now(), "kind": "imported", "actor": self.author}
        write(Event(job=m.job, text=f"Imported: {m.job.spec.imported}", **facts) for m in self.made)
        # The ledger gives the wait to an attempt whose task has had no other.
        firsts = [attempt for attempt in self.attempts if id(attempt) in self.firsts]
        ledger.charge(attempt for attempt in self.attempts if id(attempt) not in self.firsts)
        for attempt in firsts:
            attempt.task.runs = 1
        ledger.charge(firsts)
        SchedulerState.objects.update(next_number=self.scheduler_state.next_number)

    def _join_parts(self, runs: list[ImportedRun]) -> None:
        """Give slave records, and their CPU time, to the attempts during which they started."""
        by_task = {_awaited(run): run for run in runs}
        parts = list(ImportedRecord.objects.exclude(awaits="").filter(awaits__in=by_task))
        jobs = {part.awaits: self._find(by_task[part.awaits]) for part in parts}
        indices = {task: (by_task[task].indices or IndexSet.of(0)).first for task in jobs}
        attempts = defaultdict(list)
        for attempt in Attempt.objects.filter(
            task__job__in=[job.id for found in jobs.values() for job in found],
            task__first_index__in=set(indices.values()),
            started_at__isnull=False,
        ).select_related("task"):
            attempts[attempt.job_id, attempt.task.first_index].append(attempt)
        joined = []
        for part in parts:
            assert part.started_at and part.sums
            fitting = (
                (max(a.dispatched_at - part.started_at, part.started_at - a.ended_at), a.pk, a, job)
                for job in jobs[part.awaits]
                for a in attempts[job.id, indices[part.awaits]]
                if a.ended_at
            )
            if (nearest := min(fitting, default=None)) and nearest[0] <= _CLOCK_SKEW:
                attempt, job = nearest[2:]
                job.idle_core_seconds -= _idle(attempt)
                attempt.cpu_seconds += part.sums[3]
                job.idle_core_seconds += _idle(attempt)
                part.attempt, part.awaits = attempt, ""
                joined.append((part, attempt, job))
        for rows in zip(*joined, strict=True):
            write(set(rows))


def _awaited(run: ImportedRun) -> str:
    return printable(run.task[:200])


def _idle(attempt: Attempt) -> int:
    """As `ledger.add_to_jobs` counts it."""
    held = attempt.ncpus * attempt.charged_seconds
    return max(int(held - attempt.cpu_seconds), 0) if attempt.cpu_seconds else 0
