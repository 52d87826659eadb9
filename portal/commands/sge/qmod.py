"""Grid Engine's qmod, which suspends, resumes, requeues or checkpoints jobs, or clears errors."""

from portal.commands.common.call import Call
from portal.commands.sge import errors
from portal.commands.sge.control import changed_names, find_targets
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.states import State
from scheduling.dialects.options import Option, OptionTable
from scheduling.lifecycle import action_runner, control, migration
from scheduling.models import Job

OPTIONS = OptionTable(
    "qmod [-f] action job[.tasks] ...",
    Option("-s -sj", help="Suspend. Your own job keeps its cores, and its walltime runs on."),
    Option("-us -usj", help="Resume."),
    Option("-r -rj", help="Stop the job and put it back in the queue."),
    Option("-cj", help="Clear the error state."),
    Option("-c", help="Checkpoint a running job. For a job in error, the same as -cj."),
    Option("-f", help="With -r: even if the job is not rerunnable."),
    Option("--help -help", help="Print this text."),
    whole_words=True,
)


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    force = "f" in options
    actions = {
        "sj": control.suspend(),
        "usj": control.resume(),
        "rj": control.requeue(force=force),
        "cj": control.clear_error(),
        "c": _checkpoint_or_clear(),
    }
    confirmations = {
        "sj": f"{call.account} - suspended",
        "usj": f"{call.account} - unsuspended",
        "rj": "Forced rescheduling of" if force else "Pushed rescheduling of",
        "cj": f"{call.actor} cleared error state of",
        "c": f"{call.account} - asked for a checkpoint of",
    }
    keys = [key for key in actions if key in options]
    if len(keys) != 1:
        raise RequestError(ErrorCode.OPTION, "give one of -sj, -usj, -rj, -c and -cj")
    [key] = keys
    targets = find_targets(call, options)
    targets.report = lambda _, error: _report(call, key, error)
    for result in targets.perform(actions[key]):
        cleared = key == "c" and all(change.old_state == State.ERROR for change in result.changes)
        confirmation = confirmations["cj" if cleared else key]
        call.print(*(f"{confirmation} {name}" for name in changed_names(result)))
    return targets.status


def _checkpoint_or_clear() -> action_runner.Action:
    """Return the action of -c: checkpoint a running task, or clear a waiting task's error."""
    checkpoint = migration.checkpoint()
    clear = control.clear_error()
    return action_runner.Action(
        checkpoint.states | clear.states,
        lambda changes, task: (checkpoint if task.attempt else clear).run(changes, task),
        "neither running nor in error",
        checkpoint.applies,
    )


def _report(call: Call, key: str, error: RequestError) -> int:
    """Print an error of the action with this option key, and return the exit status."""
    job_id = error.subject
    if error.error_code == ErrorCode.UNSUPPORTED and key == "rj":
        call.print(f"The job {job_id} is not rerunable; add -f to requeue it all the same.")
        return 1
    if error.error_code == ErrorCode.STATE:
        if key == "cj":
            call.print(f"Job {job_id} is not in error state")
            return 1
        if key == "sj" and Job.objects.get(id=job_id).state == "suspended":
            call.print(f"{call.account} - job {job_id} is already suspended")
            return 0
        if key == "usj" and Job.objects.get(id=job_id).state == "running":
            call.print(f"{call.account} - job {job_id} is already unsuspended")
            return 0
    return errors.report(call, error)
