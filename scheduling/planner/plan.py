"""One pass: first fit, in the order of the requests. Jobs of one shape are judged together."""

import heapq
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduling.planner.cluster import BOUNDLESS, Amounts, Cluster, Host
from scheduling.planner.demand import Demand
from scheduling.planner.matching import Choice, choices, lacking
from scheduling.planner.placement import Grant, place

NODES_PER_JOB = 1  # Agents cannot yet start one job together.


@dataclass(frozen=True)
class Snapshot:
    cluster: Cluster
    used: Mapping[int, Amounts] = field(default_factory=dict)  # By host.
    # The hosts that take jobs now, each with its `mem_free` and `swap_free`.
    available: Mapping[int, Amounts] = field(default_factory=dict)


class Request(NamedTuple):
    rank: tuple[int, ...]  # Lower goes first.
    job: int
    tasks: int  # How many may start now.


class Start(NamedTuple):
    job: int
    queue: str
    parallel_environment: str
    grants: list[Grant]


class Reason(NamedTuple):
    code: str
    text: str


class Plan(NamedTuple):
    starts: list[Start]
    reasons: dict[Demand, Reason]  # For each shape of which some task still waits.


class _Room:
    """What is free, as this pass gives it away."""

    def __init__(self, cluster: Cluster, used: Mapping[int, Amounts]) -> None:
        self.used = used
        self.by_host: dict[int, dict[str, int]] = {}
        self.pools = {
            name: rule.total - sum(amounts.get(name, 0) for amounts in used.values())
            for name, rule in cluster.resources.items()
            if rule.total is not None
        }

    def __call__(self, host: Host) -> Amounts:
        if host.id not in self.by_host:
            used = self.used.get(host.id, {})
            self.by_host[host.id] = {n: has - used.get(n, 0) for n, has in host.capacity.items()}
        return ChainMap(self.pools, self.by_host[host.id]) if self.pools else self.by_host[host.id]

    def allows(self, grants: list[Grant]) -> bool:
        wanted = sum((grant.amounts for grant in grants), Counter[str]())
        return all(wanted[name] <= max(left, 0) for name, left in self.pools.items())

    def take(self, grants: list[Grant]) -> None:
        for grant in grants:
            for name, amount in grant.amounts.items():
                (self.pools if name in self.pools else self.by_host[grant.host.id])[name] -= amount


def plan(snapshot: Snapshot, waiting: Mapping[Demand, Iterable[Request]]) -> Plan:
    """Each shape's requests must come in rank order. They are read only as far as they start."""
    room, result = _Room(snapshot.cluster, snapshot.used), Plan([], {})
    heads: list[tuple[Request, Demand, Iterator[Request]]] = []

    def advance(demand: Demand, requests: Iterator[Request]) -> None:
        if request := next(requests, None):
            heapq.heappush(heads, (request, demand, requests))

    for demand, requests in waiting.items():
        advance(demand, iter(requests))
    while heads:
        request, demand, rest = heapq.heappop(heads)
        usable = _usable(snapshot, demand)
        for _ in range(request.tasks):
            if not (found := _fit(demand, usable, room, NODES_PER_JOB)):
                result.reasons[demand] = _explain(snapshot, demand, usable)
                break
            choice, grants = found
            room.take(grants)
            result.starts.append(Start(request.job, *choice[:2], grants))
        else:
            advance(demand, rest)
    return result


def fit_when_idle(
    cluster: Cluster, demand: Demand, most_nodes: int = BOUNDLESS
) -> tuple[Choice, list[Grant]] | None:
    """Where the demand would go if nothing ran, or None if it can never run."""
    return _fit(demand, choices(cluster, demand), _Room(cluster, {}), most_nodes)


def _usable(snapshot: Snapshot, demand: Demand) -> list[Choice]:
    def takes(host: Host) -> bool:
        measured = snapshot.available.get(host.id)
        return measured is not None and not lacking(host, measured, demand)

    return [
        choice._replace(hosts=tuple(filter(takes, choice.hosts)))
        for choice in choices(snapshot.cluster, demand)
        if snapshot.cluster.queues[choice.queue].started and not demand.reservation
    ]


def _fit(
    demand: Demand, candidates: Iterable[Choice], room: _Room, most_nodes: int
) -> tuple[Choice, list[Grant]] | None:
    for choice in candidates:
        grants = place(demand, choice.rule, choice.hosts, room, most_nodes)
        if grants and room.allows(grants):
            return choice, grants
    return None


def _explain(snapshot: Snapshot, demand: Demand, usable: list[Choice]) -> Reason:
    cluster = snapshot.cluster
    wanted = cluster.describe(demand.total())
    if _fit(demand, usable, _Room(cluster, {}), NODES_PER_JOB):
        what = "a whole node" if demand.exclusive else wanted
        return Reason("resources", f"Waiting for {what} to be free")
    if demand.reservation:
        return Reason("reservation", f"Waiting for the reservation {demand.reservation}")
    if not fit_when_idle(cluster, demand):
        return Reason("never", f"Its queue's nodes cannot give {wanted} as they are set up now")
    if not fit_when_idle(cluster, demand, NODES_PER_JOB):
        return Reason("nodes", "It needs several nodes, and this release runs each job on one")
    if not usable:
        return Reason("queue", "An admin has stopped its queue from starting jobs")
    for host in (host for choice in choices(cluster, demand) for host in choice.hosts):
        if host.id in snapshot.available:
            for name in lacking(host, snapshot.available[host.id], demand):
                return Reason("resources", f"Waiting for a node with enough {name}")
    return Reason("unavailable", "The nodes that could run it are down or drained")
