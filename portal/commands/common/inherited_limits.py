"""What a remote task takes from the command that starts it: umask, group and resource limits."""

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
    """For portal/client/task_environment.py. `limit_names` are those of srun's --propagate."""
    origin, spec = call.origin, attempt.job.spec
    if is_caller_in_job(call, attempt):
        gid, limits = call.gid, _of_caller_in_job(call, attempt)
    else:
        # A login host's hard limits are its own, and the job's group stands unless changed since.
        gid = None if origin.gid == spec.submit_gid else origin.gid
        limits = {name: (soft, None) for name, soft in origin.limits.items()}
        if limit_names is None:
            usual = spec.submit_limits if spec.interactive else rlimits.FROM_A_LOGIN
            limit_names = [name for name in usual if name not in spec.process_limits]
    if limit_names is not None:
        limits = {name: limits[name] for name in limit_names if name in limits}
    return {"umask": origin.umask, "gid": gid, "limits": limits}


def _of_caller_in_job(call: Call, attempt: Attempt) -> rlimits.Limits:
    """Each node keeps its own value of a limit that is for each slot, unless that was changed."""
    spec, nodes = attempt.job.spec, [share.node for share in attempt.shares]
    node = call.environment.get("FAIRWAY_JOB_NODE")
    if not spec.limits_per_slot or node not in nodes:
        return call.limits
    run = run_context(attempt.task, call.config.site, position=nodes.index(node))
    given = {
        name: hard if soft is None else soft
        for name, (soft, hard) in job_environment.process_limits(spec, run).items()
    }
    return {n: pair for n, pair in call.limits.items() if n not in given or pair[0] != given[n]}
