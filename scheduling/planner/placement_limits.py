"""Keeps a placement within the limits whose use depends on the nodes that a job gets.

Those are the limits on nodes, on types of GPU, on memory and on the site's own resources. A job
that would pass one on the nodes that it prefers may still keep to it on others.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from scheduling.core import gpu_types
from scheduling.core.limit_types import (
    MEMORY,
    NO_AMOUNTS,
    NODES,
    LimitType,
    LimitUsage,
    NamedAmounts,
)
from scheduling.planner.bounds import min_slots
from scheduling.planner.cluster import CPU_DIM, GPU_DIM, MEM_DIM, UNLIMITED, Cluster
from scheduling.planner.matching import CandidateQueue, ResolvedRequest
from scheduling.planner.placement import (
    NodeAssignment,
    NodeAvailability,
    idle_availability,
    place,
    size_of,
)

Headroom = tuple[tuple[LimitType, int], ...]  # What is left under each of some caps.


def usage_of(cluster: Cluster, assignments: Sequence[NodeAssignment]) -> LimitUsage:
    """Return what a job counts for under its limits, in that place."""
    named = cluster.limited_amounts((each.host.id, each.amounts) for each in assignments)
    return LimitUsage.of_job(size_of(assignments), named)


def requested_amounts(cluster: Cluster, resolved: ResolvedRequest) -> NamedAmounts:
    """Return the least of the limited resources that a job takes, wherever it runs."""
    if not cluster.limited_names:
        return NO_AMOUNTS
    total = resolved.request.total() + Counter({NODES.resource: resolved.request.min_nodes})
    return NamedAmounts({name: total[name] for name in cluster.limited_names if total[name]})


def relevant(resolved: ResolvedRequest, headroom: Iterable[tuple[LimitType, int]]) -> Headroom:
    """Return the caps that the job could pass by the choice of its nodes."""
    request = resolved.request
    grows = bool(request.exclusive or request.each_node or request.slots)

    def matters(limit_type: LimitType) -> bool:
        if limit_type == NODES:
            return not resolved.on_one_node
        if limit_type == MEMORY:
            return grows or request.all_memory
        if limit_type.resource.startswith(gpu_types.PREFIX):
            return bool(request.exclusive or resolved.total[GPU_DIM])
        return limit_type.is_named and grows

    return tuple((each, max(left, 0)) for each, left in headroom if matters(each))


def is_within(usage: LimitUsage, headroom: Headroom) -> bool:
    return all(limit_type.amount_in(usage) <= left for limit_type, left in headroom)


def place_within(
    cluster: Cluster,
    resolved: ResolvedRequest,
    candidate: CandidateQueue,
    nodes: Iterable[NodeAvailability],
    max_slots: int,
) -> list[NodeAssignment] | None:
    """Do what `place` does, within the candidate's `headroom`."""
    if not candidate.headroom:
        return place(resolved, candidate.rule, nodes, max_slots)
    tried = _placements(resolved, candidate, list(nodes), max_slots)
    return next((p for p in tried if is_within(usage_of(cluster, p), candidate.headroom)), None)


def usage_if_over(
    cluster: Cluster, resolved: ResolvedRequest, candidate: CandidateQueue
) -> LimitUsage | None:
    """Return what the job would take, if even on idle nodes it would pass the `headroom`."""
    where = candidate.rule, candidate.all_ids, candidate.left_out, candidate.headroom
    key = ("over", resolved, cluster.limited_names, *where)
    if key not in cluster.cache:
        nodes = list(idle_availability(cluster, resolved, candidate))
        over = None
        for assignments in _placements(resolved, candidate, nodes, UNLIMITED):
            usage = usage_of(cluster, assignments)
            over = None if is_within(usage, candidate.headroom) else usage
            if not over:
                break
        cluster.trim_cache()
        cluster.cache[key] = over
    found: LimitUsage | None = cluster.cache[key]
    return found


def _placements(
    resolved: ResolvedRequest,
    candidate: CandidateQueue,
    nodes: list[NodeAvailability],
    max_slots: int,
) -> Iterator[list[NodeAssignment]]:
    """Yield the usual placement, and then those that may take less of a limited resource."""
    for order in _orders(candidate.headroom, nodes):
        slots = max_slots
        while assignments := place(resolved, candidate.rule, order, slots):
            yield assignments
            fewest, taken = min_slots(resolved, candidate), sum(sum(a.copies) for a in assignments)
            if taken <= fewest:
                break
            slots = max(taken * 3 // 4, fewest)  # Each step costs a placement, so they are few.


def _orders(headroom: Headroom, nodes: list[NodeAvailability]) -> Iterator[list[NodeAvailability]]:
    yield nodes
    if any(limit_type == MEMORY for limit_type, _ in headroom):
        yield sorted(nodes, key=lambda node: node.size[MEM_DIM])
    roomiest = sorted(nodes, key=lambda node: (-node.free[CPU_DIM], -node.free[GPU_DIM]))
    yield roomiest
    left: dict[str, int] = {}
    for limit_type, amount in headroom:
        if limit_type.resource.startswith(gpu_types.PREFIX):
            kind = limit_type.resource.removeprefix(gpu_types.PREFIX)
            left[kind] = min(amount, left.get(kind, amount))
    if left:

        def gpus_left(node: NodeAvailability) -> int:
            return min((left.get(k, UNLIMITED) for k in node.host.gpu_types), default=UNLIMITED)

        yield [node for node in roomiest if gpus_left(node) == UNLIMITED]
        yield sorted(filter(gpus_left, roomiest), key=gpus_left, reverse=True)
