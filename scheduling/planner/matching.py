"""Which queues, parallel environments and nodes a demand could use, however busy they are."""

from dataclasses import replace
from fnmatch import fnmatchcase
from operator import add
from typing import NamedTuple

from scheduling.core import requirements
from scheduling.planner.cluster import MEM, Amounts, Cluster, Host
from scheduling.planner.resource_request import ResourceRequest

# Each architecture as uname, Debian and the Grid Engines spell it.
_ARCHITECTURES = {
    "x86_64": ("amd64", "lx-amd64", "lx24-amd64", "lx26-amd64", "linux-x64"),
    "aarch64": ("arm64", "lx-arm64"),
}


_REMEMBERED = 20_000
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
    queue: str
    parallel_environment: str
    rule: str
    hosts: tuple[Host, ...]
    ids: frozenset[int]
    allowed: tuple[int, int] | None = None  # The cores and GPUs that limits leave, if that matters.


class ResolvedRequest:
    """A demand, worked out for one cluster. Equal demands share one, which hashes fast."""

    def __init__(
        self, cluster: Cluster, request: ResourceRequest, candidates: tuple[CandidateQueue, ...]
    ) -> None:
        self.request, self.candidates, self.scarcity = request, candidates, cluster.scarcity
        self.chunks = [cluster.vector(dict(chunk.amounts)) for chunk in request.chunks]
        self.copies = [chunk.copies for chunk in request.chunks]
        self.each = cluster.vector(dict(request.each_node))
        self.first = tuple(map(add, self.each, cluster.vector(dict(request.first_node))))
        self.total = cluster.vector(request.total())
        self.cpus, self.gpus = self.total[0], self.total[2]
        self.is_pooled = any(request.total()[name] for name in cluster.pools)
        self.on_one_node = request.max_nodes == 1 or (sum(self.copies) == 1 and not request.slots)
        # The least that a node must have free to be of any use.
        least = tuple(map(min, zip(*self.chunks, strict=True)))
        self.least = self.total if self.on_one_node else tuple(map(add, least, self.each))
        queue = cluster.queues.get(candidates[0].queue) if candidates else None
        self.is_urgent, self.queue_points = (queue.urgent, queue.priority) if queue else (False, 0)


def trim_cache(cluster: Cluster) -> None:
    if len(cluster.memo) > _REMEMBERED:
        cluster.memo.clear()


def resolve(cluster: Cluster, request: ResourceRequest) -> ResolvedRequest:
    if not (resolved := cluster.memo.get(request)):
        trim_cache(cluster)
        # Demands that differ only in size suit the same nodes.
        kind = replace(request, chunks=(), each_node=(), first_node=(), slots=(), min_nodes=1)
        if (found := cluster.memo.get(kind)) is None:
            found = cluster.memo[kind] = _candidate_queues(cluster, kind)
        resolved = cluster.memo[request] = ResolvedRequest(cluster, request, found)
    return resolved


def _candidate_queues(cluster: Cluster, request: ResourceRequest) -> tuple[CandidateQueue, ...]:
    suitable = [host for host in cluster.hosts if not mismatch(host, request)]
    suitable.sort(key=lambda host: cluster.scarcity.get(host.id, 0))
    advance_reservation = cluster.reservations.get(request.reservation)
    found = []
    for entry in request.queues:
        name, _, pattern = entry.partition("@")
        if not (queue := cluster.queues.get(name)) or (
            request.reservation and not advance_reservation
        ):
            continue
        allowed = advance_reservation.parts if advance_reservation else queue.hosts
        hosts = tuple(
            host
            for host in suitable
            if (allowed is None or host.id in allowed) and (not pattern or host.is_called(pattern))
        )
        ids, wanted = frozenset(host.id for host in hosts), request.parallel_environment.lower()
        if not wanted:
            found.append(CandidateQueue(name, "", "fill", hosts, ids))
        for offer in cluster.environments if wanted else ():
            if (name in offer.queues or not offer.queues) and fnmatchcase(
                offer.name.lower(), wanted
            ):
                found.append(CandidateQueue(name, offer.name, offer.rule, hosts, ids))
    return tuple(part for candidate in found for part in _placement_sets(candidate, request))


def _placement_sets(candidate: CandidateQueue, request: ResourceRequest) -> list[CandidateQueue]:
    """A job whose nodes must be alike has a choice for each set of such nodes.

    Nodes that have no value for the attribute are a set too.
    """
    if not (request.group or request.same_features):
        return [candidate]
    sets: dict[tuple[str, frozenset[str]], list[Host]] = {}
    for host in candidate.hosts:
        for wanted in (
            dict.fromkeys(request.features) if request.same_features else [frozenset[str]()]
        ):
            if wanted <= host.features:
                sets.setdefault((host.attributes.get(request.group, ""), wanted), []).append(host)
    return [
        candidate._replace(hosts=tuple(hosts), ids=frozenset(host.id for host in hosts))
        for hosts in sets.values()
    ] or [candidate]


def _attributes(host: Host) -> dict[str, object]:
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
    """The first requirement that this node can never meet, or nothing."""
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
        test, read = requirements.parse(request.requirements)
        unknown = not host.arch and read & {"arch", "kernel", "hostname", "swap_total"}
        if not unknown and not test(_attributes(host)):
            return f"what the job requires: {request.requirements}"
    idle = {"mem_free": host.capacity[MEM], "swap_free": host.swap_bytes}
    return next((f"enough {name}" for name in lacking(host, idle, request)), "")


def lacking(host: Host, measured: Amounts, request: ResourceRequest) -> list[str]:
    """Which of the demand's minimums the node is below, given its free memory and swap."""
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
    return [name for name, least in request.minimums if has[name] < least]
