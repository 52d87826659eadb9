"""The change set, through which every change to a job's tasks is made and saved.

A change set gathers changes in memory. It then writes them together with their events, charges and
mail, in a few statements however many changes there are. Use it only under the scheduler lock.
"""

import copy
from collections import defaultdict
from datetime import datetime
from typing import Any, NamedTuple

from django.contrib.auth.models import User
from django.db.models import Max
from django.utils import timezone

from scheduling import mail
from scheduling.accounting import ledger, step_records, usage_samples
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import states
from scheduling.core.errors import printable
from scheduling.core.mail_events import MailEvent
from scheduling.core.states import FINISHED, State
from scheduling.db import prepared_queries
from scheduling.db.bulk_upsert import write
from scheduling.indices import IndexSet
from scheduling.lifecycle import live_tasks
from scheduling.lifecycle.task_reasons import job_reason, startable_tasks
from scheduling.models import (
    Attempt,
    Dependency,
    EarlierEnd,
    Event,
    Job,
    Mail,
    Payload,
    SchedulerState,
    Step,
    Task,
)

# What the indices that are split off a task's row inherit from the row.
_FIELDS_COPIED_ON_SPLIT = ("state", "holds", "blocked", "cause", "message", "ended_at", "freed_at")
# These can be megabytes long, so they are written only when the request has changed.
_LONG_SPEC_FIELDS = ("spec_json", "array")
# A row is read and written whole, so indices that make more ranges than this get several rows.
MAX_RANGES_PER_ROW = 500


class Actor(NamedTuple):
    """Who makes a change, and from which host, as the job's history records it."""

    user: User | None = None  # None is Fairway itself.
    host: str = ""
    attempt_id: int | None = None  # The attempt in which the command runs, if it is in a job.

    def __str__(self) -> str:
        return f"{self.user.username}@{self.host}" if self.user else ""

    @property
    def is_admin(self) -> bool:
        return self.user is None or self.user.is_superuser

    def as_owner_of(self, job: Job) -> User:
        """Return the job's owner. If that is the actor, it has the actor's rights, as on a node."""
        return self.user if self.user and self.user.pk == job.owner_id else job.owner


class JobChangeSet:
    """The unsaved changes of one user's request, or of one pass of the loop."""

    def __init__(
        self, scheduler_state: SchedulerState, config: ClusterConfig, actor: Actor
    ) -> None:
        self.scheduler_state = scheduler_state
        self.config = config
        self.actor = actor
        self.now = timezone.now()  # All changes in the set are recorded at this time.
        self.jobs: dict[int, Job] = {}  # The changed jobs, by id.
        # The tasks that changed state, in order, for the loop to follow up on dependencies.
        self.transitioned: list[Task] = []
        self.ended: list[Attempt] = []  # These attempts are charged when the set is saved.
        self.samples: list[tuple[int, usage_samples.Point]] = []  # Each with its attempt's id.
        self.steps: list[Step] = []  # In the order of their reports.
        # Messages for the agents that run a job, each with the job's id.
        self.agent_messages: list[tuple[int, dict[str, Any]]] = []
        self._first_counters = self._counters()
        # Keyed by object identity, since a new row has no primary key yet.
        self._rows: dict[int, Task | Attempt | Payload] = {}
        self._last_ends: dict[int, datetime] = {}  # When a task last ended, by job id.
        # The finished tasks that have been requeued, by job id and former state.
        self._requeued = defaultdict[tuple[int, str], list[IndexSet]](list)
        self._events: list[Event] = []
        self._mail: list[Mail] = []

    def _counters(self) -> list[int]:
        return [self.scheduler_state.next_number, self.scheduler_state.submitted_tasks]

    def new_number(self) -> int:
        """Take the next job id."""
        self.scheduler_state.next_number += 1
        return self.scheduler_state.next_number - 1

    def mark_dirty(self, job: Job, *rows: Task | Attempt | Payload) -> None:
        """Have the job, and these rows of it, written when the set is saved."""
        self.jobs[job.id] = job
        for row in rows:
            self._rows[id(row)] = row
            if isinstance(row, Task):
                live_tasks.note_change(row)

    def changed_tasks(self) -> list[Task]:
        """Return the rows of tasks that are to be written, or whose attempts are."""
        rows = (row.task if isinstance(row, Attempt) else row for row in self._rows.values())
        return list({id(row): row for row in rows if isinstance(row, Task)}.values())

    def mark_attempt_dirty(self, attempt: Attempt) -> None:
        """Have an attempt written without its job, which has not changed."""
        self._rows[id(attempt)] = attempt

    def add_event(self, about: Job | Task, kind: str, text: str) -> None:
        """Add an entry to the history of a job, or of one of its tasks."""
        job = about if isinstance(about, Job) else about.job
        event = Event(job=job, at=self.now, kind=kind, actor=str(self.actor), text=printable(text))
        if isinstance(about, Task):
            event.indices = str(about.indices) if job.array else ""
            event.attempt = about.attempt
        self._events.append(event)
        self.mark_dirty(job)

    def queue_mail(self, task: Task, *events: MailEvent) -> None:
        """Queue the mail that the job asked for about these events, and count an abort."""
        if MailEvent.ABORT in events:
            task.job.aborted_count += len(task.indices)
        if not task.job.array or task.job.spec.mail_each_task:
            self._mail += mail.task_mails(task, events, self.config.site)

    def queue_array_mail(self, job: Job) -> None:
        """Queue the mail for an array's start or end, unless each of its tasks has its own mail."""
        if job.array and not job.spec.mail_each_task:
            self._mail += mail.array_mails(job, self.config.site)

    def split(self, task: Task, indices: IndexSet | None) -> Task | None:
        """Return a row that has just those of the task's indices that are among `indices`.

        That is `task` itself if all of its indices are selected or `indices` is None, and None if
        none is selected. Otherwise the selected indices move from `task` to a new row.
        """
        if indices is None:
            return task
        selected = task.indices & indices
        if not selected:
            return None
        if len(selected) == len(task.indices):
            return task
        task.set_indices(task.indices - selected)
        return self._add_row_like(task, selected)

    def _add_row_like(self, task: Task, indices: IndexSet) -> Task:
        """Make a new row for indices that have been taken from `task`."""
        inherited = {name: getattr(task, name) for name in _FIELDS_COPIED_ON_SPLIT}
        new_task = Task(job=task.job, **inherited)
        new_task.set_indices(indices)
        if not task.is_finished:
            live_tasks.add(new_task)
        self.mark_dirty(task.job, task, new_task)
        return new_task

    def transition(self, task: Task, state: State, cause: str = "", message: str = "") -> None:
        """Change a task's state, and keep its job's counts and `live_tasks` in step."""
        states.check_transition(task.state, state)
        job = task.job
        if task.is_finished:  # It is being requeued.
            _add_to_finished_count(job, task.state, -len(task.indices))
            live_tasks.add(task)
            self._requeued[job.id, task.state].append(task.indices)
        if state == State.QUEUED and task.state in states.WAITING:
            task.freed_at = self.now
        task.state = state
        task.cause = cause
        task.message = printable(message)
        task.ended_at = None
        if state in FINISHED:
            _add_to_finished_count(job, state, len(task.indices))
            live_tasks.remove(task)
            ended_at = (task.attempt and task.attempt.ended_at) or self.now
            task.ended_at = ended_at
            self._last_ends[job.id] = max(ended_at, self._last_ends.get(job.id, ended_at))
            if state != State.COMPLETED and not job.array:
                job.reason = task.message
        self.transitioned.append(task)
        self.mark_dirty(job, task)

    def waiting_state(self, task: Task) -> State:
        """Return the waiting state that fits a task's holds, dependencies and start time."""
        job = task.job
        if task.holds or job.owner_id in self.config.disabled:
            return State.HELD
        if task.blocked:
            return State.BLOCKED
        if job.not_before and job.not_before > self.now:
            return State.DEFERRED
        return State.QUEUED

    def set_waiting_state(self, task: Task) -> None:
        """Put a task into its `waiting_state`."""
        job = task.job
        state = self.waiting_state(task)
        if state != task.state:
            if task.blocked and task.state in states.WAITING:
                # What is known of its dependencies must outlast a hold and a release.
                self.transition(task, state, task.cause, task.message)
            else:
                self.transition(task, state)
        self.mark_dirty(job, task)

    def save(self) -> None:
        """Write all changes, in the caller's transaction."""
        for task in [row for row in self._rows.values() if isinstance(row, Task)]:
            first_part, *other_parts = task.indices.in_parts(MAX_RANGES_PER_ROW)
            task.set_indices(first_part)
            for part in other_parts:
                self._add_row_like(task, part)
        for job in self.jobs.values():
            self._update_job_summary(job)
        ledger.add_to_jobs(self.ended)
        jobs = self.jobs.values()
        write(job for job in jobs if job.has_new_spec)
        write((job for job in jobs if not job.has_new_spec), unchanged=_LONG_SPEC_FIELDS)
        for model in (Payload, Task, Attempt):
            write(row for row in self._rows.values() if isinstance(row, model))
        self._keep_earlier_ends()
        write(self._events)
        usage_samples.store(self.samples)
        step_records.store(self.steps)
        ledger.charge(self.ended)
        mail.enqueue(self._mail)
        if self._counters() != self._first_counters:
            prepared_queries.run(
                f"UPDATE {SchedulerState._meta.db_table}"
                " SET next_number = %s, submitted_tasks = %s",
                self._counters(),
            )

    def _keep_earlier_ends(self) -> None:
        """Store how requeued tasks had ended, for dependencies that have not yet observed it."""
        if self._requeued and (last_id := Dependency.objects.aggregate(id=Max("id"))["id"]):
            write(
                EarlierEnd(
                    job_id=job_id,
                    indices=IndexSet.union(sets),
                    state=state,
                    last_dependency_id=last_id,
                )
                for (job_id, state), sets in self._requeued.items()
            )

    def only(self, job: Job) -> "JobChangeSet":
        """Return a copy with just one job's changes, to find a job that cannot be saved."""
        part = copy.copy(self)
        part.jobs = {job.id: job}
        part.ended = [attempt for attempt in self.ended if attempt.job is job]
        part._rows = {key: row for key, row in self._rows.items() if row.job_id == job.id}
        part._events = [event for event in self._events if event.job_id == job.id]
        part._mail = [message for message in self._mail if message.job_id == job.id]
        part.samples = []
        part.steps = []
        return part

    def _update_job_summary(self, job: Job) -> None:
        """Derive the job's state, reason, end and age from its tasks."""
        # A job gains age, and so priority, only while it has a task that could start.
        if not startable_tasks(job):
            job.age_seconds = job.age(self.now)
            job.ageing_since = None
        elif not job.ageing_since:
            job.ageing_since = self.now
        if job.live_tasks:
            job.state = states.job_state({task.state for task in live_tasks.representatives(job)})
            job.ended_at = None
            job.reason = job_reason(job)
            return
        final_states = [state for state in FINISHED if getattr(job, f"{state}_count")]
        job.state = states.job_state(final_states)
        job.wait_code = job.wait_reason = ""
        if job.array or job.state == "completed":
            job.reason = job_reason(job)
        if job.ended_at is None:
            job.ended_at = self._last_ends.get(job.id, self.now)
            self.queue_array_mail(job)


def _add_to_finished_count(job: Job, state: str, tasks: int) -> None:
    """Add to the job's `completed_count`, `failed_count` or `cancelled_count`."""
    field = f"{state}_count"
    setattr(job, field, getattr(job, field) + tasks)
