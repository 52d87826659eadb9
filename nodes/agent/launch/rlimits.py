"""The resource limits (ulimit) of a job's processes.

A soft limit comes from the agent, then the login profile, then the submitter, then the job's
request. Only the request lowers a hard limit, and nothing that a user sends can raise one.
"""

from __future__ import annotations

import contextlib
import os
import resource
from typing import Optional

from ..protocol import LaunchRequest

# For each name without RLIMIT_, the soft and the hard limit. None is unlimited.
Limits = dict[str, tuple[Optional[int], Optional[int]]]

# The limits that a job inherits from a login. The others are left out: login hosts keep CPU time,
# memory and processes low to protect themselves, and allow too little locked memory for InfiniBand.
INHERITED_FROM_LOGIN = ("CORE", "FSIZE", "NOFILE", "STACK")
_LABELS = {
    "Max cpu time": "CPU",
    "Max file size": "FSIZE",
    "Max data size": "DATA",
    "Max stack size": "STACK",
    "Max core file size": "CORE",
    "Max resident set": "RSS",
    "Max processes": "NPROC",
    "Max open files": "NOFILE",
    "Max locked memory": "MEMLOCK",
    "Max address space": "AS",
}
NAMES = tuple(sorted(_LABELS.values()))
MAX_VALUE = 2**63 - 1
_LABEL_WIDTH = 25
_RLIMIT_LOCKS = 10  # Linux stores this limit, and has not enforced it since 2.4.


def parse(table: str) -> Limits:
    """Parse the text of /proc/PID/limits. Malformed lines are skipped."""
    limits: Limits = {}
    for line in table.splitlines():
        name = _LABELS.get(line[:_LABEL_WIDTH].rstrip())
        words = line[_LABEL_WIDTH:].split()[:2]
        if name and len(words) == 2 and all(map(_is_value, words)):
            soft, hard = map(_parse_value, words)
            limits[name] = (soft, hard)
    return limits


def _parse_value(word: str) -> int | None:
    return None if word == "unlimited" else min(int(word), MAX_VALUE)


def _is_value(word: str) -> bool:
    return word == "unlimited" or (word.isdecimal() and len(word) <= 20)


def raise_hard_limits() -> None:
    """Lift the hard limits on the stack and on locked memory. Call this before dropping root.

    The job's memory limit bounds both anyway.
    """
    for limit in (resource.RLIMIT_STACK, resource.RLIMIT_MEMLOCK):
        soft, hard = resource.getrlimit(limit)
        try:
            resource.setrlimit(limit, (soft, resource.RLIM_INFINITY))
            hard = resource.RLIM_INFINITY
        except ValueError:  # The agent lacks CAP_SYS_RESOURCE, so its own limit holds.
            pass
        if limit == resource.RLIMIT_MEMLOCK:
            resource.setrlimit(limit, (hard, hard))


def apply(request: LaunchRequest, profile_limits: Limits) -> None:
    """Set this process's limits. `profile_limits` are those that the login shell ended with."""
    soft_limits = {
        name: profile_limits[name][0] for name in INHERITED_FROM_LOGIN if name in profile_limits
    }
    for name, soft in (request.get("submit_limits") or {}).items():
        usual = soft_limits[name] if name in soft_limits else _current(name)[0]
        if not request["submit_limits_only_raise"] or _min_limit(soft, usual) == usual:
            soft_limits[name] = soft
    for name, soft in soft_limits.items():
        _set(name, soft, None)
    for name, (soft, hard) in request["rlimits"].items():
        _set(name, soft, hard)


def new_mark() -> int:
    """Return a random value that identifies one job's processes on a node without cgroups.

    The mark is set as the value of an unused limit. Unlike a variable or a session id, a limit is
    passed on to every descendant.
    """
    return 1 << 56 | int.from_bytes(os.urandom(7), "big")


def set_mark(mark: int, pid: int = 0) -> None:
    """Mark a process, by default this one, and its future descendants."""
    with contextlib.suppress(ValueError):  # The site has set a hard limit.
        resource.prlimit(pid, _RLIMIT_LOCKS, (mark, resource.prlimit(pid, _RLIMIT_LOCKS)[1]))


def pids_with_mark(mark: int) -> list[int]:
    """Return the pids of the living processes that have this mark."""
    pids = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/limits") as file:
            # A zombie has no `exe` link.
            if f" {mark} " in file.read() and os.readlink(f"/proc/{pid}/exe"):
                pids.append(int(pid))
    return pids


def _min_limit(*values: int | None) -> int | None:
    """Return the lowest of some limits, where None is unlimited."""
    return min((value for value in values if value is not None), default=None)


def _current(name: str) -> list[int | None]:
    pair = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))
    return [None if value == resource.RLIM_INFINITY else value for value in pair]


def _set(name: str, soft: int | None, hard: int | None) -> None:
    """Set a limit. Both values are capped at the present hard limit."""
    hard = _min_limit(hard, _current(name)[1])
    soft = _min_limit(soft, hard)
    values = (
        resource.RLIM_INFINITY if soft is None else soft,
        resource.RLIM_INFINITY if hard is None else hard,
    )
    resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), values)
