"""The daemon's end of a shepherd's control FIFO."""

from __future__ import annotations

import contextlib
import os

from ..protocol import Message, encode


class ShepherdChannel:
    """Sends a shepherd its messages without blocking.

    A burst of messages can fill the FIFO, as when a user sends signals in a loop. A message that
    does not fit waits here, in place of any earlier one that it repeats or overrides. So a `stop`
    is never lost, and few messages wait.
    """

    def __init__(self, path: str) -> None:
        """Raises OSError if the FIFO has no reader, which means that the shepherd has gone."""
        self.descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        self.unsent: dict[tuple[object, ...], Message] = {}

    def send(self, message: Message) -> None:
        subject = tuple(message.get(key) for key in ("type", "signal", "scope", "at_once"))
        self.unsent.pop(subject, None)
        self.unsent[subject] = message
        self.flush()

    def flush(self) -> None:
        """Write the waiting messages in order, as far as they fit."""
        with contextlib.suppress(OSError):
            for subject, message in list(self.unsent.items()):
                os.write(self.descriptor, encode(message))
                del self.unsent[subject]
