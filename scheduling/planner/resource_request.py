"""The shape of a job: all that placement needs, and no more, so that equal shapes compare equal."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from scheduling.core.errors import ErrorCode, RequestError, excerpt, suggestion
from scheduling.core.jobspec import JobSpec
from scheduling.planner.cluster import CPUS, GPUS, MEM, UNLIMITED, ResourceRule

Items = tuple[tuple[str, int], ...]
_NODE_ITSELF = ("host", "vnode")
_BUILT_IN = ("walltime", "ncpus", "mem", "ngpus", "select", "place", "h_rt", "h_vmem", "memory")


class ChunkRequest(NamedTuple):
    copies: int
    amounts: Items
    host: str = ""


@dataclass(frozen=True)
class ResourceRequest:
    queues: tuple[str, ...]  # Each is `queue` or `queue@node pattern`.
    chunks: tuple[ChunkRequest, ...]
    each_node: Items = ()
    first_node: Items = ()
    slots: tuple[tuple[int, int], ...] = ()  # If given, there is one piece, with as many copies.
    parallel_environment: str = ""
    min_nodes: int = 1
    max_nodes: int = UNLIMITED
    chunks_per_node: int = UNLIMITED
    exclusive: bool = False
    all_memory: bool = False
    hosts: tuple[str, ...] = ()
    required_hosts: tuple[str, ...] = ()
    excluded_hosts: tuple[str, ...] = ()
    features: tuple[frozenset[str], ...] = ()
    same_features: bool = False
    group: str = ""  # The attribute in which all its nodes agree.
    arch: str = ""
    attributes: tuple[tuple[str, str], ...] = ()
    minimums: Items = ()
    requirements: str = ""
    reservation: str = ""
    harvest: bool = False
    avoided: frozenset[int] = frozenset()  # By a task that is being moved.

    def total(self) -> Counter[str]:
        """On the fewest nodes and slots."""
        total: Counter[str] = Counter()
        parts = [(chunk.copies, chunk.amounts) for chunk in self.chunks]
        for copies, items in (*parts, (self.min_nodes, self.each_node), (1, self.first_node)):
            total.update({name: copies * amount for name, amount in items})
        return total


def can_group_by(name: str, resources: Mapping[str, ResourceRule]) -> bool:
    return name in _NODE_ITSELF or (name in resources and not resources[name].is_consumed)


def to_resource_request(spec: JobSpec, resources: Mapping[str, ResourceRule]) -> ResourceRequest:
    """Refuses a resource that the site does not have."""
    attributes: dict[str, str] = {}

    def amounts(wanted: Mapping[str, str]) -> Counter[str]:
        found: Counter[str] = Counter()
        for name, text in wanted.items():
            if not (rule := resources.get(name)):
                hint = suggestion(name, (*_BUILT_IN, *resources))
                raise RequestError(
                    ErrorCode.RESOURCE, f"this site has no resource {name}{hint}", name
                )
            try:
                if rule.is_consumed:
                    found[name] = rule.amount(text)
                else:
                    attributes[name] = rule.attribute(text)
            except ValueError as error:
                message = f"{name}={excerpt(text)}: {error}"
                raise RequestError(ErrorCode.RESOURCE_VALUE, message, name) from None
        return found

    def with_memory(found: Counter[str]) -> Items:
        found[MEM] += (spec.mem_per_cpu_bytes or 0) * found[CPUS]
        found[MEM] += (spec.mem_per_gpu_bytes or 0) * found[GPUS]
        order = {CPUS: "0", MEM: "1", GPUS: "2"}
        return tuple(sorted((+found).items(), key=lambda item: order.get(item[0], item[0])))

    # What is asked for the whole job is shared out among the chunks; the first node has the rest.
    whole_job = amounts(spec.job_resources)
    whole_job.update({MEM: spec.mem_per_job_bytes or 0, GPUS: spec.gpus_per_job})
    sharers = 0 if spec.slots else spec.chunk_count
    shared = Counter({name: sharers and amount // sharers for name, amount in whole_job.items()})
    rest = Counter({name: amount - shared[name] * sharers for name, amount in whole_job.items()})
    chunks = []
    for chunk in spec.chunks:
        own = Counter({CPUS: chunk.ncpus or 1, MEM: chunk.mem_bytes or 0, GPUS: chunk.ngpus})
        own += amounts(chunk.resources) + shared
        chunks.append(ChunkRequest(chunk.count, with_memory(own), chunk.host))
    each_node = amounts(spec.node_resources)
    each_node.update({MEM: spec.mem_per_node_bytes or 0, GPUS: spec.gpus_per_node})
    on_one_node = spec.place == "pack" or spec.place_group in _NODE_ITSELF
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
        exclusive=spec.exclusive,
        all_memory=spec.mem_per_node_bytes == 0,
        hosts=tuple(spec.hosts),
        required_hosts=tuple(spec.required_hosts),
        excluded_hosts=tuple(spec.excluded_hosts),
        features=tuple(frozenset(map(str.lower, wanted)) for wanted in spec.features),
        same_features=spec.same_features,
        group=spec.place_group * (not on_one_node and can_group_by(spec.place_group, resources)),
        arch=spec.arch.lower(),
        attributes=tuple(sorted(attributes.items())),
        minimums=tuple(sorted(spec.minimums.items())),
        requirements=spec.requirements,
        reservation=spec.reservation,
        harvest=spec.harvest and spec.rerunnable,
    )
