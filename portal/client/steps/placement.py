"""Places a step's tasks on the nodes, cores and GPUs of its job.

The server uses it to check that a step can ever fit, and the step manager to place the step.
Cores and GPUs are indices among the job's own on a node, and nodes are indices among its nodes.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Sequence
    from typing import TypedDict

    class Node(TypedDict):
        """What the job has on one node."""

        name: str
        cores: int
        gpus: list[str]  # The type of each.
        mem_bytes: int

    class Group(TypedDict):
        """What the tasks of one program ask for. `srun a : b` has two groups."""

        tasks: int
        most_tasks: list[int]  # For each node.
        least_nodes: int
        most_nodes: int
        required_nodes: list[int]
        distribution: str  # block, pack, cyclic, plane or arbitrary.
        plane_size: int
        node_of_task: list[int]  # For `arbitrary`.
        cores_per_task: int
        overcommits: bool
        takes_whole_nodes: bool
        gpus_per_task: int
        gpus_per_node: int
        gpu_type: str
        mem_per_node_bytes: int  # If this and the next are 0, the step shares the job's memory.
        mem_per_core_bytes: int

    class Task(TypedDict):
        rank: int
        group: int
        cores: list[int]
        gpus: list[int]

    class Part(TypedDict):
        """What a step has on one node."""

        node: int
        tasks: list[Task]
        cores: list[int]
        gpus: list[int]
        mem_bytes: int


class Free:
    """What a step may take of one node. Cores and GPUs are in the order in which to take them."""

    def __init__(self, cores: list[int], gpus: list[int], mem_bytes: int) -> None:
        self.cores = cores
        self.gpus = gpus
        self.mem_bytes = mem_bytes

    @classmethod
    def all_of(cls, node: Node) -> Free:
        return cls(list(range(node["cores"])), list(range(len(node["gpus"]))), node["mem_bytes"])


def place(nodes: Sequence[Node], groups: Sequence[Group], free: list[Free]) -> list[Part] | None:
    """Return the step's parts in the order of their nodes, or None if it does not fit.

    What the step takes is removed from `free`.
    """
    parts: dict[int, Part] = {}
    shares_memory: set[int] = set()
    first_rank = 0
    for number, group in enumerate(groups):
        slots = [
            min(most, _slots(group, node, room))
            for most, node, room in zip(group["most_tasks"], nodes, free)
        ]
        if not (node_of_task := _nodes_of_tasks(group, slots)):
            return None
        ranks_by_node: dict[int, list[int]] = {}
        for rank, index in enumerate(node_of_task, first_rank):
            ranks_by_node.setdefault(index, []).append(rank)
        for index, ranks in ranks_by_node.items():
            part = parts.setdefault(
                index, {"node": index, "tasks": [], "cores": [], "gpus": [], "mem_bytes": 0}
            )
            _take(part, group, number, ranks, nodes[index], free[index])
            if not (group["mem_per_node_bytes"] or group["mem_per_core_bytes"]):
                shares_memory.add(index)
        first_rank += group["tasks"]
    for index in shares_memory:
        parts[index]["mem_bytes"] = 0
    return [parts[index] for index in sorted(parts)]


def _suitable_gpus(group: Group, node: Node, room: Free) -> list[int]:
    return [gpu for gpu in room.gpus if group["gpu_type"] in ("", node["gpus"][gpu])]


def _slots(group: Group, node: Node, room: Free) -> int:
    """Return how many of the group's tasks fit in what is free of a node."""
    gpus = len(_suitable_gpus(group, node, room))
    cores = len(room.cores)
    if gpus < group["gpus_per_node"] or room.mem_bytes < group["mem_per_node_bytes"]:
        return 0
    if group["takes_whole_nodes"] and cores < node["cores"]:
        return 0
    if group["mem_per_core_bytes"]:
        cores = min(cores, room.mem_bytes // group["mem_per_core_bytes"])
    slots = group["tasks"] if group["overcommits"] and cores else cores // group["cores_per_task"]
    return min(slots, gpus // group["gpus_per_task"]) if group["gpus_per_task"] else slots


def _take(part: Part, group: Group, number: int, ranks: list[int], node: Node, room: Free) -> None:
    """Move what these tasks need from `room` to `part`."""
    each, gpus_each = group["cores_per_task"], group["gpus_per_task"]
    cores = room.cores[: None if group["takes_whole_nodes"] else len(ranks) * each]
    gpus = _suitable_gpus(group, node, room)[: len(ranks) * gpus_each or group["gpus_per_node"]]
    mem_bytes = group["mem_per_node_bytes"] or group["mem_per_core_bytes"] * len(cores)
    mem_bytes = min(mem_bytes, room.mem_bytes)
    if not group["overcommits"]:
        room.cores = room.cores[len(cores) :]
    room.gpus = [gpu for gpu in room.gpus if gpu not in gpus]
    room.mem_bytes -= mem_bytes
    cores.sort()
    for position, rank in enumerate(ranks):
        own_cores = {cores[(position * each + n) % len(cores)] for n in range(each)}
        own_gpus = gpus[position * gpus_each :][:gpus_each] if gpus_each else gpus
        part["tasks"].append(
            {"rank": rank, "group": number, "cores": sorted(own_cores), "gpus": own_gpus}
        )
    part["cores"] = sorted({*part["cores"], *cores})
    part["gpus"] = sorted({*part["gpus"], *gpus})
    part["mem_bytes"] += mem_bytes


def _nodes_of_tasks(group: Group, slots: list[int]) -> list[int] | None:
    """Return the node of each of the group's tasks, as srun's --distribution lays them out."""
    method, tasks = group["distribution"], group["tasks"]
    if method == "arbitrary":
        for index in group["node_of_task"]:
            slots[index] -= 1
        return group["node_of_task"] if min(slots) >= 0 else None
    limits = (group["least_nodes"], group["most_nodes"])
    if not (counts := distribute(tasks, slots, *limits, group["required_nodes"])):
        return None
    used = [index for index, count in enumerate(counts) if count]
    turn = group["plane_size"] if method == "plane" else 1
    if method in ("pack", "plane"):
        counts = _fill(tasks, used, slots, tasks if method == "pack" else turn)
    if method in ("block", "pack"):
        return [index for index in used for _ in range(counts[index])]
    rounds = ((task // turn, index) for index in used for task in range(counts[index]))
    return [index for _, index in sorted(rounds)]


def _fill(tasks: int, used: list[int], slots: list[int], turn: int) -> list[int]:
    """Deal the tasks out to the nodes, `turn` at a time, so that each node gets one at least."""
    counts = [0] * len(slots)
    still_empty = len(used)
    while tasks:
        for index in used:
            still_empty -= not counts[index]
            dealt = min(turn, slots[index] - counts[index], tasks - still_empty)
            counts[index] += dealt
            tasks -= dealt
    return counts


def distribute(
    tasks: int, slots: Sequence[int], min_nodes: int, max_nodes: int, required: Collection[int] = ()
) -> list[int] | None:
    """Return each node's number of tasks, spread as evenly as its `slots` allow.

    Beside the `required` nodes, the first are used if they have enough slots, and otherwise the
    largest. The result is None if the tasks do not fit.
    """
    required = set(required)
    usable = sorted((n for n in range(len(slots)) if slots[n] > 0), key=lambda n: n not in required)
    node_count = min(max_nodes, tasks, len(usable))
    chosen = usable[:node_count]
    if sum(slots[n] for n in chosen) < tasks:
        chosen = sorted(usable, key=lambda n: (n not in required, -slots[n]))[:node_count]
    if node_count < min_nodes or sum(slots[n] for n in chosen) < tasks or required - set(chosen):
        return None
    counts = [0] * len(slots)
    for done, node in enumerate(sorted(chosen, key=lambda n: (slots[n], -n))):
        counts[node] = min(slots[node], tasks // (node_count - done))
        tasks -= counts[node]
    return counts
