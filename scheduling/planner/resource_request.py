"""What a job asks of the cluster: only what placement needs, so equal requests compare equal."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from scheduling.core import gpu_types
from scheduling.core.errors import ErrorCode, RequestError, did_you_mean, excerpt
from scheduling.core.jobspec import Chunk, JobSpec
from scheduling.planner.cluster import CPUS, GPUS, MEM, UNLIMITED, ResourceRule

Items = tuple[tuple[str, int], ...]  # Amounts by name, in a form that can be hashed.
_NODE_ITSELF = ("host", "vnode")
_BUILT_IN = ("walltime", "ncpus", "mem", "ngpus", "select", "place", "h_rt", "h_vmem", "memory")


class ChunkRequest(NamedTuple):
    """Copies of a chunk, which as in PBS is resources that must come from one node."""

    copies: int
    amounts: Items
    host: str = ""


@dataclass(frozen=True, slots=True)
class ResourceRequest:
    """The fields of a `JobSpec` that bear on placement, whichever dialect they came from."""

    queues: tuple[str, ...]  # Each is `queue` or `queue@node pattern`.
    chunks: tuple[ChunkRequest, ...]
    each_node: Items = ()  # What it needs on each of its nodes, beside the chunks.
    first_node: Items = ()  # What it needs on its first node, beside that.
    slots: tuple[tuple[int, int], ...] = ()  # Ranges for the copies of its one chunk.
    parallel_environment: str = ""
    min_nodes: int = 1
    max_nodes: int = UNLIMITED
    chunks_per_node: int = UNLIMITED
    chunks_per_socket: int = 0  # 0 is no limit.
    topology: tuple[int, ...] = ()  # The least that a node must have: see `Host.topology`.
    threads_per_cpu: int = 1
    exclusive: bool = False
    all_memory: bool = False
    mem_is_default: bool = False  # The job asked for none, which bears on its charge.
    hosts: tuple[str, ...] = ()
    required_hosts: tuple[str, ...] = ()
    excluded_hosts: tuple[str, ...] = ()
    features: tuple[frozenset[str], ...] = ()  # Alternatives. A node must have all of one.
    same_features: bool = False  # All its nodes must meet the same alternative.
    group: str = ""  # The attribute in which all its nodes agree.
    arch: str = ""
    attributes: tuple[tuple[str, str], ...] = ()
    minimums: Items = ()  # Grid Engine's mem_free and the like, which use nothing up.
    requirements: str = ""
    reservation: str = ""
    harvest: bool = False
    qos: str = ""
    avoided: frozenset[int] = frozenset()  # The nodes that a migrating task must not use.

    def total(self) -> Counter[str]:
        """Add up the amounts, for the fewest nodes and slots that it allows."""
        total: Counter[str] = Counter()
        parts = [(chunk.copies, chunk.amounts) for chunk in self.chunks]
        for copies, items in (*parts, (self.min_nodes, self.each_node), (1, self.first_node)):
            total.update({name: copies * amount for name, amount in items})
        return total


def can_group_by(name: str, resources: Mapping[str, ResourceRule]) -> bool:
    """Tell whether `place=group=NAME` names something in which nodes can be alike."""
    return name in _NODE_ITSELF or (name in resources and not resources[name].is_consumed)


def _in_whole_cores(spec: JobSpec) -> JobSpec:
    """Return the same request in cores, for a job whose CPUs are threads."""
    [task], threads, together = spec.chunks, spec.cpus_per_core, spec.tasks_placed_together
    chunk = replace(task, count=task.count // together, ngpus=task.ngpus * together)
    chunk.ncpus = (task.ncpus or 1) * together // threads
    chunk.mem_bytes = task.mem_bytes and task.mem_bytes * together
    return replace(
        spec,
        chunks=[chunk],
        cpus_per_core=1,
        mem_per_cpu_bytes=spec.mem_per_cpu_bytes and spec.mem_per_cpu_bytes * threads,
        chunks_per_node=spec.chunks_per_node and spec.chunks_per_node // together,
        tasks_per_socket=spec.tasks_per_socket // together,
    )


def _check_gpu_types(spec: JobSpec, resources: Mapping[str, ResourceRule]) -> None:
    """Check the types that the job names, other than as values of the site's own resources."""
    names = {gpu_types.wanted_type(spec, chunk, resources) for chunk in spec.chunks} - {""}
    for name in sorted(names):
        try:
            gpu_types.parse(name)
            if len(names) > gpu_types.MAX_TYPES:
                raise ValueError(f"a job may name {gpu_types.MAX_TYPES} types of GPU at most")
            if not spec.total_gpus:
                raise ValueError("the job names a type of GPU, and asks for none; give a number")
        except ValueError as error:
            raise RequestError(ErrorCode.GPUS, f"{excerpt(name)}: {error}", name) from None


def to_resource_request(spec: JobSpec, resources: Mapping[str, ResourceRule]) -> ResourceRequest:
    """Convert a spec. Raises `RequestError` for a resource that the site does not have."""
    if spec.cpus_per_core > 1:
        request = to_resource_request(_in_whole_cores(spec), resources)
        return replace(request, threads_per_cpu=spec.cpus_per_core)
    _check_gpu_types(spec, resources)
    attributes: dict[str, str] = {}

    def gpus(count: int, chunk: Chunk = spec.chunks[0]) -> dict[str, int]:
        """Return so many GPUs by type. Until `with_memory`, `GPUS` is only those of any type."""
        if not count:
            return {}
        others = [name for name, rule in resources.items() if rule.kind != "text"]
        typed = gpu_types.split(spec, chunk, count, others)
        named = {gpu_types.PREFIX + name: each for name, each in typed.items()}
        return {GPUS: count - sum(typed.values()), **named}

    def amounts(wanted: Mapping[str, str]) -> Counter[str]:
        """Parse the site's own resources. Those that are only matched go into `attributes`."""
        consumed: Counter[str] = Counter()
        for name, text in wanted.items():
            if not (rule := resources.get(name)):
                if name in gpu_types.RESOURCE_NAMES:
                    continue
                hint = did_you_mean(name, (*_BUILT_IN, *resources))
                message = f"this site has no resource {name}{hint}"
                raise RequestError(ErrorCode.RESOURCE, message, name)
            try:
                if rule.is_consumed:
                    consumed[name] = rule.amount(text)
                else:
                    attributes[name] = rule.attribute(text)
            except ValueError as error:
                message = f"{name}={excerpt(text)}: {error}"
                raise RequestError(ErrorCode.RESOURCE_VALUE, message, name) from None
        return consumed

    def with_memory(asked: Counter[str]) -> Items:
        """Add the memory for each core and GPU, and sort the amounts as messages list them."""
        asked[GPUS] += sum(gpu_types.by_type(asked).values())
        asked[MEM] += (spec.mem_per_cpu_bytes or 0) * asked[CPUS]
        asked[MEM] += (spec.mem_per_gpu_bytes or 0) * asked[GPUS]
        names = (CPUS, MEM, GPUS, *sorted(asked.keys() - {CPUS, MEM, GPUS}))
        return tuple((name, asked[name]) for name in names if asked[name] > 0)

    # What is asked for the whole job is shared out among the chunks; the first node has the rest.
    whole_job = amounts(spec.job_resources)
    whole_job.update({MEM: spec.mem_per_job_bytes or 0, **gpus(spec.gpus_per_job)})
    sharers = 0 if spec.slots else spec.chunk_count
    shared = Counter({name: amount // sharers for name, amount in whole_job.items() if sharers})
    rest = Counter({name: amount - shared[name] * sharers for name, amount in whole_job.items()})
    chunks = []
    for chunk in spec.chunks:
        own = Counter({CPUS: chunk.ncpus or 1, MEM: chunk.mem_bytes or 0})
        own.update(gpus(chunk.ngpus, chunk))
        own += amounts(chunk.resources) + shared
        chunks.append(ChunkRequest(chunk.count, with_memory(own), chunk.host))
    each_node = amounts(spec.node_resources)
    each_node.update({MEM: spec.mem_per_node_bytes or 0, **gpus(spec.gpus_per_node)})
    topology = spec.sockets_per_node, spec.cores_per_socket, spec.threads_per_core
    for name in attributes.keys() & gpu_types.RESOURCE_NAMES:
        # Each chunk's GPUs have their type already, and the job's nodes cannot all have two.
        if len({chunk.resources.get(name) for chunk in spec.chunks if chunk.ngpus} - {None}) > 1:
            del attributes[name]
    on_one_node = spec.place == "pack" or spec.place_group in _NODE_ITSELF
    is_grouped = not on_one_node and can_group_by(spec.place_group, resources)
    return ResourceRequest(
        queues=tuple(spec.queues),
        chunks=tuple(chunks),
        each_node=with_memory(each_node),
        first_node=with_memory(rest),
        slots=tuple(spec.slots),
        parallel_environment=spec.parallel_environment,
        min_nodes=spec.node_count,
        max_nodes=1 if on_one_node else spec.max_nodes or UNLIMITED,
        chunks_per_node=1 if spec.place == "scatter" else spec.chunks_per_node or UNLIMITED,
        chunks_per_socket=spec.tasks_per_socket,
        topology=topology if any(topology) else (),
        exclusive=spec.exclusive,
        all_memory=spec.mem_per_node_bytes == 0,
        mem_is_default=spec.mem_is_default and spec.mem_per_node_bytes is None,
        hosts=tuple(spec.hosts),
        required_hosts=tuple(spec.required_hosts),
        excluded_hosts=tuple(spec.excluded_hosts),
        features=tuple(frozenset(map(str.lower, wanted)) for wanted in spec.features),
        same_features=spec.same_features,
        group=spec.place_group if is_grouped else "",
        arch=spec.arch.lower(),
        attributes=tuple(sorted(attributes.items())),
        minimums=tuple(sorted(spec.minimums.items())),
        requirements=spec.requirements,
        reservation=spec.reservation,
        harvest=spec.harvest and spec.rerunnable,
        qos=spec.qos,
    )
