"""Sends the controller the records of steps, which shepherds append to files in the spool.

A job may have thousands. So the controller now and then says how far it has stored them, and after
a reconnection only the rest are sent again.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator

from ..protocol import Message
from ..state.spool import Spool

ACKNOWLEDGED_BYTES = 1 << 16


class StepReports:
    """For each attempt, how much of its file has been sent, and how much has been stored."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._sent: dict[int, int] = {}
        self._stored: dict[int, int] = {}

    def unsent(self, attempt: int) -> Iterator[Message]:
        """Yield an attempt's new reports. One with an `offset` asks to be acknowledged."""
        path = self._spool.steps_path(attempt)
        if not os.access(path, os.F_OK):
            return
        with contextlib.suppress(OSError), open(path, "rb") as file:
            offset = file.seek(self._sent.get(attempt, 0))
            for line in file:
                if not line.endswith(b"\n"):
                    break
                is_due = offset % ACKNOWLEDGED_BYTES + len(line) >= ACKNOWLEDGED_BYTES
                self._sent[attempt] = offset = offset + len(line)
                with contextlib.suppress(ValueError):
                    yield {**json.loads(line), "offset": offset} if is_due else json.loads(line)

    def on_stored(self, attempt: int, offset: int) -> None:
        if attempt in self._sent:
            self._stored[attempt] = offset

    def on_new_leader(self) -> None:
        self._sent = dict(self._stored)

    def forget(self, attempt: int) -> None:
        self._sent.pop(attempt, None)
        self._stored.pop(attempt, None)
