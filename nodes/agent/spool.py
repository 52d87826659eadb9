"""The agent's memory on local disk.

    identity        which site and node own the spool, and the highest epoch seen
    socket          where a new link meets the daemon
    news            a FIFO on which shepherds tell the daemon of starts and usage
    attempts/N      the journal of attempt N: a claim, a `started` line, an `ended` line
    attempts/N.ctl  a FIFO for orders to N's shepherd, which is alive while the FIFO has a reader

Making the journal claims the attempt, so none runs twice. The claim is not synced to disk: only a
reboot can lose it, and the controller never repeats an order to a different boot.
"""

from __future__ import annotations

import contextlib
import json
import os

from .protocol import Message, encode

FORMAT = 1


class Spool:
    def __init__(self, path: str) -> None:
        self.path = path
        self.news = f"{path}/news"
        os.makedirs(f"{path}/attempts", mode=0o700, exist_ok=True)

    def identity(self) -> Message:
        try:
            with open(f"{self.path}/identity") as file:
                return dict(json.load(file))
        except FileNotFoundError:
            return {"format": FORMAT, "id": os.urandom(4).hex(), "owner": None, "epoch": 0}

    def save_identity(self, identity: Message) -> None:
        with open(f"{self.path}/identity.new", "wb") as file:
            file.write(encode(identity))
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, f"{self.path}/identity")

    def journal(self, attempt: int) -> str:
        return f"{self.path}/attempts/{attempt}"

    def control(self, attempt: int) -> str:
        return f"{self.journal(attempt)}.ctl"

    def attempts(self) -> list[int]:
        return sorted(int(name) for name in os.listdir(f"{self.path}/attempts") if name.isdigit())

    def record(self, attempt: int, entry: Message, *, sync: bool = False) -> None:
        # The leading line end keeps an entry apart from one that a full disk cut short.
        with open(self.journal(attempt), "ab") as file:
            file.write(b"\n" + encode(entry))
            if sync:
                file.flush()
                os.fdatasync(file.fileno())

    def read(self, attempt: int) -> dict[str, Message]:
        """The whole entries of a journal, by type."""
        entries = {}
        with open(self.journal(attempt), "rb") as lines:
            for line in filter(bytes.strip, lines):
                with contextlib.suppress(ValueError):
                    entry = json.loads(line)
                    entries[entry["type"]] = entry
        return entries

    def forget(self, attempt: int) -> None:
        for path in (self.control(attempt), self.journal(attempt)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
