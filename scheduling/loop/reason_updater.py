"""Computes and saves the waiting jobs' reasons and start estimates.

A forecast takes much longer than a pass, so it runs between passes, a short slice at a time. It
describes the moment at which it began, and later changes appear in the next forecast.
"""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from operator import attrgetter

from scheduling.core.wait_reasons import Reason, WaitReason
from scheduling.loop.dispatcher import Dispatcher
from scheduling.loop.health_checks import HealthChecker
from scheduling.models import ForecastCache, Job
from scheduling.planner.backlog import Backlog, JobClass
from scheduling.planner.cluster import CPU_DIM
from scheduling.planner.forecast import Forecast, forecast_in_steps

log = logging.getLogger(__name__)
DELAY_SECONDS = 0.03  # From a change to its forecast, so that starts come first.
REFRESH_SECONDS = 30  # While any job waits, the forecast is renewed this often.
SLICE_SECONDS = 0.003
INTERVAL_FACTOR = 20  # Forecasts begin at least this many times their own working time apart.
JOBS_PER_WRITE = 200
ERROR_LOG_SECONDS = 300  # The shortest time between two errors in the log.


class PendingReasonUpdater:
    """Runs one forecast after another, within a small share of the loop's time.

    `lock` takes the scheduler lock and checks the leadership. All times here are monotonic.
    """

    def __init__(
        self, lock: Callable[[], AbstractContextManager[object]], health_checker: HealthChecker
    ) -> None:
        self._lock = lock
        self._health_checker = health_checker
        self._due_at = math.inf  # When the next forecast is needed.
        self._allowed_at = 0.0  # When the next forecast may begin, given what the last one cost.
        self._steps: Iterator[None] | None = None  # The rest of the forecast in progress.
        self._started_at = 0.0
        self._seconds_worked = 0.0
        self._next_log_at = 0.0
        self._saved_fields: dict[str, object] | None = None  # What `ForecastCache` holds.

    def run_slice(self, dispatcher: Dispatcher) -> float:
        """Run a slice of a forecast if one is due, and return the seconds until the next is."""
        now = time.monotonic()
        if dispatcher.is_renewing_backlog:  # The pass that ends this is due at once.
            self._steps = None
            return math.inf
        if dispatcher.is_forecast_stale:
            dispatcher.is_forecast_stale = False
            self._due_at = min(self._due_at, now + DELAY_SECONDS)
        if not self._steps:
            seconds_to_wait = max(self._due_at, self._allowed_at) - now
            if seconds_to_wait > 0:
                return seconds_to_wait
            self._steps = self._forecast_and_save(dispatcher)
            self._started_at = now
            self._seconds_worked = 0
            self._due_at = now + REFRESH_SECONDS if dispatcher.backlog.by_job else math.inf
        try:
            for _ in self._steps:
                if time.monotonic() - now >= SLICE_SECONDS:
                    break
            else:
                self._steps = None
        except Exception as error:  # If the database or the leadership is lost, the next pass ends.
            self._steps = None
            self._log_error(error)
        self._seconds_worked += time.monotonic() - now
        # Slow forecasts get more than their share of the time, or reasons would grow too old.
        max_interval = REFRESH_SECONDS + 2 * self._seconds_worked
        interval = min(INTERVAL_FACTOR * self._seconds_worked, max_interval)
        self._allowed_at = self._started_at + interval
        return 0

    def _log_error(self, error: Exception) -> None:
        if time.monotonic() >= self._next_log_at:
            self._next_log_at = time.monotonic() + ERROR_LOG_SECONDS
            log.error("some reasons or estimates could not be worked out", exc_info=error)

    def _forecast_and_save(self, dispatcher: Dispatcher) -> Iterator[None]:
        """Make one forecast and save what has changed. A pass may run at each `yield`."""
        backlog = dispatcher.backlog
        snapshot = dispatcher.snapshot().frozen()
        forecast = yield from forecast_in_steps(snapshot, backlog, int(time.time()))
        if forecast.errors:
            self._log_error(forecast.errors[0])
        fields = _cache_fields(forecast, backlog)
        unchecked = self._health_checker.unchecked_nodes(dispatcher.config)
        new_reasons: dict[int, Reason] = {}
        for job_class, class_reason in forecast.reasons.items():
            class_queue = backlog.class_queues.get(job_class)
            if not class_queue:
                continue
            reason = _mention_health_check(class_reason, job_class, unchecked)
            job_ids: Iterable[int] = map(attrgetter("job"), list(class_queue.pending_jobs))
            if size := len(job_class.components):
                job_ids = [leader + offset for leader in job_ids for offset in range(size)]
            for job_id in job_ids:
                job = dispatcher.active_jobs.jobs.get(job_id)
                if job and (job.wait_code, job.wait_reason) != (reason.code, reason.text):
                    new_reasons[job.id] = reason
                    if len(new_reasons) == JOBS_PER_WRITE:
                        self._save(dispatcher, fields, new_reasons)
                        new_reasons = {}
                yield
        if new_reasons or fields != self._saved_fields:
            self._save(dispatcher, fields, new_reasons)

    def _save(
        self, dispatcher: Dispatcher, fields: dict[str, object], reasons: dict[int, Reason]
    ) -> None:
        """Save the forecast if it has changed, and the reasons of the jobs that still wait."""
        job_ids_by_reason = defaultdict(list)
        for job_id, reason in reasons.items():
            job = dispatcher.active_jobs.jobs.get(job_id)
            if job and job.leader_id in dispatcher.backlog.by_job:
                job.wait_code = reason.code
                job.wait_reason = reason.text
                job_ids_by_reason[reason].append(job_id)
        with self._lock():
            if fields != self._saved_fields:
                ForecastCache.objects.update(**fields)
            for reason, job_ids in job_ids_by_reason.items():
                # A job may have been cancelled since the last pass.
                waiting = Job.objects.filter(id__in=job_ids, ended_at=None)
                waiting.update(wait_code=reason.code, wait_reason=reason.text)
        self._saved_fields = fields


def _mention_health_check(reason: Reason, job_class: JobClass, unchecked: frozenset[int]) -> Reason:
    """Reword "nodes unavailable" if some of the job's nodes only await their health check."""
    if unchecked and reason.code == WaitReason.NODES_UNAVAILABLE:
        if any(candidate.ids & unchecked for candidate in job_class.resolved.candidates):
            return Reason(reason.code, "Waiting for nodes to pass their health check")
    return reason


def _cache_fields(forecast: Forecast, backlog: Backlog) -> dict[str, object]:
    """Return the values of the `ForecastCache` row, from which other processes read estimates."""
    backfill_reservations = []
    for start in forecast.backfill_reservations:
        cores = {each.host.name: each.amounts[CPU_DIM] for each in start.assignments}
        backfill_reservations.append(
            {"job": start.job, "at": start.at, "seconds": start.seconds, "cores": cores}
        )
    return {
        "planned_starts": forecast.planned_starts,
        "curve": forecast.curve,
        "protected": backfill_reservations,
        "factors": [[*owner, factor] for owner, factor in backlog.factors.items()],
    }
