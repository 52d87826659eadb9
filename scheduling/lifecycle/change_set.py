"""The one place where tasks change state. A batch gathers changes, and writes them together with
their events and mail, in a few statements however many there are."""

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


class Actor(NamedTuple):
    user: User | None = None  # None is Fairway itself.
    host: str = ""

    def __str__(self) -> str:
        return f"{self.user.username}@{self.host}" if self.user else ""

    @property
    def is_admin(self) -> bool:
        return self.user is None or self.user.is_superuser


class JobChangeSet:
    def __init__(
        self, scheduler_state: SchedulerState, config: ClusterConfig, actor: Actor
    ) -> None:
        self.scheduler_state, self.config, self.actor, self.now = (
            scheduler_state,
            config,
            actor,
            timezone.now(),
        )
        self.jobs: dict[int, Job] = {}
        self.moved: list[Task] = []  # In order, for whoever follows up on dependencies.
        self.ended: list[Attempt] = []
        self.samples: list[tuple[int, usage_samples.Point]] = []  # With the attempt's id.
        self.orders: list[tuple[int, dict[str, Any]]] = []  # For agents, with the job's id.
        self._first_number = scheduler_state.next_number
        self._rows: dict[int, Task | Attempt | Dependency | Payload] = {}
        self._last_ends: dict[int, datetime] = {}
        self._events: list[Event] = []
        self._mail: list[Mail] = []

    def new_number(self) -> int:
        self.scheduler_state.next_number += 1
        return self.scheduler_state.next_number - 1

    def mark_dirty(self, job: Job, *rows: Task | Attempt | Dependency | Payload) -> None:
        """Have these written."""
        self.jobs[job.id] = job
        self._rows.update((id(row), row) for row in rows)

    def mark_attempt_dirty(self, attempt: Attempt) -> None:
        """Have an attempt written whose job has not changed."""
        self._rows[id(attempt)] = attempt

    def add_event(self, about: Job | Task, kind: str, text: str) -> None:
        job = about if isinstance(about, Job) else about.job
        event = Event(job=job, at=self.now, kind=kind, actor=str(self.actor), text=printable(text))
        if isinstance(about, Task):
            event.indices, event.attempt = str(about.indices) if job.array else "", about.attempt
        self._events.append(event)
        self.mark_dirty(job)

    def queue_mail(self, task: Task, *events: MailEvent) -> None:
        """Queue the mail that the job asked for about these events."""
        if MailEvent.ABORT in events:
            task.job.aborted_count += len(task.indices)
        if not task.job.array or task.job.spec.mail_each_task:
            self._mail += mail.about_task(task, events, self.config.site)

    def queue_array_mail(self, job: Job) -> None:
        """An array that has no mail for each task has one as it begins and one as it ends."""
        if job.array and not job.spec.mail_each_task:
            self._mail += mail.about_array(job, self.config.site)

    def split(self, task: Task, indices: IndexSet | None) -> Task | None:
        """The row for those of a task's indices that are among `indices`, or for all if None."""
        rest = IndexSet() if indices is None else task.indices - indices
        if not rest:
            return task
        if not (part := task.indices - rest):
            return None
        copied = ("state", "holds", "blocked", "cause", "message", "ended_at", "freed_at")
        new = Task(job=task.job, **{name: getattr(task, name) for name in copied})
        new.indices, new.first_index = part, part.first
        task.indices, task.first_index = rest, rest.first
        if not task.is_finished:
            task.job.live_tasks.append(new)
        self.mark_dirty(task.job, task, new)
        return new

    def transition(self, task: Task, state: State, cause: str = "", message: str = "") -> None:
        states.check_transition(task.state, state)
        job, size = task.job, len(task.indices)
        if task.is_finished:
            setattr(job, f"{task.state}_count", getattr(job, f"{task.state}_count") - size)
            job.live_tasks.append(task)
        if state == State.QUEUED and task.state in states.WAITING:
            task.freed_at = self.now
        task.state, task.cause, task.message, task.ended_at = state, cause, printable(message), None
        if state in FINISHED:
            setattr(job, f"{state}_count", getattr(job, f"{state}_count") + size)
            job.live_tasks[:] = [other for other in job.live_tasks if other is not task]
            task.ended_at = ended_at = (task.attempt and task.attempt.ended_at) or self.now
            self._last_ends[job.id] = max(ended_at, self._last_ends.get(job.id, ended_at))
            if state != State.COMPLETED and not job.array:
                job.reason = task.message
        self.moved.append(task)
        self.mark_dirty(job, task)

    def set_waiting_state(self, task: Task) -> None:
        """Put a task into the waiting state that fits it now."""
        if task.holds or task.job.owner_id in self.config.disabled:
            state = State.HELD
        elif task.blocked:
            state = State.BLOCKED
        else:
            early = task.job.not_before and task.job.not_before > self.now
            state = State.DEFERRED if early else State.QUEUED
        keeps_cause = task.blocked and task.state in states.WAITING
        if state != task.state:
            self.transition(task, state, *((task.cause, task.message) if keeps_cause else ()))
        self.mark_dirty(task.job, task)

    def save(self) -> None:
        for job in self.jobs.values():
            self._sum_up(job)
        ledger.add_to_jobs(self.ended)
        write(self.jobs.values())
        for model in (Payload, Task, Attempt, Dependency):
            write(row for row in self._rows.values() if isinstance(row, model))
        write(self._events)
        usage_samples.store(self.samples)
        ledger.charge(self.ended)
        mail.post(self._mail)
        if self.scheduler_state.next_number != self._first_number:
            prepared_queries.run(
                f"UPDATE {SchedulerState._meta.db_table}"
                " SET next_number = %s, submitted_tasks = %s",
                [self.scheduler_state.next_number, self.scheduler_state.submitted_tasks],
            )

    def only(self, job: Job) -> "JobChangeSet":
        """A copy with just that job's changes."""
        part = copy.copy(self)
        part.jobs = {job.id: job}
        part.ended = [attempt for attempt in self.ended if attempt.job is job]
        part._rows = {key: row for key, row in self._rows.items() if row.job_id == job.id}
        part._events = [event for event in self._events if event.job_id == job.id]
        part._mail = [letter for letter in self._mail if letter.job_id == job.id]
        part.samples = []
        return part

    def _sum_up(self, job: Job) -> None:
        if not startable_tasks(job):
            job.age_seconds, job.ageing_since = job.age(self.now), None
        elif not job.ageing_since:
            job.ageing_since = self.now
        if job.live_tasks:
            job.state = states.job_state({task.state for task in job.live_tasks})
            job.ended_at, job.reason = None, job_reason(job)
            return
        job.state = states.job_state([s for s in FINISHED if getattr(job, f"{s}_count")])
        job.wait_code = job.wait_reason = ""
        if job.array or job.state == "completed":
            job.reason = job_reason(job)
        if job.ended_at is None:
            job.ended_at = self._last_ends.get(job.id, self.now)
            self.queue_array_mail(job)
