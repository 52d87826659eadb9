"""The step of a pass that keeps components in step, by the rules of lifecycle/hetjobs.py."""

from scheduling.lifecycle import hetjobs, loading
from scheduling.lifecycle.change_set import JobChangeSet
from scheduling.loop.active_jobs import ActiveJobs
from scheduling.models import Attempt, Job, Task
from scheduling.planner.errors import handling


class HeterogeneousJobs:
    """Finds the heterogeneous jobs of which a component has changed."""

    def __init__(self, active_jobs: ActiveJobs) -> None:
        self._active_jobs = active_jobs
        self._loaded: dict[int, range] = {}  # The ids of their components, by the first.

    def note_loaded(self, job: Job) -> None:
        """Note a component that another process has changed, or that a new leader has read."""
        self._loaded[job.leader_id] = job.component_ids

    def keep_in_step(self, changes: JobChangeSet) -> list[Attempt]:
        """Pass each change on to the other components, and return the attempts that changed."""
        due, self._loaded = self._loaded, {}
        due.update((j.leader_id, j.component_ids) for j in changes.jobs.values() if j.het_size)
        if not due:
            return []
        ended = {task.job_id: task for task in changes.transitioned if task.is_finished}
        changed = []
        for ids in due.values():
            jobs = filter(None, map(self._active_jobs.jobs.get, ids))
            if tasks := [task for job in jobs for task in job.live_tasks]:
                others = [ended[job_id] for job_id in ids if job_id in ended]
                known = {task.job_id for task in (*tasks, *others)}
                others += _stored_tasks([job_id for job_id in ids if job_id not in known])
                with handling(tasks[0].job_id):
                    changed += hetjobs.keep_in_step(changes, tasks, others)
        return changed


def _stored_tasks(job_ids: list[int]) -> list[Task]:
    """Read the components that have finished, have been set aside, or are yet to be loaded."""
    if not job_ids:
        return []
    jobs = Job.objects.filter(id__in=job_ids)
    return loading.tasks_of({job.id: job for job in jobs}, jobs)
