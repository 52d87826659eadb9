"""Places one request on the nodes' free resources, using as few nodes as its rules allow."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, islice
from operator import ge, sub
from typing import NamedTuple

from scheduling.core.gpu_types import ANY
from scheduling.core.size import Size
from scheduling.planner import gpu_choice
from scheduling.planner.cluster import CPU_DIM, GPU_DIM, MEM_DIM, UNLIMITED, Cluster, Host, Vector
from scheduling.planner.matching import CandidateQueue, ResolvedRequest

Copies = list[int]  # A number of copies for each of a request's chunks.
_MIN_NODES_EXAMINED = 16  # With so few nodes, working out when to stop costs more than it saves.


class NodeAvailability(NamedTuple):
    """What a node has, and how much of that a job could take."""

    host: Host
    size: Vector
    free: Vector


class NodeAssignment(NamedTuple):
    """What a job gets on one node."""

    host: Host
    copies: Copies
    amounts: Vector

    @property
    def cores(self) -> int:
        """An exclusive job takes every share of a shared core, but the core counts once."""
        return min(self.amounts[CPU_DIM], self.host.cores)


_Part = tuple[NodeAvailability, Copies]


def size_of(assignments: Iterable[NodeAssignment]) -> Size:
    """Add up what a job gets on all of its nodes."""
    cores = mem_bytes = gpus = 0
    for assignment in assignments:
        cores += assignment.cores
        mem_bytes += assignment.amounts[MEM_DIM]
        gpus += assignment.amounts[GPU_DIM]
    return Size(cores, mem_bytes, gpus)


def slots_per_node(rule: str) -> int:
    """Return the slots that a parallel environment's rule puts on each node, or 0 if it varies."""
    return int(rule) if rule.isdigit() else 0


def place(
    resolved: ResolvedRequest,
    rule: str,
    nodes: Iterable[NodeAvailability],
    max_slots: int = UNLIMITED,
) -> list[NodeAssignment] | None:
    """Place a request on `nodes`, which come in order of preference, or return None.

    `rule` is that of the job's parallel environment. A range of slots gets the most that fit.
    """
    request = resolved.request
    wanted = resolved.copies
    fixed_slots = slots_per_node(rule)
    min_nodes = request.min_nodes
    max_nodes = 1 if rule == "single" else request.max_nodes
    if request.slots:
        nodes = list(nodes)
        fits = sorted(
            (_copies_that_fit(resolved, node, fixed_slots) for node in nodes), reverse=True
        )
        slots = _choose_slots(
            request.slots, min(sum(fits[:max_nodes]), max_slots), fixed_slots or 1
        )
        wanted = [slots]
        if rule == "round_robin":
            min_nodes = min(slots, len(fits) - fits.count(0), max_nodes)
    if not any(wanted) or min_nodes > max_nodes:
        return None

    tried = []
    may_span_nodes = max_nodes > 1 and sum(wanted) > 1
    if may_span_nodes and not request.slots:
        nodes = _until_enough(resolved, nodes, fixed_slots)
    for node in nodes:
        may_take_all = min_nodes == 1 and (request.slots or node.free[CPU_DIM] >= resolved.cpus)
        if may_take_all and _fill(resolved, node, wanted, fixed_slots, is_first=True) == wanted:
            if all(node.host.id in ids for ids in resolved.required_ids):
                return [_assign(resolved, node, wanted, is_first=True)]
        tried.append(node)
    if not may_span_nodes:
        return None

    parts = _spread(resolved, tried, wanted, fixed_slots, min_nodes, max_nodes)
    if not parts:
        return None
    if scarcity := resolved.scarcity:
        # Leave nodes with GPUs or much memory to the jobs that need them (`Cluster.scarcity`), if
        # the job can do without them on no more nodes.
        highest = max(scarcity[node.host.id] for node, _ in parts)
        for rank in sorted({rank for rank in scarcity.values() if rank < highest}):
            less_scarce = [node for node in tried if scarcity[node.host.id] <= rank]
            if other := _spread(resolved, less_scarce, wanted, fixed_slots, min_nodes, len(parts)):
                parts = other
                break
    if min_nodes > 1 and len(wanted) == 1 and not fixed_slots:
        parts = _balance(resolved, parts)
    return [
        _assign(resolved, node, copies, is_first=position == 0)
        for position, (node, copies) in enumerate(parts)
    ]


def _until_enough(
    resolved: ResolvedRequest, nodes: Iterable[NodeAvailability], fixed_slots: int
) -> Iterator[NodeAvailability]:
    """Yield the nodes, and stop once no later one could be chosen over those that came first.

    That is so when enough of the least scarce nodes each take as much as any node can. Otherwise
    every job on several nodes would examine all the nodes of a large, idle cluster.
    """
    request, wanted = resolved.request, resolved.copies
    remaining = iter(nodes)
    yield from islice(remaining, _MIN_NODES_EXAMINED)
    is_simple = len(wanted) == 1 and not request.first_node
    if not is_simple or resolved.required_ids or request.chunks[0].host:
        yield from remaining
        return
    counts: dict[object, int] = {}
    most = needed = 0
    for node in remaining:
        yield node
        if not most:
            idle = (NodeAvailability(host, size, size) for host, size in resolved.kinds_by_size)
            most = max(1, *(_fill(resolved, each, wanted, fixed_slots)[0] for each in idle))
            needed = max(request.min_nodes, -(-wanted[0] // most))
        key = (node.free, node.size, node.host.kind)
        if key not in counts:
            counts[key] = _fill(resolved, node, wanted, fixed_slots)[0]
        if resolved.scarcity.get(node.host.id, 0) > resolved.least_scarcity:
            yield from remaining
        elif counts[key] == most:
            needed -= 1
            if not needed:
                return


def place_on_idle_cluster(
    cluster: Cluster, resolved: ResolvedRequest, candidates: Iterable[CandidateQueue] | None = None
) -> tuple[CandidateQueue, list[NodeAssignment]] | None:
    """Return where a request would go if nothing ran, or None if it can never run."""
    if resolved.is_pooled:
        wanted = resolved.request.total()
        if any(wanted[name] > total for name, total in cluster.pools.items()):
            return None
    for candidate in resolved.candidates if candidates is None else candidates:
        nodes = idle_availability(cluster, resolved, candidate)
        if assignments := place(resolved, candidate.rule, nodes):
            return candidate, assignments
    return None


def idle_availability(
    cluster: Cluster, resolved: ResolvedRequest, candidate: CandidateQueue
) -> Iterator[NodeAvailability]:
    """Yield the candidate's nodes as if idle. A job in a reservation sees only its part."""
    reservation = cluster.reservations.get(resolved.request.reservation)
    effort, kinds_of_chunk = cluster.effort, len(resolved.chunks)
    for host in candidate.each_host():
        effort.nodes += kinds_of_chunk
        size = cluster.size(reservation.parts[host.id]) if reservation else cluster.sizes[host.id]
        yield NodeAvailability(host, size, size)


def chunks_that_fit(resolved: ResolvedRequest, rule: str, node: NodeAvailability) -> int:
    """Count the copies of a request's chunks that one node could take."""
    return _copies_that_fit(resolved, node, slots_per_node(rule))


def _choose_slots(ranges: Sequence[tuple[int, int]], available: int, multiple: int) -> int:
    """Return the most slots that are available, in one of the ranges, and a whole multiple."""
    counts = ((low, min(high, available) // multiple * multiple) for low, high in ranges)
    return max((count for low, count in counts if count >= low), default=0)


def _spread(
    resolved: ResolvedRequest,
    nodes: list[NodeAvailability],
    wanted: Copies,
    fixed_slots: int,
    min_nodes: int,
    max_nodes: int,
) -> list[_Part]:
    """Fill several nodes: the named ones first, and then those that can take the most."""
    if sum(node.free[CPU_DIM] for node in nodes) < resolved.cpus:
        return []
    named = [*resolved.required_ids, *(ids for ids in resolved.chunk_ids if ids is not None)]
    named_by_chunks = set[int]().union(*filter(None, resolved.chunk_ids))
    counts: dict[object, int] = {}  # Like nodes take alike, unless a chunk names its node.

    def copies_taken(node: NodeAvailability) -> int:
        host = node.host
        key = host.id if host.id in named_by_chunks else (node.free, node.size, host.kind)
        if key not in counts:
            counts[key] = sum(_fill(resolved, node, wanted, fixed_slots))
        return counts[key]

    nodes = sorted(nodes, key=copies_taken, reverse=True)
    if not any(counts.values()):
        return []
    if named:
        all_named = set[int]().union(*named)
        nodes.sort(key=lambda node: node.host.id not in all_named)
    parts: list[_Part] = []
    left, total_left = wanted, sum(wanted)
    unused = deque(nodes)
    while unused and total_left and len(parts) < max_nodes:
        max_copies = total_left - max(0, min_nodes - len(parts) - 1)  # Later nodes each need one.
        if parts:
            node = unused.popleft()
            copies = _fill(resolved, node, left, fixed_slots, False, max_copies)
        elif first := _choose_first_node(resolved, nodes, left, fixed_slots, max_copies):
            node, copies = first
            unused.remove(node)
        else:
            break
        if any(copies):
            parts.append((node, copies))
            left = list(map(sub, left, copies))
            total_left -= sum(copies)
    used = {node.host.id for node, _ in parts}
    has_named = not any(map(used.isdisjoint, named))
    return parts if has_named and not total_left else []


def _choose_first_node(
    resolved: ResolvedRequest,
    nodes: list[NodeAvailability],
    wanted: Copies,
    fixed_slots: int,
    max_copies: int,
) -> _Part | None:
    """Find a node that can take some chunks beside the extra amounts of a job's first node."""
    for node in nodes:
        copies = _fill(resolved, node, wanted, fixed_slots, True, max_copies)
        if any(copies):
            return node, copies
    return None


def _copies_that_fit(
    resolved: ResolvedRequest, node: NodeAvailability, fixed_slots: int = 0, is_first: bool = False
) -> int:
    """Count the copies of a request's chunks that a node could take, however many are wanted."""
    return sum(_fill(resolved, node, [UNLIMITED] * len(resolved.chunks), fixed_slots, is_first))


def _balance(resolved: ResolvedRequest, parts: list[_Part]) -> list[_Part]:
    """Share the copies of a single chunk among the same nodes as equally as they fit."""
    nodes = [node for node, _ in parts]
    left = sum(copies[0] for _, copies in parts)
    fits = [
        min(left, _copies_that_fit(resolved, node, is_first=n == 0)) for n, node in enumerate(nodes)
    ]
    counts = [0] * len(nodes)
    tightest_first = sorted(range(len(nodes)), key=lambda n: (fits[n], -n))
    for done, position in enumerate(tightest_first):
        counts[position] = min(fits[position], left // (len(nodes) - done))
        left -= counts[position]
    return [(node, [count]) for node, count in zip(nodes, counts, strict=True)]


def _fill(
    resolved: ResolvedRequest,
    node: NodeAvailability,
    wanted: Copies,
    fixed_slots: int,
    is_first: bool = False,
    max_copies: int = UNLIMITED,
) -> Copies:
    """Count the wanted copies of each chunk that a node can take, the largest chunks first.

    If `fixed_slots` is not 0, the node takes that many copies or none.
    """
    request = resolved.request
    host, size, free = node
    copies = [0] * len(wanted)
    if request.exclusive and free[CPU_DIM] < size[CPU_DIM]:
        return copies
    if request.all_memory and free[MEM_DIM] < size[MEM_DIM]:
        return copies
    # A resource that the job does not ask for may be overbooked, if an admin has shrunk the node.
    fixed = resolved.on_first_node if is_first else resolved.per_node
    left = [has - needs if needs else max(has, 0) for has, needs in zip(free, fixed, strict=True)]
    if min(left) < 0:
        return copies
    left[CPU_DIM] = min(left[CPU_DIM], host.cores)  # A job never shares a core with itself.
    max_copies = min(max_copies, resolved.max_chunks_on(host), fixed_slots or UNLIMITED)
    for position in resolved.chunk_order:
        if not wanted[position]:
            continue
        chunk, ids = resolved.chunks[position], resolved.chunk_ids[position]
        if (ids is None or host.id in ids) and all(map(ge, left, chunk)):
            fit = min([has // needs for has, needs in zip(left, chunk, strict=True) if needs])
            count = copies[position] = max(0, min(fit, wanted[position], max_copies))
            if resolved.gpus:
                count = _reduce_to_free_gpus(resolved, node, copies, position, is_first)
            if len(wanted) > 1:
                max_copies -= count
                left = [has - needs * count for has, needs in zip(left, chunk, strict=True)]
                if max_copies <= 0 or not all(map(ge, left, resolved.smallest_chunk)):
                    break
    return copies if sum(copies) >= fixed_slots else [0] * len(wanted)


def _choose_gpus(
    resolved: ResolvedRequest, node: NodeAvailability, copies: Copies, is_first: bool, more: int = 0
) -> Counter[str] | None:
    """Choose the types of GPU for these copies, and for `more` GPUs of any type."""
    wanted = Counter({ANY: more})
    if gpus := resolved.gpus:
        wanted.update(gpus.each_node)
        wanted.update(gpus.first_node if is_first else {})
        for count, chunk in compress(zip(copies, gpus.chunks, strict=True), copies):
            wanted.update({name: count * each for name, each in chunk.items()})
    free = gpu_choice.free_by_type(node.host, node.free, resolved.gpu_dimensions)
    return gpu_choice.choose(node.host, free, wanted)


def _reduce_to_free_gpus(
    resolved: ResolvedRequest, node: NodeAvailability, copies: Copies, position: int, is_first: bool
) -> int:
    """Lower one chunk's copies until the node has GPUs of the right types, and return them."""
    step = 1 if resolved.chunks[position][GPU_DIM] else copies[position]
    while copies[position] and _choose_gpus(resolved, node, copies, is_first) is None:
        copies[position] -= step
    return copies[position]


def _assign(
    resolved: ResolvedRequest, node: NodeAvailability, copies: Copies, is_first: bool
) -> NodeAssignment:
    amounts = list(resolved.on_first_node if is_first else resolved.per_node)
    for count, chunk in compress(zip(copies, resolved.chunks, strict=True), copies):
        amounts = [total + count * needs for total, needs in zip(amounts, chunk, strict=True)]
    taken_whole: tuple[int, ...] = ()
    if resolved.request.exclusive:
        taken_whole = (CPU_DIM, MEM_DIM, GPU_DIM)
    elif resolved.request.all_memory:
        taken_whole = (MEM_DIM,)
    asked_gpus = amounts[GPU_DIM]
    for dimension in taken_whole:
        amounts[dimension] = max(node.free[dimension], amounts[dimension])
    if amounts[GPU_DIM] and node.host.has_mixed_gpus:
        free = gpu_choice.free_by_type(node.host, node.free, resolved.gpu_dimensions)
        amounts[GPU_DIM] = min(amounts[GPU_DIM], sum(free.values()))
        chosen = _choose_gpus(resolved, node, copies, is_first, amounts[GPU_DIM] - asked_gpus)
        assert chosen is not None
        for name, count in chosen.items():
            amounts[resolved.gpu_dimensions[name]] = count
    return NodeAssignment(node.host, copies, tuple(amounts))
