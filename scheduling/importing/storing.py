"""Storing past runs as finished jobs, tasks and attempts, with their charges.

No task changes state here, so the scheduler need not be woken. A job's runs may come in any order,
over many batches and imports.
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
from scheduling.importing.names import NameMapper
from scheduling.importing.runs import SGE_SUMS, ImportedRun
from scheduling.indices import IndexSet
from scheduling.lifecycle import task_reasons
from scheduling.lifecycle.attempt_outcome import ABORT_CAUSES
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

# Job ids wrap around. A record this far from a job's own times belongs to another job.
SAME_JOB_WITHIN = timedelta(days=30)
_CLOCK_SKEW = timedelta(minutes=1)
_NO_LAUNCH = json.dumps({"arguments": [], "environment": {}, "named": {}})
_ATTEMPT_FIELDS = (
    *("ncpus", "ngpus", "mem_bytes", "walltime_seconds", "cause", "exit_code", "signal"),
    *("cpu_seconds", "peak_mem_bytes", "peak_vmem_bytes"),
)
_MESSAGES_BY_CAUSE = {
    "cancelled": "Cancelled",
    "walltime": "Killed at the end of its walltime",
    "memory": "Killed for using more than its memory",
    "launch": "Could not start",
    "lost": "Ended by a fault of its node",
    "requeue": "Stopped, to be run again; no later run has been imported",
}


class ImportEntry(NamedTuple):
    """A new run with its keys, and the names that its user, project and queue have at this site."""

    run: ImportedRun
    keys: list[UUID]
    user: str
    project: str
    queue: str


def _to_datetime(stamp: float) -> datetime:
    return datetime.fromtimestamp(stamp, UTC)


def _final_state_and_message(run: ImportedRun) -> tuple[State, str]:
    if run.cause == "exit" and run.exit_code == 0:
        return State.COMPLETED, ""
    state = State.CANCELLED if run.cause == "cancelled" else State.FAILED
    if run.cause in _MESSAGES_BY_CAUSE:
        return state, _MESSAGES_BY_CAUSE[run.cause]
    if run.signal:
        return state, f"Killed by signal {run.signal}"
    return state, f"Exited with status {run.exit_code}" if run.exit_code else "Failed"


class BatchWriter:
    """Writes one batch of new records. Use it under the scheduler lock."""

    def __init__(
        self, scheduler_state: SchedulerState, system: str, names: NameMapper, author: str
    ) -> None:
        self.scheduler_state = scheduler_state
        self.system = system
        self.names = names
        self.author = author
        self.jobs_by_original_id: defaultdict[str, list[Job]] = defaultdict(list)
        self.tasks: dict[tuple[int, int], Task] = {}  # By job id and first index.
        self.indices: dict[int, IndexSet] = {}  # By job id: the indices that have a task.
        # Single indices are merged into `indices` all at once, since each union is slow.
        self.unmerged_indices: defaultdict[int, list[int]] = defaultdict(list)
        # The rows to write. Unsaved rows cannot be hashed, so `id()` stands for them.
        self.changed_jobs: dict[int, Job] = {}
        self.changed_tasks: dict[int, Task] = {}
        self.new_jobs: list[ImportedJob] = []
        self.attempts: list[Attempt] = []
        self.first_attempts: set[int] = set()  # Those that are their task's first run.
        self.records: list[ImportedRecord] = []

    def store(self, entries: Sequence[ImportEntry]) -> None:
        """Add the entries to new or existing jobs, and write everything."""
        self.names.create_missing()
        self._load([entry.run for entry in entries])
        for entry in entries:
            run = entry.run
            first, *others = (ImportedRecord(key=key) for key in entry.keys)
            first.sums = run.sums
            if run.is_part:
                first.awaits = _task_key(run)
                first.started_at = _to_datetime(run.started or run.ended)
            else:
                first.attempt = self._add_run(self._job_for(entry), entry)
            self.records += [first, *others]
        self._save()
        self._join_parts([e.run for e in entries if e.run.parallel_environment or e.run.is_part])

    def _load(self, runs: list[ImportedRun]) -> None:
        """Read the jobs and tasks from earlier batches that these runs may belong to."""
        rows = ImportedJob.objects.filter(original_id__in={run.original_id for run in runs})
        for row in rows.select_related("job").order_by("job"):
            if row.job.dialect == self.system:
                self.jobs_by_original_id[row.original_id].append(row.job)
                self.indices[row.job_id] = IndexSet.parse(row.job.array or "0")
        # A large array is not read whole, but only the tasks that this batch has runs for.
        wanted = defaultdict(set)
        for run in runs:
            index = run.indices.first if run.indices else 0
            for job in self.jobs_by_original_id[run.original_id]:
                if index in self.indices[job.id]:
                    wanted[job.id].add(index)
        tasks = Task.objects.filter(job__in=wanted, first_index__in=set().union(*wanted.values()))
        self.tasks = {(task.job_id, task.first_index): task for task in tasks}

    def _matching_jobs(self, run: ImportedRun) -> list[Job]:
        """Return the imported jobs with the run's id and user, from about the same time."""
        since, until = _to_datetime(run.submitted), _to_datetime(run.ended)
        return [
            job
            for job in self.jobs_by_original_id[run.original_id]
            if (job.account, bool(job.array)) == (printable(run.user[:64]), bool(run.indices))
            and job.submitted_at - SAME_JOB_WITHIN < until
            and since < (job.ended_at or since) + SAME_JOB_WITHIN
        ]

    def _job_for(self, entry: ImportEntry) -> Job:
        """Return the job that the entry belongs to, creating it if there is none."""
        run = entry.run
        project_id = self.names.projects[entry.project]
        for job in self._matching_jobs(run):
            if job.project_id == project_id:
                return job
        job = Job(
            id=self.scheduler_state.next_number,
            owner_id=self.names.users[entry.user],
            account=printable(run.user[:64]),
            project_id=project_id,
            queue_id=self.names.queues[entry.queue],
            submitted_at=_to_datetime(run.submitted),
            ended_at=_to_datetime(run.ended),
        )
        job.set_spec(self._spec_for(entry))
        self.scheduler_state.next_number += 1
        self.jobs_by_original_id[run.original_id].append(job)
        self.indices[job.id] = IndexSet()
        self.new_jobs.append(ImportedJob(job=job, original_id=run.original_id))
        return job

    def _spec_for(self, entry: ImportEntry) -> JobSpec:
        run = entry.run
        origin = f"{DIALECTS[self.system].title} job {run.original_id}"
        labels = {"comment": origin}
        if run.label:
            labels["account"] = printable(run.label)
        return JobSpec(
            self.system,
            name=printable(run.name[:255]) or "unnamed",
            queues=[entry.queue],
            project=entry.project,
            labels=labels,
            chunks=[Chunk(ncpus=run.ncpus)],
            mem_per_job_bytes=run.mem_bytes or None,
            gpus_per_job=run.ngpus,
            walltime_seconds=run.walltime_seconds,
            min_nodes=max(len(run.hosts), 1),
            array=str(run.indices or ""),
            rerunnable=False,
            imported=origin,
        )

    def _task_for(self, job: Job, indices: IndexSet) -> Task | None:
        """Return the task row for these indices, or None if they are several and all known.

        Tasks that never started share a row. An index that turns out to have run is split off it.
        """
        task = self.tasks.get((job.id, indices.first))
        if len(indices) > 1:
            indices -= self._all_indices(job)
            if not indices:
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
            self._adjust_counts(job, shared, -1)
            del self.tasks[job.id, shared.first_index]
            shared.set_indices(shared.indices - indices)
            self.tasks[job.id, shared.first_index] = self.changed_tasks[id(shared)] = shared
            self._adjust_counts(job, shared, 1)
        else:
            self.unmerged_indices[job.id].append(indices.first)
        task = Task(job=job)
        task.set_indices(indices)
        self.tasks[job.id, indices.first] = task
        return task

    def _all_indices(self, job: Job) -> IndexSet:
        self.indices[job.id] |= IndexSet.of(*self.unmerged_indices.pop(job.id, ()))
        return self.indices[job.id]

    @staticmethod
    def _adjust_counts(job: Job, task: Task, sign: int) -> None:
        """Add a task to its job's counts of finished tasks or, with a `sign` of -1, remove it."""
        counter = f"{task.state}_count"
        change = sign * len(task.indices)
        setattr(job, counter, getattr(job, counter) + change)
        if task.cause in ABORT_CAUSES:
            job.aborted_count += change

    def _add_run(self, job: Job, entry: ImportEntry) -> Attempt | None:
        """Add a run to its task, and return its attempt if it has one.

        The task takes its outcome from its latest run. Of two that ended together, a requeued one
        counts as the earlier.
        """
        run = entry.run
        ended = _to_datetime(run.ended)
        task = self._task_for(job, run.indices or IndexSet.of(0))
        if not task:
            return None
        self.changed_jobs[job.id] = job
        self.changed_tasks[id(task)] = task
        job.submitted_at = min(job.submitted_at, _to_datetime(run.submitted))
        job.ended_at = max(job.ended_at or ended, ended)
        # Grid Engine gives a failed start no end, and its qacct lists it all the same.
        attempt = self._add_attempt(job, task, entry) if run.started or run.sums else None
        last = (task.ended_at, task.cause != "requeue")
        if not task.ended_at or (ended, run.cause != "requeue") >= last:
            if task.ended_at:
                self._adjust_counts(job, task, -1)
            task.state, task.message = _final_state_and_message(run)
            task.cause = run.cause
            task.ended_at = ended
            self._adjust_counts(job, task, 1)
            status = attempt.exit_status if attempt else None
            if not job.array:
                job.exit_status = status
                job.reason = task.message
                job.queue_id = self.names.queues[entry.queue]
            elif status is not None and run.cause != "requeue":
                job.exit_status = max(status, job.exit_status or 0)
        return attempt

    def _add_attempt(self, job: Job, task: Task, entry: ImportEntry) -> Attempt:
        run = entry.run
        hosts = run.hosts or ["unknown"]
        attempt = Attempt(job=job, task=task, queue=entry.queue, epoch=0, placement=[])
        # Not all records show each host's part, so divide evenly. Earlier hosts get the rest.
        for position, host in enumerate(hosts):
            later_hosts = len(hosts) - 1 - position
            cores = (run.ncpus + later_hosts) // len(hosts)
            gpus = (run.ngpus + later_hosts) // len(hosts)
            amounts = {"cpus": cores, "mem": run.mem_bytes // len(hosts), "gpus": gpus}
            place = {"node": 0, "name": printable(host), "boot": "", "cores": cores}
            attempt.placement.append(place | {"chunks": [], "amounts": amounts})
        for name in _ATTEMPT_FIELDS:
            setattr(attempt, name, getattr(run, name))
        attempt.parallel_environment = printable(run.parallel_environment[:64])
        attempt.dispatched_at = _to_datetime(run.started or run.ended)
        attempt.ended_at = attempt.measured_at = _to_datetime(run.ended)
        attempt.running_seconds = run.seconds
        if run.started:
            attempt.started_at = started = attempt.dispatched_at
            job.started_at = min(job.started_at or started, started)
            task.runs += 1
            if task.runs == 1:
                self.first_attempts.add(id(attempt))
            task.freed_at = task.freed_at or _to_datetime(run.eligible or run.submitted)
        self.attempts.append(attempt)
        return attempt

    def _save(self) -> None:
        for job in self.changed_jobs.values():
            if job.array:
                job.spec.array = str(self._all_indices(job))
                job.set_spec(job.spec)
            job.live_tasks = []
            job.state = states.job_state([s for s in FINISHED if getattr(job, f"{s}_count")])
            job.reason = task_reasons.job_reason(job) if job.array else job.reason
        ledger.add_to_jobs(self.attempts)
        for rows in (
            self.changed_jobs.values(),
            self.new_jobs,
            self.changed_tasks.values(),
            self.attempts,
        ):
            write(rows)
        write(self.records)
        write(Payload(job=row.job, script="", launch_json=_NO_LAUNCH) for row in self.new_jobs)
        event_fields = {"at": timezone.now(), "kind": "imported", "actor": self.author}
        write(
            Event(job=row.job, text=f"Imported: {row.job.spec.imported}", **event_fields)
            for row in self.new_jobs
        )
        # The ledger records a waiting time only for a task with one run. So charge the later
        # attempts first, and then the first ones with that count. The tasks are already written.
        firsts = [attempt for attempt in self.attempts if id(attempt) in self.first_attempts]
        ledger.charge(
            attempt for attempt in self.attempts if id(attempt) not in self.first_attempts
        )
        for attempt in firsts:
            attempt.task.runs = 1
        ledger.charge(firsts)
        SchedulerState.objects.update(next_number=self.scheduler_state.next_number)

    def _join_parts(self, runs: list[ImportedRun]) -> None:
        """Attach slave records, with their CPU time, to the attempts during which they started."""
        by_task = {_task_key(run): run for run in runs}
        parts = list(ImportedRecord.objects.exclude(awaits="").filter(awaits__in=by_task))
        jobs = {part.awaits: self._matching_jobs(by_task[part.awaits]) for part in parts}
        indices = {task: (by_task[task].indices or IndexSet.of(0)).first for task in jobs}
        attempts = defaultdict(list)
        for attempt in Attempt.objects.filter(
            task__job__in=[job.id for matching in jobs.values() for job in matching],
            task__first_index__in=set(indices.values()),
            started_at__isnull=False,
        ).select_related("task"):
            attempts[attempt.job_id, attempt.task.first_index].append(attempt)
        joined = []
        for part in parts:
            assert part.started_at and part.sums
            # Each candidate starts with how far the record's start lies outside the attempt.
            candidates = [
                (max(a.dispatched_at - part.started_at, part.started_at - a.ended_at), a.pk, a, job)
                for job in jobs[part.awaits]
                for a in attempts[job.id, indices[part.awaits]]
                if a.ended_at
            ]
            if not candidates:
                continue
            distance, _, attempt, job = min(candidates)
            if distance <= _CLOCK_SKEW:
                job.idle_core_seconds -= ledger.idle_core_seconds(attempt)
                attempt.cpu_seconds += part.sums[SGE_SUMS.index("cpu")]
                job.idle_core_seconds += ledger.idle_core_seconds(attempt)
                part.attempt = attempt
                part.awaits = ""
                joined.append((part, attempt, job))
        for rows in zip(*joined, strict=True):  # The records, the attempts, and the jobs.
            write(set(rows))


def _task_key(run: ImportedRun) -> str:
    """Return the text by which a slave record waits for its task."""
    return printable(run.task[:200])
