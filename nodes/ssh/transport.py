"""Running the agent's archive on a node: over SSH, or as a child on this machine."""

import abc
import copy
import io
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import paramiko

from nodes.agent.protocol import SILENCE_SECONDS, Message
from nodes.ssh import interpreter, keys
from nodes.ssh.agent_package import agent_archive, bootstrap_source
from nodes.ssh.deadlines import deadline

CONNECT_SECONDS = 10
# Between tries of a key that was refused. From 9.8 on, OpenSSH adds a penalty of 5 seconds for
# each, and turns the host away once 15 are outstanding.
REFUSED_SECONDS = 10
MAX_ANSWER_BYTES = 64 * 1024**2
# What a connection that has failed, or a peer that talks nonsense, can raise.
FAILURES = (OSError, EOFError, ValueError, paramiko.SSHException, paramiko.SFTPError)
HUNG = (
    "a command there did not finish: look for a hung mount, or for a start-up file of the login "
    "shell that waits"
)
_TURNED_AWAY = (
    "its sshd turns this host away for now, as it does after failed sign-ins (PerSourcePenalties) "
    "or with too many at once (MaxStartups)"
)
# For each login and key that could not sign in: when this process may try again, and the cause.
_refusals: dict[tuple[keys.Login, Path], tuple[float, "NodeError"]] = {}
_refusals_lock = threading.Lock()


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
    """Raises TimeoutError also for a command that prints and prints, and never ends."""
    data, ends_at = bytearray(), time.monotonic() + 4 * SILENCE_SECONDS
    while more := stream.recv(1 << 20):
        data += more
        if time.monotonic() > ends_at or len(data) > MAX_ANSWER_BYTES:
            raise TimeoutError
    return bytes(data)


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


def _open_channel(
    transport: paramiko.Transport, what: str, request: Callable[[paramiko.Channel], None]
) -> paramiko.Channel:
    """Paramiko would wait for ever for the answer to the request. Other channels are left alone."""
    channel = transport.open_session(timeout=CONNECT_SECONDS)
    channel.settimeout(SILENCE_SECONDS)
    late = NodeError(f"its sshd did not answer the request for {what} in {CONNECT_SECONDS} seconds")
    try:
        with deadline(CONNECT_SECONDS, channel.close, late):
            request(channel)
    except paramiko.SSHException:
        channel.close()
        raise NodeError(f"its sshd refused the request for {what}, or left") from None
    return channel


class _Channel:
    def __init__(self, transport: paramiko.Transport, command: list[str]) -> None:
        line = shlex.join(command)
        self._channel = _open_channel(transport, "a command", lambda c: c.exec_command(line))
        self.sendall, self.recv = self._channel.sendall, self._channel.recv
        self.settimeout = self._channel.settimeout

    def complaint(self) -> str:
        if not self._channel.recv_stderr_ready():
            return ""
        return self._channel.recv_stderr(2000).decode(errors="replace").strip()

    def close(self) -> None:
        with suppress(*FAILURES):
            self._channel.close()


def no_answer(login: keys.Login, cause: str) -> NodeError:
    return NodeError(
        f"no sshd answers on port {login.port} ({cause}): check that the host is up, "
        "that the port is sshd's, and that no firewall is in the way"
    )


def _is_turned_away(wire: socket.socket) -> bool:
    """OpenSSH says so in place of its banner, and Paramiko would report only that there is none."""
    wire.settimeout(1)  # Some proxies wait for the client to speak first.
    with suppress(OSError):
        return wire.recv(64, socket.MSG_PEEK).startswith((b"Not allowed", b"Exceeded MaxStartups"))
    return False


class Session:
    """SSH to a node whose host key is the pinned one, with nothing installed there."""

    def __init__(self, target: Target) -> None:
        login = keys.parse_login(target.ssh)
        who = (login, target.key_file)
        with _refusals_lock:
            until, refusal = _refusals.get(who, (0, None)) if target.host_key else (0, None)
            if refusal:
                if time.monotonic() < until:
                    raise copy.copy(refusal)
                _refusals[who] = (time.monotonic() + REFUSED_SECONDS, refusal)  # One tries for all.
        try:
            wire = self._wire = socket.create_connection((login.host, login.port), CONNECT_SECONDS)
        except OSError as error:
            _refusals.pop(who, None)  # That is no longer the cause.
            if isinstance(error, TimeoutError):
                raise no_answer(login, "the connection timed out") from None
            raise
        if _is_turned_away(wire):
            wire.close()
            raise copy.copy(refusal) if refusal else NodeError(_TURNED_AWAY)
        wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Saves 40 ms a round trip.
        # Paramiko would go on for ever writing to a peer that has stopped reading.
        wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(SILENCE_SECONDS * 2000))
        self._transport = paramiko.Transport(wire)
        try:
            self._check_host(target, login)
            try:
                self._sign_in(target, login)
            except NodeError as error:
                _refusals[who] = (time.monotonic() + REFUSED_SECONDS, copy.copy(error))
                raise
            # Paramiko looks this often for whether it was closed. Its 0.1 s is dear when idle.
            wire.settimeout(SILENCE_SECONDS)
        except BaseException:
            self.close()
            raise
        _refusals.pop(who, None)

    def _check_host(self, target: Target, login: keys.Login) -> None:
        pinned = keys.parse_host_key(target.host_key) if target.host_key else None
        if pinned:  # Of the node's several keys, ask for the pinned kind first.
            options = self._transport.get_security_options()
            family = "rsa-sha2" if pinned.get_name() == "ssh-rsa" else pinned.get_name()
            options.key_types = sorted(options.key_types, key=lambda t: not t.startswith(family))
        with deadline(CONNECT_SECONDS, self.close, no_answer(login, "the handshake timed out")):
            self._transport.start_client()
        offered = self._transport.get_remote_server_key()
        if pinned is None or offered.asbytes() != pinned.asbytes():
            problem = "is not the pinned one" if pinned else "has not been confirmed"
            raise UnknownHostKeyError(f"its host key {offered.fingerprint} {problem}", offered)

    def _sign_in(self, target: Target, login: keys.Login) -> None:
        """Paramiko raises one error for a refusal, a timeout and a lost connection alike."""
        self._transport.auth_timeout = None  # type: ignore[assignment]
        late = NodeError(
            f"signing in as {login.user} timed out: look there for a hung home directory, "
            "or a directory of users that does not answer"
        )
        with deadline(SILENCE_SECONDS, self.close, late):
            try:
                more = self._transport.auth_publickey(login.user, keys.site_key(target.key_file))
            except paramiko.AuthenticationException:
                if self._transport.is_active():
                    raise SignInError(
                        f"{login.user} does not accept the site's key: add the line that "
                        "`fairway ssh-key` prints to that account's authorized_keys"
                    ) from None
                raise NodeError(f"its sshd left while {login.user} was signing in") from None
        if not self._transport.is_authenticated():
            raise NodeError(f"its sshd wants more than a key of {login.user}: {', '.join(more)}")

    def run(self, command: list[str]) -> Stream:
        return _Channel(self._transport, command)

    def run_script(self, script: str) -> Stream:
        # The script travels on stdin, since not every login shell can quote several lines.
        shell = self.run(["sh"])
        shell.sendall(f"{script}\nexit\n".encode())
        return shell

    def run_python(self, arguments: list[str], lines: str = "") -> Stream:
        """Python's `-c`, as root if the login may become root, with these lines to read."""
        script = f"set -- {shlex.join(arguments)}\n{{\n{interpreter.RUN_AS_ROOT_IF_ALLOWED}}}"
        return self.run_script(f"{script} <<'.'\n{lines}\n." if lines else script)

    def sftp(self) -> paramiko.SFTPClient:
        channel = _open_channel(self._transport, "SFTP", lambda c: c.invoke_subsystem("sftp"))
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
            try:
                with self._session.sftp() as sftp:
                    draft = f"{found['path']}.{uuid.uuid4().hex}"
                    sftp.putfo(io.BytesIO(agent_archive().content), draft)
                    sftp.posix_rename(draft, found["path"])
            except TimeoutError:
                raise NodeError("copying the agent there by SFTP timed out") from None
        self.spool = found["spool"]
        sudo = ["sudo", "-n"] if found["sudo"] else []
        self._command = [*sudo, found["python"], "-IS", "-X", "utf8", found["path"]]

    def run_agent(self, *arguments: str) -> Stream:
        return self._session.run([*self._command, *arguments])

    def close(self) -> None:
        self._session.close()
