"""The client's end of sessions: it joins this process's streams to commands that run in a job."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator, Sequence

from . import wire
from .ranks import is_from_agent
from .server_connection import ServerSockets, print_error
from .session import Channel, LineBufferedChannel, Note, Session, poll_once

LOST_STATUS = 255  # The exit status of a command whose job or session host has gone.
_FORWARDED_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}


def _new_session_name(gid: int | None) -> str:
    """Return a random name. The shepherd reads the group to run as from the name's suffix."""
    name = os.urandom(10).hex()
    return name if gid is None else f"{name}.{gid}"


class RemoteCommand:
    """One command on one node.

    `start_request` is the note that asks the session host to start it.
    """

    def __init__(
        self,
        attempt: int,
        node: str,
        start_request: Note,
        streams: Sequence[int | None],
        name: str = "",
    ) -> None:
        self.attempt = attempt
        self.node = node
        self.start_request = start_request
        self.name = name or _new_session_name(start_request.get("caller", {}).get("gid"))
        self.status: int | None = None
        self.retry_at = self.retry_delay = 0.0
        self.open_x11: Callable[[], Channel] | None = None
        self.session = Session(self._on_note)
        stdin, stdout, stderr = streams
        if stdin is None:
            stdin = os.open(os.devnull, os.O_RDONLY)
        self.session.channels = {
            0: Channel(stdin),
            1: Channel(None, stdout),
            2: Channel(None, stderr),
        }
        self.session.send_note(start=start_request)

    def _on_note(self, note: Note) -> None:
        if "status" in note:
            self.status = note["status"] if note["status"] >= 0 else 128 - note["status"]
        elif "x11" in note and self.open_x11:
            self.session.channels[note["x11"]] = self.open_x11()

    @property
    def is_done(self) -> bool:
        """Whether the command has ended, and all of its output has been written."""
        return self.status is not None and not any(
            self.session.channels[n].unwritten for n in (1, 2)
        )

    def keep_connected(self, sockets: ServerSockets, is_running: Callable[[int], bool]) -> None:
        """Reconnect if a retry is due, or give the command up as lost.

        `is_running` asks the server whether an attempt is still running.
        """
        if self.session.is_established:
            self.retry_delay = 0
        if self.session.connection or self.status is not None or time.monotonic() < self.retry_at:
            return
        if self.session.has_peer_changed:
            print_error(f"the process that kept this command on {self.node} was killed")
        if self.session.has_peer_changed or (self.retry_delay and not is_running(self.attempt)):
            self.status = LOST_STATUS
            for channel in self.session.channels.values():
                channel.has_ended = True
            return
        self.retry_at = time.monotonic() + self.retry_delay
        self.retry_delay = min(self.retry_delay * 1.3 + 0.02, 2)
        with contextlib.suppress(OSError):
            address = {"attempt": self.attempt, "node": self.node, "session": self.name}
            self.session.connect(
                sockets.open_stream(), b"SESSION %s\n" % json.dumps(address).encode()
            )


class _RawKeyboard(Channel):
    """The input channel of a local terminal in raw mode."""

    def close_source(self) -> None:
        """Hang up, since the terminal's window was closed.

        Passed on as the end of input, that would enter a partly typed line.
        """
        raise KeyboardInterrupt


def terminal_size() -> list[int]:
    """Return the rows and columns of the first standard stream that is a terminal."""
    for descriptor in range(3):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            return [rows, columns]
    return [24, 80]


def _is_in_foreground() -> bool:
    """Return whether this process may read its terminal, if it has one.

    In the background, reading would stop this process and hold up its job.
    """
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return True


def _only_in_foreground(action: Callable[[int], None]) -> Callable[[int], None]:
    return lambda events: action(events) if _is_in_foreground() else None


@contextlib.contextmanager
def _raw_terminal(enabled: bool) -> Iterator[None]:
    """Put the terminal in raw mode, so that every key, Ctrl-C too, goes to the remote terminal."""
    old_modes = termios.tcgetattr(0) if enabled and os.isatty(0) else None
    try:
        if old_modes:
            tty.setraw(0, termios.TCSADRAIN)
        yield
    finally:
        with contextlib.suppress(termios.error):
            if old_modes:
                termios.tcsetattr(0, termios.TCSADRAIN, old_modes)


@contextlib.contextmanager
def _signal_pipe(numbers: set[signal.Signals]) -> Iterator[int]:
    """Yield a pipe that gives one byte, the signal's number, for each of these signals.

    Signals from the agent are left out, since the agent sends them on every node itself. SIGURG
    only stops the listening thread.
    """
    reader, writer = os.pipe()

    def listen() -> None:
        while True:
            received = signal.sigwaitinfo(waited)
            if received.si_signo == signal.SIGURG:
                return
            if "FAIRWAY_JOB_DIR" not in os.environ or not is_from_agent(received.si_pid):
                os.write(writer, bytes([received.si_signo]))

    waited = {n for n in numbers if signal.getsignal(n) != signal.SIG_IGN} | {signal.SIGURG}
    old_mask = signal.pthread_sigmask(signal.SIG_BLOCK, waited)
    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    try:
        yield reader
    finally:
        signal.pthread_kill(listener.ident or 0, signal.SIGURG)
        listener.join()
        signal.pthread_sigmask(signal.SIG_SETMASK, old_mask)


def attach(
    remotes: list[RemoteCommand],
    sockets: ServerSockets,
    request: wire.Fields,
    *,
    all_or_none: bool = False,
    ignored: Sequence[signal.Signals] = (),
) -> int:
    """Relay streams and signals until all commands have ended, and return the highest status.

    Raises KeyboardInterrupt on a hang-up. With `all_or_none`, the other commands get SIGTERM when
    one has failed. The `ignored` signals are not forwarded.
    """

    def is_running(attempt: int) -> bool:
        """Ask the server, which answers with exit status 3 for an attempt that has ended."""
        call = [*request, ("name", b"fairway-rsh"), ("resume", b"%d" % attempt)]
        try:
            return ("exit", b"3") not in sockets.ask_once(wire.pack(call))
        except (OSError, ValueError):
            return True

    def forward_signals(_: int) -> None:
        for number in os.read(signals, 256):
            # The session named "main" runs an interactive job's own command.
            ends_job = number == signal.SIGTERM and remotes[0].name == "main"
            if number == signal.SIGHUP or ends_job:
                raise KeyboardInterrupt
            if number in ignored:
                continue
            is_connected = any(remote.session.is_established for remote in remotes)
            if number in (signal.SIGINT, signal.SIGTERM) and not is_connected:
                raise KeyboardInterrupt
            for remote in remotes:
                if number == signal.SIGWINCH:
                    remote.session.send_note(size=terminal_size())
                else:
                    remote.session.send_note(signal=number)

    if len(remotes) > 1:  # They share this process's output.
        for remote in remotes:
            channels = remote.session.channels
            for number in (1, 2):
                channels[number] = LineBufferedChannel(None, channels[number].sink)
    unfinished = list(remotes)
    has_terminal = "size" in remotes[0].start_request
    if has_terminal and remotes[0].session.channels[0].source == 0 and os.isatty(0):
        remotes[0].session.channels[0] = _RawKeyboard(0)
    signal_numbers = {*_FORWARDED_SIGNALS, signal.SIGWINCH}
    with _signal_pipe(signal_numbers) as signals, _raw_terminal(has_terminal):
        while unfinished:
            for remote in unfinished:
                remote.keep_connected(sockets, is_running)
            in_foreground = _is_in_foreground()
            watches = []
            for remote in unfinished:
                for descriptor, events, handler in remote.session.watches():
                    if descriptor != 0:
                        watches.append((descriptor, events, handler))
                    elif in_foreground:
                        watches.append((descriptor, events, _only_in_foreground(handler)))
            watches.append((signals, select.POLLIN, forward_signals))
            # No event marks the time to reconnect, or a return to the foreground.
            can_sleep = in_foreground and all(remote.session.connection for remote in unfinished)
            poll_once(watches, 60 if can_sleep else 0.02)
            for remote in [remote for remote in unfinished if remote.is_done]:
                unfinished.remove(remote)
                remote.session.disconnect()
                if remote.status and all_or_none:
                    for other in unfinished:
                        other.session.send_note(signal=signal.SIGTERM)
    return max(remote.status or 0 for remote in remotes)
