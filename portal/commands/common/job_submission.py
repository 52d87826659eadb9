"""What qsub and sbatch share: submitting a job, a dry run, and waiting for the job."""

from typing import Literal

from django.utils import timezone

from portal.commands.common.call import Call
from scheduling.core.errors import RequestError
from scheduling.core.jobspec import Submission
from scheduling.core.states import State
from scheduling.lifecycle import loading
from scheduling.lifecycle.action_runner import check_owner
from scheduling.lifecycle.admission import Admitted, admit
from scheduling.lifecycle.submit import submit, submitted_already
from scheduling.models import Job, Task
from scheduling.reports import dry_run

MIN_POLL_SECONDS = 0.03


def predict_start(call: Call, submission: Submission) -> tuple[Admitted, dry_run.DryRun]:
    """Check the submission and estimate its start, without creating a job."""
    admitted = admit(submission, call.user, call.config, purpose="preview")
    call.warn(*submission.warnings)
    call.check_servers(*submission.servers)
    return admitted, dry_run.estimate_start(submission, admitted, call.user, call.config)


def submit_job(call: Call, submission: Submission) -> Job:
    try:
        admitted = admit(submission, call.user, call.config)
    except RequestError:
        if earlier := submitted_already(call.user, call.key):
            return earlier[0]
        raise
    actor = call.actor
    [job] = submit([(submission, admitted)], call.user, actor.host, call.key, actor.attempt_id)
    call.warn(*submission.warnings)
    call.check_servers(*submission.servers)
    return job


def start_waiting(call: Call, job: Job, until: Literal["start", "end"]) -> None:
    """End this call. The client calls again with `call.resume` set, for `poll_job`."""
    call.call_again(f"{call.system} {job.id} {until}", MIN_POLL_SECONDS)


def poll_seconds(waited_seconds: float, max_seconds: float) -> float:
    """Return the pause before the next poll, which grows with the time waited so far."""
    return min(MIN_POLL_SECONDS + waited_seconds / 20, max_seconds)


def poll_job(call: Call) -> tuple[Job, list[Task]]:
    """Return the awaited job and its tasks if the wait is over, or else have the client poll.

    The wait is also over if a task is in the error state, which it cannot leave by itself.
    """
    call.system, job_id, until = call.resume.split()
    jobs = Job.objects.filter(id=int(job_id))
    job = jobs.get()
    check_owner(job, call.user)  # The id comes from the client, and so cannot be trusted.
    stuck = job.state == "held" and job.tasks.filter(ended_at=None, state=State.ERROR).exists()
    if not (job.ended_at or stuck or (until == "start" and job.started_at)):
        waited = (timezone.now() - job.submitted_at).total_seconds()
        call.call_again(call.resume, poll_seconds(waited, 5))
    return job, loading.tasks_of({job.id: job}, jobs)
