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


def process_tree(pid: int) -> list[int]:
    return [pid, *(found for child in children(pid) for found in process_tree(child))]


def loop_of(site: Site) -> int:
    """The scheduler's pid: it has two threads for each node, more than any other worker."""
    cluster = process_tree(children(site.process.pid)[0])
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
    """The processes that have the file open."""
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if any(os.readlink(entry) == str(path) for entry in os.scandir(f"/proc/{pid}/fd")):
                found.add(int(pid))
    return found


def daemon_of(site: Site) -> int:
    """The pid of the agent's daemon on the site's one node. Shepherds may share its files."""
    found = holders(site.spool / "news")
    [daemon] = found.difference(*map(children, found))
    return daemon
