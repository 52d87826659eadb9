"""`fairway-keeper`, the program that serves a session inside a job.

A shepherd starts it as `fairway-keeper DIRECTORY [COMMAND ...]`, as the user and within the job's
limits, and passes it each new connection over descriptor 0. The first byte of the first connection
decides whether it is a session host, a step host or the job's step manager.

For the last two, descriptor 1 is a socket for messages to and from the shepherd, which
nodes/agent/job/steps.py describes. A job that began before steps were recorded has no such socket.
"""

from __future__ import annotations

import _socket
import contextlib
import json
import os
import resource
import select
import signal
import stat
import struct
import sys

from .session import FOR_MANAGER, FOR_SATTACH, FOR_STEP, poll_once

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from .session import Note, Watch

_CATCHABLE_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_DESCRIPTOR = struct.Struct("i")
_DIRECT = b"L"  # The shepherd sends this with a connection that a process on the node made.


class Connection:
    """A connection that the shepherd has passed on. `purpose` is its first byte, once known."""

    def __init__(self, descriptor: int, is_direct: bool) -> None:
        self.socket = _socket.socket(fileno=descriptor)
        self.is_direct = is_direct
        self.purpose = b""


class Keeper:
    """This process's signals, its new connections, and its messages with the shepherd."""

    def __init__(self) -> None:
        # The job's signals reach every process in it, and are not meant for this one.
        for number in _CATCHABLE_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        self._wakeups, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._intake = _socket.socket(fileno=os.dup(0))
        self._pending: list[Connection] = []
        self.has_lost_shepherd = False
        self.can_message_shepherd = stat.S_ISSOCK(os.fstat(1).st_mode)
        self.on_message: Callable[[Note], None] = lambda _: None
        self.open_files_limit = resource.getrlimit(resource.RLIMIT_NOFILE)

    def allow_many_files(self) -> None:
        """Raise the limit on open files. `open_files_limit` keeps the job's own."""
        hard = self.open_files_limit[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def first_purpose(self) -> bytes:
        """Wait for the first connection, and return what it is for. Exit if it says nothing."""
        self._receive_connection(0)
        if not (self._pending and (purpose := self._peek(self._pending[0]))):
            os._exit(0)
        return purpose

    def watches(self, on_connection: Callable[[Connection], None]) -> Iterator[Watch]:
        def identify(connection: Connection) -> None:
            self._pending.remove(connection)
            connection.purpose = self._peek(connection)
            if connection.purpose in (FOR_MANAGER, FOR_STEP, FOR_SATTACH):
                connection.socket.recv(1)
            if connection.purpose:
                on_connection(connection)
            else:
                connection.socket.close()

        yield self._wakeups, select.POLLIN, self._drain_wakeups
        yield self._intake.fileno(), select.POLLIN, self._receive_connection
        if self.can_message_shepherd:
            yield 1, select.POLLIN, self._receive_message
        for pending in self._pending:
            yield pending.socket.fileno(), select.POLLIN, lambda _, c=pending: identify(c)  # type: ignore[misc]

    def tell_shepherd(self, **message: object) -> None:
        if self.can_message_shepherd:
            with contextlib.suppress(OSError):
                os.write(1, json.dumps(message).encode())

    def ask_shepherd(self, **message: object) -> Note:
        """Send a message, and return the answer, which is empty if none can come."""
        answers: list[Note] = []
        handle = self.on_message
        self.on_message = lambda note: (answers.append if "answer" in note else handle)(note)
        self.tell_shepherd(**message)
        while self.can_message_shepherd and not answers:
            poll_once([(1, select.POLLIN, self._receive_message)], 60)
        self.on_message = handle
        return answers[0] if answers else {}

    def _peek(self, connection: Connection) -> bytes:
        try:
            connection.socket.setblocking(True)
            return connection.socket.recv(1, _socket.MSG_PEEK)
        except OSError:
            return b""

    def _drain_wakeups(self, _: int) -> None:
        os.read(self._wakeups, 4096)

    def _receive_connection(self, _: int) -> None:
        space = _socket.CMSG_SPACE(_DESCRIPTOR.size)
        data, ancillary, *_rest = self._intake.recvmsg(1, space, _socket.MSG_CMSG_CLOEXEC)
        self.has_lost_shepherd = not data
        for *_kind, packed in ancillary:
            self._pending.append(Connection(_DESCRIPTOR.unpack(packed)[0], data == _DIRECT))

    def _receive_message(self, _: int) -> None:
        """Handle a message, unless `ask_shepherd` has taken it since the poll."""
        data = b""
        with contextlib.suppress(OSError):
            if not select.select([1], [], [], 0)[0]:
                return
            data = os.read(1, 1 << 18)
        if data:
            self.on_message(json.loads(data))
        else:
            self.can_message_shepherd = False


def restore_signals() -> None:
    """Give a child the usual handling of signals, before it becomes a user's program."""
    signal.set_wakeup_fd(-1)
    for number in _CATCHABLE_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def main() -> None:
    directory, *command = sys.argv[1:]
    keeper = Keeper()
    purpose = b"" if command else keeper.first_purpose()
    if purpose == FOR_MANAGER:
        from .steps.manager import StepManager

        StepManager(keeper).run()
    elif purpose in (FOR_STEP, FOR_SATTACH):
        from .steps.host import StepHost

        StepHost(keeper, directory).run()
    else:
        from .session_host import SessionHost

        SessionHost(keeper, directory, command).run()
