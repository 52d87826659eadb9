"""Traces in the Standard Workload Format: a job a line, 18 numbers, -1 for unknown."""

import gzip
import zlib
from functools import partial
from pathlib import Path

from scheduling.core.errors import excerpt, printable
from scheduling.core.units import MAX_SECONDS
from scheduling.planner.cluster import CPUS, Cluster, Host, Owner, Policy, QueueRule
from scheduling.planner.resource_request import ChunkRequest, ResourceRequest
from scheduling.simulation.engine import Arrival

POLICIES = {"easy": Policy(backfill_depth=1, fair_share_points=0), "site": Policy()}
MAX_JOBS = 5_000_000
MAX_LINE = 10_000


class TraceError(Exception):
    """One message, which names the line and the cause."""


def cluster_of(cpus: int, policy: str) -> Cluster:
    """A trace says nothing of nodes, so all its processors are in one."""
    host = Host(0, "all", {CPUS: cpus, "mem": 0, "gpus": 0})
    return Cluster((host,), {"all": QueueRule("all")}, policy=POLICIES[policy])


def read(path: Path, cpus: int) -> tuple[list[Arrival], int]:
    """The jobs, and how many were left out for having no run time or size, or for not fitting.

    Each user is a project of one. A job with no time request asks for its run time.
    """
    jobs, left_out, demands = [], 0, dict[int, ResourceRequest]()
    try:
        opener = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE), ""), 1):
                if not (words := line.partition(";")[0].split()):
                    continue
                submitted, ran, size, asked, user = _fields(words, number)
                if ran < 0 or submitted < 0 or not 0 < size <= cpus:
                    left_out += 1
                    continue
                if size not in demands:
                    demands[size] = ResourceRequest(("all",), (ChunkRequest(1, ((CPUS, size),)),))
                walltime = asked if asked > 0 else max(ran, 1)
                owner = Owner(str(user), str(user))
                jobs.append(Arrival(submitted, owner, demands[size], walltime, min(ran, walltime)))
                if len(jobs) > MAX_JOBS:
                    raise TraceError(f"a trace may have {MAX_JOBS:,} jobs at most")
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(getattr(error, "strerror", None) or str(error)) from None
    if not jobs:
        raise TraceError(f"it has no job that ran and fits on {cpus} processors")
    return jobs, left_out


def _fields(words: list[str], line: int) -> tuple[int, int, int, int, int]:
    try:
        if len(words) < 12:
            raise ValueError
        submitted, ran, given, asked, seconds, user = (
            int(float(words[n])) for n in (1, 3, 4, 7, 8, 11)
        )
    except (ValueError, OverflowError):
        shown = printable(excerpt(" ".join(words)))
        raise TraceError(
            f"line {line}: expected the 18 numbers of a job, in UTF-8: {shown}"
        ) from None
    return (
        submitted,
        min(ran, MAX_SECONDS),
        asked if asked > 0 else given,
        min(seconds, MAX_SECONDS),
        user,
    )
