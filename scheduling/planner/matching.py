"""Finds the queues, parallel environments and nodes that suit a request, however busy they are."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from operator import add
from typing import NamedTuple

from scheduling.core import requirements
from scheduling.core.size import Size
from scheduling.planner.cluster import CPU_DIM, FIRST_CUSTOM_DIM, MEM, Amounts, Cluster, Host
from scheduling.planner.resource_request import ResourceRequest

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


class CandidateQueue(NamedTuple):
    """One way to run a request: a queue and a parallel environment, with the nodes that suit."""

    queue: str
    parallel_environment: str
    rule: str  # That of the parallel environment: see `EnvironmentRule`.
    hosts: tuple[Host, ...]  # The least scarce come first.
    ids: frozenset[int]  # Of `hosts`.
    # Set if the job's limits would forbid some of the sizes that it could get on these nodes.
    is_allowed_size: Callable[[Size], bool] | None = None

    def with_hosts(self, hosts: Iterable[Host]) -> "CandidateQueue":
        kept = tuple(hosts)
        return self._replace(hosts=kept, ids=frozenset(host.id for host in kept))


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
        self.chunks = [cluster.vector(dict(chunk.amounts)) for chunk in request.chunks]
        self.copies = [chunk.copies for chunk in request.chunks]
        # Placement takes the chunks that name a node first, and then the largest.
        keys = [(c.host, v) for c, v in zip(request.chunks, self.chunks, strict=True)]
        self.chunk_order = sorted(range(len(keys)), key=keys.__getitem__)[::-1]
        # What a node gives beside its chunks.
        self.per_node = cluster.vector(dict(request.each_node))
        first_node_extra = cluster.vector(dict(request.first_node))
        self.on_first_node = tuple(map(add, self.per_node, first_node_extra))

        total = request.total()
        self.total = cluster.vector(total)
        self.size = Size(*self.total[:FIRST_CUSTOM_DIM])
        self.cpus = self.total[CPU_DIM]
        self.is_pooled = any(total[name] for name in cluster.pools)
        self.on_one_node = request.max_nodes == 1 or (sum(self.copies) == 1 and not request.slots)
        # The least that a node must have free to be of any use.
        smallest_chunk = map(min, zip(*self.chunks, strict=True))
        with_one_chunk = tuple(map(add, smallest_chunk, self.per_node))
        self.min_on_node = self.total if self.on_one_node else with_one_chunk

        queue = cluster.queues.get(candidates[0].queue) if candidates else None
        self.is_urgent = queue.urgent if queue else False
        self.queue_priority = queue.priority if queue else 0


def resolve(cluster: Cluster, request: ResourceRequest) -> ResolvedRequest:
    """Return the cluster's shared `ResolvedRequest` for a request."""
    resolved: ResolvedRequest | None = cluster.cache.get(request)
    if resolved is None:
        cluster.trim_cache()
        # Requests that differ only in size suit the same nodes.
        unsized = replace(request, chunks=(), each_node=(), first_node=(), slots=(), min_nodes=1)
        candidates = cluster.cache.get(unsized)
        if candidates is None:
            candidates = cluster.cache[unsized] = tuple(_candidate_queues(cluster, unsized))
        resolved = cluster.cache[request] = ResolvedRequest(cluster, request, candidates)
    return resolved


def _candidate_queues(cluster: Cluster, request: ResourceRequest) -> Iterator[CandidateQueue]:
    reservation = cluster.reservations.get(request.reservation)
    if request.reservation and not reservation:
        return
    suitable = [host for host in cluster.hosts if not mismatch(host, request)]
    suitable.sort(key=lambda host: cluster.scarcity.get(host.id, 0))
    for entry in request.queues:
        queue, _, pattern = entry.partition("@")
        if queue not in cluster.queues:
            continue
        allowed = reservation.parts if reservation else cluster.queues[queue].hosts
        hosts = tuple(
            host
            for host in suitable
            if (allowed is None or host.id in allowed) and (not pattern or host.is_called(pattern))
        )
        ids = frozenset(host.id for host in hosts)
        for name, rule in _environments(cluster, queue, request.parallel_environment):
            yield from _placement_sets(CandidateQueue(queue, name, rule, hosts, ids), request)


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


def mismatch(host: Host, request: ResourceRequest) -> str:
    """Name the first requirement that a node can never meet, or return ""."""
    if request.hosts and not any(map(host.is_called, request.hosts)):
        return f"the name {' or '.join(request.hosts)}"
    if host.id in request.avoided or any(map(host.is_called, request.excluded_hosts)):
        return "a name that the job does not exclude"
    if host.harvested and not request.harvest:
        return "room for a job without --harvest, or that is not rerunnable: they are workstations"
    if request.features and not any(wanted <= host.features for wanted in request.features):
        return "the features " + " or ".join("&".join(sorted(f)) for f in request.features[:5])
    if request.arch and host.arch:
        names = (host.arch, "linux", f"lx-{host.arch}", *_ARCHITECTURES.get(host.arch, ()))
        if not any(fnmatchcase(n, pattern) for n in names for pattern in request.arch.split("|")):
            return f"the architecture {request.arch}"
    for name, wanted in request.attributes:
        has = host.attributes.get(name, "False" if wanted in ("True", "False") else "")
        if not any(fnmatchcase(has, pattern) for pattern in wanted.split("|")):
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
