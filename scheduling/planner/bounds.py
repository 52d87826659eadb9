"""The least and the most that a job can be granted, which may be more than it asks for.

An exclusive job gets all of each node, a range of slots gets what is free, and what is asked for
each node grows with their number. Limits are tried against the least, and a cost is quoted for
the most.
"""

from itertools import accumulate
from typing import NamedTuple

from scheduling.planner.cluster import BOUNDLESS, Cluster, Vector
from scheduling.planner.matching import Choice, Need
from scheduling.planner.placement import Grant, Room, idle_rooms, pieces_that_fit, place


class Size(NamedTuple):
    cores: int
    mem_bytes: int
    gpus: int

    @classmethod
    def of(cls, grants: list[Grant]) -> "Size":
        mem_bytes, gpus = (sum(grant.amounts[n] for grant in grants) for n in (1, 2))
        return cls(sum(grant.cores for grant in grants), mem_bytes, gpus)


def least_granted(cluster: Cluster, need: Need, choice: Choice) -> tuple[int, int]:
    """Cores and GPUs. Each may come from another choice of nodes."""
    if not need.demand.exclusive:
        return need.cpus, need.gpus
    if not (least := cluster.memo.get(key := ("least", need, choice.rule, choice.ids))):
        rooms, fewest = list(idle_rooms(cluster, need, choice)), fewest_slots(need, choice)
        orders = (sorted(rooms, key=lambda room: room.size[n]) for n in (0, 2))
        sizes = [Size.of(place(need, choice.rule, order, fewest) or []) for order in orders]
        least = cluster.memo[key] = (
            max(need.cpus, min(size.cores for size in sizes)),
            max(need.gpus, min(size.gpus for size in sizes)),
        )
    return least


def fewest_slots(need: Need, choice: Choice) -> int:
    step = int(choice.rule) if choice.rule.isdigit() else 1
    return min((-(-low // step) * step for low, _ in need.demand.slots), default=BOUNDLESS)


def most_granted(cluster: Cluster, need: Need) -> Size:
    """In any of its queues, whichever of their nodes are free. Each amount has its own worst case.

    A node whose size is not known yet is taken to be like the others, if there are any.
    """
    if not (most := cluster.memo.get(key := ("most", need))):
        sizes = [Size(*need.total[:3])]
        for choice in need.choices:
            rooms = list(idle_rooms(cluster, need, choice))
            known = [room for room in rooms if BOUNDLESS not in room.size[:2]]
            if not place(need, choice.rule, known):
                known = rooms
            sizes += _worst_cases(need, choice.rule, known)
        most = cluster.memo[key] = Size(*map(max, zip(*sizes, strict=True)))
    return most


def _worst_cases(need: Need, rule: str, rooms: list[Room]) -> list[Size]:
    demand = need.demand
    if not (on_all := place(need, rule, rooms)):
        return []
    pieces, cases = sum(sum(grant.copies) for grant in on_all), [Size.of(on_all)]
    if not (demand.exclusive or demand.all_memory):
        nodes = min(pieces, len(rooms), 1 if rule == "single" else demand.max_nodes)
        more = 0 if rule.isdigit() else max(nodes - len(on_all), 0)
        return [Size(*(had + more * each for had, each in zip(cases[0], need.each, strict=False)))]
    # A node that can take the whole job is never joined by another.
    partial = rooms
    if not (demand.required_hosts or any(piece.host for piece in demand.pieces)):
        samples = {_kind(room): room for room in rooms}
        alone = {kind: place(need, rule, [room]) or [] for kind, room in samples.items()}
        cases += map(Size.of, alone.values())
        if rule != "round_robin":
            whole = {k for k, grants in alone.items() if grants and sum(grants[0].copies) >= pieces}
            partial = [room for room in rooms if _kind(room) not in whole]
    if partial and (partial is rooms or not (need.on_one_node or rule == "single")):
        nodes = 1 if rule == "single" else _most_nodes(need, rule, partial, pieces)
        wholes = [(min(room.size[0], room.host.cores), *room.size[1:3]) for room in partial]
        largest = [sum(sorted(column)[-nodes:]) for column in zip(*wholes, strict=True)]
        if demand.exclusive:
            cases.append(Size(*largest))
        else:
            gpus = cases[0].gpus + max(nodes - len(on_all), 0) * need.each[2]
            cases.append(Size(cases[0].cores, largest[1], gpus))
    return cases


def _kind(room: Room) -> tuple[Vector, int]:
    return room.size, room.host.cores


def _most_nodes(need: Need, rule: str, rooms: list[Room], pieces: int) -> int:
    """For a job that takes whole nodes, as when only the smallest are free."""
    demand, most = need.demand, min(pieces, need.demand.max_nodes)
    if len(set(map(_kind, rooms))) == 1:
        if grants := place(need, rule, rooms):
            return len(grants)
    if len(need.pieces) > 1 or rule == "round_robin":
        return most
    fits = sorted(filter(None, (pieces_that_fit(need, rule, room) for room in rooms)))
    filled = 1 + sum(total < pieces for total in accumulate(fits))
    # The first node also has what is not shared out, which may push a piece to one more.
    return min(max(filled + bool(demand.first_node), demand.min_nodes), most)


def longest_run(cluster: Cluster, need: Need, walltime_seconds: int | None) -> int | None:
    """Its walltime, or its reservation's length if that is less. None has no end."""
    window = cluster.reservations.get(need.demand.reservation)
    length = window.longest_seconds if window else None
    return min(filter(None, (walltime_seconds, length)), default=None)
