"""Joins this process's streams, terminal and signals to commands that run in a job."""

from __future__ import annotations

import _thread
import contextlib
import os
import select
import signal

from .server_connection import command_name, print_error
from .session import Channel, LineBufferedChannel, poll_once

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from .session import Watch
    from .session_client import RemoteCommand, Server
    from .x11 import LocalXServer

_HANDLED_SIGNALS = {
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGWINCH),
}
_RETRY_SECONDS = 0.02


class Relay:
    """Serves some remote commands until all have ended. The `ignored` signals are not forwarded."""

    def __init__(
        self, remotes: Sequence[RemoteCommand], server: Server, ignored: Sequence[int] = ()
    ) -> None:
        self.remotes = remotes
        self.unfinished = list(remotes)
        self.has_terminal = "size" in remotes[0].start_request
        self._server = server
        self._ignored = ignored
        self.prepare_channels()
        channels = remotes[0].session.channels
        if self.has_terminal and channels[0].source == 0 and os.isatty(0):
            channels[0] = _RawKeyboard(0)

    def prepare_channels(self) -> None:
        """Have several commands write whole lines, since they share this process's output."""
        for remote in self.remotes if len(self.remotes) > 1 else ():
            channels = remote.session.channels
            for number in (1, 2):
                channels[number] = LineBufferedChannel(sink=channels[number].sink)

    def run(self) -> int:
        """Return the highest exit status. Raises KeyboardInterrupt on a hang-up."""

        def read_signals(_: int) -> None:
            for number in os.read(signals, 256):
                if number == signal.SIGWINCH:
                    self.send_to_all(size=terminal_size())
                elif number not in self._ignored:
                    self.on_signal(number)

        with _signal_pipe() as signals, _raw_terminal(self.has_terminal):
            while self.unfinished:
                for remote in self.unfinished:
                    remote.keep_connected(self._server)
                in_foreground = _is_in_foreground()
                watches: list[Watch] = [(signals, select.POLLIN, read_signals)]
                for descriptor, events, handler in self.watches():
                    if descriptor != 0:
                        watches.append((descriptor, events, handler))
                    elif in_foreground:
                        watches.append((descriptor, events, _only_in_foreground(handler)))
                # No event marks the time to reconnect, or a return to the foreground.
                can_sleep = in_foreground and all(r.session.connection for r in self.unfinished)
                poll_once(watches, min(self.run_timers(), 60 if can_sleep else _RETRY_SECONDS))
                for remote in [remote for remote in self.unfinished if remote.is_done]:
                    self.unfinished.remove(remote)
                    remote.session.disconnect()
                    self.on_done(remote)
        return max(remote.status or 0 for remote in self.remotes)

    def watches(self) -> Iterator[Watch]:
        for remote in self.unfinished:
            yield from remote.session.watches()

    def run_timers(self) -> float:
        """Do what is due, and return the seconds until something next is."""
        return 60

    def on_done(self, remote: RemoteCommand) -> None:
        """Handle the end of one command, whose output has all been written."""

    def on_signal(self, number: int) -> None:
        # The session named "main" runs an interactive job's own command. That of srun is another
        # srun, which passes the signal on to tasks that may have work to save.
        ends_job = number == signal.SIGTERM and self.remotes[0].name == "main"
        ends_job &= self.has_terminal or command_name() != "srun"
        is_connected = any(remote.session.is_established for remote in self.remotes)
        gives_up = number in (signal.SIGINT, signal.SIGTERM) and not is_connected
        if number == signal.SIGHUP or ends_job or gives_up:
            raise KeyboardInterrupt
        self.send_to_all(signal=number)

    def send_to_all(self, **note: object) -> None:
        for remote in self.unfinished:
            remote.session.send_note(**note)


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


def open_x_server() -> LocalXServer | None:
    """Return the user's X server, or warn and return None if DISPLAY names none."""
    from .x11 import LocalXServer

    try:
        return LocalXServer(os.environ.get("DISPLAY", ""))
    except ValueError as error:
        print_error(f"warning: no X11 forwarding: {error}")
        return None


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
    if not (enabled and os.isatty(0)):
        yield
        return
    import termios
    import tty

    old_modes = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSADRAIN)
        yield
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, old_modes)


def _is_from_agent(pid: int) -> bool:
    """Return whether a signal from this process id came from a shepherd.

    A shepherd leads a session outside the job's. It signals all of the job's processes itself, so
    forwarding its signal would deliver that twice.
    """
    try:
        return "FAIRWAY_JOB_DIR" in os.environ and pid > 0 and os.getsid(pid) == pid != os.getsid(0)
    except OSError:
        return False


@contextlib.contextmanager
def _signal_pipe() -> Iterator[int]:
    """Yield a pipe that gives one byte, the signal's number, for each signal not from the agent.

    SIGURG only stops the listening thread.
    """
    reader, writer = os.pipe()
    is_listening = _thread.allocate_lock()

    def listen() -> None:
        while (received := signal.sigwaitinfo(waited)).si_signo != signal.SIGURG:
            if not _is_from_agent(received.si_pid):
                os.write(writer, bytes([received.si_signo]))
        is_listening.release()

    waited = {n for n in _HANDLED_SIGNALS if signal.getsignal(n) != signal.SIG_IGN}
    waited.add(signal.SIGURG)
    old_mask = signal.pthread_sigmask(signal.SIG_BLOCK, waited)
    is_listening.acquire()
    listener = _thread.start_new_thread(listen, ())
    try:
        yield reader
    finally:
        signal.pthread_kill(listener, signal.SIGURG)
        is_listening.acquire()
        signal.pthread_sigmask(signal.SIG_SETMASK, old_mask)
        os.close(reader)
        os.close(writer)
