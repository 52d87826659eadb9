"""Writing and checking the node's PAM configuration, which uses only Linux-PAM's own modules.

A program that pam_exec runs can change neither sshd's namespace nor its variables. So pam_namespace
gives the session a mount namespace, with a tmpfs on `SESSION_DIRECTORY`. The program mounts the
job's /tmp in that namespace, and leaves the variables in that directory for pam_env.
"""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Iterator

from ..util import rawfiles
from ..util.accounts import name_for_uid

SCRIPT = "pam"  # In the spool: see rules.py.
LOGIN_MARK = "pam.seen"  # In the spool. It shows that sshd does call PAM.
SESSION_DIRECTORY = "/run/fairway-ssh"
VARIABLES_FILE = f"{SESSION_DIRECTORY}/environment"
_PAM_DIRECTORY = "/etc/pam.d"
_STUB = "/etc/security/fairway-pam"
_NAMESPACE_FILE = "/etc/security/namespace.d/fairway.conf"
_DEFAULT_SPOOLS = "/var/spool/fairway"
_RUN = f"/bin/sh {_STUB}"
_STACK = f"""\
# Fairway: ssh only for users with a job on this node, whose sessions then join that job.
account required pam_exec.so quiet stdout {_RUN} check
session [success=3 default=ignore] pam_exec.so quiet type=open_session {_RUN} exempt
session optional pam_namespace.so
session required pam_exec.so quiet stdout type=open_session {_RUN} join
session optional pam_env.so conffile=/dev/null envfile={VARIABLES_FILE} user_readenv=0
"""
_STUB_TEXT = f"""\
# PAM runs this for each login by ssh. Without rules from Fairway's agent, it lets everyone in.
export FAIRWAY_SESSION_PATH="$PATH" PATH=/usr/sbin:/usr/bin:/sbin:/bin
latest=$(ls -td {{spools}}/heard 2>/dev/null | head -n 1)
[ -n "$latest" ] && cd -P "${{{{latest%/*}}}}" && [ -O . ] || exit 0
[ -O {SCRIPT} ] && [ ! -L {SCRIPT} ] || exit 0
{{{{ true >{LOGIN_MARK}; }}}} 2>/dev/null
exec /bin/sh ./{SCRIPT} "$1"
"""
_INCLUDE = re.compile(r"\s*(?:@include|-?(\w+)\s+(?:include|substack))\s+(\S+)")
# ~/.pam_environment could set LD_PRELOAD for a program that pam_exec runs later, as root.
_READS_USERS_FILE = re.compile(r"pam_env\.so.*\buser_readenv=[1-9]")


def _read_lines(service: str) -> list[str]:
    return os.fsdecode(rawfiles.read(os.path.join(_PAM_DIRECTORY, service))).splitlines()


def _stack(lines: list[str], kind: str, depth: int = 0) -> Iterator[str]:
    """Yield the lines of one kind, such as `session`, with those of the files that they include."""
    for line in lines:
        line = line.partition("#")[0].strip()
        if included := _INCLUDE.match(line):
            if included[1] in (None, kind) and depth < 16:
                yield from _stack(_read_lines(included[2]), kind, depth + 1)
        elif line.lstrip("-").startswith(kind):
            yield line


def _problem_of(lines: list[str]) -> str:
    """Return what keeps sshd's PAM configuration from applying the rules safely, or ""."""
    for kind in ("account", "session"):
        stack = list(_stack(lines, kind))
        own = [number for number, line in enumerate(stack) if _STUB in line]
        if not own:
            return f"{_PAM_DIRECTORY}/sshd lacks the line `{kind} include fairway`"
        before, after = stack[: own[0]], stack[own[-1] :]
        if any(map(_READS_USERS_FILE.search, [*_stack(lines, "auth"), *before])):
            return "pam_env reads users' own files (user_readenv=1) before Fairway's lines"
        if any(line.split()[1:2] == ["sufficient"] for line in before):
            return f"a `{kind} sufficient` line comes before Fairway's"
        if kind == "session" and any("pam_systemd.so" in line for line in after):
            return "pam_systemd comes after Fairway's lines, and takes sessions out of their jobs"
    return ""


def problem(spool: str) -> str:
    """Return why the rules are not in force on this node, or ""."""
    if not os.path.exists(_STUB):
        return f"PAM is not set up: run `sh {spool}/{SCRIPT} install` there, as root"
    try:
        if found := _problem_of(_read_lines("sshd")):
            return found
    except OSError as error:
        return f"cannot read {error.filename}: {error.strerror}"
    if not os.path.exists(f"{spool}/{LOGIN_MARK}"):
        return "no login has passed through PAM yet: log in once, and check sshd's `UsePAM yes`"
    return ""


def _with_own_lines(lines: list[str]) -> list[str]:
    """Put the account line first, and the session line as late as is safe."""
    lines = [line for line in lines if not re.fullmatch(r"\w+\s+include\s+fairway\s*", line)]
    unsafe = (
        number
        for number, line in enumerate(lines)
        if any(map(_READS_USERS_FILE.search, _stack([line], "session")))
    )
    lines.insert(next(unsafe, len(lines)), "session include fairway")
    lines.insert(1 if lines[0].startswith("#%PAM") else 0, "account include fairway")
    return lines


def replace_file(path: str, text: str, mode: int) -> None:
    """Replace a file atomically, since a login may read it at any moment."""
    draft = os.path.join(os.path.dirname(path), f".{os.path.basename(path)}.new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
        os.fchmod(file.fileno(), mode)
        file.write(os.fsencode(text))
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, path)


def install(spool: str) -> None:
    """Set PAM up on this node. With a default spool, the files suit every other node too."""
    is_default = os.path.dirname(spool) == _DEFAULT_SPOOLS
    spools = f"{_DEFAULT_SPOOLS}/*" if is_default else shlex.quote(spool)
    try:
        # The agent must stay in the node's own namespace, whichever stack runs pam_namespace.
        logins = ",".join(sorted({"root", name_for_uid(os.stat(f"{spool}/code").st_uid)}))
        replace_file(_STUB, _STUB_TEXT.format(spools=spools), 0o644)
        replace_file(f"{_PAM_DIRECTORY}/fairway", _STACK, 0o644)
        lines = _with_own_lines(_read_lines("sshd"))
        if found := _problem_of(lines):
            sys.exit(f"{_PAM_DIRECTORY}/sshd was not changed, because {found}")
        os.makedirs(os.path.dirname(_NAMESPACE_FILE), exist_ok=True)
        polydir = f"{SESSION_DIRECTORY} none tmpfs:create=0755,root,root:noinit {logins}\n"
        replace_file(_NAMESPACE_FILE, polydir, 0o644)
        replace_file(os.path.realpath(f"{_PAM_DIRECTORY}/sshd"), "\n".join([*lines, ""]), 0o644)
    except OSError as error:
        sys.exit(f"cannot set PAM up: {error.filename}: {error.strerror}")
    print(f"{_PAM_DIRECTORY}/sshd now includes {_PAM_DIRECTORY}/fairway.")
