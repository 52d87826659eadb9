"""A session's end inside a job: it runs one command, and keeps its streams for the client.

    fairway-keeper DIRECTORY [COMMAND ...]

A shepherd starts it, as the user and within the job's limits, and passes it each new connection
over descriptor 0. With a command it is an interactive job, and ends as that does.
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
from .server_connection import original_environment, say
from .session import Channel, Conversation, Note, serve

ABSENCE_SECONDS = 600  # For which an interactive job waits for its client, as over a restart.
HANG_UP_SECONDS = 5
SCREEN_BYTES = 128 << 10  # What a browser may have yet to show, and is shown again after a reload.
IUTF8 = 0o40000  # Python's termios names it only from 3.13.
_OURS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


class _Pipe(Channel):
    def close_sink(self) -> None:
        os.close(self.sink or 0)

    def close_source(self) -> None:
        os.close(self.source or 0)


class SessionHost:
    def __init__(self, directory: str, command: list[str]) -> None:
        self.directory, self.command, self.is_job = directory, command, bool(command)
        self.conversation = Conversation(self._hear)
        self.door = socket.socket(fileno=os.dup(0))
        self.pid = 0
        self.status: int | None = None
        self.terminal: int | None = None
        self.display: x11.Display | None = None
        self.screen: _Screen | None = None
        self.has_told, self.patience = False, ABSENCE_SECONDS if self.is_job else math.inf
        self.conversation.welcome = self._welcome

    def run(self) -> NoReturn:
        # The job's signals reach every process in it, and are not meant for this one.
        for number in _OURS:
            signal.signal(number, signal.SIG_IGN)
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # A shell at a terminal takes no notice of TERM.
        signal.signal(
            signal.SIGTERM, lambda *_: self._signal(signal.SIGHUP if self.terminal else 0)
        )
        talk, heard_at = self.conversation, time.monotonic()
        while not (self.has_told and talk.is_delivered):
            watches = [*talk.watches(), *(self.display.watches() if self.display else ())]
            watches += [(woken, select.POLLIN, lambda _: os.read(woken, 4096) and None)]
            watches += [(self.door.fileno(), select.POLLIN, self._take_connection)]
            was_connected, left = bool(talk.connection), heard_at + self.patience - time.monotonic()
            serve(watches, 60 if was_connected else min(left, 60))
            heard_at = time.monotonic() if was_connected or talk.connection else heard_at
            if talk.has_hung_up or time.monotonic() - heard_at > self.patience:
                self._hang_up()
            if not self.has_told and self._is_over():
                talk.tell(status=self.status)
                self.has_told = True
        self._leave(self.status or 0)

    def _take_connection(self, _: int) -> None:
        data, descriptors, *_rest = socket.recv_fds(self.door, 1, 1)
        if not data:  # The shepherd has gone, and the job with it.
            self._hang_up()
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            self.conversation.connect(socket.socket(fileno=descriptor))

    def _welcome(self) -> None:
        """A browser that knows nothing of the session is shown its latest output."""
        if not self.screen or not self.terminal:
            return
        self.has_told, self.screen.room = False, SCREEN_BYTES
        self.conversation.channels[0].unwritten.clear()
        self.conversation.tell(replay=len(self.screen.latest))
        self.conversation.send(1, bytes(self.screen.latest))
        with contextlib.suppress(OSError):  # So that an editor draws its screen again.
            if (group := os.tcgetpgrp(self.terminal)) > 0:
                os.killpg(group, signal.SIGWINCH)

    def _hear(self, note: Note) -> None:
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
        if self.pid and self.status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.status = os.waitstatus_to_exitcode(ended[1])

    def _is_over(self) -> bool:
        """As with ssh, a remote command is over only when nothing more can write to its pipes."""
        self._reap()
        if self.status is None:
            return False
        outputs = self.conversation.channels.keys() & {1, 2}
        for number in outputs if self.is_job or self.terminal else ():
            self.conversation.read(number, last=True)
        return all(self.conversation.channels[number].source is None for number in outputs)

    def _hang_up(self) -> NoReturn:
        self._reap()
        if self.status is not None:
            self._leave(self.status)
        self._signal(signal.SIGHUP)
        deadline = time.monotonic() + HANG_UP_SECONDS
        while self.pid and self.status is None and time.monotonic() < deadline:
            time.sleep(0.01)
            self._reap()
        self._signal(signal.SIGKILL)
        self._leave(-signal.SIGHUP)

    def _leave(self, status: int) -> NoReturn:
        if status < 0:
            with contextlib.suppress(OSError):  # KILL has no handler to reset.
                signal.signal(-status, signal.SIG_DFL)
            os.kill(os.getpid(), -status)
        os._exit(status if status >= 0 else 128 - status)

    def _start(self, wish: Note) -> None:
        environment = own = original_environment()
        if "environment" in wish:
            environment = task_environment.environment(wish["environment"], own)
        environment.update(wish.get("variables", {}))
        if wish.get("x11"):
            self.display = x11.Display(self.conversation, wish["x11"], own["FAIRWAY_JOB_DIR"])
            environment.update(self.display.variables)
        streams = self._open_streams(wish.get("size"))
        if self.terminal:
            self.patience = min(wish.get("patience", math.inf), ABSENCE_SECONDS)
        if self.terminal and wish.get("browser"):
            self.conversation.channels[1] = self.screen = _Screen(self.terminal)
            _use_utf8(self.terminal, environment)
        else:
            self.conversation.welcome = None
        if (pid := os.fork()) == 0:
            self._become(wish, streams, environment)
        self.pid = pid
        for descriptor in set(streams):
            os.close(descriptor)

    def _open_streams(self, size: list[int] | None) -> list[int]:
        channels = self.conversation.channels
        if size:
            self.terminal, far = os.openpty()
            _set_size(self.terminal, size)
            os.set_blocking(self.terminal, False)
            channels.update({0: _Keyboard(sink=self.terminal), 1: Channel(source=self.terminal)})
            return [far] * 3
        pipes = [os.pipe() for _ in range(3)]
        channels.update({0: _Pipe(sink=pipes[0][1]), 1: _Pipe(pipes[1][0]), 2: _Pipe(pipes[2][0])})
        for descriptor in (pipes[0][1], pipes[1][0], pipes[2][0]):
            os.set_blocking(descriptor, False)
        return [pipes[0][0], pipes[1][1], pipes[2][1]]

    def _become(self, wish: Note, streams: list[int], environment: dict[str, str]) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            for number in _OURS:
                signal.signal(number, signal.SIG_DFL)
            os.setsid()
            for descriptor, stream in enumerate(streams):
                os.dup2(stream, descriptor)
            os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
            if self.terminal:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            tmpdir = task_environment.job_tmpdir(os.environ)
            environment["PWD"] = task_environment.enter_directory(wish, self.directory, tmpdir)
            if environment["TMPDIR"] != tmpdir:
                task_environment.make_tmpdir(environment, tmpdir)
            if "caller" in wish:
                command = wish.get("step", wish)["command"]
                task_environment.prepare_intel_ranks(command, wish["environment"], environment)
                task_environment.set_umask_and_limits(wish["caller"])
            if "step" in wish:
                os._exit(ranks.run(wish["step"], environment))
            ranks.execute(self.command or wish["command"], environment)
        except OSError as error:
            say(f"cannot run {error.filename or 'the command'}: {error.strerror}", "fairway")
        finally:
            os._exit(127)


class _Keyboard(Channel):
    def close_sink(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self.sink or 0, b"\n\x04"[self.ends_with_line :])

    ends_with_line = True

    def take(self, data: bytes) -> None:
        super().take(data)
        self.ends_with_line = data.endswith(b"\n")


class _Screen(Channel):
    def __init__(self, terminal: int) -> None:
        super().__init__(source=terminal)
        self.room, self.latest = SCREEN_BYTES, bytearray()

    def sending(self, data: bytes) -> None:
        self.latest += data
        if (excess := len(self.latest) - SCREEN_BYTES) > 0:
            # From the start of a line if one is near, so as not to cut a character or a code.
            del self.latest[: self.latest.find(b"\n", excess, excess + 4096) + 1 or excess]


def _use_utf8(terminal: int, environment: dict[str, str]) -> None:
    modes = termios.tcgetattr(terminal)
    modes[0] |= IUTF8
    termios.tcsetattr(terminal, termios.TCSANOW, modes)
    if environment.get("LANG", "") in ("", "C", "POSIX"):
        environment["LANG"] = "C.UTF-8"


def _set_size(terminal: int, size: list[int]) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))


def main() -> None:
    SessionHost(sys.argv[1], sys.argv[2:]).run()
