"""The part of a pass that asks the planner, and does as it says."""

import math
import time
from collections.abc import Iterable

from scheduling import picture
from scheduling.lifecycle import attempts, moving, preempting
from scheduling.lifecycle.batch import Batch
from scheduling.lifecycle.reasons import startable
from scheduling.loop import orders
from scheduling.loop.books import Books
from scheduling.loop.fleet import Fleet
from scheduling.loop.live import Live
from scheduling.models import Attempt, Job, Outlook
from scheduling.planner.backlog import Backlog, Kind, Waiter
from scheduling.planner.forecast import forecast
from scheduling.planner.limits import Reason
from scheduling.planner.plan import plan
from scheduling.planner.search import Snapshot
from scheduling.site_view import SiteView

FORECAST_DELAY_SECONDS = 0.03  # Starts come first; explanations follow in a pass of their own.
FORECAST_AGE_SECONDS = 30


class Starter:
    def __init__(self, live: Live, fleet: Fleet, books: Books, view: SiteView) -> None:
        self.live, self.fleet, self.books, self.view = live, fleet, books, view
        self.backlog = Backlog(view.cluster)
        self.look_again_at = math.inf  # In Unix time, as is the next.
        self.forecast_at = time.time() + FORECAST_DELAY_SECONDS
        self._rested_at, self._has_news = 0.0, False
        self._reasons: dict[Kind, Reason] = {}
        self._newcomers: set[int] = set()
        self._published: object = None
        self.update(live.jobs.values())

    def update(self, jobs: Iterable[Job]) -> None:
        backlog = self.backlog
        for job in jobs:
            self._has_news = True
            if tasks := startable(job):
                detour = moving.way_of(attempts.next_in_line(job), self.view)  # One task's alone.
                kind = picture.kind_of(job, self.view, detour)
                backlog.put(kind, Waiter(self._since(job, kind), job.id, 1 if detour else tasks))
                self.books.owners.add(kind.owner)
                self._newcomers.add(job.id)
            else:
                backlog.remove(job.id)
                self._newcomers.discard(job.id)

    def expect_change(self) -> None:
        soon = max(time.time() + FORECAST_DELAY_SECONDS, self._rested_at)
        self.forecast_at = min(self.forecast_at, soon)

    def _since(self, job: Job, kind: Kind) -> float:
        """A positive priority of its own puts a job just ahead of its owner's lesser ones."""
        since = picture.waiting_since(job, self.view)
        if (priority := job.spec.priority) > 0:
            for other, (lane, waiter) in self.backlog.entries.items():
                if lane.kind.owner == kind.owner and self.live.jobs[other].spec.priority < priority:
                    since = min(since, waiter.since - 0.001)
        return since

    def _snapshot(self) -> Snapshot:
        available = self.fleet.available(self.view)
        return Snapshot(self.live.board, available, self.books.balances, self.books.members())

    def start_jobs(self, batch: Batch) -> list[Attempt]:
        self.update(batch.jobs.values())
        self.books.rank(
            self.backlog, [*self.live.attempts.values(), *batch.ended], self.view, batch.now
        )
        started: list[Attempt] = []
        self._enforce_preemptions(batch)
        while True:
            decided = plan(self._snapshot(), self.backlog, int(batch.now.timestamp()))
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

    def explain(self, batch: Batch) -> None:
        """Give the waiting jobs their reasons and estimates, in a small part of the loop's time."""
        if self._has_news and (self.backlog.entries or self._reasons):
            self.expect_change()
        self._has_news = False
        if (began := time.time()) < self.forecast_at:
            return
        found = forecast(self._snapshot(), self.backlog, int(batch.now.timestamp()))
        entries, stale = self.backlog.entries, dict[Reason, list[int]]()
        doubtful = self._newcomers & entries.keys()
        for kind, reason in found.reasons.items():
            if self._reasons.get(kind) != reason:
                doubtful.update(waiter.job for waiter in self.backlog.lanes[kind].waiters)
        self._reasons, self._newcomers = found.reasons, set()
        for job in (self.live.jobs[job_id] for job_id in doubtful):
            if (job.wait_code, job.wait_reason) != (
                reason := found.reasons[entries[job.id][0].kind]
            ):
                job.wait_code, job.wait_reason = reason
                stale.setdefault(reason, []).append(job.id)
        for reason, ids in stale.items():
            for first in range(0, len(ids), 5000):
                chosen = Job.objects.filter(id__in=ids[first : first + 5000])
                chosen.update(wait_code=reason.code, wait_reason=reason.text)
        factors = [[*owner, factor] for owner, factor in self.backlog.factors.items()]
        outlook = {"prospects": found.prospects, "curve": found.curve, "factors": factors}
        outlook["protected"] = [
            {"job": start.job, "at": start.at, "seconds": start.seconds}
            | {"cores": {grant.host.name: grant.amounts[0] for grant in start.grants}}
            for start in found.protected
        ]
        if outlook != self._published:
            Outlook.objects.update(**outlook)
            self._published = outlook
        self._rested_at = began + 20 * (time.time() - began)
        self.forecast_at = began + FORECAST_AGE_SECONDS if entries else math.inf
