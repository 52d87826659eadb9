"""What a remote task takes from its caller, and what it keeps of its own node's."""

from __future__ import annotations

import os
import re
import resource
from collections.abc import Mapping
from typing import Any

from .server_connection import say

_RESTORE = "FAIRWAY_JOB_RESTORE"


def environment(of_caller: dict[str, str], of_node: dict[str, str]) -> dict[str, str]:
    """The caller's variables, but for those that describe the job on this node."""
    local = of_node["FAIRWAY_JOB_OWN"].split()
    found = {name: value for name, value in of_caller.items() if name not in local}
    found.update((n, of_node[n]) for n in of_node if n in local or n.startswith("FAIRWAY_JOB_"))
    found["PATH"] = f"{of_node['FAIRWAY_JOB_BIN']}:{found.get('PATH', of_node['PATH'])}"
    if "FAIRWAY_JOB_TMPDIR" in of_caller:  # Otherwise its TMPDIR is that of some login.
        for name in filter(of_caller.get, ("TMPDIR", "TMP")):
            found[name] = _on_this_node(of_caller[name], of_caller, job_tmpdir(of_node))
    return found


def job_tmpdir(of_node: Mapping[str, str]) -> str:
    """The job's own on this node. A job that began before an upgrade may have only TMPDIR."""
    return of_node.get("FAIRWAY_JOB_TMPDIR") or of_node["TMPDIR"]


def _on_this_node(path: str, of_caller: dict[str, str], tmpdir: str) -> str:
    """A path in the TMPDIR that the caller was given stands for the same in this node's."""
    callers = of_caller.get("FAIRWAY_JOB_TMPDIR")
    is_jobs = "FAIRWAY_JOB_DIR" in of_caller  # That of salloc's shell may be anywhere.
    if callers and (path == callers or (is_jobs and path.startswith(f"{callers}/"))):
        return tmpdir + path[len(callers) :]
    return path


def enter_directory(wish: dict[str, Any], of_job: str, tmpdir: str) -> str:
    """The caller's directory or, with a warning, the job's or its TMPDIR. Returns which."""
    wanted = wish.get("directory") or of_job
    same = (wanted, _on_this_node(wanted, wish.get("environment", {}), tmpdir))
    os.chdir(found := next(filter(os.path.isdir, (*same, of_job)), tmpdir))
    if found not in same:
        instead = "$TMPDIR" if found == tmpdir else found
        say(f"this node has no {wanted}; starting in {instead}", "fairway")
    return found


def make_tmpdir(variables: dict[str, str], own: str) -> None:
    """The caller may have made its TMPDIR on a disk that this node does not share."""
    try:
        os.makedirs(variables["TMPDIR"], 0o700, exist_ok=True)
    except OSError as error:
        say(f"cannot make TMPDIR {variables['TMPDIR']}: {error.strerror}; using {own}", "fairway")
        variables["TMPDIR"] = own


def prepare_intel_ranks(
    command: list[str], of_caller: dict[str, str], variables: dict[str, str]
) -> None:
    """Intel MPI's proxy lays the variables of mpiexec over this node's. So it gets one more, with
    shell commands that undo that, which `fairway-rank` runs before each rank. A value that is not
    the caller's was given by -env or -genv, and stays. Changes `command` and `variables`."""
    if not any("hydra_bstrap_proxy" in word for word in command):
        return
    from shlex import quote

    own_bin = variables["FAIRWAY_JOB_BIN"]  # The proxy is told of these by the caller's paths.
    command[:] = [
        re.sub(r"\S*(/fairway-(rank|rsh))\b", lambda m: own_bin + m[1], w) for w in command
    ]
    lines = [of_caller.get(_RESTORE, "")]  # The caller may itself be a proxy on another node.
    for name, value in of_caller.items():
        if name.isidentifier() and name != "PWD" and (own := variables.get(name)) != value:
            change = f"unset {name}" if own is None else f"export {name}={quote(own)}"
            lines.append(f'[ "${name}" = {quote(value)} ] && {change}')
    variables[_RESTORE] = "\n".join([*lines, f"unset {_RESTORE}", ""])


def set_umask_and_limits(caller: dict[str, Any]) -> None:
    """This node's hard limits, which hold the job's request, are never passed."""
    os.umask(caller["umask"])
    for name, (soft, hard) in caller["limits"].items():
        limit = getattr(resource, f"RLIMIT_{name}")
        hard = _at_most(hard, resource.getrlimit(limit)[1])
        resource.setrlimit(limit, (_at_most(soft, hard), hard))


def _at_most(wanted: int | None, ceiling: int) -> int:
    """None is unlimited."""
    if wanted is None:
        return ceiling
    return wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
