"""Binding a step's tasks to CPUs and GPUs, as srun's --cpu-bind and --gpu-bind ask.

A CPU here is a hardware thread, by the kernel's number. A *slot* is the CPUs of one of the cores
that the job asked for. On a node that declares more cores than it has, several share a slot.
"""

from __future__ import annotations

import os
from itertools import chain, zip_longest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import TypeVar

    from ..session import Note

    Item = TypeVar("Item")

SYSFS = "/sys/devices/system"


class BindingError(Exception):
    """The binding that was asked for names something that the step does not have."""


def _read(cpu: int, name: str) -> str:
    try:
        with open(f"{SYSFS}/cpu/cpu{cpu}/topology/{name}") as file:
            return file.read()
    except OSError:
        return ""


def _core(cpu: int) -> object:
    return _read(cpu, "thread_siblings_list") or cpu


def _socket(cpu: int) -> object:
    return _read(cpu, "physical_package_id")


def _linked(directory: str, prefix: str) -> int | None:
    """Return the number of a link such as `node1`, which joins a CPU and its NUMA node."""
    names = os.listdir(f"{SYSFS}/{directory}") if os.path.isdir(f"{SYSFS}/{directory}") else []
    numbers = (name[len(prefix) :] for name in names if name.startswith(prefix))
    return next((int(number) for number in numbers if number.isdigit()), None)


def _numa_node(cpu: int) -> int:
    return _linked(f"cpu/cpu{cpu}", "node") or 0


def _socket_of_numa_node(node: int) -> object:
    cpu = _linked(f"node/node{node}", "cpu")
    return None if cpu is None else _socket(cpu)


_LEVELS: dict[str, Callable[[int], object]] = {
    "cores": _core,
    "sockets": _socket,
    "ldoms": _numa_node,
    "boards": lambda _: 0,
}


def mask(numbers: Iterable[int]) -> str:
    return hex(sum(1 << number for number in set(numbers)))


def _bits(value: int) -> set[int]:
    return {number for number in range(value.bit_length()) if value >> number & 1}


class CpuBinder:
    """Chooses the CPUs of a step's tasks on this node."""

    def __init__(self, request: Note, slots: list[list[int]], core_count: int) -> None:
        """`slots` are the job's, which asked for `core_count` cores on this node."""
        self._slots = slots
        self._tasks: list[Note] = request["part"]["tasks"]
        self._has_terminal = request["settings"]["has_terminal"]
        self._cores = request["part"]["cores"] if request["has_own_cores"] else range(core_count)
        self.allowed = self._cpus_of(self._cores)
        wanted = sum(len(task["cores"]) for task in self._tasks)
        self._fills_step = wanted == len(self._cores) and len(slots) >= core_count
        self._places: dict[tuple[str, int], object] = {}
        self._dealt: dict[int, list[int]] = {}

    def _slot(self, core: int) -> list[int]:
        return self._slots[core % len(self._slots)]

    def _cpus_of(self, cores: Iterable[int]) -> set[int]:
        return {cpu for core in cores for cpu in self._slot(core)}

    def _place(self, level: str, cpu: int) -> object:
        if (level, cpu) not in self._places:
            self._places[level, cpu] = _LEVELS[level](cpu)
        return self._places[level, cpu]

    def cpus_of(self, local_id: int, binding: Note) -> set[int] | None:
        """Return the CPUs of a task, or None to leave it all of the step's."""
        kind, values = binding["kind"], binding["values"]
        if not kind:  # As in Slurm, tasks are bound if they use exactly the step's cores.
            is_bound = self._fills_step and len(self._tasks) > 1 and not self._has_terminal
            kind = "own" if is_bound else "none"
        if kind == "none":
            return None
        allowed = sorted(self.allowed)
        value = values[local_id % len(values)] if values else 0
        if kind == "rank":  # Every core gets a task before any gets a second.
            in_turn = _in_turn(map(self._slot, self._cores))
            cpus = {in_turn[local_id % len(in_turn)]}
        elif kind.endswith("_cpu"):
            cpus = {value} if kind == "map_cpu" else _bits(value)
        elif kind.endswith("_ldom"):
            domains = sorted({_numa_node(cpu) for cpu in allowed})
            wanted = _bits(value) if kind == "mask_ldom" else {value}
            wanted = {domains[local_id % len(domains)]} if kind == "rank_ldom" else wanted
            cpus = {cpu for cpu in allowed if self._place("ldoms", cpu) in wanted}
        else:
            cpus = self._near_own_cores(local_id, kind, binding)
        if not cpus & self.allowed:
            problem = "CPU binding outside of job step allocation, allocated CPUs are"
            raise BindingError(f"{problem}: {mask(allowed)}")
        cpus &= self.allowed
        if most := binding["threads_per_core"]:
            by_core = _grouped(sorted(cpus), lambda cpu: self._place("cores", cpu))
            return {cpu for threads in by_core for cpu in threads[:most]}
        return cpus

    def _near_own_cores(self, local_id: int, level: str, binding: Note) -> set[int]:
        cores = self._own_cores(local_id, binding)
        if level == "threads":
            return {self._thread_of(core, local_id, binding) for core in cores}
        if level == "own":
            return self._cpus_of(cores)
        places = {self._place(level, cpu) for cpu in self._cpus_of(cores)}
        return {cpu for cpu in self.allowed if self._place(level, cpu) in places}

    def _thread_of(self, core: int, local_id: int, binding: Note) -> int:
        """Return a task's thread of a core. Tasks that share the core take its threads in turn."""
        threads = self._slot(core)[: binding["threads_per_core"] or None]
        if len(threads) == 1:
            return threads[0]
        earlier = sum(core in self._dealt.get(other, ()) for other in range(local_id))
        return threads[earlier % len(threads)]

    def _own_cores(self, local_id: int, binding: Note) -> list[int]:
        """Return a task's cores, once its program's have been dealt out over the sockets.

        With `cyclic`, consecutive tasks go to different sockets. With `fcyclic`, consecutive cores
        of one task do. Tasks that each have GPUs of their own keep the cores beside those.
        """
        if local_id not in self._dealt:
            group, order = self._tasks[local_id]["group"], binding["socket_order"]
            ids = [n for n, task in enumerate(self._tasks) if task["group"] == group]
            blocks = [self._tasks[n]["cores"] for n in ids]
            size = len(blocks[0])
            if len({tuple(self._tasks[n]["gpus"]) for n in ids}) > 1:
                order = "block"
            elif binding["kind"] in ("sockets", "ldoms") and len(ids) == len(self._tasks):
                # Each task will have all that the step has there, so all the step's cores count.
                blocks = _in_blocks(list(self._cores), size)
                blocks *= -(-len(ids) // len(blocks))
            level = "ldoms" if binding["kind"] == "ldoms" else "sockets"
            if order == "cyclic":
                blocks = _in_turn(
                    _grouped(blocks, lambda b: self._place(level, self._slot(b[0])[0]))
                )
            elif order == "fcyclic":
                by_place = _grouped(chain(*blocks), lambda c: self._place(level, self._slot(c)[0]))
                blocks = _in_blocks(_in_turn(by_place), size)
            self._dealt.update(zip(ids, blocks))
        return self._dealt[local_id]


def _grouped(items: Iterable[Item], key: Callable[[Item], object]) -> list[list[Item]]:
    groups: dict[object, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _in_turn(groups: Iterable[list[Item]]) -> list[Item]:
    """Return the first item of each group, then the second of each, and so on."""
    return [item for turn in zip_longest(*groups) for item in turn if item is not None]


def _in_blocks(cores: list[int], size: int) -> list[list[int]]:
    return [cores[start : start + size] for start in range(0, len(cores) - size + 1, size)]


class GpuBinder:
    """Chooses the GPUs of a step's tasks on this node, as indices among the job's."""

    def __init__(self, step_gpus: list[int], numa_nodes: list[int]) -> None:
        """`numa_nodes` has the NUMA node of each of the job's GPUs, or -1."""
        self._gpus = step_gpus
        self._numa_nodes = numa_nodes
        self._tasks_on = dict.fromkeys(step_gpus, 0)

    def gpus_of(self, local_id: int, own: list[int], binding: Note, cpus: set[int]) -> list[int]:
        """Return a task's GPUs. Call it for each task in turn. `own` are those granted to it."""
        kind, values = binding["kind"], binding["values"]
        if not (kind and self._gpus):
            return own
        if kind == "none":
            return self._gpus
        if kind == "closest":
            return self._closest(cpus)
        value = values[local_id % len(values)]
        if kind in ("single", "per_task"):
            tasks_per_gpu, count = (value, 1) if kind == "single" else (1, value)
            near, tasks_on = self._closest(cpus), self._tasks_on
            ranked = sorted(self._gpus, key=lambda n: (tasks_on[n] // tasks_per_gpu, n not in near))
            for gpu in ranked[:count]:
                tasks_on[gpu] += 1
            return sorted(ranked[:count])
        positions = {value} if kind == "map_gpu" else _bits(value)
        if not positions or max(positions) >= len(self._gpus):
            raise BindingError(
                f"--gpu-bind names a GPU beyond the step's {len(self._gpus)} on this node"
            )
        return [self._gpus[position] for position in sorted(positions)]

    def _closest(self, cpus: set[int]) -> list[int]:
        """Return the GPUs on these CPUs' NUMA nodes, or else on their sockets, or else all."""
        nodes = {gpu: node for gpu, node in enumerate(self._numa_nodes) if gpu in self._gpus}
        if len(set(nodes.values())) < 2:
            return self._gpus
        own_nodes, own_sockets = set(map(_numa_node, cpus)), set(map(_socket, cpus))
        return (
            [gpu for gpu, node in nodes.items() if node in own_nodes]
            or [gpu for gpu, node in nodes.items() if _socket_of_numa_node(node) in own_sockets]
            or self._gpus
        )
