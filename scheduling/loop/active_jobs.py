"""The unfinished jobs, in memory, and what their attempts use."""

import heapq
import math
from collections.abc import Hashable, Iterator
from datetime import UTC, datetime
from operator import attrgetter

from django.db.models import QuerySet

from scheduling import planner_input
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.states import State
from scheduling.db.prepared_queries import prepared
from scheduling.models import Attempt, Job, Payload
from scheduling.planner.resource_map import ResourceMap


@prepared
def _payloads(job_ids: list[int]) -> QuerySet[Payload]:
    return Payload.objects.filter(job__in=job_ids)


class ActiveJobs:
    def __init__(self, config: ClusterConfig) -> None:
        self.config, self.resource_map = config, ResourceMap(config.cluster)
        self.jobs: dict[int, Job] = {}
        self.attempts: dict[int, Attempt] = {}  # The open ones that have been saved.
        self.by_key: dict[Hashable, Attempt] = {}  # All open ones, as the board knows them.
        self.on_notice: dict[Hashable, Attempt] = {}  # Those that are to be preempted.
        self.harvesting: dict[Hashable, Attempt] = {}  # Those that may be on workstations.
        self.in_reservations: set[int] = set()
        self._payloads: dict[int, Payload] = {}
        self._start_times: list[tuple[datetime, int]] = []
        self._timed: set[tuple[datetime, int]] = set()

    def follow(self, config: ClusterConfig, now: datetime) -> None:
        self.config, self.resource_map = (
            config,
            planner_input.to_resource_map([*self.by_key.values()], config, now),
        )

    def replace(self, job: Job, now: datetime) -> list[Attempt]:
        """Take a job as just read. Returns the attempts that someone else has ended."""
        old = self.jobs.get(job.id)
        before = [task.attempt for task in old.live_tasks if task.attempt] if old else []
        for attempt in before:
            self.close(attempt)
        self.jobs[job.id] = job
        self.in_reservations.discard(job.id)
        if job.shape.reservation:
            self.in_reservations.add(job.id)
        for task in job.live_tasks:
            if task.attempt:
                self.book(task.attempt, now)
                self.attempts[task.attempt.pk] = task.attempt
        return [attempt for attempt in before if attempt.pk not in self.attempts]

    def forget(self, job_id: int) -> None:
        del self.jobs[job_id]
        self.in_reservations.discard(job_id)
        self.forget_payload(job_id)

    def forget_payload(self, job_id: int) -> None:
        self._payloads.pop(job_id, None)

    def book(self, attempt: Attempt, now: datetime) -> None:
        """Put an open attempt on the board, as it is now."""
        self.resource_map.put(run := planner_input.to_running_job(attempt, self.config, now))
        self.by_key[run.key] = attempt
        if attempt.job.spec.harvest:
            self.harvesting[run.key] = attempt
        self.on_notice.pop(run.key, None)
        if attempt.preempt_at and not (attempt.preempted or attempt.stop_cause):
            self.on_notice[run.key] = attempt

    def close(self, attempt: Attempt) -> None:
        del self.attempts[attempt.pk], self.by_key[key := planner_input.run_key(attempt)]
        self.on_notice.pop(key, None)
        self.harvesting.pop(key, None)
        self.resource_map.remove(key)

    def on_node(self, node_id: int) -> list[Attempt]:
        """Those that have been saved, the oldest first."""
        found = (self.by_key[key] for key in self.resource_map.on_host.get(node_id, ()))
        return sorted((attempt for attempt in found if attempt.pk), key=attrgetter("pk"))

    def payloads(self, job_ids: set[int]) -> dict[int, Payload]:
        """An array's is kept for its later tasks."""
        found = {job_id: self._payloads[job_id] for job_id in job_ids & self._payloads.keys()}
        found |= {payload.pk: payload for payload in _payloads([*job_ids - found.keys()])}
        self._payloads |= {job_id: found[job_id] for job_id in job_ids if self.jobs[job_id].array}
        return found

    def note_start_time(self, job: Job) -> None:
        """And the times at which detours lapse."""
        moments = [
            datetime.fromtimestamp(task.migration_constraint["until"] + 1, UTC)
            for task in job.live_tasks
            if task.migration_constraint and "until" in task.migration_constraint
        ]
        if job.not_before and any(task.state == State.DEFERRED for task in job.live_tasks):
            moments.append(job.not_before)
        for entry in {(moment, job.id) for moment in moments} - self._timed:
            self._timed.add(entry)
            heapq.heappush(self._start_times, entry)

    @property
    def next_deadline(self) -> float:
        """In Unix time."""
        moments = [attempt.preempt_at for attempt in self.on_notice.values()]
        moments += [moment for moment, _ in self._start_times[:1]]
        return min((moment.timestamp() for moment in moments if moment), default=math.inf)

    def due(self, now: datetime) -> Iterator[Job]:
        while self._start_times and self._start_times[0][0] <= now:
            self._timed.remove(entry := heapq.heappop(self._start_times))
            if job := self.jobs.get(entry[1]):
                yield job
