"""What srun's options make of a job's nodes: the step that the client is to start."""

import posixpath
from typing import Any

from portal.client.task_distribution import distribute, slots_on
from portal.commands.common import inherited_limits
from portal.commands.common.call import Call
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import job_environment
from scheduling.dialects.options import ParsedOptions
from scheduling.dialects.slurm import forms
from scheduling.execution.launch_requests import run_context
from scheduling.models import Attempt

MAX_OVERCOMMITTED_RANKS = 512  # On a node.
_TOO_MANY = "More processors requested than permitted"


def step_directory(call: Call, options: ParsedOptions) -> str:
    """Empty for the caller's own."""
    return posixpath.join(call.origin.directory, options["chdir"]) if "chdir" in options else ""


def place_ranks(call: Call, options: ParsedOptions, attempt: Attempt) -> dict[str, Any]:
    """How many ranks, and how many of them each node may have."""
    shares, wanted = attempt.shares, options.get("nodelist", [])
    names = [share.node for share in shares]
    usable = [n for n in wanted or names if n in names and n not in options.get("exclude", [])]
    least, most = options.get("nodes", (1, None))
    most = min(most or (least if "nodes" in options else len(names)), len(usable))
    per_node = options.get("ntasks-per-node")
    tasks = {share.node: per_node or sum(share.chunks) for share in shares}
    ranks = options.get("ntasks", sum(tasks[name] for name in usable[:most]))
    cores = sum(
        sorted((share.ncpus for share in shares if share.node in usable), reverse=True)[:most]
    )
    usual = min(attempt.job.spec.chunks[0].ncpus or 1, max(cores // max(ranks, 1), 1))
    each = options.get("cpus-per-task", usual)
    gpus_each, gpus_per_node = _gpus(options, attempt, min(most, ranks))
    nodes: list[dict[str, Any]] = []
    for share in shares:
        size = MAX_OVERCOMMITTED_RANKS * each if "overcommit" in options else share.ncpus
        cap = tasks[share.node] if per_node or "ntasks" not in options else ranks
        nodes.append({"name": share.node, "cores": size, "most": min(cap, size // each)})
        nodes[-1]["most"] *= share.node in usable
        nodes[-1]["gpus"] = share.ngpus
    room = [node["most"] for node in nodes]
    if not options.occurrences("ntasks", "ntasks-per-node"):
        ranks = max(min(ranks, sum(sorted(room, reverse=True)[:most])), 1)
    least = min(max(least, len(wanted)), ranks)
    if (
        not set(wanted) <= set(names)
        or least > len(usable)
        or not distribute(ranks, room, least, most)
    ):
        too_wide = not set(wanted) <= set(names) or least > len(usable)
        problem = "Requested node configuration is not available" if too_wide else _TOO_MANY
        number = attempt.task.number or attempt.job_id
        raise RequestError(
            ErrorCode.NEVER_FITS, f"Unable to create step for job {number}: {problem}"
        )
    room = [slots_on(n, n["cores"], n["gpus"], each, gpus_each, gpus_per_node) for n in nodes]
    if not distribute(ranks, room, least, most):
        number, problem = attempt.task.number or attempt.job_id, "the job has too few GPUs"
        raise RequestError(ErrorCode.GPUS, f"Unable to create step for job {number}: {problem}")
    is_inside = inherited_limits.is_caller_in_job(call, attempt)
    # srun's own children would have all of its limits, whatever --propagate says.
    may_fork = is_inside and "propagate" not in options
    waits = not options.occurrences("overlap", "overcommit", "oversubscribe")
    return {
        "attempt": attempt.pk,
        "nodes": nodes,
        "ranks": ranks,
        "each": (each, gpus_each, gpus_per_node),
        "least_nodes": least,
        "most_nodes": most,
        "own_node": call.environment.get("FAIRWAY_JOB_NODE") if may_fork else None,
        "is_own_job": is_inside or "jobid" not in options,
        # A step within a step has its cores.
        "waits": waits and "SLURM_STEP_ID" not in call.environment,
    }


def _gpus(options: ParsedOptions, attempt: Attempt, nodes: int) -> tuple[int, int]:
    """For each rank, or on each node. A step that asks for neither shares all of the job's."""
    if not (asked := options.occurrences("gpus-per-task", "gpus-per-node", "gpus", "gres")):
        is_slurms = attempt.job.spec.dialect == "slurm" and not options.occurrences("overcommit")
        return attempt.job.spec.chunks[0].ngpus * is_slurms, 0
    key, value = asked[-1].option.key, asked[-1].value
    with asked[-1].quoted_in_errors():
        count = forms.typed_count(value.get("gpu", "0"))[1] if key == "gres" else value[1]
    if key == "gpus-per-task":
        return count, 0
    return 0, -(-count // max(nodes, 1)) if key == "gpus" else count


def describe(call: Call, options: ParsedOptions, attempt: Attempt) -> dict[str, Any]:
    task, spec, directory = attempt.task, attempt.job.spec, step_directory(call, options)

    def path(text: str) -> str:
        if text.lower() in ("", "all", "none"):
            return "/dev/null" * (text.lower() == "none")
        template = forms.path_template(text, in_step=True)
        filled = job_environment.fill(template, spec, run_context(task, call.config.site))
        return posixpath.join(directory, filled)

    usual_mode = "append" * (spec.append or task.runs > 1)
    return {
        "command": options.operands,
        "directory": directory,
        "stdin": path(options.get("input", "")),
        "stdout": path(options.get("output", "")),
        "stderr": path(options.get("error", options.get("output", ""))),
        "label": "label" in options,
        "append": options.get("open-mode", usual_mode) == "append",
        "kill_on_bad_exit": options.get("kill-on-bad-exit", "0") != "0",
        "guards_mpi": options.get("mpi") != "none",
    }
