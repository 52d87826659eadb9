"""What qsub and sbatch share: admitting a job, and waiting for it."""

from django.utils import timezone

from portal.commands.common.call import Call
from scheduling.core.jobspec import Submission
from scheduling.core.states import State
from scheduling.lifecycle import loading
from scheduling.lifecycle.admission import Admitted, admit
from scheduling.lifecycle.control import check_owner
from scheduling.lifecycle.submit import submit
from scheduling.models import Job, Task
from scheduling.reports import estimates


def dry_run(call: Call, submission: Submission) -> tuple[Admitted, estimates.DryRun]:
    admitted = admit(submission, call.user, call.config)
    call.warn(*submission.warnings)
    call.check_servers(*submission.servers)
    return admitted, estimates.dry_run(submission, admitted, call.user, call.config)


def submit_job(call: Call, submission: Submission) -> Job:
    admitted = admit(submission, call.user, call.config)
    job = submit([(submission, admitted)], call.user, call.origin.host, call.key)[0]
    call.warn(*submission.warnings)
    call.check_servers(*submission.servers)
    return job


def start_waiting(call: Call, job: Job, until: str) -> None:
    """Begin to wait. The command is then called again, with `call.resume` set."""
    call.call_again(f"{call.system} {job.id} {until}", 0.03)


def poll_job(call: Call) -> tuple[Job, list[Task]]:
    """The job and its tasks, once it has reached its `end` or `start`, or can go no further."""
    call.system, job_id, until = call.resume.split()
    jobs = Job.objects.filter(id=int(job_id))
    job = jobs.get()
    check_owner(job, call.user)  # The caller's client names the job.
    stuck = job.state == "held" and job.tasks.filter(ended_at=None, state=State.ERROR).exists()
    if not (job.ended_at or stuck or (until == "start" and job.started_at)):
        waited = (timezone.now() - job.submitted_at).total_seconds()
        call.call_again(call.resume, min(0.03 + waited / 20, 5))
    return job, loading.tasks_of({job.id: job}, jobs)
