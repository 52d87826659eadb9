"""Finds the queues, parallel environments and nodes that suit a request, however busy they are."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from itertools import compress
from operator import add
from typing import NamedTuple

from scheduling.core import gpu_types, requirements
from scheduling.core.limit_types import LimitType
from scheduling.core.size import Size
from scheduling.planner.cluster import (
    CPU_DIM,
    FIRST_CUSTOM_DIM,
    GPU_DIM,
    GPUS,
    MEM,
    NO_QOS,
    UNLIMITED,
    Amounts,
    Cluster,
    Host,
    Vector,
)
from scheduling.planner.resource_request import Items, ResourceRequest

# Each architecture as uname, Debian and the Grid Engines spell it.
_ARCHITECTURES = {
    "x86_64": ("amd64", "lx-amd64", "lx24-amd64", "lx26-amd64", "linux-x64"),
    "aarch64": ("arm64", "lx-arm64"),
}
# What a job's `--requirements` can test, beside the site's own resources.
ATTRIBUTES = {
    "name": "The node's name in Fairway; `hostname` is its own.",
    "arch": "As `uname -m` prints it.",
    "os": "`linux`.",
    "kernel": "As `uname -r` prints it.",
    "criu": "Whether it can take transparent checkpoints.",
    "cpus": "Its cores; likewise `gpus`.",
    "mem_total": "Its memory; likewise `swap_total`.",
    "features": "The set of its features.",
}
ATTRIBUTE_NAMES = {*ATTRIBUTES, "hostname", "gpus", "swap_total"}
_MAX_LISTED_HOSTS = 16  # A request for more named nodes marks the others as left out.
_MAX_NAMES_SHOWN = 10
_TOPOLOGY_WORDS = ("sockets", "cores on each socket", "threads on each core")


class CandidateQueue(NamedTuple):
    """One way to run a request: a queue and a parallel environment, with the nodes that suit.

    Requests that differ only in the nodes that they name share `all_hosts`, and each marks those
    that it leaves out. A list of nodes for each would not fit in memory on a large cluster.
    """

    queue: str
    parallel_environment: str
    rule: str  # That of the parallel environment: see `EnvironmentRule`.
    all_hosts: tuple[Host, ...]  # The least scarce come first.
    all_ids: frozenset[int]  # Of `all_hosts`.
    left_out: int = 0  # Bit N is set if the node with the id N does not suit after all.
    # Set if the job's limits would forbid some of the sizes that it could get on these nodes.
    # It is given the job's assignments.
    is_allowed_size: Callable[..., bool] | None = None
    headroom: tuple[tuple[LimitType, int], ...] = ()  # See placement_limits.py.

    def each_host(self) -> Iterable[Host]:
        """Go through `hosts` without listing them, for a caller that may stop early."""
        if not (left_out := self.left_out):
            return self.all_hosts
        return (host for host in self.all_hosts if not left_out >> host.id & 1)

    @property
    def hosts(self) -> tuple[Host, ...]:
        """The nodes that suit."""
        return tuple(self.each_host())

    @property
    def ids(self) -> frozenset[int]:
        """The ids of `hosts`."""
        return frozenset(host.id for host in self.each_host()) if self.left_out else self.all_ids

    def with_hosts(self, hosts: Iterable[Host]) -> "CandidateQueue":
        kept = tuple(hosts)
        ids = frozenset(host.id for host in kept)
        return self._replace(all_hosts=kept, all_ids=ids, left_out=0)


def _untyped_vector(cluster: Cluster, amounts: Amounts) -> Vector:
    """Leave out the types of GPU, since which a job gets depends on the node."""
    vector = cluster.vector(amounts)
    types = len(cluster.gpu_dimensions)
    return vector[:-types] + (0,) * types if types else vector


def _wanted_gpus(items: Items) -> dict[str, int]:
    typed = gpu_types.by_type(amounts := dict(items))
    untyped = amounts.get(GPUS, 0) - sum(typed.values())
    return {**typed, gpu_types.ANY: untyped} if untyped else typed


class WantedGpus(NamedTuple):
    """The GPUs of a request's parts, by the types that it names. See gpu_choice.py."""

    chunks: list[dict[str, int]]
    each_node: dict[str, int]
    first_node: dict[str, int]
    types: frozenset[str]  # All of those.


class ResolvedRequest:
    """A request as vectors of one cluster's resources, with the queues and nodes that suit it.

    Equal requests share one instance, so it can be hashed and compared by identity.
    """

    def __init__(
        self, cluster: Cluster, request: ResourceRequest, candidates: tuple[CandidateQueue, ...]
    ) -> None:
        self.request = request
        self.candidates = candidates
        self.scarcity = cluster.scarcity
        self.least_scarcity = cluster.scarcity_ranks[0]
        self.kinds_by_size = cluster.kinds_by_size
        self.reservation = cluster.reservations.get(request.reservation)
        # For each name of a node that it must use, and for each chunk's, the nodes so called.
        called = cluster.index.called
        self.required_ids = tuple(called([name]) for name in request.required_hosts)
        self.chunk_ids = tuple(called([c.host]) if c.host else None for c in request.chunks)
        self.chunks = [_untyped_vector(cluster, dict(chunk.amounts)) for chunk in request.chunks]
        self.copies = [chunk.copies for chunk in request.chunks]
        # Placement takes the chunks that name a node first, and then the largest.
        keys = [(c.host, v) for c, v in zip(request.chunks, self.chunks, strict=True)]
        self.chunk_order = sorted(range(len(keys)), key=keys.__getitem__)[::-1]
        # What a node gives beside its chunks.
        self.per_node = _untyped_vector(cluster, dict(request.each_node))
        first_node_extra = _untyped_vector(cluster, dict(request.first_node))
        self.on_first_node = tuple(map(add, self.per_node, first_node_extra))

        total = request.total()
        self.total = _untyped_vector(cluster, total)
        self.gpu_dimensions = cluster.gpu_dimensions
        self.gpus: WantedGpus | None = None  # It stays None if their number is all that matters.
        if self.total[GPU_DIM] and (self.gpu_dimensions or gpu_types.by_type(total)):
            parts = [_wanted_gpus(chunk.amounts) for chunk in request.chunks]
            fixed = _wanted_gpus(request.each_node), _wanted_gpus(request.first_node)
            self.gpus = WantedGpus(parts, *fixed, frozenset[str]().union(*parts, *fixed))
        self.size = Size(*self.total[:FIRST_CUSTOM_DIM])
        self.cpus = self.total[CPU_DIM]
        self.is_pooled = any(total[name] for name in cluster.pools)
        self.on_one_node = request.max_nodes == 1 or (sum(self.copies) == 1 and not request.slots)
        # The least that a node must have free to be of any use.
        self.smallest_chunk = tuple(map(min, zip(*self.chunks, strict=True)))
        with_one_chunk = tuple(map(add, self.smallest_chunk, self.per_node))
        self.min_on_node = self.total if self.on_one_node else with_one_chunk
        if types := len(self.gpu_dimensions):  # One may be overbooked: see `as_held_on`.
            self.min_on_node = self.min_on_node[:-types] + (-UNLIMITED,) * types

        queue = cluster.queue_rule(candidates[0].queue, request.qos) if candidates else None
        self.tier = queue.tier if queue else 0
        self.is_urgent = self.tier > 0
        self.qos_priority = cluster.qos.get(request.qos, NO_QOS).priority
        self.queue_priority = queue.priority if queue else 0

    def max_chunks_on(self, host: Host) -> int:
        request = self.request
        if request.chunks_per_socket and host.topology:
            return min(request.chunks_per_node, request.chunks_per_socket * host.topology[0])
        return request.chunks_per_node


def resolve(cluster: Cluster, request: ResourceRequest) -> ResolvedRequest:
    """Return the cluster's shared `ResolvedRequest` for a request."""
    reservation = cluster.reservations.get(request.reservation)
    resolved: ResolvedRequest | None = cluster.cache.get((request, reservation))
    if resolved is None:
        cluster.trim_cache()
        # Requests that differ only in size suit the same nodes.
        unsized = replace(request, chunks=(), each_node=(), first_node=(), slots=(), min_nodes=1)
        candidates = cluster.cache.get((unsized, reservation))
        if candidates is None:
            candidates = tuple(_candidate_queues(cluster, unsized))
            cluster.cache[unsized, reservation] = candidates
        resolved = ResolvedRequest(cluster, request, candidates)
        cluster.cache[request, reservation] = resolved
    return resolved


def _candidate_queues(cluster: Cluster, request: ResourceRequest) -> Iterator[CandidateQueue]:
    if request.reservation and request.reservation not in cluster.reservations:
        return
    called = cluster.index.called
    wanted = called(request.hosts) if request.hosts else None
    unwanted = called(request.excluded_hosts) | request.avoided
    in_any_queue = replace(request, queues=())
    suitable_in = cache(lambda queue: _suitable_nodes(cluster, queue, in_any_queue))
    for entry in request.queues:
        queue, _, pattern = entry.partition("@")
        if queue not in cluster.queues:
            continue
        only = wanted
        if pattern:
            only = called([pattern]) if wanted is None else wanted & called([pattern])
        candidate = _narrowed(cluster, suitable_in(queue), only, unwanted)
        for name, rule in _environments(cluster, queue, request.parallel_environment):
            in_environment = candidate._replace(parallel_environment=name, rule=rule)
            yield from _placement_sets(in_environment, request)


def _suitable_nodes(cluster: Cluster, queue: str, request: ResourceRequest) -> CandidateQueue:
    """Return a queue's nodes that suit a request, if the names that it lists are ignored.

    One node of each kind is tested, and requests that suit the same kinds share the result.
    """
    index = cluster.index
    names_used = requirements.parse(request.requirements).names if request.requirements else ()
    if "name" in names_used or "hostname" in names_used:
        kinds = index.singly
    elif request.requirements or request.minimums:
        kinds = index.by_all_but_names
    else:
        kinds = index.by_properties
    suits = cluster.cache.get(("suits", request))
    if suits is None:  # Admission asks again for each `queue@node` that the job names.
        suits = bytes(not _mismatch(kind[0], request) for kind in kinds)
        cluster.cache["suits", request] = suits
    reservation = cluster.reservations.get(request.reservation)
    key = ("suitable", queue, reservation, id(kinds), suits)
    candidate: CandidateQueue | None = cluster.cache.get(key)
    if candidate is None:
        ids = {host.id for kind in compress(kinds, suits) for host in kind}
        allowed = reservation.parts if reservation else cluster.queues[queue].hosts
        hosts = _in_order(cluster, ids if allowed is None else ids.intersection(allowed))
        candidate = CandidateQueue(queue, "", "", (), frozenset()).with_hosts(hosts)
        cluster.cache[key] = candidate
    return candidate


def _in_order(cluster: Cluster, ids: Iterable[int]) -> list[Host]:
    """Return these nodes, the least scarce first and otherwise in the cluster's order."""
    scarcity, positions = cluster.scarcity, cluster.index.positions
    order = sorted((scarcity.get(host, 0), positions[host]) for host in ids)
    return [cluster.hosts[position] for _, position in order]


def _narrowed(
    cluster: Cluster,
    candidate: CandidateQueue,
    only: frozenset[int] | None,
    unwanted: frozenset[int],
) -> CandidateQueue:
    """Leave out the unwanted nodes and, unless `only` is None, those that are not in it."""
    ids = candidate.all_ids
    if only is not None:
        if len(only) <= _MAX_LISTED_HOSTS:
            return candidate.with_hosts(_in_order(cluster, (only & ids) - unwanted))
        unwanted |= ids - only
    return candidate._replace(left_out=sum(1 << host for host in unwanted & ids))


def _environments(cluster: Cluster, queue: str, pattern: str) -> list[tuple[str, str]]:
    """Return the name and rule of each of a queue's parallel environments that match."""
    if not pattern:
        return [("", "fill")]
    return [
        (environment.name, environment.rule)
        for environment in cluster.environments
        if queue in environment.queues or not environment.queues
        if fnmatchcase(environment.name.lower(), pattern.lower())
    ]


def _placement_sets(candidate: CandidateQueue, request: ResourceRequest) -> list[CandidateQueue]:
    """Split a candidate into sets of like nodes, for a job whose nodes must be alike.

    The nodes that have no value for the attribute are a set too.
    """
    if not (request.group or request.same_features):
        return [candidate]
    alternatives = dict.fromkeys(request.features) if request.same_features else [frozenset[str]()]
    sets: dict[tuple[str, frozenset[str]], list[Host]] = {}
    for host in candidate.hosts:
        for features in alternatives:
            if features <= host.features:
                sets.setdefault((host.attributes.get(request.group, ""), features), []).append(host)
    return [candidate.with_hosts(hosts) for hosts in sets.values()] or [candidate]


def _attributes(host: Host) -> dict[str, object]:
    """Return what the expression of a job's `--requirements` sees of a node."""
    flags = {"True": True, "False": False}
    return {
        **host.capacity,
        **{name: flags.get(value, value) for name, value in host.attributes.items()},
        **host.facts,
        "name": host.name.lower(),
        "hostname": host.hostname.lower(),
        "arch": host.arch,
        "os": "linux",
        "cpus": host.cores,
        "mem_total": host.capacity[MEM],
        "swap_total": host.swap_bytes,
        "features": host.features,
    }


def first_mismatch(cluster: Cluster, hosts: Iterable[Host], request: ResourceRequest) -> str:
    """Name the first requirement that one of these nodes can never meet, or return ""."""
    wanted = cluster.index.called(request.hosts)
    unwanted = cluster.index.called(request.excluded_hosts) | request.avoided
    for host in hosts:
        if request.hosts and host.id not in wanted:
            more = " or the like" if len(request.hosts) > _MAX_NAMES_SHOWN else ""
            return f"the name {' or '.join(request.hosts[:_MAX_NAMES_SHOWN])}{more}"
        if host.id in unwanted:
            return "a name that the job does not exclude"
        if requirement := _mismatch(host, request):
            return requirement
    return ""


def _mismatch(host: Host, request: ResourceRequest) -> str:
    """Name the first requirement, other than its lists of names, that a node can never meet."""
    if host.harvested and not request.harvest:
        return "room for a job without --harvest, or that is not rerunnable: they are workstations"
    if request.features and not any(wanted <= host.features for wanted in request.features):
        return "the features " + " or ".join("&".join(sorted(f)) for f in request.features[:5])
    for least, has_now, words in zip(
        request.topology, host.topology or (), _TOPOLOGY_WORDS, strict=False
    ):
        if has_now < least:
            return f"{least} {words}"
    if host.threads_per_cpu < request.threads_per_cpu:
        return f"whole cores of {request.threads_per_cpu} threads to give"
    if request.arch and host.arch:
        names = (host.arch, "linux", f"lx-{host.arch}", *_ARCHITECTURES.get(host.arch, ()))
        if not any(fnmatchcase(n, pattern) for n in names for pattern in request.arch.split("|")):
            return f"the architecture {request.arch}"
    for name, wanted in request.attributes:
        has = host.attributes.get(name, "False" if wanted in ("True", "False") else "")
        # A node with no value for a site's own `gpu_type` has the types of its GPUs.
        values = (has, *(host.gpu_types if name in gpu_types.RESOURCE_NAMES and not has else ()))
        if not any(fnmatchcase(each, pattern) for each in values for pattern in wanted.split("|")):
            return f"{name}={wanted}"
    if request.requirements:
        test, names_used = requirements.parse(request.requirements)
        # A node that has never been reached is given the benefit of the doubt.
        unknown = not host.arch and names_used & {"arch", "kernel", "hostname", "swap_total"}
        if not unknown and not test(_attributes(host)):
            return f"what the job requires: {request.requirements}"
    idle = {"mem_free": host.capacity[MEM], "swap_free": host.swap_bytes}
    return next((f"enough {name}" for name in unmet_minimums(host, idle, request)), "")


def unmet_minimums(host: Host, measured: Amounts, request: ResourceRequest) -> list[str]:
    """Return the request's minimums that a node is below, given its free memory and swap."""
    if not request.minimums:
        return []
    has = {
        "num_proc": host.cores,
        "mem_total": host.capacity[MEM],
        "swap_total": host.swap_bytes,
        "virtual_total": host.capacity[MEM] + host.swap_bytes,
        "mem_free": measured["mem_free"],
        "swap_free": measured["swap_free"],
        "virtual_free": measured["mem_free"] + measured["swap_free"],
    }
    return [name for name, minimum in request.minimums if has[name] < minimum]
