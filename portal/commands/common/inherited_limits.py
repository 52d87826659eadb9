"""What a remote task inherits from the command that starts it: umask, group and rlimits."""

from collections.abc import Sequence

from nodes.agent.launch import rlimits
from portal.commands.common.call import Call
from scheduling.dialects import job_environment
from scheduling.execution.launch_requests import run_context
from scheduling.models import Attempt


def is_caller_in_job(call: Call, attempt: Attempt) -> bool:
    return call.environment.get("FAIRWAY_JOB_ATTEMPT") == str(attempt.pk)


def from_caller(
    call: Call, attempt: Attempt, limit_names: Sequence[str] | None = None
) -> dict[str, object]:
    """Return the umask, group and limits that portal/client/task_environment.py applies.

    `limit_names` are the limits that srun's --propagate names, if it was given.
    """
    origin = call.origin
    spec = attempt.job.spec
    if is_caller_in_job(call, attempt):
        gid = call.gid
        limits = _limits_of_caller_in_job(call, attempt)
    else:
        # A login host's hard limits do not apply on nodes. The task keeps the job's group, unless
        # the caller has changed group since submitting the job.
        gid = None if origin.gid == spec.submit_gid else origin.gid
        limits = {name: (soft, None) for name, soft in origin.limits.items()}
        if limit_names is None:
            default_names = spec.submit_limits if spec.interactive else rlimits.INHERITED_FROM_LOGIN
            limit_names = [name for name in default_names if name not in spec.process_limits]
    if limit_names is not None:
        limits = {name: limits[name] for name in limit_names if name in limits}
    return {"umask": origin.umask, "gid": gid, "limits": limits}


def _limits_of_caller_in_job(call: Call, attempt: Attempt) -> rlimits.Limits:
    """Return the caller's limits, without the per-slot limits that it has not changed.

    Those depend on a node's number of slots, so each node keeps its own value.
    """
    spec = attempt.job.spec
    nodes = [share.node for share in attempt.shares]
    node = call.environment.get("FAIRWAY_JOB_NODE")
    if not spec.limits_per_slot or node not in nodes:
        return call.limits
    run = run_context(attempt.task, call.config.site, position=nodes.index(node))
    initial = {
        name: hard if soft is None else soft
        for name, (soft, hard) in job_environment.process_limits(spec, run).items()
    }
    return {
        name: (soft, hard)
        for name, (soft, hard) in call.limits.items()
        if name not in initial or soft != initial[name]
    }
