"""The change set, through which every change to a job's tasks is made and saved.

A change set gathers changes in memory. It then writes them together with their events, charges and
mail, in a few statements however many changes there are. Use it only under the scheduler lock.
"""

import copy
from datetime import datetime
from typing import Any, NamedTuple

from django.contrib.auth.models import User
from django.utils import timezone

from scheduling import mail
from scheduling.accounting import ledger, usage_samples
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import states
from scheduling.core.errors import printable
from scheduling.core.mail_events import MailEvent
from scheduling.core.states import FINISHED, State
from scheduling.db import prepared_queries
from scheduling.db.bulk_upsert import write
from scheduling.indices import IndexSet
from scheduling.lifecycle.task_reasons import job_reason, startable_tasks
from scheduling.models import Attempt, Dependency, Event, Job, Mail, Payload, SchedulerState, Task

# What the indices that are split off a task's row inherit from the row.
_FIELDS_COPIED_ON_SPLIT = ("state", "holds", "blocked", "cause", "message", "ended_at", "freed_at")


class Actor(NamedTuple):
    """Who makes a change, and from which host, as the job's history records it."""

    user: User | None = None  # None is Fairway itself.
    host: str = ""

    def __str__(self) -> str:
        return f"{self.user.username}@{self.host}" if self.user else ""

    @property
    def is_admin(self) -> bool:
        return self.user is None or self.user.is_superuser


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
        # Messages for the agents that run a job, each with the job's id.
        self.agent_messages: list[tuple[int, dict[str, Any]]] = []
        self._first_number = scheduler_state.next_number
        # Keyed by object identity, since a new row has no primary key yet.
        self._rows: dict[int, Task | Attempt | Dependency | Payload] = {}
        self._last_ends: dict[int, datetime] = {}  # When a task last ended, by job id.
        self._events: list[Event] = []
        self._mail: list[Mail] = []

    def new_number(self) -> int:
        """Take the next job id."""
        self.scheduler_state.next_number += 1
        return self.scheduler_state.next_number - 1

    def mark_dirty(self, job: Job, *rows: Task | Attempt | Dependency | Payload) -> None:
        """Have the job, and these rows of it, written when the set is saved."""
        self.jobs[job.id] = job
        self._rows.update((id(row), row) for row in rows)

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
        rest = IndexSet() if indices is None else task.indices - indices
        if not rest:
            return task
        selected = task.indices - rest
        if not selected:
            return None
        inherited = {name: getattr(task, name) for name in _FIELDS_COPIED_ON_SPLIT}
        new_task = Task(job=task.job, indices=selected, first_index=selected.first, **inherited)
        task.indices = rest
        task.first_index = rest.first
        if not task.is_finished:
            task.job.live_tasks.append(new_task)
        self.mark_dirty(task.job, task, new_task)
        return new_task

    def transition(self, task: Task, state: State, cause: str = "", message: str = "") -> None:
        """Change a task's state, and keep its job's counts and `live_tasks` in step."""
        states.check_transition(task.state, state)
        job = task.job
        if task.is_finished:  # It is being requeued.
            _add_to_finished_count(job, task.state, -len(task.indices))
            job.live_tasks.append(task)
        if state == State.QUEUED and task.state in states.WAITING:
            task.freed_at = self.now
        task.state = state
        task.cause = cause
        task.message = printable(message)
        task.ended_at = None
        if state in FINISHED:
            _add_to_finished_count(job, state, len(task.indices))
            job.live_tasks[:] = [other for other in job.live_tasks if other is not task]
            ended_at = (task.attempt and task.attempt.ended_at) or self.now
            task.ended_at = ended_at
            self._last_ends[job.id] = max(ended_at, self._last_ends.get(job.id, ended_at))
            if state != State.COMPLETED and not job.array:
                job.reason = task.message
        self.transitioned.append(task)
        self.mark_dirty(job, task)

    def set_waiting_state(self, task: Task) -> None:
        """Put a task into the waiting state that fits its holds, dependencies and start time."""
        job = task.job
        if task.holds or job.owner_id in self.config.disabled:
            state = State.HELD
        elif task.blocked:
            state = State.BLOCKED
        elif job.not_before and job.not_before > self.now:
            state = State.DEFERRED
        else:
            state = State.QUEUED
        if state != task.state:
            if task.blocked and task.state in states.WAITING:
                # What is known of its dependencies must outlast a hold and a release.
                self.transition(task, state, task.cause, task.message)
            else:
                self.transition(task, state)
        self.mark_dirty(job, task)

    def save(self) -> None:
        """Write all changes, in the caller's transaction."""
        for job in self.jobs.values():
            self._update_job_summary(job)
        ledger.add_to_jobs(self.ended)
        write(self.jobs.values())
        for model in (Payload, Task, Attempt, Dependency):
            write(row for row in self._rows.values() if isinstance(row, model))
        write(self._events)
        usage_samples.store(self.samples)
        ledger.charge(self.ended)
        mail.enqueue(self._mail)
        if self.scheduler_state.next_number != self._first_number:
            prepared_queries.run(
                f"UPDATE {SchedulerState._meta.db_table}"
                " SET next_number = %s, submitted_tasks = %s",
                [self.scheduler_state.next_number, self.scheduler_state.submitted_tasks],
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
            job.state = states.job_state({task.state for task in job.live_tasks})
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
