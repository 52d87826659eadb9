"""Applies the options by which a Slurm job states its size. Each Slurm task becomes a chunk."""

from scheduling.core import host_ranges, units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobSpec, Submission
from scheduling.dialects.base import Aliases
from scheduling.dialects.options import GivenOption, ParsedOptions
from scheduling.dialects.slurm import node_lists, parsers, topology

_MEMORY = {
    "mem": "mem_per_node_bytes",
    "mem-per-cpu": "mem_per_cpu_bytes",
    "mem-per-gpu": "mem_per_gpu_bytes",
}
_COUNT_TASKS = ("ntasks", "nodes", "ntasks-per-node", "nodelist", "nodefile", *topology.COUNT_TASKS)
_GPU_COUNTS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")


def apply(options: ParsedOptions, submission: Submission, aliases: Aliases) -> None:
    """Apply the options for memory, cores, GPUs and tasks, and then those that derive from them."""
    spec = submission.spec
    _set_memory(options, spec)
    topology.apply(options, submission)
    node_lists.apply(options, submission)
    _refuse_different_gpu_types(options)
    if options.has_any("gpus", "gpus-per-node") or "gpu" in options.get("gres", ()):
        spec.gpu_type = ""  # An earlier source's. Within one source, a type holds for all options.
    for given in options.given:
        with given.quoted_in_errors():
            _apply_option(given, spec, aliases)
    if spec.gpus_per_socket:
        spec.gpus_per_node = spec.gpus_per_socket * (spec.sockets_per_node or 1)
    if options.has_any(*_COUNT_TASKS):
        _count_tasks(options, submission)
    if "ntasks-per-gpu" in options:
        if spec.total_gpus and not spec.count_given:
            spec.chunks[0].count = spec.total_gpus * options["ntasks-per-gpu"]
            spec.count_given = True
        elif not spec.total_gpus:
            spec.gpus_per_job = -(-spec.chunk_count // options["ntasks-per-gpu"])
    if spec.cpus_per_gpu and spec.total_gpus and "cpus-per-task" not in options:
        spec.chunks[0].ncpus = -(-spec.cpus_per_gpu * spec.total_gpus // spec.chunk_count)


def _refuse_different_gpu_types(options: ParsedOptions) -> None:
    """Of several options for GPUs the last counts, which would drop another's type in silence."""
    counts = [options[key] for key in _GPU_COUNTS if key in options]
    if counts and "gpu" in options.get("gres", ()):
        with options.last("gres").quoted_in_errors():
            counts.append(parsers.gpu_counts(options["gres"]["gpu"]))
    if len({frozenset(each) for each in counts if any(each)}) > 1:
        message = "two options ask for GPUs of different types; use one, as in --gpus=a100:1,t4:1"
        raise RequestError(ErrorCode.GPUS, message)


def _set_memory(options: ParsedOptions, spec: JobSpec) -> None:
    keys = [key for key in _MEMORY if key in options]
    if len(keys) > 1:
        with options.last(keys[1]).quoted_in_errors():
            message = "--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive."
            raise RequestError(ErrorCode.CONFLICT, message, message)
    for key in keys:
        spec.clear_memory()
        # Whichever option gives it, 0 means all of a node's memory.
        setattr(spec, _MEMORY[key if options[key] else "mem"], options[key])


def _apply_option(given: GivenOption, spec: JobSpec, aliases: Aliases) -> None:
    match given.option.key:
        case "cpus-per-task":
            for chunk in spec.chunks:
                chunk.ncpus = chunk.ompthreads = given.value
        case "gpus" | "gpus-per-node" | "gpus-per-task" | "gpus-per-socket" as key:
            _set_gpus(spec, key, given.value)
        case "gres":
            for name, amount in given.value.items():
                meaning = aliases.get(name, name)
                if meaning in ("gpu", "gpus"):
                    _set_gpus(spec, "gpus-per-node", parsers.gpu_counts(amount))
                else:
                    spec.node_resources[meaning] = amount
        case "licenses":
            spec.job_resources.update(given.value)
        case "tmp":
            spec.node_resources["scratch"] = units.format_exact_size(given.value)
        case "mincpus":
            spec.minimums["num_proc"] = given.value
        case "exclusive":
            spec.exclusive = True


def _set_gpus(spec: JobSpec, key: str, counts: dict[str, int]) -> None:
    spec.clear_gpus()
    count = sum(counts.values())
    if key == "gpus-per-task":
        if len(counts) > 1:
            raise ValueError("a task's GPUs are of one type; ask for several with --gres or --gpus")
        spec.chunks[0].ngpus = count
    else:
        setattr(spec, "gpus_per_job" if key == "gpus" else key.replace("-", "_"), count)
    if len(counts) == 1:
        spec.gpu_type = next(iter(counts)) or spec.gpu_type
    else:
        spec.gpu_type, spec.gpu_mix = "", counts


def _count_tasks(options: ParsedOptions, submission: Submission) -> None:
    """Set the numbers of tasks and nodes. Without --ntasks, the tasks follow from the nodes."""
    spec = submission.spec
    spec.min_nodes, spec.max_nodes = options.get("nodes", (spec.min_nodes, spec.max_nodes))
    spec.chunks_per_node = options.get("ntasks-per-node", spec.chunks_per_node)
    if spec.max_nodes and host_ranges.count(spec.required_hosts) > spec.max_nodes:
        # More nodes are named than the job may use, so any of them will do.
        spec.hosts = spec.required_hosts
        spec.required_hosts = []
    spec.required_hosts = host_ranges.written_out(spec.required_hosts)  # Each must be a node.
    if "ntasks" in options:
        spec.chunks = spec.chunks[:1]
        spec.slots = []
        spec.count_given = True
        spec.chunks[0].count = options["ntasks"]
    elif not spec.count_given:
        nodes = max(spec.min_nodes, len(spec.required_hosts))
        spec.chunks[0].count = nodes * (
            spec.chunks_per_node or topology.implied_tasks_per_node(spec)
        )
    if spec.chunk_count < spec.min_nodes:
        submission.warnings.append(
            f"can't run {spec.chunk_count} processes on {spec.min_nodes} nodes, "
            f"setting nnodes to {spec.chunk_count}"
        )
        spec.min_nodes = spec.max_nodes = spec.chunk_count
