"""Applies the formula of core/charging.py to a job's nodes, and to those that it may yet get.

A rate can depend on the nodes: on their size, and on their types of GPU. Budgets are therefore
checked against the least before a job is placed and against the real rate afterwards, and a cost
is quoted for the most.
"""

from collections.abc import Iterable
from operator import add, ge, sub
from typing import NamedTuple

from scheduling.core import charging, gpu_types
from scheduling.core.charging import NODE_SHARE, Billing, Holding, Rate
from scheduling.core.size import Size
from scheduling.planner.bounds import largest_size, smallest_size
from scheduling.planner.cluster import (
    CPUS,
    FIRST_CUSTOM_DIM,
    GPU_DIM,
    GPUS,
    MEM,
    MEM_DIM,
    UNLIMITED,
    Cluster,
    Host,
    Vector,
)
from scheduling.planner.gpu_choice import suitable_types
from scheduling.planner.matching import CandidateQueue, ResolvedRequest
from scheduling.planner.placement import (
    NodeAssignment,
    NodeAvailability,
    chunks_that_fit,
    idle_availability,
)


def billing_in(cluster: Cluster, queue: str) -> Billing:
    """Return how a queue's jobs are charged: by its own rule, or else by the site's."""
    rule = cluster.queues.get(queue)
    return (rule and rule.billing) or cluster.policy.billing


def _known(amount: int) -> int:
    return amount if amount < UNLIMITED >> 10 else 0


def _on(host: Host, size: Size) -> Holding:
    """Describe so much of a node. Its GPUs get a type if the node has only one."""
    has = host.capacity
    cores = host.cores if _known(has[CPUS]) else 0
    types = dict.fromkeys(host.gpu_types, size.gpus) if len(host.gpu_types) == 1 else {}
    held = Size(_known(size.cores), _known(size.mem_bytes), size.gpus)
    return Holding(held, Size(cores, _known(has.get(MEM, 0)), has.get(GPUS, 0)), types)


def rate_of(
    cluster: Cluster, queue: str, assignments: Iterable[NodeAssignment], mem_is_default: bool
) -> Rate:
    """Return the rate of a job that has these nodes."""
    holdings = []
    for each in assignments:
        holding = _on(each.host, Size(each.cores, each.amounts[MEM_DIM], each.amounts[GPU_DIM]))
        if each.host.has_mixed_gpus:
            typed = {name: each.amounts[n] for name, n in cluster.gpu_dimensions.items()}
            holding = holding._replace(gpus_by_type=typed)
        holdings.append(holding)
    return charging.rate(billing_in(cluster, queue), holdings, mem_is_default=mem_is_default)


def rate_on_nodes_like(cluster: Cluster, resolved: ResolvedRequest, queue: str, host: Host) -> Rate:
    """Return the least that a request costs if all of its nodes are like this one."""
    billing, size = billing_in(cluster, queue), resolved.size
    if billing.rule != NODE_SHARE:
        holding = Holding(size, gpus_by_type=_gpus_by_type(billing, resolved, [host], size, 0))
        return charging.rate(billing, [holding])
    if resolved.request.all_memory:
        size = size._replace(mem_bytes=host.capacity[MEM])
    return charging.rate(billing, [_on(host, size)], mem_is_default=resolved.request.mem_is_default)


class RateRange(NamedTuple):
    least: Rate
    most: Rate


def requested_rate(cluster: Cluster, queue: str, size: Size) -> Rate:
    """Return a lower bound on the rate of a job of this size, without looking at any node."""
    billing = billing_in(cluster, queue)
    cheapest = min([billing.gpus, *(weight for _, weight in billing.gpu_types)])
    return charging.rate(billing._replace(gpus=cheapest), [Holding(size)])


def rate_range(cluster: Cluster, resolved: ResolvedRequest, candidate: CandidateQueue) -> RateRange:
    """Return bounds on a job's rate, whichever of the candidate's nodes it gets."""
    billing = billing_in(cluster, candidate.queue)
    key = ("rates", resolved, billing, candidate.rule, candidate.all_ids, candidate.left_out)
    found: RateRange | None = cluster.cache.get(key)
    if found is None:
        cluster.trim_cache()
        found = cluster.cache[key] = _find_range(cluster, resolved, candidate, billing)
    return found


def _find_range(
    cluster: Cluster, resolved: ResolvedRequest, candidate: CandidateQueue, billing: Billing
) -> RateRange:
    request = resolved.request
    least = most = smallest_size(cluster, resolved, candidate)
    named = [ids for ids in (*resolved.required_ids, *resolved.chunk_ids) if ids]
    if named and (resolved.on_one_node or all(resolved.chunk_ids)):
        ids = frozenset[int]().union(*named)
        candidate = candidate.with_hosts(host for host in candidate.each_host() if host.id in ids)
    grows_with_nodes = request.each_node and not resolved.on_one_node
    if request.exclusive or request.all_memory or request.slots or grows_with_nodes:
        most = largest_size(cluster, resolved)
        most = most._replace(mem_bytes=_known(most.mem_bytes) or resolved.size.mem_bytes)
    if billing.rule == NODE_SHARE:
        has_only_cores = request.exclusive or (request.mem_is_default and not least.gpus)
        if not has_only_cores and (kinds := _kinds(cluster, resolved, candidate)):
            return RateRange(
                Rate(_least_share(resolved, kinds), least.gpus),
                Rate(_largest_share(resolved, candidate, kinds, most), most.gpus),
            )
        return RateRange(charging.unweighted(least), charging.unweighted(most))
    hosts = []
    if billing.gpu_types or request.all_memory or request.exclusive:
        kinds = _kinds(cluster, resolved, candidate)
        hosts = [node.host for node in kinds]
        if request.all_memory or request.exclusive:
            smallest = min((_known(node.size[MEM_DIM]) for node in kinds), default=0)
            least = least._replace(mem_bytes=max(resolved.size.mem_bytes, smallest))
    cheapest = Holding(least, gpus_by_type=_gpus_by_type(billing, resolved, hosts, least, 0))
    dearest = Holding(most, gpus_by_type=_gpus_by_type(billing, resolved, hosts, most, -1))
    return RateRange(charging.rate(billing, [cheapest]), charging.rate(billing, [dearest]))


def _kinds(
    cluster: Cluster, resolved: ResolvedRequest, candidate: CandidateQueue
) -> list[NodeAvailability]:
    """Return one idle node of each kind on which some of the job fits."""
    key = ("kinds", resolved.reservation, candidate.all_ids, candidate.left_out)
    kinds: list[NodeAvailability] | None = cluster.cache.get(key)
    if kinds is None:
        nodes = idle_availability(cluster, resolved, candidate)
        by_kind = {(n.size, cluster.sizes[n.host.id], n.host.kind): n for n in nodes}
        kinds = cluster.cache[key] = list(by_kind.values())
    return [node for node in kinds if all(map(ge, node.size, resolved.min_on_node))]


def _gpus_by_type(
    billing: Billing, resolved: ResolvedRequest, hosts: list[Host], size: Size, end: int
) -> dict[str, int]:
    """Give each GPU the cheapest type that it may have on these nodes or, with -1, the dearest."""
    if not (billing.gpu_types and size.gpus):
        return {}
    wanted = gpu_types.by_type(resolved.request.total())
    wanted[gpu_types.ANY] = size.gpus - sum(wanted.values())
    chosen: dict[str, int] = {}
    for pattern, count in wanted.items():
        with_gpus = (host for host in hosts if host.capacity.get(GPUS))
        if names := {name for host in with_gpus for name in suitable_types(host, pattern)}:
            name = sorted(names, key=billing.gpu_weight)[end]
            chosen[name] = chosen.get(name, 0) + count
    return chosen


def _share(resolved: ResolvedRequest, node: NodeAvailability, amounts: Vector) -> float:
    size = Size(*amounts[:FIRST_CUSTOM_DIM])
    if resolved.request.all_memory:
        size = size._replace(mem_bytes=node.size[MEM_DIM])
    holding = _on(node.host, size)
    return charging.share_of_node(holding, mem_is_default=resolved.request.mem_is_default)


def _least_share(resolved: ResolvedRequest, kinds: list[NodeAvailability]) -> int:
    cores, mem_bytes, gpus = resolved.size
    if resolved.on_one_node:
        return charging.whole_cores(min(_share(resolved, node, resolved.total) for node in kinds))
    # The memory may come from one kind of node, and the GPUs from another.
    of_memory = min(_share(resolved, node, (0, mem_bytes, 0)) for node in kinds)
    if resolved.request.all_memory:
        of_memory *= resolved.request.min_nodes
    with_gpus = (node for node in kinds if node.size[GPU_DIM])
    of_gpus = min((_share(resolved, node, (0, 0, gpus)) for node in with_gpus), default=0)
    return charging.whole_cores(max(cores, of_memory, of_gpus))


def _largest_share(
    resolved: ResolvedRequest, candidate: CandidateQueue, kinds: list[NodeAvailability], most: Size
) -> int:
    def dearest(amounts: Iterable[int]) -> float:
        held = tuple(amounts)
        return max(_share(resolved, node, held) for node in kinds)

    request = resolved.request
    if resolved.on_one_node:
        return charging.whole_cores(dearest(most))
    if request.all_memory:
        whole = [_on(node.host, most) for node in kinds]
        return charging.whole_cores(max(map(charging.share_of_node, whole)))
    copies = [most.cores // resolved.chunks[0][0]] if request.slots else resolved.copies
    node_count = min(sum(copies), request.max_nodes, len(candidate.all_ids))
    per_node = resolved.per_node[:FIRST_CUSTOM_DIM]
    first = dearest(map(sub, resolved.on_first_node, resolved.per_node))
    if len(copies) > 1 or not any(per_node):
        of_chunks = sum(n * dearest(c) for n, c in zip(copies, resolved.chunks, strict=True))
        return charging.whole_cores(of_chunks + node_count * dearest(per_node) + first)
    # The dearest layout has the most nodes, with as many of them full as can be.
    full = max(2, *(chunks_that_fit(resolved, candidate.rule, node) for node in kinds))
    full = min(full, max(request.chunks_per_node, 2))
    full_nodes, rest = divmod(copies[0] - node_count, full - 1)

    def with_chunks(count: int) -> float:
        return dearest(map(add, per_node, (count * amount for amount in resolved.chunks[0])))

    total = full_nodes * with_chunks(full)
    if others := max(node_count - full_nodes, 0):
        total += with_chunks(1 + rest) + (others - 1) * with_chunks(1)
    return charging.whole_cores(total + first)
