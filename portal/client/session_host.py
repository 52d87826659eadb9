"""The session host: it runs one command inside a job, and relays the command's streams to a client.

A shepherd starts it as `fairway-keeper DIRECTORY [COMMAND ...]`, as the user and within the job's
limits, and passes it each new connection over descriptor 0. With a COMMAND it is an interactive
job, and ends when that command does. Without one, the client names the command.
"""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import select
import signal
import socket
import struct
import sys
import termios
import time
from typing import NoReturn

from . import ranks, task_environment, x11
from .server_connection import original_environment, print_error
from .session import Channel, Note, Session, poll_once

RECONNECT_SECONDS = 600  # How long an interactive job waits for its client to reconnect.
HANG_UP_SECONDS = 5  # The time between SIGHUP and SIGKILL.
# The most output that a browser may have unacknowledged, and that is replayed after a reload.
SCREEN_BYTES = 128 << 10
IUTF8 = 0o40000  # Python's termios names it only from 3.13.
_CATCHABLE_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


class _Pipe(Channel):
    """A channel over a pipe, which closes its end when it is finished."""

    def close_sink(self) -> None:
        os.close(self.sink or 0)

    def close_source(self) -> None:
        os.close(self.source or 0)


class SessionHost:
    """The host of one session. A `status` below 0 is the signal that killed the command."""

    def __init__(self, directory: str, command: list[str]) -> None:
        self.directory = directory
        self.command = command
        self.is_job = bool(command)
        self.session = Session(self._on_note)
        self.shepherd_socket = socket.socket(fileno=os.dup(0))
        self.pid = 0
        self.status: int | None = None
        self.terminal: int | None = None
        self.display: x11.ForwardedDisplay | None = None
        self.screen: _Screen | None = None
        self.has_sent_status = False
        self.reconnect_timeout = RECONNECT_SECONDS if self.is_job else math.inf
        self.session.on_new_client = self._replay_screen

    def run(self) -> NoReturn:
        """Serve the session until the client has the command's status, then exit with it."""
        # The job's signals reach every process in it, and are not meant for this one.
        for number in _CATCHABLE_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        wakeup_reader, wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # An interactive shell ignores SIGTERM, so it gets SIGHUP instead.
        signal.signal(
            signal.SIGTERM, lambda *_: self._signal(signal.SIGHUP if self.terminal else 0)
        )

        def drain_wakeups(_: int) -> None:
            os.read(wakeup_reader, 4096)

        session = self.session
        connected_at = time.monotonic()
        while not (self.has_sent_status and session.is_delivered):
            watches = [*session.watches(), *(self.display.watches() if self.display else ())]
            watches.append((wakeup_reader, select.POLLIN, drain_wakeups))
            watches.append((self.shepherd_socket.fileno(), select.POLLIN, self._accept_connection))
            was_connected = bool(session.connection)
            seconds_left = connected_at + self.reconnect_timeout - time.monotonic()
            poll_once(watches, 60 if was_connected else min(seconds_left, 60))
            if was_connected or session.connection:
                connected_at = time.monotonic()
            if session.has_hung_up or time.monotonic() - connected_at > self.reconnect_timeout:
                self._hang_up()
            if not self.has_sent_status and self._has_finished():
                session.send_note(status=self.status)
                self.has_sent_status = True
        self._exit(self.status or 0)

    def _accept_connection(self, _: int) -> None:
        data, descriptors, *_rest = socket.recv_fds(self.shepherd_socket, 1, 1)
        if not data:  # The shepherd has gone, and the job with it.
            self._hang_up()
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            self.session.connect(socket.socket(fileno=descriptor))

    def _replay_screen(self) -> None:
        """Send the latest output to a new browser, which has none of the session's state."""
        if not self.screen or not self.terminal:
            return
        self.has_sent_status = False
        self.screen.credit = SCREEN_BYTES
        self.session.channels[0].unwritten.clear()
        self.session.send_note(replay=len(self.screen.latest))
        self.session.send(1, bytes(self.screen.latest))
        with contextlib.suppress(OSError):  # So that an editor draws its screen again.
            group = os.tcgetpgrp(self.terminal)
            if group > 0:
                os.killpg(group, signal.SIGWINCH)

    def _on_note(self, note: Note) -> None:
        if "start" in note and not self.pid:
            self._start(note["start"])
        elif "signal" in note:
            self._signal(note["signal"])
        elif "size" in note and self.terminal:
            _set_size(self.terminal, note["size"])

    def _signal(self, number: int) -> None:
        if self.pid and self.status is None:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, number)

    def _reap(self) -> None:
        """Record the command's status, if it has ended."""
        if self.pid and self.status is None:
            has_ended, wait_status = os.waitpid(self.pid, os.WNOHANG)
            if has_ended:
                self.status = os.waitstatus_to_exitcode(wait_status)

    def _has_finished(self) -> bool:
        """Return whether the command has ended, and all of its output has been read.

        As with ssh, a remote command has finished only when nothing more can write to its pipes. An
        interactive job or a terminal does not wait for background processes.
        """
        self._reap()
        if self.status is None:
            return False
        outputs = self.session.channels.keys() & {1, 2}
        if self.is_job or self.terminal:
            for number in outputs:
                self.session.read(number, last=True)
        return all(self.session.channels[number].source is None for number in outputs)

    def _hang_up(self) -> NoReturn:
        """End the command, since its client has gone, and exit."""
        self._reap()
        if self.status is not None:
            self._exit(self.status)
        self._signal(signal.SIGHUP)
        deadline = time.monotonic() + HANG_UP_SECONDS
        while self.pid and self.status is None and time.monotonic() < deadline:
            time.sleep(0.01)
            self._reap()
        self._signal(signal.SIGKILL)
        self._exit(-signal.SIGHUP)

    def _exit(self, status: int) -> NoReturn:
        """Exit as the command did: with its exit code, or by the same signal."""
        if status < 0:
            with contextlib.suppress(OSError):  # KILL has no handler to reset.
                signal.signal(-status, signal.SIG_DFL)
            os.kill(os.getpid(), -status)
        os._exit(status if status >= 0 else 128 - status)

    def _start(self, start_request: Note) -> None:
        """Start the command that the client's "start" note describes."""
        environment = node_environment = original_environment()
        if "environment" in start_request:
            environment = task_environment.environment(
                start_request["environment"], node_environment
            )
        environment.update(start_request.get("variables", {}))
        if start_request.get("x11"):
            self.display = x11.ForwardedDisplay(
                self.session, start_request["x11"], node_environment["FAIRWAY_JOB_DIR"]
            )
            environment.update(self.display.variables)
        streams = self._open_streams(start_request.get("size"))
        if self.terminal:
            # "patience" is the protocol's key for the client's own timeout.
            self.reconnect_timeout = min(start_request.get("patience", math.inf), RECONNECT_SECONDS)
        if self.terminal and start_request.get("browser"):
            self.session.channels[1] = self.screen = _Screen(self.terminal)
            _use_utf8(self.terminal, environment)
        else:
            self.session.on_new_client = None
        pid = os.fork()
        if pid == 0:
            self._exec_command(start_request, streams, environment)
        self.pid = pid
        for descriptor in set(streams):
            os.close(descriptor)

    def _open_streams(self, size: list[int] | None) -> list[int]:
        """Make a terminal of that size, or else pipes, and return the command's descriptors."""
        channels = self.session.channels
        if size:
            self.terminal, child_terminal = os.openpty()
            _set_size(self.terminal, size)
            os.set_blocking(self.terminal, False)
            channels.update({0: _Keyboard(sink=self.terminal), 1: Channel(source=self.terminal)})
            return [child_terminal] * 3
        stdin_reader, stdin_writer = os.pipe()
        stdout_reader, stdout_writer = os.pipe()
        stderr_reader, stderr_writer = os.pipe()
        channels[0] = _Pipe(sink=stdin_writer)
        channels[1] = _Pipe(source=stdout_reader)
        channels[2] = _Pipe(source=stderr_reader)
        for descriptor in (stdin_writer, stdout_reader, stderr_reader):
            os.set_blocking(descriptor, False)
        return [stdin_reader, stdout_writer, stderr_writer]

    def _exec_command(
        self, start_request: Note, streams: list[int], environment: dict[str, str]
    ) -> NoReturn:
        """Turn this forked child into the command, or into the parent of a step's ranks."""
        try:
            signal.set_wakeup_fd(-1)
            for number in _CATCHABLE_SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            os.setsid()
            for descriptor, stream in enumerate(streams):
                os.dup2(stream, descriptor)
            os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
            if self.terminal:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            tmpdir = task_environment.job_tmpdir(os.environ)
            environment["PWD"] = task_environment.enter_directory(
                start_request, self.directory, tmpdir
            )
            if environment["TMPDIR"] != tmpdir:
                task_environment.make_tmpdir(environment, tmpdir)
            if "caller" in start_request:
                command = start_request.get("step", start_request)["command"]
                task_environment.prepare_intel_ranks(
                    command, start_request["environment"], environment
                )
                task_environment.set_umask_and_limits(start_request["caller"])
            if "step" in start_request:
                os._exit(ranks.run(start_request["step"], environment))
            ranks.execute(self.command or start_request["command"], environment)
        except OSError as error:
            print_error(
                f"cannot run {error.filename or 'the command'}: {error.strerror}", "fairway"
            )
        finally:
            os._exit(127)


class _Keyboard(Channel):
    """The input channel of the command's terminal."""

    ends_with_line = True

    def close_sink(self) -> None:
        """Type Ctrl-D, which means the end of input only at the start of a line."""
        with contextlib.suppress(OSError):
            os.write(self.sink or 0, b"\x04" if self.ends_with_line else b"\n\x04")

    def receive(self, data: bytes) -> None:
        super().receive(data)
        self.ends_with_line = data.endswith(b"\n")


class _Screen(Channel):
    """The output channel of a browser's terminal, which keeps the latest output for a replay."""

    def __init__(self, terminal: int) -> None:
        super().__init__(source=terminal)
        self.credit = SCREEN_BYTES
        self.latest = bytearray()

    def on_read(self, data: bytes) -> None:
        self.latest += data
        excess = len(self.latest) - SCREEN_BYTES
        if excess > 0:
            # Cut at a line's end if one is near, so as not to split a character or an escape code.
            newline = self.latest.find(b"\n", excess, excess + 4096)
            del self.latest[: newline + 1 if newline >= 0 else excess]


def _use_utf8(terminal: int, environment: dict[str, str]) -> None:
    modes = termios.tcgetattr(terminal)
    modes[0] |= IUTF8  # The first item has the input flags.
    termios.tcsetattr(terminal, termios.TCSANOW, modes)
    if environment.get("LANG", "") in ("", "C", "POSIX"):
        environment["LANG"] = "C.UTF-8"


def _set_size(terminal: int, size: list[int]) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))


def main() -> None:
    SessionHost(sys.argv[1], sys.argv[2:]).run()
