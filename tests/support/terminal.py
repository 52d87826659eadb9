"""A user at a real pseudo-terminal."""

import fcntl
import os
import re
import select
import struct
import subprocess
import termios

from tests.support.waiting import until


class Terminal:
    def __init__(self, shell, command, **variables):
        self._near, self.far = os.openpty()
        self.resize(24, 80)
        self.seen = self._unread = ""
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.far)
        self.process = subprocess.Popen(
            ["setsid", "--ctty", "bash", "-c", f"exec {command}"],
            env={**shell.environment, "TERM": "vt100", **variables},
            **streams,
            **shell.identity,
        )

    def resize(self, rows, columns):
        fcntl.ioctl(self._near, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, text):
        os.write(self._near, text.encode())

    def expect(self, pattern):
        """Wait for the next match of the pattern in the output, and return it."""

        def found():
            while select.select([self._near], [], [], 0)[0]:
                text = os.read(self._near, 65536).decode(errors="replace")
                self.seen, self._unread = self.seen + text, self._unread + text
            return re.search(pattern, self._unread)

        match = until(found, lambda: f"{pattern!r} in {self.seen!r}")
        self._unread = self._unread[match.end() :]
        return match

    def close(self):
        """Hang up, as when the window is closed, and return the command's exit status."""
        os.close(self._near)
        os.close(self.far)
        return self.process.wait(60)
