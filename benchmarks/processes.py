"""The processes of a running site, and what they use."""

import os
from contextlib import suppress
from pathlib import Path

from tests.support.site import Site


def children(pid: int) -> list[int]:
    try:
        return [int(n) for n in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    except OSError:
        return []


def family(pid: int) -> list[int]:
    return [pid, *(found for child in children(pid) for found in family(child))]


def loop_of(site: Site) -> int:
    """It has two threads for each node, and the cluster's other processes have one or two."""
    cluster = family(children(site.process.pid)[0])
    return max(cluster, key=lambda pid: len(os.listdir(f"/proc/{pid}/task")))


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def megabytes(pid: int, measure: str = "VmRSS") -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(measure)) * 1024 / 1e6


def descriptors(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/fd"))


def holders(path: Path) -> set[int]:
    """Those that have the file open."""
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if any(os.readlink(entry) == str(path) for entry in os.scandir(f"/proc/{pid}/fd")):
                found.add(int(pid))
    return found


def daemon_of(site: Site) -> int:
    """The agent's, on the site's one node. Its shepherds may have the same files open."""
    found = holders(site.spool / "news")
    [daemon] = found.difference(*map(children, found))
    return daemon
