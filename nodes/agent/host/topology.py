"""The node's sockets, cores, threads and NUMA nodes, from the kernel's files under /sys."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple


class Core(NamedTuple):
    """One core. Its `cpus` are the kernel's numbers for those of its threads that may be used."""

    socket: int
    numa_node: int
    cpus: tuple[int, ...]


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:
        return ""


def _numa_node(directory: str) -> int:
    names = os.listdir(directory) if os.path.isdir(directory) else []
    return next((int(name[4:]) for name in names if name[:4] == "node" and name[4:].isdigit()), 0)


def discover(cpus: Iterable[int] | None = None, root: str = "/") -> list[Core]:
    """Return the cores of these CPUs, or of those that this process may use, socket by socket.

    A CPU of which the kernel says nothing is a core of its own.
    """
    threads: dict[tuple[int, int, object], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0) if cpus is None else cpus):
        directory = os.path.join(root, f"sys/devices/system/cpu/cpu{cpu}")
        package = _read(f"{directory}/topology/physical_package_id")  # It is -1 if not known.
        siblings = _read(f"{directory}/topology/thread_siblings_list") or cpu
        socket = int(package) if package.isdigit() else 0
        threads.setdefault((socket, _numa_node(directory), siblings), []).append(cpu)
    return sorted(Core(socket, node, tuple(own)) for (socket, node, _), own in threads.items())


def summary(cores: list[Core]) -> dict[str, int]:
    """Return the counts that the agent reports. `cpus` is the threads."""
    return {
        "cpus": sum(len(core.cpus) for core in cores),
        "cores": len(cores),
        "sockets": len({core.socket for core in cores}),
        "numa_nodes": len({core.numa_node for core in cores}),
    }
