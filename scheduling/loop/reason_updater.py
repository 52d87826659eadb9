"""Giving the waiting jobs their reasons and estimates, between passes and a slice at a time.

A forecast is of the moment at which it began. What has changed since then is in the next one.
"""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from scheduling.core.wait_reasons import Reason, WaitReason
from scheduling.loop.dispatcher import Dispatcher
from scheduling.models import ForecastCache, Job
from scheduling.planner.forecast import Forecast, forecast_in_steps

log = logging.getLogger(__name__)
QUIET_SECONDS = 300  # Between two errors in the log.
DELAY_SECONDS = 0.03  # Starts come first.
AGE_SECONDS = 30
SLICE_SECONDS = 0.003
REST = 20  # From one forecast to the next, in times the first one's work.
JOBS_A_WRITE = 200


class PendingReasonUpdater:
    def __init__(self, scheduler_state: Callable[[], AbstractContextManager[object]]) -> None:
        self._lock = scheduler_state
        self._due = math.inf  # In monotonic time, as is the next.
        self._rested_at = 0.0
        self._starter: Dispatcher | None = None
        self._steps: Iterator[None] | None = None
        self._began = self._worked = self._quiet_until = 0.0
        self._published: object = None

    def work(self, dispatcher: Dispatcher) -> float:
        """Do a slice if one is due. Returns the seconds until the next is."""
        now = time.monotonic()
        if dispatcher is not self._starter:  # The settings have changed.
            self._starter, self._rested_at = dispatcher, 0
        if dispatcher.has_news:
            dispatcher.has_news = False
            self._due = min(self._due, now + DELAY_SECONDS)
        if not self._steps:
            if (wait := max(self._due, self._rested_at) - now) > 0:
                return wait
            self._steps, self._began, self._worked = self._forecast(dispatcher), now, 0
            self._due = now + AGE_SECONDS if dispatcher.backlog.by_job else math.inf
        try:
            for _ in self._steps:
                if time.monotonic() - now >= SLICE_SECONDS:
                    break
            else:
                self._steps = None
        except Exception as error:  # A lost database or leadership ends the next pass too.
            self._steps = None
            self._complain(error)
        self._worked += time.monotonic() - now
        self._rested_at = self._began + min(REST * self._worked, AGE_SECONDS + 2 * self._worked)
        return 0

    def _complain(self, error: Exception) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + QUIET_SECONDS
            log.error("some reasons or estimates could not be worked out", exc_info=error)

    def _forecast(self, dispatcher: Dispatcher) -> Iterator[None]:
        """One forecast and its writing, which may be left off at any step."""
        backlog, jobs = dispatcher.backlog, dispatcher.active_jobs.jobs
        found = yield from forecast_in_steps(
            dispatcher.snapshot().frozen(), backlog, int(time.time())
        )
        for error in found.errors[:1]:
            self._complain(error)
        outlook = _outlook(found)
        outlook["factors"] = [[*owner, factor] for owner, factor in backlog.factors.items()]
        stale: dict[int, Reason] = {}
        unchecked = dispatcher.node_manager.unchecked(dispatcher.config)
        for job_class, reason in found.reasons.items():
            if reason.code == WaitReason.NODES_UNAVAILABLE and any(
                c.ids & unchecked for c in job_class.resolved.candidates
            ):
                reason = Reason(reason.code, "Waiting for nodes to pass their health check")
            for pending in (
                list(class_queue.pending_jobs)
                if (class_queue := backlog.class_queues.get(job_class))
                else ()
            ):
                job = jobs.get(pending.job)
                if job and (job.wait_code, job.wait_reason) != (reason.code, reason.text):
                    stale[job.id] = reason
                    if len(stale) == JOBS_A_WRITE:
                        self._write(dispatcher, outlook, stale)
                        stale = {}
                yield
        if stale or outlook != self._published:
            self._write(dispatcher, outlook, stale)

    def _write(
        self, dispatcher: Dispatcher, outlook: dict[str, object], reasons: dict[int, Reason]
    ) -> None:
        alike = defaultdict(list)
        for job_id in reasons.keys() & dispatcher.backlog.by_job.keys():
            if job := dispatcher.active_jobs.jobs.get(job_id):
                job.wait_code, job.wait_reason = reasons[job_id].code, reasons[job_id].text
                alike[reasons[job_id]].append(job_id)
        with self._lock():
            if outlook != self._published:
                ForecastCache.objects.update(**outlook)
            for reason, ids in alike.items():  # One may have been cancelled since the last pass.
                waiting = Job.objects.filter(id__in=ids, ended_at=None)
                waiting.update(wait_code=reason.code, wait_reason=reason.text)
        self._published = outlook


def _outlook(found: Forecast) -> dict[str, object]:
    protected = [
        {"job": start.job, "at": start.at, "seconds": start.seconds}
        | {
            "cores": {
                assignment.host.name: assignment.amounts[0] for assignment in start.assignments
            }
        }
        for start in found.backfill_reservations
    ]
    return {"planned_starts": found.planned_starts, "curve": found.curve, "protected": protected}
