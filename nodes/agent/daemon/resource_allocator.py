"""Assigning the node's CPUs and GPUs to attempts.

The scheduler decides only how many an attempt gets, and of which types its GPUs are. The choice of
which ones is made here, and is stored in the attempt's claim so that a new daemon can rebuild this
state. core_selection.py and gpu_selection.py have the rules.
"""

from __future__ import annotations

from collections import Counter

from ..host import topology
from ..protocol import LaunchRequest, Message
from . import core_selection
from .gpu_selection import NodeGpus


class CpuGpuAllocator:
    """Tracks which CPUs and GPUs the running attempts hold."""

    def __init__(self, denies_devices: bool, cores: list[topology.Core] | None = None) -> None:
        self._denies_devices = denies_devices
        self._cores = cores or topology.discover()
        self._attempts_per_cpu = Counter({cpu: 0 for core in self._cores for cpu in core.cpus})
        self._cpus: dict[int, list[int]] = {}
        self._lent: set[int] = set()
        self._gpus: dict[int, list[int]] = {}

    def choose(self, request: LaunchRequest) -> Message:
        """Choose free GPUs, and the least used CPUs near them. Returns entries for the claim."""
        node_cpus = request.get("node_cpus") or len(self._attempts_per_cpu)
        wanted = core_selection.Wanted(
            request["ncpus"],
            counts_threads=max(node_cpus, request["ncpus"]) > len(self._cores),
            one_thread=request.get("one_thread", False),
            spreads=request.get("spreads_cpus", False),
            per_socket=request.get("cpus_per_socket") or 0,
        )
        claim: Message = {"gpu_numbers": [], "gpus": "", "cuda_devices": "", "denied": []}
        if request["node_gpus"]:
            node_gpus = NodeGpus(request)
            taken = {number for numbers in self._gpus.values() for number in numbers}
            free = [number for number in range(request["node_gpus"]) if number not in taken]
            sockets = {core.numa_node: core.socket for core in self._cores}
            chosen = node_gpus.choose(free, self._free_cpus(wanted.counts_threads), sockets)
            claim = node_gpus.claim(chosen, self._denies_devices)
            wanted = wanted._replace(
                near=[node for node in claim["gpu_numa_nodes"] if node in sockets],
                avoided={node_gpus.numa_node(number) for number in free if number not in chosen},
            )
        lent = {cpu for attempt in self._lent for cpu in self._cpus[attempt]}
        units = core_selection.choose(self._cores, self._attempts_per_cpu, lent, wanted)
        # A slot is the threads of one of the job's CPUs, which is what a step asks for.
        parts = request.get("cpus_per_core") or 1
        slots = [list(u.cpus[n::parts] or u.cpus) for u in units for n in range(parts)]
        return {**claim, "cpus": sorted(cpu for unit in units for cpu in unit.cpus), "slots": slots}

    def _free_cpus(self, counts_threads: bool) -> Counter[int]:
        """Count the CPUs of the cores that no attempt has, by NUMA node."""
        free: Counter[int] = Counter()
        for core in self._cores:
            if not any(map(self._attempts_per_cpu.get, core.cpus)):
                free[core.numa_node] += len(core.cpus) if counts_threads else 1
        return free

    def reserve(self, attempt: int, claim: Message) -> None:
        """Mark the CPUs and GPUs of a claim as in use."""
        self._cpus[attempt] = [
            cpu for cpu in claim.get("cpus", []) if cpu in self._attempts_per_cpu
        ]
        self._gpus[attempt] = claim.get("gpu_numbers", [])
        self._attempts_per_cpu.update(self._cpus[attempt])

    def set_cpus_lent(self, attempt: int, is_lent: bool) -> None:
        """Count a suspended attempt's CPUs as free, or as in use again.

        A job that preempts another should get the CPUs that the other has left idle.
        """
        if is_lent and attempt not in self._lent:
            self._lent.add(attempt)
            self._attempts_per_cpu.subtract(self._cpus[attempt])
        elif not is_lent and attempt in self._lent:
            self._lent.remove(attempt)
            self._attempts_per_cpu.update(self._cpus[attempt])

    def release(self, attempt: int) -> None:
        self.set_cpus_lent(attempt, False)
        self._attempts_per_cpu.subtract(self._cpus.pop(attempt))
        del self._gpus[attempt]
