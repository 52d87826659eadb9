"""Cancels the jobs that were to start at once or never, once the planner has passed them over.

A plan that is cut short may not have reached such a job, so it may wait for a few passes.
"""

from itertools import islice, takewhile

from scheduling.lifecycle import automatic_actions
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.loop.dependencies.tracker import DependencyTracker
from scheduling.loop.dispatcher import Dispatcher
from scheduling.models import Job

JOBS_PER_PASS = 200


class ImmediateJobs:
    """The immediate jobs that have yet to be started or cancelled."""

    def __init__(self, dispatcher: Dispatcher, dependency_tracker: DependencyTracker) -> None:
        self._dispatcher = dispatcher
        self._dependency_tracker = dependency_tracker
        # For each job, the number of the first plan that saw it. The earliest come first.
        self._first_plans: dict[int, int] = {}
        self.has_unfinished_work = False

    def add(self, job: Job) -> None:
        """Note a job that is new or has changed. Call it before planning."""
        if self._dependency_tracker.is_evaluated(job):
            self._first_plans.setdefault(job.id, self._dispatcher.next_plan_number)
        else:  # Its dependencies may be met. The tracker marks it as changed once it knows.
            self._first_plans.pop(job.id, None)

    def add_changed(self, changes: JobChangeSet) -> None:
        for job in changes.jobs.values():
            if job.shape.immediate:
                self.add(job)

    def cancel_unstarted(self, changes: JobChangeSet) -> bool:
        """Cancel jobs that have had their chance, and return whether there were any."""
        plans = self._first_plans
        decided = takewhile(lambda job_id: self._dispatcher.has_decided(plans[job_id]), plans)
        job_ids = list(islice(decided, JOBS_PER_PASS))
        self.has_unfinished_work = len(job_ids) == JOBS_PER_PASS
        has_cancelled = False
        for job_id in job_ids:
            del plans[job_id]
            if job := self._dispatcher.active_jobs.jobs.get(job_id):
                has_cancelled |= automatic_actions.cancel_if_immediate(changes, job)
        return has_cancelled
