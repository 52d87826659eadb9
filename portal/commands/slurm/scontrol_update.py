"""`scontrol update`, which changes a job, or drains or resumes nodes."""

import math

from portal.commands.common.call import Call
from portal.commands.slurm.scontrol_arguments import (
    find_targets,
    parse_hosts,
    parse_pairs,
    set_priority,
)
from scheduling.cluster import draining
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, did_you_mean
from scheduling.core.jobspec import Submission
from scheduling.dialects import SLURM
from scheduling.dialects.options import yes_or_no
from scheduling.dialects.slurm import parsers
from scheduling.lifecycle import overrides
from scheduling.lifecycle.action_runner import Action
from scheduling.lifecycle.job_actions import BY_VERB
from scheduling.models import Job

# The keys of a job that can be changed, each with the option of sbatch that it stands for. Those
# without an option are handled in `_edit_job`.
JOB_KEYS = {
    "TimeLimit": "time", "JobName": "job-name", "Name": "job-name", "Partition": "partition",
    "Account": "account", "NumTasks": "ntasks", "NumNodes": "nodes", "NumCPUs": "",
    "CPUsPerTask": "cpus-per-task", "MinMemoryNode": "mem", "MinMemoryCPU": "mem-per-cpu",
    "Gres": "gres", "Features": "constraint", "ReqNodeList": "nodelist", "ExcNodeList": "exclude",
    "Dependency": "dependency", "StartTime": "begin", "EligibleTime": "begin", "Nice": "nice",
    "Comment": "comment", "WCKey": "wckey", "StdOut": "output", "StdErr": "error",
    "WorkDir": "chdir", "MailUser": "mail-user", "MailType": "mail-type", "QOS": "qos",
    "ReservationName": "reservation", "ArrayTaskThrottle": "", "Requeue": "",
}  # fmt: skip


def run(call: Call, words: list[str]) -> int:
    if words and words[0].lower() in ("job", "jobid", "node", "nodename") and words[1:]:
        words = [f"{words[0]}={words[1]}", *words[2:]]
    pairs = parse_pairs(words)
    if names := pairs.pop("nodename", None) or pairs.pop("node", None):
        return _update_nodes(call, parse_hosts(names), pairs)
    targets = find_targets(call, pairs.pop("jobid", "") or pairs.pop("job", ""))
    action = _priority_action(call, pairs.pop("priority")) if "priority" in pairs else None
    if pairs or not action:
        list(targets.alter(lambda change: _edit_job(change, pairs, call)))
    if action and not targets.status:
        return set_priority(targets, action)
    return targets.status


def _priority_action(call: Call, text: str) -> Action:
    """Return what `Priority=N` does. As in Slurm, 0 is a hold."""
    try:
        wanted = units.parse_count(text, 0, overrides.FIRST_POINTS - 1)
    except ValueError as error:
        raise RequestError(ErrorCode.VALUE, f"priority={text}: {error}") from None
    if not wanted:
        return BY_VERB["hold"].build()

    def points_for(job: Job) -> int:
        return wanted - call.estimator.priority(job, call.origin.now)._replace(admin=0).total

    return overrides.set_points(points_for, f"Priority set to {wanted}")


def _edit_job(change: Submission, pairs: dict[str, str], call: Call) -> None:
    spec = change.spec
    options = []
    known = {key.lower(): option for key, option in JOB_KEYS.items()}
    for key, value in pairs.items():
        try:
            if key not in known:
                raise ValueError(f"it cannot be changed{did_you_mean(key, JOB_KEYS)}")
            if key == "timelimit" and value[:1] in ("+", "-") and value != "-1":
                step = parsers.time_limit(value[1:]) * (1 if value[0] == "+" else -1)
                if not spec.walltime_seconds or spec.walltime_seconds + step <= 0:
                    raise ValueError("the job has no limit, or would have no time left")
                spec.walltime_seconds += step
            elif key == "arraytaskthrottle":
                spec.array_limit = units.parse_count(value, 0) or None
            elif key == "requeue":
                spec.rerunnable = yes_or_no(value)
            elif key == "numcpus":
                cpus_per_task = math.ceil(units.parse_count(value) / spec.chunk_count)
                options.append(f"--cpus-per-task={cpus_per_task}")
            else:
                options.append(f"--{known[key]}={value}")
        except ValueError as error:
            raise RequestError(ErrorCode.VALUE, f"{key}={value}: {error}") from None
    SLURM.apply(SLURM.options.scan(options), change, call.config.aliases)


def _update_nodes(call: Call, names: list[str], pairs: dict[str, str]) -> int:
    drains = {"drain": True, "down": True, "resume": False, "undrain": False, "idle": False}
    state = pairs.get("state", "").lower()
    if pairs.keys() - {"state", "reason"} or state not in drains:
        raise RequestError(
            ErrorCode.VALUE, "a node takes State=DRAIN or State=RESUME, and Reason=TEXT"
        )
    by_name = {node.name: pk for pk, node in call.config.nodes.items()}
    if unknown := [name for name in names if name not in by_name]:
        raise RequestError(ErrorCode.HOST, f"Invalid node name specified: {unknown[0]}")
    draining.set_state_as_user(
        [by_name[name] for name in names], call.user, drains[state], pairs.get("reason")
    )
    return 0
