"""The pseudo-terminal that a session host or a step host gives to its command."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import termios

from .session import Channel


def open_terminal(size: list[int]) -> tuple[int, int]:
    """Return the host's non-blocking end of a new terminal, and the command's end."""
    terminal, commands_end = os.openpty()
    set_size(terminal, size)
    os.set_blocking(terminal, False)
    return terminal, commands_end


def set_size(terminal: int, size: list[int]) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))


def make_controlling(terminal: int) -> None:
    """Make a terminal the controlling one of this process, which must lead a session."""
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)


class Keyboard(Channel):
    """The input channel of the command's terminal."""

    ends_with_line = True

    def close_sink(self) -> None:
        """Type Ctrl-D, which means the end of input only at the start of a line."""
        with contextlib.suppress(OSError):
            os.write(self.sink or 0, b"\x04" if self.ends_with_line else b"\n\x04")

    def receive(self, data: bytes) -> None:
        super().receive(data)
        self.ends_with_line = data.endswith(b"\n")
