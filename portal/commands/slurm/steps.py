"""Plans a step of srun on the nodes of a job. The client carries the plan out.

The keys of the plan are read by the clients of running jobs, which may be of an earlier release.
"""

import posixpath
from typing import Any, NoReturn

from portal.client.task_distribution import distribute, slots_on
from portal.commands.common import inherited_limits
from portal.commands.common.call import Call
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import job_environment
from scheduling.dialects.options import ParsedOptions
from scheduling.dialects.slurm import parsers
from scheduling.execution.launch_requests import run_context
from scheduling.models import Attempt

MAX_OVERCOMMITTED_RANKS = 512  # On a node.
MAX_RANKS_KEY = "most"  # The key in the plan for the number of ranks that a node may get.


def step_directory(call: Call, options: ParsedOptions) -> str:
    """Return the directory of --chdir, or "" for the caller's own."""
    return posixpath.join(call.origin.directory, options["chdir"]) if "chdir" in options else ""


def place_ranks(call: Call, options: ParsedOptions, attempt: Attempt) -> dict[str, Any]:
    """Return the step's number of ranks and each node's capacity, or raise if they do not fit."""
    shares = attempt.shares
    job_nodes = [share.node for share in shares]
    named = options.get("nodelist", [])
    excluded = options.get("exclude", [])
    usable = [name for name in named or job_nodes if name in job_nodes and name not in excluded]
    min_nodes, max_nodes = options.get("nodes", (1, len(job_nodes)))
    max_nodes = min(max_nodes, len(usable))

    per_node = options.get("ntasks-per-node")
    tasks_on = {share.node: per_node or sum(share.chunks) for share in shares}
    ranks = options.get("ntasks", sum(tasks_on[name] for name in usable[:max_nodes]))
    cores = _sum_of_largest([share.ncpus for share in shares if share.node in usable], max_nodes)
    default_cores = min(attempt.job.spec.chunks[0].ncpus or 1, max(cores // max(ranks, 1), 1))
    cores_per_rank = options.get("cpus-per-task", default_cores)
    gpus_per_rank, gpus_per_node = _gpus(options, attempt, min(max_nodes, ranks))

    nodes: list[dict[str, Any]] = []
    for share in shares:
        node_cores = share.ncpus
        if "overcommit" in options:
            node_cores = MAX_OVERCOMMITTED_RANKS * cores_per_rank
        limit = tasks_on[share.node] if per_node or "ntasks" not in options else ranks
        max_ranks = min(limit, node_cores // cores_per_rank) if share.node in usable else 0
        nodes.append(
            {"name": share.node, "cores": node_cores, MAX_RANKS_KEY: max_ranks, "gpus": share.ngpus}
        )
    capacities = [node[MAX_RANKS_KEY] for node in nodes]
    if not options.has_any("ntasks", "ntasks-per-node"):
        ranks = max(min(ranks, _sum_of_largest(capacities, max_nodes)), 1)
    min_nodes = min(max(min_nodes, len(named)), ranks)

    if not set(named) <= set(job_nodes) or min_nodes > len(usable):
        _refuse(attempt, ErrorCode.NEVER_FITS, "Requested node configuration is not available")
    if not distribute(ranks, capacities, min_nodes, max_nodes):
        _refuse(attempt, ErrorCode.NEVER_FITS, "More processors requested than permitted")
    needs = (cores_per_rank, gpus_per_rank, gpus_per_node)
    capacities = [slots_on(node, node["cores"], node["gpus"], *needs) for node in nodes]
    if not distribute(ranks, capacities, min_nodes, max_nodes):
        _refuse(attempt, ErrorCode.GPUS, "the job has too few GPUs")

    is_inside = inherited_limits.is_caller_in_job(call, attempt)
    # Ranks that srun forks would inherit all of its limits, whatever --propagate says.
    may_fork = is_inside and "propagate" not in options
    # A step inside a step uses the outer step's cores, so it must not wait for them.
    overlaps = "SLURM_STEP_ID" in call.environment
    overlaps |= options.has_any("overlap", "overcommit", "oversubscribe")
    return {
        "attempt": attempt.pk,
        "nodes": nodes,
        "ranks": ranks,
        "each": needs,
        "least_nodes": min_nodes,
        "most_nodes": max_nodes,
        "own_node": call.environment.get("FAIRWAY_JOB_NODE") if may_fork else None,
        "is_own_job": is_inside or "jobid" not in options,
        "waits": not overlaps,
    }


def _sum_of_largest(numbers: list[int], count: int) -> int:
    return sum(sorted(numbers, reverse=True)[:count])


def _refuse(attempt: Attempt, error_code: ErrorCode, problem: str) -> NoReturn:
    number = attempt.task.number or attempt.job_id
    raise RequestError(error_code, f"Unable to create step for job {number}: {problem}")


def _gpus(options: ParsedOptions, attempt: Attempt, nodes: int) -> tuple[int, int]:
    """Return the GPUs for each rank, and for each node. With neither, ranks share the job's."""
    requests = options.occurrences("gpus-per-task", "gpus-per-node", "gpus", "gres")
    if not requests:
        spec = attempt.job.spec
        inherits = spec.dialect == "slurm" and "overcommit" not in options
        return (spec.chunks[0].ngpus if inherits else 0), 0
    given = requests[-1]
    key = given.option.key
    with given.quoted_in_errors():
        _, count = (
            parsers.typed_count(given.value.get("gpu", "0")) if key == "gres" else given.value
        )
    if key == "gpus-per-task":
        return count, 0
    if key == "gpus":
        return 0, -(-count // max(nodes, 1))
    return 0, count


def describe(call: Call, options: ParsedOptions, attempt: Attempt) -> dict[str, Any]:
    """Return what each rank of the step runs, and where its input and output go."""
    task = attempt.task
    spec = attempt.job.spec
    directory = step_directory(call, options)

    def path(text: str) -> str:
        if text.lower() in ("", "all"):
            return ""  # The stream of srun itself.
        if text.lower() == "none":
            return "/dev/null"
        template = parsers.path_template(text, in_step=True)
        filled = job_environment.fill_path(template, spec, run_context(task, call.config.site))
        return posixpath.join(directory, filled)

    default_mode = "append" if spec.append or task.runs > 1 else "truncate"
    return {
        "command": options.operands,
        "directory": directory,
        "stdin": path(options.get("input", "")),
        "stdout": path(options.get("output", "")),
        "stderr": path(options.get("error", options.get("output", ""))),
        "label": "label" in options,
        "append": options.get("open-mode", default_mode) == "append",
        "kill_on_bad_exit": options.get("kill-on-bad-exit", "0") != "0",
        "guards_mpi": options.get("mpi") != "none",
    }
