"""The part of a pass that asks the planner, and does as it says."""

import math
from collections.abc import Iterable
from datetime import datetime
from itertools import chain, takewhile

from django.utils import timezone

from scheduling import planner_input
from scheduling.config.cluster_config import SiteView
from scheduling.execution import launch_requests
from scheduling.lifecycle import attempts, migration, preemption
from scheduling.lifecycle.change_set import Batch
from scheduling.lifecycle.task_reasons import startable
from scheduling.loop import job_errors
from scheduling.loop.accounting_cache import Books
from scheduling.loop.active_jobs import Live
from scheduling.loop.node_manager import Fleet
from scheduling.models import Attempt, Job
from scheduling.planner.backlog import Backlog, Kind, Waiter
from scheduling.planner.errors import JobError, handling
from scheduling.planner.plan import Plan, plan
from scheduling.planner.search import Snapshot, Start


class Starter:
    def __init__(self, live: Live, fleet: Fleet, books: Books, view: SiteView) -> None:
        self.live, self.fleet, self.books, self.view = live, fleet, books, view
        self.backlog = Backlog(view.cluster)
        self.look_again_at = math.inf  # In Unix time.
        self.has_news = True  # For the explainer.
        self._errors: dict[int, JobError] = {}  # Of the jobs that are to be set aside.
        self.update(live.jobs.values(), timezone.now())

    def update(self, jobs: Iterable[Job], now: datetime) -> None:
        for job in jobs:
            try:
                with handling(job.id):
                    self._update(job, now)
            except JobError as error:
                if not job_errors.is_harmless(error):
                    raise
                self.backlog.remove(job.id)
                self._errors[job.id] = error

    def _update(self, job: Job, now: datetime) -> None:
        self.has_news |= bool(self.backlog.entries)
        if tasks := startable(job):
            detour = migration.way_of(attempts.next_in_line(job), self.view)  # One task's alone.
            kind = planner_input.kind_of(job, self.view, detour)
            if job.spec_error:
                raise job.spec_error
            waiter = Waiter(self._since(job, kind, now), job.id, 1 if detour else tasks)
            self.backlog.put(kind, waiter)
            self.books.owners.add(kind.owner)
            self.has_news = True
        else:
            self.backlog.remove(job.id)

    def expect_change(self) -> None:
        self.has_news = True

    def _since(self, job: Job, kind: Kind, now: datetime) -> float:
        """A positive priority of its own puts a job just ahead of its owner's lesser ones."""
        since = planner_input.waiting_since(job, self.view, now)
        if (priority := job.shape.priority) > 0:
            for lane in self.backlog.of_owner.get(kind.owner, ()):
                for waiter in takewhile(lambda other: other.since <= since, lane.waiters):  # noqa: B023
                    if self.live.jobs[waiter.job].shape.priority < priority:
                        since = waiter.since - 0.001
        return since

    def snapshot(self) -> Snapshot:
        available = self.fleet.available(self.view)
        return Snapshot(self.live.board, available, self.books.balances, self.books.members())

    def start_jobs(self, batch: Batch) -> list[Attempt]:
        self.update(batch.jobs.values(), batch.now)
        uncharged = chain(self.live.attempts.values(), batch.ended)
        self.books.rank(self.backlog, uncharged, self.view, batch.now)
        started: list[Attempt] = []
        self._enforce_preemptions(batch)
        while True:
            decided = self._plan(batch)
            self.look_again_at = decided.look_again_at or math.inf
            for key in decided.resumes:
                with handling((attempt := self.live.by_key[key]).job_id, key):
                    preemption.resume(batch, attempt)
                    self._tell_node(attempt, batch)
            for start in decided.starts:
                with handling(start.job):
                    started += self._dispatch(batch, start)
            self.update((self.live.jobs[job] for job in {s.job for s in decided.starts}), batch.now)
            for victim in decided.preemptions:
                with handling(victim.run.job, victim.run.key):
                    attempt = self.live.by_key[victim.run.key]
                    preemption.give_notice(batch, attempt, victim)
                    self.live.book(attempt, batch.now)
            # A suspension frees its cores at once, as does a start that could not be made.
            if not (self._enforce_preemptions(batch) or self._errors):
                return started

    def _plan(self, batch: Batch) -> Plan:
        """Set aside the jobs that raise, and plan without them."""
        failed: set[Kind] = set()
        while True:
            for job_id, error in self._errors.items():
                if (job := self.live.jobs.get(job_id)) and any(not t.attempt for t in job.live):
                    job_errors.set_aside(batch, [job], error)
            self._errors.clear()
            try:
                return plan(self.snapshot(), self.backlog, int(batch.now.timestamp()))
            except JobError as error:
                if not job_errors.is_harmless(error):
                    raise
                lane, waiter = self.backlog.entries[error.job]
                # After a second of one kind, all of that kind go, since planning them is alike.
                ids = [each.job for each in (lane.waiters if lane.kind in failed else [waiter])]
                failed.add(lane.kind)
                job_errors.set_aside(batch, [self.live.jobs[job_id] for job_id in ids], error)
                for job_id in ids:
                    self.backlog.remove(job_id)

    def _dispatch(self, batch: Batch, start: Start) -> list[Attempt]:
        job = self.live.jobs[start.job]
        if job.spec and job.spec_error:  # Only its shape had been read. `update` sets it aside.
            return []
        if start.kind.need.demand.avoided:  # The job's other tasks were not looked at.
            self.look_again_at = 0
        hosts = (grant.host.id for grant in start.grants)
        boots = {host: self.fleet.contacts[host].incarnation for host in hosts}
        self.live.book(attempt := attempts.dispatch(batch, job, start, boots), batch.now)
        return [attempt]

    def _enforce_preemptions(self, batch: Batch) -> bool:
        due = [
            a for a in self.live.on_notice.values() if a.preempt_at and a.preempt_at <= batch.now
        ]
        for attempt in due:
            with handling(attempt.job_id, planner_input.key_of(attempt)):
                preemption.enforce(batch, attempt)
                self._tell_node(attempt, batch)
        return bool(due)

    def _tell_node(self, attempt: Attempt, batch: Batch) -> None:
        self.live.book(attempt, batch.now)
        if attempt.pk:  # One that is not yet saved is told with its start.
            self.fleet.tell(attempt, *launch_requests.standing(attempt))
