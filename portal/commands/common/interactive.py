"""What qsub -I, qrsh, salloc and srun share: wait for the job, join it, and tell how it ended.

The client calls again at each stage, with `resume` set to `SYSTEM JOB STAGE`.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from django.utils import timezone

from portal.commands.common import job_submission
from portal.commands.common.call import Call, ResponseComplete
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import Submission
from scheduling.dialects import reading
from scheduling.dialects.base import Dialect
from scheduling.dialects.options import ParsedOptions
from scheduling.lifecycle import control, loading, lookup
from scheduling.models import Attempt, Job, Task

STAGES = ("new", "waiting", "joined", "gone")
REPORT_WAIT_AFTER_SECONDS = 0.7  # A job that takes longer to start is said to be waiting.


def _nothing(*_: object) -> None:
    return None


class StageHooks(NamedTuple):
    """What one command says at each stage. `on_start` may return more for the client's plan."""

    on_wait: Callable[[Job], object] = _nothing
    on_start: Callable[[Job, Attempt], dict[str, object] | None] = _nothing
    on_end: Callable[[Job, Task], object] = _nothing


def read_submission(
    call: Call, dialect: Dialect, options: Sequence[ParsedOptions], name: str
) -> Submission:
    return reading.read(
        "#!/bin/sh\n",
        call.origin,
        dialect,
        header=None,
        options=options,
        path=name,
        aliases=call.config.aliases,
    )


def submit(
    call: Call, submission: Submission, program: Sequence[str], words: Sequence[str], terminal: bool
) -> Job:
    """With no `program`, the job runs its owner's shell with those `words`."""
    call.require_cluster_host()
    prepare(submission, "terminal" if terminal else "pipes", program, words)
    return job_submission.submit_job(call, submission)


def prepare(
    submission: Submission,
    kind: Literal["terminal", "pipes", "browser"],
    program: Sequence[str] = (),
    words: Sequence[str] = (),
) -> None:
    """Make it an interactive job."""
    spec = submission.spec
    if spec.array:
        raise RequestError(ErrorCode.UNSUPPORTED, "an interactive job cannot be an array")
    spec.interactive, spec.interpreter = kind, list(program)
    spec.rerunnable, spec.launch_failure_is_error = False, False
    spec.requeue_exit_code = spec.error_exit_code = None
    spec.login_environment = spec.login_environment or not submission.export_all
    submission.arguments, submission.script = list(words), "# An interactive job has no script.\n"


def start_waiting(call: Call, job: Job) -> int:
    call.send("farewell", f"{call.system} {job.id} gone")
    call.call_again(f"{call.system} {job.id} new", 0.03)


def resume(call: Call, manner: StageHooks) -> int:
    call.system, number, stage = call.resume.split()
    jobs = Job.objects.filter(id=int(number), owner=call.user)
    if not (job := jobs.first()):
        raise RequestError(ErrorCode.UNKNOWN_JOB, f"you have no job {number}", number)
    if stage == "gone":
        control.perform(control.cancel(), [lookup.Selection(job.id)], call.actor)
        return 130
    [task] = loading.tasks_of({job.id: job}, jobs)
    waited = (timezone.now() - job.submitted_at).total_seconds()
    if job.ended_at:
        manner.on_end(job, task)
        if task.cause not in ("exit", "immediate"):
            call.print_error(f"{call.name}: job {job.id}: {job.why}")
        return (job.exit_status or 0) if task.cause == "exit" else job.exit_status or 1
    if stage != "joined" and task.attempt and task.attempt.started_at:
        plan = {"attempt": task.attempt.pk, "nodes": [(task.attempt.node_name, {})], "name": "main"}
        plan |= {"terminal": job.spec.interactive == "terminal", "x11": job.spec.x11}
        call.run_in_job(**plan | (manner.on_start(job, task.attempt) or {}))
        call.send("resume", f"{call.system} {job.id} joined")
        raise ResponseComplete
    if stage == "new" and waited > REPORT_WAIT_AFTER_SECONDS and not task.attempt:
        manner.on_wait(job)
        stage = "waiting"
    call.call_again(
        f"{call.system} {job.id} {stage}", 0.05 if stage == "joined" else min(0.03 + waited / 20, 2)
    )
