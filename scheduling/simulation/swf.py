"""Reads traces in the Standard Workload Format: 18 numbers for each job, with -1 for unknown."""

import gzip
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from scheduling.core.errors import excerpt, printable
from scheduling.core.units import MAX_SECONDS
from scheduling.planner.cluster import CPUS, Cluster, Host, Owner, Policy, QueueRule
from scheduling.planner.resource_request import ChunkRequest, ResourceRequest
from scheduling.simulation.engine import Arrival

POLICIES = {"easy": Policy(backfill_depth=1, fair_share_points=0), "site": Policy()}
MAX_JOBS = 5_000_000
MAX_LINE_CHARACTERS = 10_000
_QUEUE = "all"
# The columns that are used, counted from 0.
_SUBMIT_TIME = 1
_RUN_TIME = 3
_ALLOCATED_CPUS = 4
_REQUESTED_CPUS = 7
_REQUESTED_TIME = 8
_USER_ID = 11


class TraceError(Exception):
    """A trace cannot be used. The message gives the cause, and the line if there is one."""


class _Record(NamedTuple):
    """One job of a trace."""

    submitted: int
    run_seconds: int
    cpus: int
    requested_seconds: int
    user_id: int


def single_node_cluster(cpus: int, policy: str) -> Cluster:
    """Return a cluster with all its processors in one node, since a trace describes no nodes."""
    host = Host(0, "all", {CPUS: cpus, "mem": 0, "gpus": 0})
    return Cluster((host,), {_QUEUE: QueueRule(_QUEUE)}, policy=POLICIES[policy])


def read(path: Path, cpus: int) -> tuple[list[Arrival], int]:
    """Return a trace's jobs, and how many were left out for missing values or for not fitting.

    Each user is the only member of a project. A job with no time request asks for its run time.
    """
    jobs = []
    left_out = 0
    requests: dict[int, ResourceRequest] = {}  # By size, so that jobs of one size share one.
    for record in _read_records(path):
        if record.run_seconds < 0 or record.submitted < 0 or not 0 < record.cpus <= cpus:
            left_out += 1
            continue
        if record.cpus not in requests:
            chunk = ChunkRequest(1, ((CPUS, record.cpus),))
            requests[record.cpus] = ResourceRequest((_QUEUE,), (chunk,))
        if record.requested_seconds > 0:
            walltime = record.requested_seconds
        else:
            walltime = max(record.run_seconds, 1)
        owner = Owner(user=str(record.user_id), project=str(record.user_id))
        runs_for = min(record.run_seconds, walltime)
        jobs.append(Arrival(record.submitted, owner, requests[record.cpus], walltime, runs_for))
        if len(jobs) > MAX_JOBS:
            raise TraceError(f"a trace may have {MAX_JOBS:,} jobs at most")
    if not jobs:
        raise TraceError(f"it has no job that ran and fits on {cpus} processors")
    return jobs, left_out


def _read_records(path: Path) -> Iterator[_Record]:
    """Yield the jobs of a plain or gzipped trace. A semicolon begins a comment."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            lines = iter(partial(file.readline, MAX_LINE_CHARACTERS), "")
            for line_number, line in enumerate(lines, 1):
                data, _, _ = line.partition(";")
                if columns := data.split():
                    yield _parse_record(columns, line_number)
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(getattr(error, "strerror", None) or str(error)) from None


def _parse_record(columns: list[str], line_number: int) -> _Record:
    def number(column: int) -> int:
        return int(float(columns[column]))

    try:
        allocated_cpus = number(_ALLOCATED_CPUS)
        requested_cpus = number(_REQUESTED_CPUS)
        return _Record(
            submitted=number(_SUBMIT_TIME),
            run_seconds=min(number(_RUN_TIME), MAX_SECONDS),
            cpus=requested_cpus if requested_cpus > 0 else allocated_cpus,
            requested_seconds=min(number(_REQUESTED_TIME), MAX_SECONDS),
            user_id=number(_USER_ID),
        )
    except (IndexError, ValueError, OverflowError):
        shown = printable(excerpt(" ".join(columns)))
        message = f"line {line_number}: expected the 18 numbers of a job, in UTF-8: {shown}"
        raise TraceError(message) from None
