"""Works out what one program of a step asks of its job: tasks, nodes, cores, GPUs and memory.

What the options leave open follows from the job. portal/client/steps/placement.py then chooses.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

from portal.client.steps.placement import Free, place
from portal.commands.common.call import Call
from portal.commands.slurm.srun_options import OPTIONS, with_words
from scheduling.core import host_ranges
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobSpec
from scheduling.dialects.options import GivenOption, ParsedOptions
from scheduling.dialects.slurm import node_lists, parsers
from scheduling.dialects.slurm.step_parsers import Distribution
from scheduling.models import Attempt

if TYPE_CHECKING:
    from portal.client.steps.placement import Group, Node

MAX_TASKS_PER_NODE = 512  # With --overcommit.
GPU_OPTIONS = ("gpus-per-task", "gpus-per-node", "gpus", "gres", "ntasks-per-gpu")
_NO_NODES = "Requested node configuration is not available"


def is_arbitrary(options: ParsedOptions) -> bool:
    return (
        "nodelist" in options and options.get("distribution", Distribution()).nodes == "arbitrary"
    )


def with_host_files(call: Call, options: ParsedOptions) -> ParsedOptions:
    """Replace each file of nodes by the nodes in it, and add those of SLURM_HOSTFILE."""
    path = call.environment.get(node_lists.HOST_FILE_VARIABLE)
    if path and not options.has_any("nodelist", "nodefile"):
        layout = () if "distribution" in options else ("--distribution=arbitrary",)
        options = with_words(options, f"--nodefile={path}", *layout)
    given = list(options.given)
    for keys in (("nodelist", "nodefile"), ("exclude",)):
        if any(isinstance(each.value, str) for each in options.occurrences(*keys)):
            names, name = node_lists.named(options, call.origin, *keys), f"--{keys[0]}"
            given = [each for each in given if each.option.key not in keys]
            given.append(GivenOption(OPTIONS.by_name[name], name, ",".join(names), names, None))
    return ParsedOptions(given, options.operands)


def nodes_of(attempt: Attempt) -> list[Node]:
    return [
        {
            "name": share.node,
            "cores": share.ncpus * attempt.request.spec.cpus_per_core,
            "gpus": attempt.gpu_types_on(position),
            "mem_bytes": share.mem_bytes,
        }
        for position, share in enumerate(attempt.shares)
    ]


def has_own_cores(options: ParsedOptions) -> bool:
    """Return whether the step is confined to its tasks' cores. Otherwise it may use the job's."""
    return options.has_any("exact", "exclusive", "cpus-per-task") and "whole" not in options


def refuse(attempt: Attempt, problem: str, code: ErrorCode = ErrorCode.NEVER_FITS) -> NoReturn:
    number = attempt.task.number or attempt.job_id
    raise RequestError(code, f"Unable to create step for job {number}: {problem}")


def group_of(options: ParsedOptions, attempt: Attempt, nodes: list[Node], is_alone: bool) -> Group:
    """Return one program's request. Beside other programs, it has one task unless it asks."""
    spec = attempt.request.spec
    usable, required, least_nodes, most_nodes = _choose_nodes(options, attempt, nodes)
    per_node = options.get("ntasks-per-node")
    chunks = [sum(part["chunks"]) for part in attempt.placement]
    usual = {index: per_node or chunks[index] for index in usable}
    given_tasks = _given_tasks(options, attempt, is_alone)
    tasks = given_tasks or sum(usual[index] for index in usable[:most_nodes])

    cores = _sum_of_largest([nodes[index]["cores"] for index in usable], most_nodes)
    default_cores = min(spec.chunks[0].ncpus or 1, max(cores // max(tasks, 1), 1))
    gpu_type, gpus_per_task, gpus_per_node = _gpus(options, attempt, tasks, min(most_nodes, tasks))
    if "cpus-per-gpu" in options and (gpus_per_task or gpus_per_node):
        gpus = gpus_per_task * tasks or gpus_per_node * min(most_nodes, tasks)
        default_cores = -(-options["cpus-per-gpu"] * gpus // tasks)
    cores_per_task = options.get("cpus-per-task", default_cores)

    most_tasks = [0] * len(nodes)
    for index in usable:
        room = nodes[index]["cores"] // cores_per_task
        room = max(room, MAX_TASKS_PER_NODE) if "overcommit" in options else room
        most_tasks[index] = min(usual[index] if per_node or not given_tasks else tasks, room)
    if not (given_tasks or per_node):
        tasks = max(min(tasks, _sum_of_largest(most_tasks, most_nodes)), 1)
    layout = options.get("distribution", Distribution())
    node_of_task = required[:tasks] if is_arbitrary(options) else []
    if node_of_task and len(node_of_task) < tasks:
        refuse(attempt, f"{tasks} tasks need as many entries in the list of nodes")
    mem_per_node, mem_per_core = _memory(options, spec, [nodes[index] for index in usable])
    if "mem-per-gpu" in options:
        gpus = gpus_per_node or gpus_per_task * -(-tasks // min(most_nodes, tasks))
        mem_per_node = options["mem-per-gpu"] * gpus
    return {
        "tasks": tasks,
        "most_tasks": most_tasks,
        "least_nodes": min(least_nodes, tasks),
        "most_nodes": most_nodes,
        "required_nodes": list(dict.fromkeys(required))[:tasks],
        "distribution": layout.nodes
        if node_of_task
        else layout.nodes.replace("arbitrary", "block"),
        "plane_size": layout.plane_size,
        "node_of_task": node_of_task,
        "cores_per_task": cores_per_task,
        "overcommits": "overcommit" in options,
        "takes_whole_nodes": "whole" in options,
        "gpus_per_task": gpus_per_task,
        "gpus_per_node": gpus_per_node,
        "gpu_type": gpu_type,
        "mem_per_node_bytes": mem_per_node,
        "mem_per_core_bytes": mem_per_core,
    }


def _given_tasks(options: ParsedOptions, attempt: Attempt, is_alone: bool) -> int:
    """Return the number of tasks that the options ask for, or 0 if it follows from the nodes."""
    if "ntasks" in options:
        return int(options["ntasks"])
    if is_arbitrary(options):
        return host_ranges.count(options["nodelist"])
    if "ntasks-per-gpu" in options and not options.has_any("nodes", "ntasks-per-node"):
        gpus = sum(options["gpus"].values()) if "gpus" in options else attempt.ngpus
        return int(options["ntasks-per-gpu"] * gpus)
    return 0 if is_alone or options.has_any("nodes", "ntasks-per-node", "nodelist") else 1


def _choose_nodes(
    options: ParsedOptions, attempt: Attempt, nodes: list[Node]
) -> tuple[list[int], list[int], int, int]:
    """Return the nodes that may be used, those that must be, and the least and most to use."""
    index_of = {node["name"]: index for index, node in enumerate(nodes)}
    named = host_ranges.written_out(options.get("nodelist", []))
    excluded = set(host_ranges.written_out(options.get("exclude", [])))
    if "relative" in options and (named or excluded):
        message = "-r,--relative not allowed with -w,--nodelist or -x,--exclude."
        raise RequestError(ErrorCode.UNSUPPORTED, message)
    if not index_of.keys() - excluded >= set(named):
        refuse(attempt, _NO_NODES)
    required = [index_of[name] for name in named]
    distinct = sorted(set(required))
    usable = [n for n in range(len(nodes)) if nodes[n]["name"] not in excluded]
    usable = usable[options.get("relative", 0) :]
    least, most = options.get("nodes", (len(distinct) or 1, len(distinct) or len(usable)))
    if len(distinct) >= most > 0:
        usable = distinct
        if len(distinct) > most and not is_arbitrary(options):  # Any of them will do.
            required = []
    elif "relative" in options and "nodes" in options:
        usable = usable[:most]
    else:
        usable = list(dict.fromkeys([*distinct, *usable]))
    if min(least, options.get("ntasks", least)) > len(usable):
        refuse(attempt, _NO_NODES)
    return usable, required, least, min(most, len(usable))


def _sum_of_largest(numbers: list[int], count: int) -> int:
    return sum(sorted(numbers, reverse=True)[:count])


def _gpus(options: ParsedOptions, attempt: Attempt, tasks: int, nodes: int) -> tuple[str, int, int]:
    """Return a type, and the GPUs for each task and each node. With none, tasks share the job's."""
    spec = attempt.request.spec
    requests = options.occurrences("gpus-per-task", "gpus-per-node", "gpus", "gres")
    if not requests:
        if "ntasks-per-gpu" in options:
            return "", 0, -(-tasks // (options["ntasks-per-gpu"] * max(nodes, 1)))
        inherits = spec.dialect == "slurm" and "overcommit" not in options
        per_task = spec.chunks[0].ngpus if inherits else 0
        name = spec.gpu_type if per_task and spec.gpu_type in attempt.gpus_by_type else ""
        return name if attempt.gpus_by_type.get(name, 0) >= spec.total_gpus else "", per_task, 0
    given = requests[-1]
    key = given.option.key
    with given.quoted_in_errors():
        counts = parsers.gpu_counts(given.value.get("gpu", "0")) if key == "gres" else given.value
    name, count = _gpu_type(counts, attempt), sum(counts.values())
    if key == "gpus-per-task":
        return name, count, 0
    return name, 0, -(-count // max(nodes, 1)) if key == "gpus" else count


def _gpu_type(counts: dict[str, int], attempt: Attempt) -> str:
    """Return the type of a step's GPUs, or "" if any of the job's will do."""
    spec, held = attempt.request.spec, attempt.gpus_by_type
    if len(counts) > 1:
        if counts != spec.gpu_mix or spec.exclusive:
            refuse(attempt, "a step has GPUs of one type, or all of the job's", ErrorCode.GPUS)
        return ""
    name = next(iter(counts), "")
    # The job may have got its GPUs by a name that is a feature of their nodes.
    if name == spec.gpu_type and held.get(name, 0) < spec.total_gpus:
        return ""
    return (
        ""
        if name not in held and any(name in map(str.lower, each) for each in spec.features)
        else name
    )


def _memory(options: ParsedOptions, spec: JobSpec, nodes: list[Node]) -> tuple[int, int]:
    """Return the memory for each node and for each core. With neither, it shares the job's."""
    if sum(key in options for key in ("mem", "mem-per-cpu", "mem-per-gpu")) > 1:
        message = "--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive."
        raise RequestError(ErrorCode.CONFLICT, message, message)
    if options.has_any("mem", "mem-per-gpu"):
        return options.get("mem", 0), 0
    is_inherited = spec.dialect == "slurm" and not spec.mem_is_default
    per_core = options.get("mem-per-cpu", (is_inherited and spec.mem_per_cpu_bytes) or 0)
    if has_own_cores(options):
        return 0, per_core
    # The step may use all of the job's cores, so it gets the memory of them all.
    smaller = [per_core * n["cores"] for n in nodes if per_core * n["cores"] < n["mem_bytes"]]
    return min(smaller, default=0), 0


def check_fit(attempt: Attempt, nodes: list[Node], groups: list[Group]) -> None:
    """Raise, with Slurm's words for the cause, if the step would not fit even in an idle job."""

    def fits(**changes: int) -> bool:
        changed: list[Group] = [{**group, **changes} for group in groups]  # type: ignore[typeddict-item]
        return bool(place(nodes, changed, [Free.all_of(node) for node in nodes]))

    if fits():
        return
    if fits(mem_per_node_bytes=0, mem_per_core_bytes=0):
        refuse(attempt, "Memory specification can not be satisfied")
    if fits(mem_per_node_bytes=0, mem_per_core_bytes=0, gpus_per_task=0, gpus_per_node=0):
        types = "".join(sorted({f" {group['gpu_type']}" for group in groups if group["gpu_type"]}))
        problem = f"Invalid generic resource (gres) specification: the job has too few{types} GPUs"
        refuse(attempt, problem, ErrorCode.GPUS)
    refuse(attempt, "More processors requested than permitted")
