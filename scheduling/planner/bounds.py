"""The least and the most that a job can be granted, which may be more than it asks for.

An exclusive job gets all of each node, a range of slots gets what is free, and what is asked for
each node grows with their number. Limits are checked against the least, and a cost is quoted for
the most.
"""

from itertools import accumulate

from scheduling.core.size import Size
from scheduling.planner.cluster import CPU_DIM, GPU_DIM, MEM_DIM, UNLIMITED, Cluster, Vector
from scheduling.planner.matching import CandidateQueue, ResolvedRequest
from scheduling.planner.placement import (
    NodeAvailability,
    chunks_that_fit,
    idle_availability,
    place,
    size_of,
    slots_per_node,
)


def smallest_size(cluster: Cluster, resolved: ResolvedRequest, candidate: CandidateQueue) -> Size:
    """Return the least of each resource. Each may come from another choice of nodes."""
    if not resolved.request.exclusive:
        return resolved.size
    key = ("least", resolved, candidate.rule, candidate.all_ids, candidate.left_out)
    least: Size | None = cluster.cache.get(key)
    if least is None:
        nodes = list(idle_availability(cluster, resolved, candidate))
        slots = min_slots(resolved, candidate)

        def on_smallest_nodes(dimension: int) -> Size:
            smallest_first = sorted(nodes, key=lambda node: node.size[dimension])
            return size_of(place(resolved, candidate.rule, smallest_first, slots) or [])

        smallest = map(min, on_smallest_nodes(CPU_DIM), on_smallest_nodes(GPU_DIM))
        least = cluster.cache[key] = Size(*map(max, resolved.size, smallest))
    return least


def min_slots(resolved: ResolvedRequest, candidate: CandidateQueue) -> int:
    """Return the fewest slots that a range allows, or `UNLIMITED` if the job has no range."""
    multiple = slots_per_node(candidate.rule) or 1
    rounded_up = (low + -low % multiple for low, _ in resolved.request.slots)
    return min(rounded_up, default=UNLIMITED)


def largest_size(cluster: Cluster, resolved: ResolvedRequest) -> Size:
    """Return the most of each resource, in any of the job's queues and whichever nodes are free.

    A node whose size is not known yet is taken to be like the others, if there are any.
    """
    key = ("most", resolved)
    most: Size | None = cluster.cache.get(key)
    if most is None:
        sizes = [resolved.size]
        for candidate in resolved.candidates:
            nodes = list(idle_availability(cluster, resolved, candidate))
            known = [n for n in nodes if UNLIMITED not in (n.size[CPU_DIM], n.size[MEM_DIM])]
            if place(resolved, candidate.rule, known):
                nodes = known
            sizes += _worst_cases(resolved, candidate.rule, nodes)
        most = cluster.cache[key] = Size(*map(max, zip(*sizes, strict=True)))
    return most


def _worst_cases(resolved: ResolvedRequest, rule: str, nodes: list[NodeAvailability]) -> list[Size]:
    """Return sizes among which each resource has the most that the job can get on these nodes."""
    request = resolved.request
    on_idle = place(resolved, rule, nodes)
    if not on_idle:
        return []
    chunks = sum(sum(assignment.copies) for assignment in on_idle)
    idle_size = size_of(on_idle)
    if not (request.exclusive or request.all_memory):
        # On a busy cluster it may spread over more nodes, and each adds the per-node amounts.
        node_count = min(chunks, len(nodes), 1 if rule == "single" else request.max_nodes)
        extra = 0 if slots_per_node(rule) else max(node_count - len(on_idle), 0)
        pairs = zip(idle_size, resolved.per_node, strict=False)
        return [Size(*(amount + extra * per_node for amount, per_node in pairs))]

    cases = [idle_size]
    # A node that can take the whole job is never joined by another.
    partial = nodes
    if not (request.required_hosts or any(chunk.host for chunk in request.chunks)):
        samples = {_node_type(node): node for node in nodes}
        alone = {key: place(resolved, rule, [node]) or [] for key, node in samples.items()}
        cases += map(size_of, alone.values())
        if rule != "round_robin":
            whole = {key for key, got in alone.items() if got and sum(got[0].copies) >= chunks}
            partial = [node for node in nodes if _node_type(node) not in whole]
    may_span_nodes = not (resolved.on_one_node or rule == "single")
    if partial and (partial is nodes or may_span_nodes):
        node_count = 1 if rule == "single" else _max_nodes(resolved, rule, partial, chunks)
        by_resource = zip(*map(whole_node_size, partial), strict=True)
        largest = Size(*(sum(sorted(amounts)[-node_count:]) for amounts in by_resource))
        if request.exclusive:
            cases.append(largest)
        else:
            extra_gpus = max(node_count - len(on_idle), 0) * resolved.per_node[GPU_DIM]
            cases.append(Size(idle_size.cores, largest.mem_bytes, idle_size.gpus + extra_gpus))
    return cases


def whole_node_size(node: NodeAvailability) -> Size:
    """Return what an exclusive job gets on a node."""
    return Size(min(node.size[CPU_DIM], node.host.cores), node.size[MEM_DIM], node.size[GPU_DIM])


def _node_type(node: NodeAvailability) -> tuple[Vector, str]:
    return node.size, node.host.kind


def _max_nodes(
    resolved: ResolvedRequest, rule: str, nodes: list[NodeAvailability], chunks: int
) -> int:
    """Return how many whole nodes a job may take, as when only the smallest are free."""
    request = resolved.request
    max_nodes = min(chunks, request.max_nodes)
    if len(set(map(_node_type, nodes))) == 1:
        if assignments := place(resolved, rule, nodes):
            return len(assignments)
    if len(resolved.chunks) > 1 or rule == "round_robin":
        return max_nodes
    fits = sorted(filter(None, (chunks_that_fit(resolved, rule, node) for node in nodes)))
    needed = 1 + sum(1 for total in accumulate(fits) if total < chunks)
    if request.first_node:  # What is not shared out may push a chunk on to one more node.
        needed += 1
    return min(max(needed, request.min_nodes), max_nodes)


def longest_run(
    cluster: Cluster, resolved: ResolvedRequest, walltime_seconds: int | None
) -> int | None:
    """Return the job's walltime, or its reservation's length if that is less. None is no end."""
    reservation = cluster.reservations.get(resolved.request.reservation)
    length = reservation.longest_seconds if reservation else None
    return min(filter(None, (walltime_seconds, length)), default=None)
