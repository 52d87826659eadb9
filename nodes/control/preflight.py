"""Preflight checks: finding out over SSH what a host has, and what it lacks to be a node.

Each failure is a NodeError that tells the admin what to do. The agent is run from a temporary file,
so the checks neither need a spool nor touch one that is in use. nodes/agent/preflight.py is the
part that runs on the host.
"""

import base64
import json
import re
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

from nodes.agent.protocol import Message
from nodes.ssh import interpreter, keys, transport
from nodes.ssh.agent_package import agent_archive
from nodes.ssh.transport import NodeError, Session, Stream, Target

CLOCK_TOLERANCE_SECONDS = 30
_MARK = "fairway-preflight:"
# Any version of Python can run this, which distinguishes an old one from a broken one.
_PROBE = f"""\
echo {_MARK}
{interpreter.CHOOSE}
command -v "$python" >/dev/null || {{ echo absent; exit; }}
"$python" -c 'import platform; print(platform.python_version())' </dev/null 2>&1
"""
_LOADER = """\
import base64, subprocess, sys, tempfile
with tempfile.NamedTemporaryFile(suffix=".pyz") as file:
    file.write(base64.b64decode(sys.stdin.buffer.readline()))
    file.flush()
    command = [sys.executable, "-IS", "-X", "utf8", file.name, "preflight"]
    subprocess.run(command, input=sys.stdin.buffer.readline())
"""


class PreflightResult(NamedTuple):
    """The facts of a host that can be a node, and warnings about it."""

    facts: Message
    warnings: list[str]


def clock_offset_seconds(their_time: float, asked_at: float) -> float:
    """Return the smallest offset from this host's clock that explains a clock's answer.

    The other clock was read at some moment between `asked_at` and now. It is ahead if positive.
    """
    return their_time - min(max(their_time, asked_at), time.time())


def clock_warnings(ahead: float) -> Iterator[str]:
    if abs(ahead) > CLOCK_TOLERANCE_SECONDS:
        side = "ahead of" if ahead > 0 else "behind"
        yield f"its clock is {abs(ahead):.0f} seconds {side} the server's: run NTP on both"


def confinement_warnings(facts: Message, user: str) -> Iterator[str]:
    if not facts["root"]:
        yield (
            f"{user} is neither root nor allowed `sudo -n`, so only that account's jobs can run "
            "there: log in as root, or give it sudo without a password"
        )
    if facts["confinement"] == "none":
        yield (
            "the agent can make no cgroups, so only CPU affinity and a memory watchdog hold its "
            "jobs: it needs root, and cgroups mounted for writing"
        )


def fetch_host_key(target: Target) -> str:
    """Return the host key that a host presents, without trying to log in."""
    with _explain_errors(target):
        try:
            Session(replace(target, host_key="")).close()
        except transport.UnknownHostKeyError as unknown:
            return unknown.offered
    raise AssertionError("a session was opened with no pinned key")


def check_host(target: Target, scratch: str, accounts: Sequence[str]) -> PreflightResult:
    """Check that a host can be a node, or raise a NodeError that says how to mend it."""
    with _explain_errors(target), closing(Session(target)) as session:
        _check_shell_and_python(session)
        _check_sftp(session)
        asked_at = time.time()
        answer = _run_preflight(
            session, {"spool": target.spool, "scratch": scratch, "accounts": accounts}
        )
        ahead = clock_offset_seconds(answer["time"], asked_at)
        problems = []
        for directory in ("spool", "scratch"):
            if problem := answer[f"{directory}_problem"]:
                advice = f"mend that, or choose another with --{directory}"
                problems.append(f"its {directory} cannot be used ({problem}): {advice}")
        if problems:
            raise NodeError("; ".join(problems))
        user = keys.parse_login(target.ssh).user
        return PreflightResult(answer["facts"], list(_warnings(answer, user, ahead)))


@contextmanager
def _explain_errors(target: Target) -> Iterator[None]:
    """Turn the connection errors of a block into NodeErrors with advice."""
    user, host, port = login = keys.parse_login(target.ssh)
    try:
        yield
    except transport.UnknownHostKeyError as error:
        pinned = keys.parse_host_key(target.host_key).fingerprint
        raise NodeError(
            f"{error}, {pinned}. If the host was reinstalled, check the new key on its console, "
            "then give it as host_key in the site file or trust it in the admin"
        ) from None
    except transport.SignInError:
        line = keys.public_line(keys.site_key(target.key_file))
        raise NodeError(
            f"the site's key is not authorised for {user}: check that sshd lets {user} in, and "
            f"add this line to ~{user}/.ssh/authorized_keys there: {line} fairway"
        ) from None
    except NodeError:
        raise
    except (socket.gaierror, UnicodeError):
        raise NodeError(
            f"the name {host} does not resolve: correct it, add it to DNS or /etc/hosts, "
            "or give the address"
        ) from None
    except ConnectionRefusedError:
        raise NodeError(
            f"no sshd listens on port {port}: start it there, or give its port as {host}:PORT"
        ) from None
    except transport.FAILURES as error:
        raise transport.no_answer_error(login, str(error) or type(error).__name__) from None


def _read_output(stream: Stream) -> tuple[str, str]:
    """Return a command's stdout and stderr."""
    with closing(stream):
        try:
            data = transport.read_all(stream)
        except TimeoutError:
            raise NodeError(transport.HUNG_MESSAGE) from None
        return data.decode(errors="replace"), stream.read_stderr()


def _check_shell_and_python(session: Session) -> None:
    try:
        printed, stderr = _read_output(session.run_script(_PROBE))
    except NodeError:
        raise
    except transport.FAILURES:  # The shell had left before the script was sent.
        printed = stderr = ""
    noise, mark, version = printed.partition(_MARK)
    if not mark:
        output = (noise or stderr).strip()[:200] or "it says nothing"
        raise NodeError(f"its login shell runs no commands ({output}): give the account a shell")
    if noise:
        raise NodeError(
            f"its login shell prints text ({noise[:80]!r}): make its start-up files, such as "
            "~/.bashrc, print only in interactive shells"
        )
    version = version.strip()
    wanted = "Python {}.{} or later".format(*interpreter.MIN_VERSION)
    if version == "absent":
        raise NodeError(f"it has no python3 on its PATH: install {wanted}")
    match = re.search(r"^(\d{1,3})\.(\d{1,3})\.\w+\+?\Z", version, re.M)
    if not match:
        raise NodeError(f"its python3 does not run ({version[-200:]}): install {wanted}")
    if (int(match[1]), int(match[2])) < interpreter.MIN_VERSION:
        raise NodeError(
            f"its Python {match[0]} is too old: install {wanted}, as python3 or python3.N"
        )


def _check_sftp(session: Session) -> None:
    try:
        session.sftp().close()
    except transport.FAILURES:
        raise NodeError(
            "its sshd has no working SFTP subsystem: put `Subsystem sftp internal-sftp` in "
            "/etc/ssh/sshd_config, and reload sshd"
        ) from None


def _run_preflight(session: Session, request: Message) -> Message:
    """Send the agent's archive on stdin, run its `preflight` command, and return the answer."""
    lines = f"{base64.b64encode(agent_archive().content).decode()}\n{json.dumps(request)}"
    printed, stderr = _read_output(session.run_python([_LOADER], lines))
    try:
        return dict(json.loads(printed.strip().rpartition("\n")[2]))
    except (ValueError, TypeError):
        cause = stderr.rpartition("\n")[2] or "no answer; look for a hung mount"
        raise NodeError(f"the agent does not run there: {cause}") from None


def _warnings(answer: Message, user: str, ahead: float) -> Iterator[str]:
    yield from confinement_warnings(answer["facts"], user)
    if not answer["sftp_server"]:
        yield "it has no sftp-server program, which staging needs: install OpenSSH's"
    yield from clock_warnings(ahead)
    if missing := answer["missing_accounts"]:
        more = f" and {len(missing) - 10} more" if len(missing) > 10 else ""
        yield (
            f"it has no Unix account for {', '.join(missing[:10])}{more}, whose jobs would fail "
            "there: add the accounts"
        )
