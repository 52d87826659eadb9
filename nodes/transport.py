"""Running the agent's archive on a node: over SSH, or as a child on this machine."""

import abc
import io
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import paramiko

from nodes import keys
from nodes.agent.protocol import SILENCE_SECONDS, Message
from nodes.archive import agent_archive, bootstrap_source

CONNECT_SECONDS = 10
# What a connection that has failed, or a peer that talks nonsense, can raise.
FAILURES = (OSError, EOFError, ValueError, paramiko.SSHException)
HUNG = (
    "a command there did not finish: look for a hung mount, or for a start-up file of the login "
    "shell that waits"
)
_AS_ROOT_IF_ALLOWED = """\
uid=$(id -u)
if [ "$uid" != 0 ] && sudo -n python3 -c '' </dev/null 2>/dev/null; then
    exec sudo -n env FAIRWAY_LOGIN_UID="$uid" python3 -IS -c "$@"
fi
exec python3 -IS -c "$@"
"""


class NodeError(OSError):
    """A node cannot be used, for a reason written for its admin."""


class SignInError(NodeError):
    """The node does not accept the site's key."""


class UnknownHostKeyError(NodeError):
    def __init__(self, message: str, offered: paramiko.PKey) -> None:
        super().__init__(message)
        self.offered = keys.public_line(offered)


@dataclass(frozen=True)
class Target:
    """How to reach one node. When any of it changes, the link is made anew."""

    owner: str  # Names the site and the node, so that neither can be given another's spool.
    ssh: str  # Empty for this machine.
    host_key: str
    spool: str
    key_file: Path


class Stream(Protocol):
    def sendall(self, data: bytes, /) -> None: ...
    def recv(self, size: int, /) -> bytes: ...
    def settimeout(self, seconds: float, /) -> None: ...
    def close(self) -> None: ...
    def complaint(self) -> str:
        """What the far end wrote to its stderr."""


class Connection(abc.ABC):
    """A way to a node on which the agent has been installed."""

    spool: str

    @abc.abstractmethod
    def run_agent(self, *arguments: str) -> Stream: ...

    @abc.abstractmethod
    def close(self) -> None: ...


def connect(target: Target) -> Connection:
    return _Ssh(target) if target.ssh else _Local(target)


def read_all(stream: Stream) -> bytes:
    return b"".join(iter(lambda: stream.recv(1 << 20), b""))


def ask(target: Target, command: str, *arguments: str) -> Message:
    """The answer of one of the agent's commands about its spool, or the cause as its `error`."""
    try:
        with (
            closing(connect(target)) as link,
            closing(link.run_agent(command, link.spool, *arguments)) as stream,
        ):
            return _answer(stream, "the agent failed")
    except FAILURES as error:
        return {"error": getattr(error, "strerror", None) or str(error) or "no answer"}


def _bootstrap_arguments(target: Target) -> list[str]:
    return [bootstrap_source(), target.spool, target.owner, agent_archive().name]


def _answer(stream: Stream, failure: str = "cannot install the agent") -> Message:
    """A login's start-up files may have printed something before it."""
    try:
        last_line = read_all(stream).strip().rpartition(b"\n")[2]
        if not last_line.startswith(b"{"):
            raise NodeError(f"{failure}: {stream.complaint() or 'no answer'}")
        return dict(json.loads(last_line))
    except TimeoutError:
        raise NodeError(HUNG) from None
    finally:
        stream.close()


class _Child:
    def __init__(self, command: list[str]) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(SILENCE_SECONDS)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._errors,
                env={"PATH": os.defpath, "LC_ALL": "C.UTF-8"},
                start_new_session=True,
            )
        self.sendall, self.recv = self._socket.sendall, self._socket.recv
        self.settimeout = self._socket.settimeout

    def complaint(self) -> str:
        return os.pread(self._errors.fileno(), 2000, 0).decode(errors="replace").strip()

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self._errors.close()
        self._process.kill()
        self._process.wait()


class _Local(Connection):
    def __init__(self, target: Target) -> None:
        command = [sys.executable, "-IS", "-c", *_bootstrap_arguments(target)]
        found = _answer(_Child(command))
        self.spool, self._archive = found["spool"], found["path"]
        keys.create_once(Path(self._archive), agent_archive().content)

    def run_agent(self, *arguments: str) -> Stream:
        return _Child([sys.executable, "-IS", self._archive, *arguments])

    def close(self) -> None:
        """Each stream is a process of its own, so nothing is shared."""


class _Channel:
    def __init__(self, transport: paramiko.Transport, command: list[str]) -> None:
        self._channel = transport.open_session(timeout=CONNECT_SECONDS)
        self._channel.settimeout(SILENCE_SECONDS)
        self._channel.exec_command(shlex.join(command))
        self.sendall, self.recv = self._channel.sendall, self._channel.recv
        self.settimeout = self._channel.settimeout

    def complaint(self) -> str:
        if not self._channel.recv_stderr_ready():
            return ""
        return self._channel.recv_stderr(2000).decode(errors="replace").strip()

    def close(self) -> None:
        with suppress(*FAILURES):
            self._channel.close()


class Session:
    """SSH to a node whose host key is the pinned one, with nothing installed there."""

    def __init__(self, target: Target) -> None:
        login = keys.parse_login(target.ssh)
        wire = self._wire = socket.create_connection((login.host, login.port), CONNECT_SECONDS)
        wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Saves 40 ms a round trip.
        self._transport = paramiko.Transport(wire)
        try:
            self._sign_in(target, login)
            # Paramiko looks this often for whether it was closed. Its 0.1 s is dear when idle.
            wire.settimeout(SILENCE_SECONDS)
        except BaseException:
            self.close()
            raise

    def _sign_in(self, target: Target, login: keys.Login) -> None:
        pinned = keys.parse_host_key(target.host_key) if target.host_key else None
        if pinned:  # Of the node's several keys, ask for the pinned kind first.
            options = self._transport.get_security_options()
            family = "rsa-sha2" if pinned.get_name() == "ssh-rsa" else pinned.get_name()
            options.key_types = sorted(options.key_types, key=lambda t: not t.startswith(family))
        self._transport.start_client(timeout=CONNECT_SECONDS)
        offered = self._transport.get_remote_server_key()
        if pinned is None or offered.asbytes() != pinned.asbytes():
            problem = "is not the pinned one" if pinned else "has not been confirmed"
            raise UnknownHostKeyError(f"its host key {offered.fingerprint} {problem}", offered)
        try:
            self._transport.auth_publickey(login.user, keys.site_key(target.key_file))
        except paramiko.AuthenticationException:
            raise SignInError(
                f"{login.user} does not accept the site's key: add the line that "
                "`fairway ssh-key` prints to that account's authorized_keys"
            ) from None

    def run(self, command: list[str]) -> Stream:
        return _Channel(self._transport, command)

    def run_script(self, script: str) -> Stream:
        # The script travels on stdin, since not every login shell can quote several lines.
        shell = self.run(["sh"])
        shell.sendall(f"{script}\nexit\n".encode())
        return shell

    def run_python(self, arguments: list[str], lines: str = "") -> Stream:
        """`python3 -c`, as root if the login may become root, with these lines to read."""
        script = f"set -- {shlex.join(arguments)}\n{{\n{_AS_ROOT_IF_ALLOWED}}}"
        return self.run_script(f"{script} <<'.'\n{lines}\n." if lines else script)

    def sftp(self) -> paramiko.SFTPClient:
        channel = self._transport.open_session(timeout=CONNECT_SECONDS)
        channel.settimeout(SILENCE_SECONDS)
        channel.invoke_subsystem("sftp")
        return paramiko.SFTPClient(channel)

    def close(self) -> None:
        with suppress(OSError):
            self._wire.shutdown(socket.SHUT_RDWR)  # Wakes the threads that read and write it.
        self._transport.close()


class _Ssh(Connection):
    def __init__(self, target: Target) -> None:
        self._session = Session(target)
        try:
            self._install(target)
        except BaseException:
            self.close()
            raise

    def _install(self, target: Target) -> None:
        found = _answer(self._session.run_python(_bootstrap_arguments(target)))
        if not found["present"]:
            with self._session.sftp() as sftp:
                draft = f"{found['path']}.{uuid.uuid4().hex}"
                sftp.putfo(io.BytesIO(agent_archive().content), draft)
                sftp.posix_rename(draft, found["path"])
        self.spool = found["spool"]
        sudo = ["sudo", "-n"] if found["sudo"] else []
        self._command = [*sudo, found["python"], "-IS", "-X", "utf8", found["path"]]

    def run_agent(self, *arguments: str) -> Stream:
        return self._session.run([*self._command, *arguments])

    def close(self) -> None:
        self._session.close()
