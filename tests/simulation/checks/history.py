"""A finished job shows the runs that ended its tasks, each with the request that it began with."""

from collections import defaultdict

from scheduling.lifecycle import loading
from scheduling.models import Attempt, Job
from tests.simulation.records import Violation


class HistoryChecks:
    def __init__(self):
        self._final_attempts = defaultdict(dict)  # By job and task: the attempt that ended it.
        self._cores_asked = {}  # By attempt: the job's cores when it was dispatched.
        self._eventful_ids = set()  # The jobs that have been requeued or resized after a start.
        self._first_cores = {}  # By job.

    def check(self, snapshot):
        for attempt in snapshot.new_attempts:
            cores = self._cores_asked[attempt.id] = snapshot.jobs[attempt.job_id].ncpus
            self._first_cores.setdefault(attempt.job_id, cores)
        ended = {each.task_id: each for each in snapshot.changed_attempts if not each.is_live}
        for task in snapshot.changed_tasks:
            final_attempts = self._final_attempts[task.job_id]
            if task.is_live:
                if final_attempts.pop(task.id, None) or task.id in ended:
                    self._eventful_ids.add(task.job_id)
            elif task.id in ended and _has_ended_task(ended[task.id], task):
                final_attempts[task.id] = ended[task.id]
        for job in snapshot.changed_jobs.values():
            if self._first_cores.get(job.id, job.ncpus) != job.ncpus:
                self._eventful_ids.add(job.id)
            statuses = map(_exit_status, self._final_attempts[job.id].values())
            highest = max((status for status in statuses if status is not None), default=None)
            if job.exit_status != highest:
                raise Violation(f"{job} should have the exit status {highest}")

    def audit(self):
        """Check what listings show of the jobs whose history is not plain."""
        jobs = Job.objects.filter(id__in=self._eventful_ids)
        for task in loading.tasks_of({job.id: job for job in jobs}, jobs):
            expected = self._final_attempts[task.job_id].get(task.pk)
            if expected and task.attempt and task.attempt.pk == expected.id:
                continue
            if expected or (task.attempt and task.attempt.cause != "cancelled"):
                raise Violation(f"{task} was ended by {expected}, and shows {task.attempt}")
        for attempt in Attempt.objects.filter(job__in=jobs).select_related("job"):
            if attempt.request.ncpus != self._cores_asked[attempt.pk]:
                cores = self._cores_asked[attempt.pk]
                raise Violation(f"{attempt} asked for {cores} cores, not {attempt.request.ncpus}")


def _has_ended_task(attempt, task):
    """One pass may requeue a task and then cancel it, as when its reservation is over."""
    return task.state != "cancelled" or attempt.stop_cause == "cancelled"


def _exit_status(attempt):
    return 128 + attempt.signal if attempt.signal else attempt.exit_code
