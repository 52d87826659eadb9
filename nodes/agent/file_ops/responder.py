"""Sending answer frames to the portal, with a watchdog for file systems that hang."""

from __future__ import annotations

import os
import sys
import threading
import time

from ..protocol import PING_SECONDS, Message, encode

STUCK_SECONDS = 20
IDLE_SECONDS = 120  # The portal closes an idle channel sooner, unless the portal has died.


class Responder:
    """Writes frames to stdout, and tracks whether the current operation is making progress."""

    def __init__(self) -> None:
        self._is_busy = False
        self._lock = threading.Lock()
        self._progressed_at = self._sent_at = time.monotonic()

    def begin(self) -> None:
        """Mark the start of an operation."""
        self._progressed_at = self._sent_at = time.monotonic()
        self._is_busy = True

    def progress(self) -> None:
        """Reset the watchdog. An operation that may take long must call this regularly."""
        self._progressed_at = time.monotonic()

    def send(self, header: Message, data: bytes = b"") -> None:
        """Send a frame. One without `more` ends the operation."""
        with self._lock:
            self._write(header, data)
            self._is_busy = "more" in header
            self.progress()

    def _write(self, header: Message, data: bytes = b"") -> None:
        try:
            sys.stdout.buffer.write(encode({**header, "bytes": len(data)}) + data)
            sys.stdout.buffer.flush()
        except OSError:
            os._exit(0)
        self._sent_at = time.monotonic()

    def run_watchdog(self) -> None:
        """Send keep-alive frames, and end the process if it is stuck or idle. Run as a thread."""
        while True:
            time.sleep(1)
            with self._lock:  # `send` holds the lock, so waiting for a slow reader does not count.
                stalled_seconds = time.monotonic() - self._progressed_at
                if self._is_busy and stalled_seconds > STUCK_SECONDS:
                    self._write({"error": "the file system does not answer", "code": "STUCK"})
                    os._exit(1)
                if stalled_seconds > IDLE_SECONDS:
                    os._exit(0)
                if self._is_busy and time.monotonic() - self._sent_at > PING_SECONDS:
                    self._write({"more": True})
