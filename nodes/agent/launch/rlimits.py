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

# What a job takes from a login. Login hosts keep CPU time, memory and processes low to protect
# themselves, and their locked memory is too little for InfiniBand.
FROM_A_LOGIN = ("CORE", "FSIZE", "NOFILE", "STACK")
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
LARGEST = 2**63 - 1
_LABEL_WIDTH = 25
_RLIMIT_LOCKS = 10  # Linux stores this limit, and has not enforced it since 2.4.


def parse(table: str) -> Limits:
    """Read the text of /proc/PID/limits. A line that is not well formed is left out."""
    found: Limits = {}
    for line in table.splitlines():
        name, words = _LABELS.get(line[:_LABEL_WIDTH].rstrip()), line[_LABEL_WIDTH:].split()[:2]
        if name and len(words) == 2 and all(map(_is_value, words)):
            soft, hard = (
                None if word == "unlimited" else min(int(word), LARGEST) for word in words
            )
            found[name] = (soft, hard)
    return found


def _is_value(word: str) -> bool:
    return word == "unlimited" or (word.isdecimal() and len(word) <= 20)


def raise_hard_limits() -> None:
    """Call it before dropping root. The job's memory limit bounds both of these anyway."""
    for limit in (resource.RLIMIT_STACK, resource.RLIMIT_MEMLOCK):
        soft, hard = resource.getrlimit(limit)
        try:
            resource.setrlimit(limit, (soft, resource.RLIM_INFINITY))
            hard = resource.RLIM_INFINITY
        except ValueError:  # The agent lacks CAP_SYS_RESOURCE, so its own limit holds.
            pass
        if limit == resource.RLIMIT_MEMLOCK:
            resource.setrlimit(limit, (hard, hard))


def apply(order: LaunchRequest, of_profile: Limits) -> None:
    """Set this process's limits. `of_profile` are those that the login shell ended with."""
    wanted = {name: of_profile[name][0] for name in FROM_A_LOGIN if name in of_profile}
    for name, soft in (order.get("submit_limits") or {}).items():
        usual = wanted[name] if name in wanted else _current(name)[0]
        if not order["submit_limits_only_raise"] or _least(soft, usual) == usual:
            wanted[name] = soft
    for name, soft in wanted.items():
        _set(name, soft, None)
    for name, (soft, hard) in order["rlimits"].items():
        _set(name, soft, hard)


def new_mark() -> int:
    """Without cgroups, a job's processes are marked by their value of an unused limit. Unlike a
    variable or a session, that is passed to every descendant."""
    return 1 << 56 | int.from_bytes(os.urandom(7), "big")


def set_mark(mark: int) -> None:
    with contextlib.suppress(ValueError):  # The site has set a hard limit.
        resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def marked(mark: int) -> list[int]:
    """The living processes that have this mark."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/limits") as file:
            if f" {mark} " in file.read() and os.readlink(f"/proc/{pid}/exe"):  # No zombie has one.
                found.append(int(pid))
    return found


def _least(*values: int | None) -> int | None:
    return min((value for value in values if value is not None), default=None)


def _current(name: str) -> list[int | None]:
    pair = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))
    return [None if value == resource.RLIM_INFINITY else value for value in pair]


def _set(name: str, soft: int | None, hard: int | None) -> None:
    """Neither is set above the present hard limit."""
    hard = _least(hard, _current(name)[1])
    soft, hard = (resource.RLIM_INFINITY if n is None else n for n in (_least(soft, hard), hard))
    resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (soft, hard))
