"""Running the agent's archive on a node: over SSH, or as a child process on this machine.

`connect` installs the archive if necessary. Each `run_agent` on the connection then starts one of
the commands in nodes/agent/main.py, and returns a stream to it.
"""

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
# The pause between tries of a key that was refused. From version 9.8, OpenSSH adds a penalty of 5
# seconds for each try, and refuses the host once 15 seconds are outstanding.
REFUSED_SECONDS = 10
MAX_ANSWER_BYTES = 64 * 1024**2
# The exceptions that a failed connection, or a peer that sends garbage, can raise.
FAILURES = (OSError, EOFError, ValueError, paramiko.SSHException, paramiko.SFTPError)
HUNG_MESSAGE = (
    "a command there did not finish: look for a hung mount, or for a start-up file of the login "
    "shell that waits"
)
_REFUSED_BEFORE_BANNER = (
    "its sshd turns this host away for now, as it does after failed sign-ins (PerSourcePenalties) "
    "or with too many at once (MaxStartups)"
)
# For each login and key that could not sign in: when this process may try again, and the cause.
_refusals: dict[tuple[keys.Login, Path], tuple[float, "NodeError"]] = {}
_refusals_lock = threading.Lock()


class NodeError(OSError):
    """A node cannot be used. The message is written for the site's admin."""


class SignInError(NodeError):
    """The node does not accept the site's key."""


class UnknownHostKeyError(NodeError):
    """The node's host key is not the pinned one, or none is pinned. `offered` is its key."""

    def __init__(self, message: str, offered: paramiko.PKey) -> None:
        super().__init__(message)
        self.offered = keys.public_line(offered)


@dataclass(frozen=True)
class Target:
    """How to reach one node. When any field changes, the scheduler reconnects."""

    owner: str  # Identifies the site and the node, so that neither can use another's spool.
    ssh: str  # Empty for this machine.
    host_key: str
    spool: str
    key_file: Path
    has_login: bool = True  # An imported node has none, and is never contacted.


class Stream(Protocol):
    """The stdin and stdout of a command that runs on a node, with a socket's interface."""

    def sendall(self, data: bytes, /) -> None: ...
    def recv(self, size: int, /) -> bytes: ...
    def settimeout(self, seconds: float, /) -> None: ...
    def close(self) -> None: ...
    def read_stderr(self) -> str:
        """Return the start of what the command has written to its stderr."""


class Connection(abc.ABC):
    """A connection to a node on which the agent has been installed."""

    spool: str

    @abc.abstractmethod
    def run_agent(self, *arguments: str) -> Stream:
        """Start one of the commands of the agent's archive."""

    @abc.abstractmethod
    def close(self) -> None: ...


def connect(target: Target) -> Connection:
    """Connect to a node, creating its spool and installing the agent if necessary."""
    if not target.has_login:
        raise NodeError("it has no login yet: give it one with `fairway node add`")
    return _SshConnection(target) if target.ssh else _LocalConnection(target)


def read_all(stream: Stream) -> bytes:
    """Read a stream to its end. Endless output raises TimeoutError, just as silence does."""
    data = bytearray()
    ends_at = time.monotonic() + 4 * SILENCE_SECONDS
    while chunk := stream.recv(1 << 20):
        data += chunk
        if time.monotonic() > ends_at or len(data) > MAX_ANSWER_BYTES:
            raise TimeoutError
    return bytes(data)


def query_agent(target: Target, command: str, *arguments: str) -> Message:
    """Run one of the agent's commands on a node's spool, and return its answer.

    If that fails, the answer has only the key `error`.
    """
    try:
        with (
            closing(connect(target)) as connection,
            closing(connection.run_agent(command, connection.spool, *arguments)) as stream,
        ):
            return _read_answer(stream, "the agent failed")
    except FAILURES as error:
        return {"error": getattr(error, "strerror", None) or str(error) or "no answer"}


def _bootstrap_arguments(target: Target) -> list[str]:
    return [bootstrap_source(), target.spool, target.owner, agent_archive().name]


def _read_answer(stream: Stream, failure: str = "cannot install the agent") -> Message:
    """Parse the last line of a command's output as JSON, and close the stream.

    The login's start-up files may have printed other lines before it.
    """
    try:
        last_line = read_all(stream).strip().rpartition(b"\n")[2]
        if not last_line.startswith(b"{"):
            raise NodeError(f"{failure}: {stream.read_stderr() or 'no answer'}")
        return dict(json.loads(last_line))
    except TimeoutError:
        raise NodeError(HUNG_MESSAGE) from None
    finally:
        stream.close()


class _ProcessStream:
    """A `Stream` to a child process on this machine."""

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
        self.sendall = self._socket.sendall
        self.recv = self._socket.recv
        self.settimeout = self._socket.settimeout

    def read_stderr(self) -> str:
        return os.pread(self._errors.fileno(), 2000, 0).decode(errors="replace").strip()

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self._errors.close()
        self._process.kill()
        self._process.wait()


class _LocalConnection(Connection):
    """A connection to the machine that Fairway itself runs on."""

    def __init__(self, target: Target) -> None:
        command = [sys.executable, "-IS", "-c", *_bootstrap_arguments(target)]
        bootstrap = _read_answer(_ProcessStream(command))
        self.spool = bootstrap["spool"]
        self._archive = bootstrap["path"]
        keys.create_once(Path(self._archive), agent_archive().content)

    def run_agent(self, *arguments: str) -> Stream:
        return _ProcessStream([sys.executable, "-IS", self._archive, *arguments])

    def close(self) -> None:
        """Each stream is a process of its own, so nothing is shared."""


def _open_channel(
    transport: paramiko.Transport, what: str, request: Callable[[paramiko.Channel], None]
) -> paramiko.Channel:
    """Open a channel, and make a request on it with a time limit, which Paramiko lacks.

    A timeout closes only this channel.
    """
    channel = transport.open_session(timeout=CONNECT_SECONDS)
    channel.settimeout(SILENCE_SECONDS)
    timeout_error = NodeError(
        f"its sshd did not answer the request for {what} in {CONNECT_SECONDS} seconds"
    )
    try:
        with deadline(CONNECT_SECONDS, channel.close, timeout_error):
            request(channel)
    except paramiko.SSHException:
        channel.close()
        raise NodeError(f"its sshd refused the request for {what}, or left") from None
    return channel


class _ChannelStream:
    """A `Stream` to a command on an SSH channel."""

    def __init__(self, transport: paramiko.Transport, command: list[str]) -> None:
        line = shlex.join(command)
        self._channel = _open_channel(transport, "a command", lambda c: c.exec_command(line))
        self.sendall = self._channel.sendall
        self.recv = self._channel.recv
        self.settimeout = self._channel.settimeout

    def read_stderr(self) -> str:
        if not self._channel.recv_stderr_ready():
            return ""
        return self._channel.recv_stderr(2000).decode(errors="replace").strip()

    def close(self) -> None:
        with suppress(*FAILURES):
            self._channel.close()


def no_answer_error(login: keys.Login, cause: str) -> NodeError:
    """Return the error for a host whose sshd does not answer."""
    return NodeError(
        f"no sshd answers on port {login.port} ({cause}): check that the host is up, "
        "that the port is sshd's, and that no firewall is in the way"
    )


def _is_refused_before_banner(sock: socket.socket) -> bool:
    """Return whether sshd has sent a refusal in place of its banner.

    Paramiko would report only that there is no banner.
    """
    sock.settimeout(1)  # Some proxies send nothing until the client has.
    with suppress(OSError):
        return sock.recv(64, socket.MSG_PEEK).startswith((b"Not allowed", b"Exceeded MaxStartups"))
    return False


def _recent_refusal(credentials: tuple[keys.Login, Path]) -> NodeError | None:
    """Raise a login's last sign-in error if it is too soon to try again, or else return it."""
    with _refusals_lock:
        retry_at, refusal = _refusals.get(credentials, (0, None))
        if refusal:
            if time.monotonic() < retry_at:
                raise copy.copy(refusal)
            # Other threads get the same error while this one tries again.
            _refusals[credentials] = (time.monotonic() + REFUSED_SECONDS, refusal)
    return refusal


class Session:
    """An SSH session with a host whose key is the pinned one. It installs nothing there."""

    def __init__(self, target: Target) -> None:
        login = keys.parse_login(target.ssh)
        credentials = (login, target.key_file)
        refusal = _recent_refusal(credentials) if target.host_key else None
        try:
            sock = self._socket = socket.create_connection(
                (login.host, login.port), CONNECT_SECONDS
            )
        except OSError as error:
            _refusals.pop(credentials, None)  # The refused key is no longer the cause.
            if isinstance(error, TimeoutError):
                raise no_answer_error(login, "the connection timed out") from None
            raise
        if _is_refused_before_banner(sock):
            sock.close()
            raise copy.copy(refusal) if refusal else NodeError(_REFUSED_BEFORE_BANNER)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Saves 40 ms a round trip.
        # Paramiko would go on for ever writing to a peer that has stopped reading.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(SILENCE_SECONDS * 2000))
        self._transport = paramiko.Transport(sock)
        try:
            self._check_host(target, login)
            try:
                self._sign_in(target, login)
            except NodeError as error:
                _refusals[credentials] = (time.monotonic() + REFUSED_SECONDS, copy.copy(error))
                raise
            # Paramiko polls this often to see whether it was closed. Its default of 0.1 s is costly
            # with many idle links.
            sock.settimeout(SILENCE_SECONDS)
        except BaseException:
            self.close()
            raise
        _refusals.pop(credentials, None)

    def _check_host(self, target: Target, login: keys.Login) -> None:
        """Do the handshake, and raise UnknownHostKeyError unless the host has the pinned key."""
        pinned = keys.parse_host_key(target.host_key) if target.host_key else None
        if pinned:  # Of the node's several keys, ask for the pinned kind first.
            options = self._transport.get_security_options()
            family = "rsa-sha2" if pinned.get_name() == "ssh-rsa" else pinned.get_name()
            options.key_types = sorted(options.key_types, key=lambda t: not t.startswith(family))
        with deadline(
            CONNECT_SECONDS, self.close, no_answer_error(login, "the handshake timed out")
        ):
            self._transport.start_client()
        offered = self._transport.get_remote_server_key()
        if pinned is None or offered.asbytes() != pinned.asbytes():
            problem = "is not the pinned one" if pinned else "has not been confirmed"
            raise UnknownHostKeyError(f"its host key {offered.fingerprint} {problem}", offered)

    def _sign_in(self, target: Target, login: keys.Login) -> None:
        """Authenticate with the site's key, and raise a distinct error for each kind of failure.

        Paramiko raises the same error for a refusal, a timeout and a lost connection.
        """
        self._transport.auth_timeout = None  # type: ignore[assignment]
        timeout_error = NodeError(
            f"signing in as {login.user} timed out: look there for a hung home directory, "
            "or a directory of users that does not answer"
        )
        with deadline(SILENCE_SECONDS, self.close, timeout_error):
            try:
                other_methods = self._transport.auth_publickey(
                    login.user, keys.site_key(target.key_file)
                )
            except paramiko.AuthenticationException:
                if self._transport.is_active():
                    raise SignInError(
                        f"{login.user} does not accept the site's key: add the line that "
                        "`fairway ssh-key` prints to that account's authorized_keys"
                    ) from None
                raise NodeError(f"its sshd left while {login.user} was signing in") from None
        if not self._transport.is_authenticated():
            raise NodeError(
                f"its sshd wants more than a key of {login.user}: {', '.join(other_methods)}"
            )

    def run(self, command: list[str]) -> Stream:
        return _ChannelStream(self._transport, command)

    def run_script(self, script: str) -> Stream:
        """Run a script with `sh`."""
        # The script travels on stdin, since not every login shell can quote several lines.
        shell = self.run(["sh"])
        shell.sendall(f"{script}\nexit\n".encode())
        return shell

    def run_python(self, arguments: list[str], lines: str = "") -> Stream:
        """Run `python -c` with these arguments, as root if allowed, with `lines` on its stdin."""
        script = f"set -- {shlex.join(arguments)}\n{{\n{interpreter.RUN_AS_ROOT_IF_ALLOWED}}}"
        return self.run_script(f"{script} <<'.'\n{lines}\n." if lines else script)

    def sftp(self) -> paramiko.SFTPClient:
        channel = _open_channel(self._transport, "SFTP", lambda c: c.invoke_subsystem("sftp"))
        return paramiko.SFTPClient(channel)

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Wakes the threads that read and write it.
        self._transport.close()


class _SshConnection(Connection):
    """A connection to a node over SSH."""

    def __init__(self, target: Target) -> None:
        self._session = Session(target)
        try:
            self._install(target)
        except BaseException:
            self.close()
            raise

    def _install(self, target: Target) -> None:
        """Create the spool, and upload the agent's archive unless it is there already."""
        bootstrap = _read_answer(self._session.run_python(_bootstrap_arguments(target)))
        if not bootstrap["present"]:
            try:
                with self._session.sftp() as sftp:
                    draft = f"{bootstrap['path']}.{uuid.uuid4().hex}"
                    sftp.putfo(io.BytesIO(agent_archive().content), draft)
                    sftp.posix_rename(draft, bootstrap["path"])
            except TimeoutError:
                raise NodeError("copying the agent there by SFTP timed out") from None
        self.spool = bootstrap["spool"]
        sudo = ["sudo", "-n"] if bootstrap["sudo"] else []
        self._command = [*sudo, bootstrap["python"], "-IS", "-X", "utf8", bootstrap["path"]]

    def run_agent(self, *arguments: str) -> Stream:
        return self._session.run([*self._command, *arguments])

    def close(self) -> None:
        self._session.close()
