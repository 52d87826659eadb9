"""Carries out the scheduler's automatic changes to jobs, a bounded number in each pass.

A start time may come for 100,000 jobs at once, or their owner be disabled, or their reservation
end. lifecycle/automatic_actions.py has the changes themselves.
"""

from scheduling.config.cluster_config import ClusterConfig
from scheduling.lifecycle import automatic_actions
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.loop.active_jobs import ActiveJobs
from scheduling.loop.fair_queue import FairQueue
from scheduling.loop.node_manager import NodeManager
from scheduling.models import Job
from scheduling.planner.errors import handling

ROWS_PER_PASS = 300
TIMERS_PER_PASS = 10_000


class DueActions:
    """The jobs that are due for an automatic change."""

    def __init__(
        self, active_jobs: ActiveJobs, node_manager: NodeManager, config: ClusterConfig
    ) -> None:
        self.active_jobs = active_jobs
        self.node_manager = node_manager
        self._due = FairQueue()
        self._disabled_users = config.disabled  # The users whose jobs have been held, or are due.
        self._has_cancelled_some = self._has_due_timers = False

    @property
    def has_unfinished_work(self) -> bool:
        return bool(self._due) or self._has_cancelled_some or self._has_due_timers

    def update_waiting_tasks(self, changes: JobChangeSet) -> None:
        """Hold, release or queue the tasks whose owners or start times call for it."""
        for due_job in self.active_jobs.pop_due_jobs(changes.now, TIMERS_PER_PASS):
            self._due.add(due_job.owner_id, due_job.id)
        self._has_due_timers = self.active_jobs.has_due_timer(changes.now)
        rows_left = ROWS_PER_PASS
        while self._due and rows_left > 0:
            if job := self.active_jobs.jobs.get(self._due.pop()):
                with handling(job.id):
                    rows = automatic_actions.update_waiting_tasks(changes, job, rows_left)
                if rows == rows_left:
                    self._due.add(job.owner_id, job.id)
                rows_left -= max(rows, 1)

    def add(self, owner_id: int, job_id: int) -> None:
        """Have `update_waiting_tasks` look at a job."""
        self._due.add(owner_id, job_id)

    def add_jobs_of_disabled_users(self, config: ClusterConfig) -> list[Job]:
        """Add and return the jobs of the users who were disabled or enabled since the last pass."""
        if self._disabled_users is config.disabled:
            return []
        changed_users = self._disabled_users ^ config.disabled
        self._disabled_users = config.disabled
        if not changed_users:
            return []
        jobs = [job for job in self.active_jobs.jobs.values() if job.owner_id in changed_users]
        for job in jobs:
            self._due.add(job.owner_id, job.id)
        return jobs

    def cancel_jobs_of_ended_reservations(self, changes: JobChangeSet) -> None:
        rows_left = ROWS_PER_PASS
        for reservation, job_ids in self.active_jobs.by_reservation.items():
            if not automatic_actions.has_reservation_ended(changes, reservation):
                continue
            for job_id in job_ids:
                if not rows_left:
                    break
                job = self.active_jobs.jobs[job_id]
                with handling(job_id):
                    tasks = automatic_actions.cancel_for_ended_reservation(
                        changes, job, self.active_jobs.resource_map, rows_left
                    )
                rows_left -= len(tasks)
                for task in tasks:
                    if task.attempt:
                        self.node_manager.send_desired_state(task.attempt)
        self._has_cancelled_some = not rows_left
