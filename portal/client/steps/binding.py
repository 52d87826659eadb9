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

    from ..session import Note

SYSFS = "/sys/devices/system/cpu"


class BindingError(Exception):
    """The binding that was asked for names something that the step does not have."""


def _read(cpu: int, name: str) -> str:
    try:
        with open(f"{SYSFS}/cpu{cpu}/topology/{name}") as file:
            return file.read()
    except OSError:
        return ""


def _core(cpu: int) -> object:
    return _read(cpu, "thread_siblings_list") or cpu


def _socket(cpu: int) -> object:
    return _read(cpu, "physical_package_id")


def _numa_node(cpu: int) -> int:
    names = os.listdir(f"{SYSFS}/cpu{cpu}") if os.path.isdir(f"{SYSFS}/cpu{cpu}") else []
    return next((int(name[4:]) for name in names if name.startswith("node")), 0)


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
        cores = request["part"]["cores"] if request["has_own_cores"] else range(core_count)
        self.allowed = self._cpus_of(cores)
        wanted = sum(len(task["cores"]) for task in self._tasks)
        self._fills_step = wanted == len(cores) and len(slots) >= core_count
        self._places: dict[tuple[str, int], object] = {}
        self._dealt: dict[int, list[int]] = {}

    def _cpus_of(self, cores: Iterable[int]) -> set[int]:
        return {cpu for core in cores for cpu in self._slots[core % len(self._slots)]}

    def _place(self, level: str, cpu: int) -> object:
        if (level, cpu) not in self._places:
            self._places[level, cpu] = _LEVELS[level](cpu)
        return self._places[level, cpu]

    def cpus_of(self, local_id: int, binding: Note) -> set[int] | None:
        """Return the CPUs of a task, or None to leave it all of the step's."""
        kind, values = binding["kind"], binding["values"]
        if not kind:  # As in Slurm, tasks are bound if they use exactly the step's cores.
            is_bound = self._fills_step and len(self._tasks) > 1 and not self._has_terminal
            kind = "threads" if binding["one_thread"] else "own" if is_bound else "none"
        if kind == "none":
            return None
        allowed = sorted(self.allowed)
        value = values[local_id % len(values)] if values else 0
        if kind == "rank":
            cpus = {allowed[local_id % len(allowed)]}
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
        if binding["one_thread"]:
            return set({self._place("cores", cpu): cpu for cpu in sorted(cpus)[::-1]}.values())
        return cpus

    def _near_own_cores(self, local_id: int, level: str, binding: Note) -> set[int]:
        cores = self._own_cores(local_id, binding["socket_order"])
        if level == "threads":
            return {self._slots[core % len(self._slots)][0] for core in cores}
        if level == "own":
            return self._cpus_of(cores)
        places = {self._place(level, cpu) for cpu in self._cpus_of(cores)}
        return {cpu for cpu in self.allowed if self._place(level, cpu) in places}

    def _own_cores(self, local_id: int, order: str) -> list[int]:
        """Return a task's cores, once its program's have been dealt out over the sockets.

        With `cyclic`, consecutive tasks go to different sockets. With `fcyclic`, consecutive cores
        of one task do.
        """
        if local_id not in self._dealt:
            group = self._tasks[local_id]["group"]
            ids = [n for n, task in enumerate(self._tasks) if task["group"] == group]
            blocks = [self._tasks[n]["cores"] for n in ids]
            if order == "cyclic":
                blocks = self._by_sockets_in_turn(blocks)
            elif order == "fcyclic":
                cores = [*chain(*self._by_sockets_in_turn([[c] for c in chain(*blocks)]))]
                size = len(blocks[0])
                blocks = [cores[n * size :][:size] for n in range(len(blocks))]
            self._dealt.update(zip(ids, blocks))
        return self._dealt[local_id]

    def _by_sockets_in_turn(self, blocks: list[list[int]]) -> list[list[int]]:
        by_socket: dict[object, list[list[int]]] = {}
        for block in blocks:
            socket = self._place("sockets", min(self._cpus_of(block[:1])))
            by_socket.setdefault(socket, []).append(block)
        return [block for turn in zip_longest(*by_socket.values()) for block in turn if block]


def gpus_of(
    local_id: int,
    own: list[int],
    binding: Note,
    step_gpus: list[int],
    cpus: Iterable[int],
    numa_nodes: list[int],
) -> list[int]:
    """Return the GPUs of a task, as indices among the job's.

    `own` are those that the task was granted, and `numa_nodes` has the node of each of the job's.
    """
    kind, values = binding["kind"], binding["values"]
    if not (kind and step_gpus):
        return own
    if kind == "none":
        return step_gpus
    if kind == "closest":
        near = {_numa_node(cpu) for cpu in cpus}
        return [gpu for gpu in step_gpus if set(numa_nodes[gpu : gpu + 1]) & near] or step_gpus
    value = values[local_id % len(values)]
    if kind == "single":
        positions = {local_id // value % len(step_gpus)}
    elif kind == "per_task":
        positions = {(local_id * value + n) % len(step_gpus) for n in range(value)}
    else:
        positions = {value} if kind == "map_gpu" else _bits(value)
    if not positions or max(positions) >= len(step_gpus):
        raise BindingError(
            f"--gpu-bind names a GPU beyond the step's {len(step_gpus)} on this node"
        )
    return [step_gpus[position] for position in sorted(positions)]
