"""The session host: it runs one command inside a job, and relays the command's streams to a client.

keeper.py says how it is started. With a command of its own it is an interactive job, and ends when
that command does. Without one, the client names the command.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import termios
import time
from typing import TYPE_CHECKING, NoReturn

from . import container, task_environment, terminals, x11
from .keeper import Keeper, restore_signals
from .server_connection import original_environment, print_error
from .session import Channel, Session, poll_once

if TYPE_CHECKING:
    from .keeper import Connection
    from .session import Note

RECONNECT_SECONDS = 600  # How long an interactive job waits for its client to reconnect.
HANG_UP_SECONDS = 5  # The time between SIGHUP and SIGKILL.
# The most output that a browser may have unacknowledged, and that is replayed after a reload.
SCREEN_BYTES = 128 << 10
IUTF8 = 0o40000  # Python's termios names it only from 3.13.


class _Pipe(Channel):
    """A channel over a pipe, which closes its end when it is finished."""

    def close_sink(self) -> None:
        os.close(self.sink or 0)

    def close_source(self) -> None:
        os.close(self.source or 0)


class SessionHost:
    """The host of one session. A `status` below 0 is the signal that killed the command."""

    def __init__(self, keeper: Keeper, directory: str, command: list[str]) -> None:
        self.keeper = keeper
        self.directory = directory
        self.command = command
        self.is_job = bool(command)
        self.session = Session(self._on_note)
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
        # An interactive shell ignores SIGTERM, so it gets SIGHUP instead.
        signal.signal(
            signal.SIGTERM, lambda *_: self._signal(signal.SIGHUP if self.terminal else 0)
        )
        session = self.session
        connected_at = time.monotonic()
        while not (self.has_sent_status and session.is_delivered):
            watches = [*session.watches(), *(self.display.watches() if self.display else ())]
            watches += self.keeper.watches(self._accept)
            was_connected = bool(session.connection)
            seconds_left = connected_at + self.reconnect_timeout - time.monotonic()
            poll_once(watches, 60 if was_connected else min(seconds_left, 60))
            if was_connected or session.connection:
                connected_at = time.monotonic()
            is_abandoned = time.monotonic() - connected_at > self.reconnect_timeout
            if session.has_hung_up or is_abandoned or self.keeper.has_lost_shepherd:
                self._hang_up()
            if not self.has_sent_status and self._has_finished():
                session.send_note(status=self.status)
                self.has_sent_status = True
        self._exit(self.status or 0)

    def _accept(self, connection: Connection) -> None:
        self.session.connect(connection.socket, is_direct=connection.is_direct)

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
            terminals.set_size(self.terminal, note["size"])

    def _signal(self, number: int) -> None:
        if self.pid and self.status is None:
            with contextlib.suppress(OSError):
                container.signal_group(self.pid, number)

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
            self.terminal, child_terminal = terminals.open_terminal(size)
            channels[0] = terminals.Keyboard(sink=self.terminal)
            channels[1] = Channel(source=self.terminal)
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
        """Turn this forked child into the command."""
        try:
            restore_signals()
            os.setsid()
            for descriptor, stream in enumerate(streams):
                os.dup2(stream, descriptor)
            os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
            if self.terminal:
                terminals.make_controlling(0)
            tmpdir = task_environment.job_tmpdir(os.environ)
            environment["PWD"], moved = task_environment.enter_directory(
                start_request, self.directory, tmpdir
            )
            image = container.enclosing_image(environment) if "command" in start_request else ""
            if image and moved:  # The directory may be one of the image's.
                environment["PWD"], moved = start_request["directory"], ""
            for warning in filter(None, (moved, task_environment.make_tmpdir(environment, tmpdir))):
                print_error(warning, "fairway")
            if "step" in start_request:
                print_error("error: Fairway was upgraded while this step waited", "srun")
                os._exit(1)
            if "caller" in start_request:
                task_environment.set_umask_and_limits(start_request["caller"])
            if "file" in start_request:
                from .broadcast import receive

                node = environment["FAIRWAY_JOB_NODE"]
                os._exit(receive(start_request["file"], node, start_request["environment"]))
            command = self.command or start_request["command"]
            if "caller" in start_request:
                caller_environment = start_request["environment"]
                task_environment.prepare_intel_ranks(command, caller_environment, environment)
            if image:
                container.execute(image, command, environment, environment["PWD"])
            task_environment.execute(command, environment, environment.get("PATH", ""))
        except OSError as error:
            print_error(
                f"cannot run {error.filename or 'the command'}: {error.strerror}", "fairway"
            )
        finally:
            os._exit(127)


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
