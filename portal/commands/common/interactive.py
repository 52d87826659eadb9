"""Interactive jobs for qsub -I, qrsh, salloc and srun: wait for the job, attach, report its end.

The client repeats its call at each stage, with `resume` set to `SYSTEM JOB STAGE`.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, NoReturn

from django.utils import timezone

from portal.commands.common import job_submission
from portal.commands.common.call import Call, ResponseComplete
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import Submission
from scheduling.dialects import parsing
from scheduling.dialects.base import Dialect
from scheduling.dialects.options import ParsedOptions
from scheduling.lifecycle import action_runner, control, loading, lookup
from scheduling.models import Attempt, Job, Task

NEW = "new"  # The job was just submitted.
WAITING = "waiting"  # The user has been shown that the job is waiting.
JOINED = "joined"  # The client has attached to the job.
GONE = "gone"  # The user has interrupted the command, so the job is to be cancelled.
STAGES = (NEW, WAITING, JOINED, GONE)
# The response field with the `resume` that the client sends if it is interrupted. Clients of
# earlier releases know it by this name.
_RESUME_ON_INTERRUPT = "farewell"
REPORT_WAIT_AFTER_SECONDS = 0.7  # A job that starts sooner is never reported as waiting.


def _do_nothing(*_: object) -> None:
    return None


class StageHooks(NamedTuple):
    """What one command prints at each stage. `on_start` may return keys for the client's plan."""

    on_wait: Callable[[Job], object] = _do_nothing
    on_start: Callable[[Job, Attempt], dict[str, object] | None] = _do_nothing
    on_end: Callable[[Job, Task], object] = _do_nothing
    # A job that has waited this long is cancelled, as one that was to start at once would be.
    max_wait_seconds: int = 0


def read_submission(
    call: Call,
    dialect: Dialect,
    options: Sequence[ParsedOptions],
    name: str,
    later_options: Sequence[ParsedOptions] = (),
) -> Submission:
    """Parse the options of a job that has no script. `later_options` are for more components."""
    return parsing.parse_submission(
        "#!/bin/sh\n",
        call.origin,
        dialect,
        header=None,
        options=options,
        later_options=later_options,
        path=name,
        aliases=call.config.aliases,
    )


def submit(
    call: Call, submission: Submission, program: Sequence[str], words: Sequence[str], terminal: bool
) -> Job:
    """Submit an interactive job. Without a `program`, it runs its owner's shell with `words`."""
    call.require_cluster_host()
    prepare(submission, "terminal" if terminal else "pipes", program, words)
    return job_submission.submit_job(call, submission)


def prepare(
    submission: Submission,
    kind: Literal["terminal", "pipes", "browser"],
    program: Sequence[str] = (),
    words: Sequence[str] = (),
) -> None:
    """Turn a submission into an interactive job that runs `program` with `words`."""
    spec = submission.spec
    if spec.array:
        raise RequestError(ErrorCode.UNSUPPORTED, "an interactive job cannot be an array")
    spec.interactive = kind
    spec.interpreter = list(program)
    spec.rerunnable = False
    spec.launch_failure_is_error = False
    spec.requeue_exit_code = spec.error_exit_code = None
    spec.login_environment = spec.login_environment or not submission.export_all
    submission.arguments = list(words)
    submission.script = "# An interactive job has no script.\n"


def start_waiting(call: Call, job: Job) -> int:
    """End the call that submitted the job. The client's later calls go to `resume`."""
    call.send(_RESUME_ON_INTERRUPT, f"{call.system} {job.id} {GONE}")
    call.call_again(f"{call.system} {job.id} {NEW}", job_submission.MIN_POLL_SECONDS)


def resume(call: Call, hooks: StageHooks) -> int:
    """Take the next step for the job that `call.resume` names. Returns once the job is over."""
    call.system, number, stage = call.resume.split()
    jobs = Job.objects.filter(id=int(number), owner=call.user)
    job = jobs.first()
    if not job:
        raise RequestError(ErrorCode.UNKNOWN_JOB, f"you have no job {number}", number)
    if stage == GONE:
        action_runner.perform(control.cancel(), [lookup.Selection(job.id)], call.actor)
        return 130  # As a shell reports Ctrl-C.
    [task] = loading.tasks_of({job.id: job}, jobs)
    if job.ended_at:
        hooks.on_end(job, task)
        if task.cause not in ("exit", "immediate"):
            call.print_error(f"{call.name}: job {job.id}: {job.why}")
        return job.exit_status or (0 if task.cause == "exit" else 1)
    if stage == JOINED:  # The session has closed, so the job is about to end.
        call.call_again(f"{call.system} {job.id} {JOINED}", 0.05)
    if task.attempt and task.attempt.started_at:
        if not job.spec.interactive:  # It only holds its nodes, as for salloc --no-shell.
            hooks.on_start(job, task.attempt)
            return 0
        _attach(call, job, task.attempt, hooks)
    waited = (timezone.now() - job.submitted_at).total_seconds()
    if 0 < hooks.max_wait_seconds <= waited and not task.attempt:
        action_runner.perform(control.give_up_waiting(), [lookup.Selection(job.id)], call.actor)
        call.call_again(call.resume, 0)
    if stage == NEW and waited > REPORT_WAIT_AFTER_SECONDS and not task.attempt:
        hooks.on_wait(job)
        stage = WAITING
    call.call_again(f"{call.system} {job.id} {stage}", job_submission.poll_seconds(waited, 2))


def _attach(call: Call, job: Job, attempt: Attempt, hooks: StageHooks) -> NoReturn:
    """Have the client attach to the job's main session, and call again when that closes."""
    plan: dict[str, object] = {
        "attempt": attempt.pk,
        "nodes": [(attempt.node_name, {})],
        "name": "main",
        "terminal": job.spec.interactive == "terminal",
        "x11": job.spec.x11,
    }
    plan |= hooks.on_start(job, attempt) or {}
    call.run_in_job(**plan)
    call.send("resume", f"{call.system} {job.id} {JOINED}")
    raise ResponseComplete
