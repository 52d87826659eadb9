"""The client's end of sessions: join this process's streams to commands that run in a job."""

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
from .server_connection import ServerSockets, say
from .session import Channel, Conversation, Lines, Note, serve

LOST = 255
_HEARD = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}


class Remote:
    """One command on one node. `wish` is what its keeper is to start."""

    def __init__(
        self, attempt: int, node: str, wish: Note, streams: Sequence[int | None], name: str = ""
    ) -> None:
        self.attempt, self.node, self.wish = attempt, node, wish
        gid = wish.get("caller", {}).get("gid")  # The shepherd reads it from the session's name.
        self.name = name or os.urandom(10).hex() + ("" if gid is None else f".{gid}")
        self.status: int | None = None
        self.try_at = self.pause = 0.0
        self.open_x11: Callable[[], Channel] | None = None
        self.talk = Conversation(self._hear)
        source = os.open(os.devnull, os.O_RDONLY) if streams[0] is None else streams[0]
        self.talk.channels = {0: Channel(source), 1: Channel(None, streams[1])}
        self.talk.channels[2] = Channel(None, streams[2])
        self.talk.tell(start=wish)

    def _hear(self, note: Note) -> None:
        if "status" in note:
            self.status = note["status"] if note["status"] >= 0 else 128 - note["status"]
        elif "x11" in note and self.open_x11:
            self.talk.channels[note["x11"]] = self.open_x11()

    @property
    def is_done(self) -> bool:
        return self.status is not None and not any(self.talk.channels[n].unwritten for n in (1, 2))

    def keep_connected(self, way: ServerSockets, is_running: Callable[[int], bool]) -> None:
        if self.talk.is_greeted:
            self.pause = 0
        if self.talk.connection or self.status is not None or time.monotonic() < self.try_at:
            return
        if self.talk.is_with_stranger:
            say(f"the process that kept this command on {self.node} was killed")
        if self.talk.is_with_stranger or (self.pause and not is_running(self.attempt)):
            self.status = LOST
            for channel in self.talk.channels.values():
                channel.has_ended = True
            return
        self.try_at, self.pause = time.monotonic() + self.pause, min(self.pause * 1.3 + 0.02, 2)
        with contextlib.suppress(OSError):
            wanted = {"attempt": self.attempt, "node": self.node, "session": self.name}
            self.talk.connect(way.open_line(), b"SESSION %s\n" % json.dumps(wanted).encode())


class _RawKeyboard(Channel):
    def close_source(self) -> None:
        """Its window was closed. Passed on as the end of input, that would enter a partial line."""
        raise KeyboardInterrupt


def terminal_size() -> list[int]:
    for descriptor in range(3):
        with contextlib.suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            return [rows, columns]
    return [24, 80]


def _is_in_front() -> bool:
    """In the background, reading the terminal would stop this process and hold up its job."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return True


def _if_in_front(action: Callable[[int], None]) -> Callable[[int], None]:
    return lambda events: action(events) if _is_in_front() else None


@contextlib.contextmanager
def _raw_keyboard(wanted: bool) -> Iterator[None]:
    """Every key, Ctrl-C too, then goes to the terminal at the far end."""
    before = termios.tcgetattr(0) if wanted and os.isatty(0) else None
    try:
        if before:
            tty.setraw(0, termios.TCSADRAIN)
        yield
    finally:
        with contextlib.suppress(termios.error):
            if before:
                termios.tcsetattr(0, termios.TCSADRAIN, before)


@contextlib.contextmanager
def _signals(numbers: set[signal.Signals]) -> Iterator[int]:
    """A pipe with a byte for each signal. The agent's are left out: it sends them on every node."""
    reading, writing = os.pipe()

    def listen() -> None:
        while (found := signal.sigwaitinfo(waited)).si_signo != signal.SIGURG:
            if "FAIRWAY_JOB_DIR" not in os.environ or not is_from_agent(found.si_pid):
                os.write(writing, bytes([found.si_signo]))

    waited = {n for n in numbers if signal.getsignal(n) != signal.SIG_IGN} | {signal.SIGURG}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, waited)
    (listener := threading.Thread(target=listen, daemon=True)).start()
    try:
        yield reading
    finally:
        signal.pthread_kill(listener.ident or 0, signal.SIGURG)
        listener.join()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def attach(
    remotes: list[Remote],
    way: ServerSockets,
    request: wire.Fields,
    *,
    all_or_none: bool = False,
    ignored: Sequence[signal.Signals] = (),
) -> int:
    """Until all have ended. Returns the highest status, and raises KeyboardInterrupt on a hang-up.

    With `all_or_none`, the others are told to end when one has failed.
    """

    def is_running(attempt: int) -> bool:
        call = [*request, ("name", b"fairway-rsh"), ("resume", b"%d" % attempt)]
        try:
            return ("exit", b"3") not in way.ask_once(wire.pack(call))
        except (OSError, ValueError):
            return True

    def pass_on(_: int) -> None:
        for number in os.read(signals, 256):
            ends_job = number == signal.SIGTERM and remotes[0].name == "main"
            if number == signal.SIGHUP or ends_job:
                raise KeyboardInterrupt
            if number != signal.SIGWINCH and not any(r.talk.is_greeted for r in remotes):
                if number in (signal.SIGINT, signal.SIGTERM) and number not in ignored:
                    raise KeyboardInterrupt
            for remote in remotes if number not in ignored else ():
                if number == signal.SIGWINCH:
                    remote.talk.tell(size=terminal_size())
                else:
                    remote.talk.tell(signal=number)

    for remote in remotes if len(remotes) > 1 else ():
        remote.talk.channels.update({n: Lines(None, remote.talk.channels[n].sink) for n in (1, 2)})
    left, has_terminal = list(remotes), "size" in remotes[0].wish
    if has_terminal and remotes[0].talk.channels[0].source == 0 and os.isatty(0):
        remotes[0].talk.channels[0] = _RawKeyboard(0)
    with _signals({*_HEARD, signal.SIGWINCH}) as signals, _raw_keyboard(has_terminal):
        while left:
            for remote in left:
                remote.keep_connected(way, is_running)
            watches = [watch for remote in left for watch in remote.talk.watches()]
            watches = [(n, e, _if_in_front(act) if n == 0 else act) for n, e, act in watches]
            if is_behind := not _is_in_front():
                watches = [watch for watch in watches if watch[0] != 0]
            unsettled = is_behind or any(not remote.talk.connection for remote in left)
            serve([*watches, (signals, select.POLLIN, pass_on)], 0.02 if unsettled else 60)
            for remote in [remote for remote in left if remote.is_done]:
                left.remove(remote)
                remote.talk.disconnect()
                for other in left if remote.status and all_or_none else ():
                    other.talk.tell(signal=signal.SIGTERM)
    return max(remote.status or 0 for remote in remotes)
