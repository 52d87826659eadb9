"""The loop's in-memory copy of the unfinished jobs, and of the resources that they hold."""

import heapq
import math
from collections.abc import Hashable, Iterator
from datetime import UTC, datetime
from operator import attrgetter
from typing import NamedTuple

from scheduling import planner_input
from scheduling.config.cluster_config import ClusterConfig
from scheduling.config.settings_log import Changes, Part
from scheduling.core.states import State
from scheduling.lifecycle import live_tasks
from scheduling.models import Attempt, Job, Task
from scheduling.planner.resource_map import ResourceMap


class _Timer(NamedTuple):
    """A time at which a job needs a pass."""

    at: datetime
    job_id: int


class ActiveJobs:
    """The unfinished jobs and their open attempts, with the indexes that a pass needs.

    An attempt has no id until the pass that starts it is saved. So most indexes, like the resource
    map, use its run key (`planner_input.run_key`).
    """

    def __init__(self, config: ClusterConfig) -> None:
        self.config = config
        self.resource_map = ResourceMap(config.cluster)
        self.jobs: dict[int, Job] = {}
        self.attempts: dict[int, Attempt] = {}  # The open attempts that have been saved, by id.
        self.by_run_key: dict[Hashable, Attempt] = {}  # All open attempts.
        self.awaiting_preemption: dict[Hashable, Attempt] = {}  # Attempts in their grace time.
        self.harvesting: dict[Hashable, Attempt] = {}  # Attempts that may be on workstations.
        # The ids of the jobs that name each advance reservation, as the keys of a dictionary.
        self.by_reservation: dict[str, dict[int, None]] = {}
        self._timer_heap: list[_Timer] = []
        self._timers: set[_Timer] = set()  # The same timers, so that none is set twice.

    def apply_config(self, config: ClusterConfig, changes: Changes, now: datetime) -> None:
        """Bring the resource map up to date with a new cluster config."""
        old, self.config = self.config, config
        if Part.EVERYTHING in changes:
            attempts = list(self.by_run_key.values())
            self.resource_map = planner_input.to_resource_map(attempts, config, now)
            return
        self.resource_map.set_cluster(config.cluster)
        for attempt in planner_input.described_otherwise(self.by_run_key.values(), old, config):
            self.put_attempt(attempt, now)

    # Jobs

    def replace(self, job: Job, now: datetime) -> list[Attempt]:
        """Store a newly loaded job, and return its attempts that another process has ended."""
        old_tasks = []
        if old_job := self.jobs.get(job.id):
            old_tasks = old_job.live_tasks
            self._remove_from_reservation(old_job)
            live_tasks.discard(old_job)
        self.jobs[job.id] = job
        self._add_to_reservation(job)
        return self._replace_attempts(old_tasks, job.live_tasks, now)

    def replace_rows(self, new_job: Job, tasks: list[Task], now: datetime) -> list[Attempt]:
        """Do what `replace` does, given only the job's own row and its changed task rows."""
        job = self.jobs[new_job.id]
        self._remove_from_reservation(job)
        job.copy_row_from(new_job)
        self._add_to_reservation(job)
        changed_ids = {task.id for task in tasks}
        old_tasks = [task for task in job.live_tasks if task.id in changed_ids]
        for task in old_tasks:
            live_tasks.remove(task)
        for task in tasks:
            task.job = job
            if task.attempt:
                task.attempt.job = job
        new_tasks = [task for task in tasks if not task.is_finished]
        for task in new_tasks:
            live_tasks.add(task)
        return self._replace_attempts(old_tasks, new_tasks, now)

    def _replace_attempts(
        self, old_tasks: list[Task], new_tasks: list[Task], now: datetime
    ) -> list[Attempt]:
        old_attempts = [task.attempt for task in old_tasks if task.attempt]
        for attempt in old_attempts:
            self.remove_attempt(attempt)
        for task in new_tasks:
            if task.attempt:
                self.put_attempt(task.attempt, now)
                self.attempts[task.attempt.pk] = task.attempt
        return [attempt for attempt in old_attempts if attempt.pk not in self.attempts]

    def forget(self, job_id: int) -> None:
        """Drop a job that has finished."""
        job = self.jobs.pop(job_id)
        self._remove_from_reservation(job)
        live_tasks.discard(job)

    def _add_to_reservation(self, job: Job) -> None:
        if number := job.shape.reservation:
            self.by_reservation.setdefault(number, {})[job.id] = None

    def _remove_from_reservation(self, job: Job) -> None:
        if job_ids := self.by_reservation.get(job.shape.reservation):
            job_ids.pop(job.id, None)
            if not job_ids:
                del self.by_reservation[job.shape.reservation]

    # Attempts

    def put_attempt(self, attempt: Attempt, now: datetime) -> None:
        """Add an open attempt to the resource map and the indexes, or update it after a change."""
        run = planner_input.to_running_job(attempt, self.config, now)
        self.resource_map.put(run)
        self.by_run_key[run.key] = attempt
        if attempt.job.spec.harvest:
            self.harvesting[run.key] = attempt
        self.awaiting_preemption.pop(run.key, None)
        if attempt.preempt_at and not (attempt.preempted or attempt.stop_cause):
            self.awaiting_preemption[run.key] = attempt

    def remove_attempt(self, attempt: Attempt) -> None:
        """Drop a saved attempt, and free its resources."""
        key = planner_input.run_key(attempt)
        del self.attempts[attempt.pk]
        del self.by_run_key[key]
        self.awaiting_preemption.pop(key, None)
        self.harvesting.pop(key, None)
        self.resource_map.remove(key)

    def component_attempts(self, job: Job) -> list[Attempt]:
        """Return the open attempts of the components of a heterogeneous job, in order."""
        attempts = (self.by_run_key.get((job_id, 0)) for job_id in job.component_ids)
        return list(filter(None, attempts))

    def attempts_on_node(self, node_id: int) -> list[Attempt]:
        """Return the saved attempts on a node, oldest first."""
        attempts = (self.by_run_key[key] for key in self.resource_map.on_host.get(node_id, ()))
        return sorted((attempt for attempt in attempts if attempt.pk), key=attrgetter("pk"))

    # Timers

    def set_timers(self, task: Task) -> None:
        """Set timers for a deferred task's start time, and for its migration constraint's end."""
        job = task.job
        times = []
        if task.migration_constraint and "until" in task.migration_constraint:
            times.append(datetime.fromtimestamp(task.migration_constraint["until"] + 1, UTC))
        if job.not_before and task.state == State.DEFERRED:
            times.append(job.not_before)
        for at in times:
            timer = _Timer(at, job.id)
            if timer not in self._timers:
                self._timers.add(timer)
                heapq.heappush(self._timer_heap, timer)

    @property
    def next_deadline(self) -> float:
        """The Unix time of the next timer or preemption, or infinity if there is neither."""
        times = [attempt.preempt_at for attempt in self.awaiting_preemption.values()]
        if self._timer_heap:
            times.append(self._timer_heap[0].at)
        return min((at.timestamp() for at in times if at), default=math.inf)

    def has_due_timer(self, now: datetime) -> bool:
        return bool(self._timer_heap) and self._timer_heap[0].at <= now

    def pop_due_jobs(self, now: datetime, max_timers: int) -> Iterator[Job]:
        """Remove some of the timers that are due, earliest first, and yield their jobs."""
        for _ in range(max_timers):
            if not self.has_due_timer(now):
                return
            timer = heapq.heappop(self._timer_heap)
            self._timers.remove(timer)
            if job := self.jobs.get(timer.job_id):
                yield job
