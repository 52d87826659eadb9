"""Which queues, parallel environments and nodes a demand could use, however busy they are."""

import functools
from fnmatch import fnmatchcase
from typing import NamedTuple

from scheduling.planner.cluster import CPUS, MEM, Amounts, Cluster, Host
from scheduling.planner.demand import Demand

# Each architecture as uname, Debian and the Grid Engines spell it.
_ARCHITECTURES = {
    "x86_64": ("amd64", "lx-amd64", "lx24-amd64", "lx26-amd64", "linux-x64"),
    "aarch64": ("arm64", "lx-arm64"),
}


class Choice(NamedTuple):
    queue: str
    parallel_environment: str
    rule: str
    hosts: tuple[Host, ...]


@functools.lru_cache(maxsize=4096)
def choices(cluster: Cluster, demand: Demand) -> tuple[Choice, ...]:
    suitable = [host for host in cluster.hosts if not mismatch(host, demand)]
    found = []
    for entry in demand.queues:
        name, _, pattern = entry.partition("@")
        if not (queue := cluster.queues.get(name)):
            continue
        hosts = tuple(
            host
            for host in suitable
            if (queue.hosts is None or host.id in queue.hosts) and host.is_called(pattern or "*")
        )
        if not demand.parallel_environment:
            found.append(Choice(name, "", "fill", hosts))
        for offer in cluster.environments if demand.parallel_environment else ():
            offered_here = name in offer.queues or not offer.queues
            if offered_here and fnmatchcase(
                offer.name.lower(), demand.parallel_environment.lower()
            ):
                found.append(Choice(name, offer.name, offer.rule, hosts))
    return tuple(found)


def mismatch(host: Host, demand: Demand) -> str:
    """The first requirement that this node can never meet, or nothing."""
    if demand.hosts and not any(map(host.is_called, demand.hosts)):
        return f"the name {' or '.join(demand.hosts)}"
    if any(map(host.is_called, demand.excluded_hosts)):
        return "a name that the job does not exclude"
    if demand.features and not any(wanted <= host.features for wanted in demand.features):
        return "the features " + " or ".join("&".join(sorted(f)) for f in demand.features[:5])
    if demand.arch and host.arch:
        names = (host.arch, "linux", f"lx-{host.arch}", *_ARCHITECTURES.get(host.arch, ()))
        if not any(fnmatchcase(n, pattern) for n in names for pattern in demand.arch.split("|")):
            return f"the architecture {demand.arch}"
    for name, wanted in demand.attributes:
        has = host.attributes.get(name, "False" if wanted in ("True", "False") else "")
        if not any(fnmatchcase(has, pattern) for pattern in wanted.split("|")):
            return f"{name}={wanted}"
    idle = {"mem_free": host.capacity[MEM], "swap_free": host.swap_bytes}
    return next((f"enough {name}" for name in lacking(host, idle, demand)), "")


def lacking(host: Host, measured: Amounts, demand: Demand) -> list[str]:
    """Which of the demand's minimums the node is below, given its free memory and swap."""
    if not demand.minimums:
        return []
    has = {
        "num_proc": host.capacity[CPUS],
        "mem_total": host.capacity[MEM],
        "swap_total": host.swap_bytes,
        "virtual_total": host.capacity[MEM] + host.swap_bytes,
        "mem_free": measured["mem_free"],
        "swap_free": measured["swap_free"],
        "virtual_free": measured["mem_free"] + measured["swap_free"],
    }
    return [name for name, least in demand.minimums if has[name] < least]
