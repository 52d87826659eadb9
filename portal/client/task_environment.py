"""What a remote task inherits from its caller: environment, directory, TMPDIR, umask and limits."""

from __future__ import annotations

import os
import resource

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

_RESTORE = "FAIRWAY_JOB_RESTORE"


def environment(
    caller_environment: dict[str, str], node_environment: dict[str, str]
) -> dict[str, str]:
    """Return the caller's variables, with this node's values for those that are node-specific."""
    node_specific = node_environment["FAIRWAY_JOB_OWN"].split()
    merged = {
        name: value for name, value in caller_environment.items() if name not in node_specific
    }
    merged.update(
        (name, node_environment[name])
        for name in node_environment
        if name in node_specific or name.startswith("FAIRWAY_JOB_")
    )
    path = merged.get("PATH", node_environment["PATH"])
    merged["PATH"] = f"{node_environment['FAIRWAY_JOB_BIN']}:{path}"
    # Otherwise the caller's TMPDIR is that of a login session.
    if "FAIRWAY_JOB_TMPDIR" in caller_environment:
        for name in filter(caller_environment.get, ("TMPDIR", "TMP")):
            merged[name] = translate_tmpdir(
                caller_environment[name], caller_environment, job_tmpdir(node_environment)
            )
    return merged


def job_tmpdir(node_environment: Mapping[str, str]) -> str:
    """Return the job's own temporary directory on this node.

    A job that began before an upgrade may have only TMPDIR.
    """
    return node_environment.get("FAIRWAY_JOB_TMPDIR") or node_environment["TMPDIR"]


def translate_tmpdir(path: str, caller_environment: dict[str, str], tmpdir: str) -> str:
    """Map a path in the caller's job TMPDIR to the same path in this node's `tmpdir`."""
    caller_tmpdir = caller_environment.get("FAIRWAY_JOB_TMPDIR")
    # The TMPDIR of salloc's shell may be any directory, so paths beneath it are left alone.
    is_in_job = "FAIRWAY_JOB_DIR" in caller_environment
    if caller_tmpdir and (
        path == caller_tmpdir or (is_in_job and path.startswith(f"{caller_tmpdir}/"))
    ):
        return tmpdir + path[len(caller_tmpdir) :]
    return path


def enter_directory(
    start_request: dict[str, Any], job_directory: str, tmpdir: str
) -> tuple[str, str]:
    """Change to the caller's directory, and return the one entered and any warning.

    If this node lacks it, use the job's directory, or else the job's TMPDIR.
    """
    wanted = start_request.get("directory") or job_directory
    equivalents = (wanted, translate_tmpdir(wanted, start_request.get("environment", {}), tmpdir))
    entered = next(filter(os.path.isdir, (*equivalents, job_directory)), tmpdir)
    os.chdir(entered)
    instead = "$TMPDIR" if entered == tmpdir else entered
    warning = f"this node has no {wanted}; starting in {instead}"
    return entered, "" if entered in equivalents else warning


def make_tmpdir(variables: dict[str, str], fallback: str) -> str:
    """Create the inherited TMPDIR, or fall back to the job's own and return a warning.

    The caller may have made its TMPDIR on a disk that this node does not share.
    """
    wanted = variables["TMPDIR"]
    try:
        if wanted != fallback:
            os.makedirs(wanted, 0o700, exist_ok=True)
    except OSError as error:
        variables["TMPDIR"] = fallback
        return f"cannot make TMPDIR {wanted}: {error.strerror}; using {fallback}"
    return ""


def prepare_intel_ranks(
    command: list[str], caller_environment: dict[str, str], variables: dict[str, str]
) -> None:
    """Change `command` and `variables` so that Intel MPI's ranks keep this node's variables.

    Intel MPI's proxy overwrites this node's variables with those of mpiexec. So it gets one more
    variable, holding shell commands that undo that, which `fairway-rank` runs before each rank. A
    value that is not the caller's was given by -env or -genv, and stays.
    """
    if not any("hydra_bstrap_proxy" in word for word in command):
        return
    import re
    from shlex import quote

    # The proxy's arguments name Fairway's helper programs by their paths on the caller's node.
    node_bin = variables["FAIRWAY_JOB_BIN"]
    command[:] = [
        re.sub(r"\S*(/fairway-(rank|rsh))\b", lambda match: node_bin + match[1], word)
        for word in command
    ]
    lines = [
        caller_environment.get(_RESTORE, "")
    ]  # The caller may itself be a proxy on another node.
    for name, value in caller_environment.items():
        node_value = variables.get(name)
        if name.isidentifier() and name != "PWD" and node_value != value:
            change = f"unset {name}" if node_value is None else f"export {name}={quote(node_value)}"
            lines.append(f'[ "${name}" = {quote(value)} ] && {change}')
    variables[_RESTORE] = "\n".join([*lines, f"unset {_RESTORE}", ""])


def set_umask_and_limits(caller: dict[str, Any]) -> None:
    """Apply the caller's umask and resource limits.

    They never exceed this node's hard limits, which enforce the job's request.
    """
    os.umask(caller["umask"])
    for name, (soft, hard) in caller["limits"].items():
        limit = getattr(resource, f"RLIMIT_{name}")
        hard = _cap_limit(hard, resource.getrlimit(limit)[1])
        resource.setrlimit(limit, (_cap_limit(soft, hard), hard))


def execute(command: list[str], environment: dict[str, str], search_path: str) -> None:
    """Replace this process with a command.

    As in Slurm, it is looked for in `search_path` and then in the working directory.
    """
    directories = [] if "/" in command[0] else [*search_path.split(":"), "."]
    candidates = (os.path.join(directory, command[0]) for directory in directories)
    runnable = (path for path in candidates if os.path.isfile(path) and os.access(path, os.X_OK))
    os.execve(next(runnable, command[0]), command, environment)


def _cap_limit(wanted: int | None, ceiling: int) -> int:
    """Return the lower of two resource limits. A wanted limit of None is unlimited."""
    if wanted is None:
        return ceiling
    return wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
