"""Which queues, parallel environments and nodes a demand could use, however busy they are."""

from dataclasses import replace
from fnmatch import fnmatchcase
from operator import add
from typing import NamedTuple

from scheduling.core import requirements
from scheduling.planner.cluster import MEM, Amounts, Cluster, Host
from scheduling.planner.resource_request import Demand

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


class Choice(NamedTuple):
    queue: str
    parallel_environment: str
    rule: str
    hosts: tuple[Host, ...]
    ids: frozenset[int]
    allowed: tuple[int, int] | None = None  # The cores and GPUs that limits leave, if that matters.


class Need:
    """A demand, worked out for one cluster. Equal demands share one, which hashes fast."""

    def __init__(self, cluster: Cluster, demand: Demand, choices: tuple[Choice, ...]) -> None:
        self.demand, self.choices, self.scarcity = demand, choices, cluster.scarcity
        self.pieces = [cluster.vector(dict(piece.amounts)) for piece in demand.pieces]
        self.copies = [piece.copies for piece in demand.pieces]
        self.each = cluster.vector(dict(demand.each_node))
        self.first = tuple(map(add, self.each, cluster.vector(dict(demand.first_node))))
        self.total = cluster.vector(demand.total())
        self.cpus, self.gpus = self.total[0], self.total[2]
        self.is_pooled = any(demand.total()[name] for name in cluster.pools)
        self.on_one_node = demand.max_nodes == 1 or (sum(self.copies) == 1 and not demand.slots)
        # The least that a node must have free to be of any use.
        least = tuple(map(min, zip(*self.pieces, strict=True)))
        self.least = self.total if self.on_one_node else tuple(map(add, least, self.each))
        queue = cluster.queues.get(choices[0].queue) if choices else None
        self.is_urgent, self.queue_points = (queue.urgent, queue.priority) if queue else (False, 0)


def bound_memory(cluster: Cluster) -> None:
    if len(cluster.memo) > _REMEMBERED:
        cluster.memo.clear()


def need_of(cluster: Cluster, demand: Demand) -> Need:
    if not (need := cluster.memo.get(demand)):
        bound_memory(cluster)
        # Demands that differ only in size suit the same nodes.
        kind = replace(demand, pieces=(), each_node=(), first_node=(), slots=(), min_nodes=1)
        if (found := cluster.memo.get(kind)) is None:
            found = cluster.memo[kind] = _choices(cluster, kind)
        need = cluster.memo[demand] = Need(cluster, demand, found)
    return need


def _choices(cluster: Cluster, demand: Demand) -> tuple[Choice, ...]:
    suitable = [host for host in cluster.hosts if not mismatch(host, demand)]
    suitable.sort(key=lambda host: cluster.scarcity.get(host.id, 0))
    window = cluster.reservations.get(demand.reservation)
    found = []
    for entry in demand.queues:
        name, _, pattern = entry.partition("@")
        if not (queue := cluster.queues.get(name)) or (demand.reservation and not window):
            continue
        allowed = window.parts if window else queue.hosts
        hosts = tuple(
            host
            for host in suitable
            if (allowed is None or host.id in allowed) and (not pattern or host.is_called(pattern))
        )
        ids, wanted = frozenset(host.id for host in hosts), demand.parallel_environment.lower()
        if not wanted:
            found.append(Choice(name, "", "fill", hosts, ids))
        for offer in cluster.environments if wanted else ():
            if (name in offer.queues or not offer.queues) and fnmatchcase(
                offer.name.lower(), wanted
            ):
                found.append(Choice(name, offer.name, offer.rule, hosts, ids))
    return tuple(part for choice in found for part in _placement_sets(choice, demand))


def _placement_sets(choice: Choice, demand: Demand) -> list[Choice]:
    """A job whose nodes must be alike has a choice for each set of such nodes.

    Nodes that have no value for the attribute are a set too.
    """
    if not (demand.group or demand.same_features):
        return [choice]
    sets: dict[tuple[str, frozenset[str]], list[Host]] = {}
    for host in choice.hosts:
        for wanted in (
            dict.fromkeys(demand.features) if demand.same_features else [frozenset[str]()]
        ):
            if wanted <= host.features:
                sets.setdefault((host.attributes.get(demand.group, ""), wanted), []).append(host)
    return [
        choice._replace(hosts=tuple(hosts), ids=frozenset(host.id for host in hosts))
        for hosts in sets.values()
    ] or [choice]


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


def mismatch(host: Host, demand: Demand) -> str:
    """The first requirement that this node can never meet, or nothing."""
    if demand.hosts and not any(map(host.is_called, demand.hosts)):
        return f"the name {' or '.join(demand.hosts)}"
    if host.id in demand.avoided or any(map(host.is_called, demand.excluded_hosts)):
        return "a name that the job does not exclude"
    if host.harvested and not demand.harvest:
        return "room for a job without --harvest, or that is not rerunnable: they are workstations"
    if demand.features and not any(wanted <= host.features for wanted in demand.features):
        return "the features " + " or ".join("&".join(sorted(f)) for f in demand.features[:5])
    if demand.arch and host.arch:
        names = (host.arch, "linux", f"lx-{host.arch}", *_ARCHITECTURES.get(host.arch, ()))
        if not any(fnmatchcase(n, pattern) for n in names for pattern in demand.arch.split("|")):
            return f"the architecture {demand.arch}"
    for name, wanted in demand.attributes:
        has = host.attributes.get(name, "False" if wanted in ("True", "False") else "")
        if not any(fnmatchcase(has, pattern) for pattern in wanted.split("|")):
            return f"{name}={wanted}"
    if demand.requirements:
        test, read = requirements.parse(demand.requirements)
        unknown = not host.arch and read & {"arch", "kernel", "hostname", "swap_total"}
        if not unknown and not test(_attributes(host)):
            return f"what the job requires: {demand.requirements}"
    idle = {"mem_free": host.capacity[MEM], "swap_free": host.swap_bytes}
    return next((f"enough {name}" for name in lacking(host, idle, demand)), "")


def lacking(host: Host, measured: Amounts, demand: Demand) -> list[str]:
    """Which of the demand's minimums the node is below, given its free memory and swap."""
    if not demand.minimums:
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
    return [name for name, least in demand.minimums if has[name] < least]
