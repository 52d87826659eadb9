"""The part of a pass that asks the planner, and does as it says."""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from itertools import chain, takewhile

from scheduling import picture
from scheduling.lifecycle import attempts, moving, preempting
from scheduling.lifecycle.batch import Batch
from scheduling.lifecycle.reasons import startable
from scheduling.loop import explainer, orders
from scheduling.loop.books import Books
from scheduling.loop.fleet import Fleet
from scheduling.loop.live import Live
from scheduling.models import Attempt, Job
from scheduling.planner.backlog import Backlog, Kind, Waiter
from scheduling.planner.plan import plan
from scheduling.planner.search import Snapshot
from scheduling.site_view import SiteView

FORECAST_DELAY_SECONDS, FORECAST_AGE_SECONDS = explainer.DELAY_SECONDS, explainer.AGE_SECONDS


class Starter:
    def __init__(self, live: Live, fleet: Fleet, books: Books, view: SiteView) -> None:
        self.live, self.fleet, self.books, self.view = live, fleet, books, view
        self.backlog = Backlog(view.cluster)
        self.look_again_at = math.inf  # In Unix time.
        self.has_news = True  # For the explainer.
        self.update(live.jobs.values())

    def update(self, jobs: Iterable[Job]) -> None:
        backlog = self.backlog
        for job in jobs:
            self.has_news |= bool(backlog.entries)
            if tasks := startable(job):
                detour = moving.way_of(attempts.next_in_line(job), self.view)  # One task's alone.
                kind = picture.kind_of(job, self.view, detour)
                backlog.put(kind, Waiter(self._since(job, kind), job.id, 1 if detour else tasks))
                self.books.owners.add(kind.owner)
                self.has_news = True
            else:
                backlog.remove(job.id)

    def expect_change(self) -> None:
        self.has_news = True

    def explain(self, batch: Batch) -> None:
        """All reasons and estimates at once, in the batch's turn. The leader does it in slices."""
        for _ in explainer.Explainer(nullcontext).steps(self):
            pass

    def _since(self, job: Job, kind: Kind) -> float:
        """A positive priority of its own puts a job just ahead of its owner's lesser ones."""
        since = picture.waiting_since(job, self.view)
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
        self.update(batch.jobs.values())
        uncharged = chain(self.live.attempts.values(), batch.ended)
        self.books.rank(self.backlog, uncharged, self.view, batch.now)
        started: list[Attempt] = []
        self._enforce_preemptions(batch)
        while True:
            decided = plan(self.snapshot(), self.backlog, int(batch.now.timestamp()))
            self.look_again_at = decided.look_again_at or math.inf
            for key in decided.resumes:
                preempting.resume(batch, attempt := self.live.by_key[key])
                self._tell_node(attempt, batch)
            for start in decided.starts:
                if start.kind.need.demand.avoided:  # The job's other tasks were not looked at.
                    self.look_again_at = 0
                hosts = (grant.host.id for grant in start.grants)
                boots = {host: self.fleet.contacts[host].incarnation for host in hosts}
                started.append(attempts.dispatch(batch, self.live.jobs[start.job], start, boots))
                self.live.book(started[-1], batch.now)
            self.update(self.live.jobs[job] for job in {start.job for start in decided.starts})
            for preemption in decided.preemptions:
                preempting.give_notice(
                    batch, attempt := self.live.by_key[preemption.run.key], preemption
                )
                self.live.book(attempt, batch.now)
            if not self._enforce_preemptions(batch):  # A suspension frees its cores at once.
                return started

    def _enforce_preemptions(self, batch: Batch) -> bool:
        due = [
            a for a in self.live.on_notice.values() if a.preempt_at and a.preempt_at <= batch.now
        ]
        for attempt in due:
            preempting.enforce(batch, attempt)
            self._tell_node(attempt, batch)
        return bool(due)

    def _tell_node(self, attempt: Attempt, batch: Batch) -> None:
        self.live.book(attempt, batch.now)
        if attempt.pk:  # One that is not yet saved is told with its start.
            self.fleet.tell(attempt, *orders.standing(attempt))
