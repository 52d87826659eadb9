"""Files that could not be staged out. They wait in scratch for their owner, but not for ever.

Each attempt's are noted in the spool's `kept/`. The note's age is what counts.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable

from ..launch import scratch
from ..protocol import Message, encode
from ..util import accounts, rawfiles

DAYS = 30
SWEEP_SECONDS = 3600


def note(spool: str, claim: Message, problem: str, directories: list[str]) -> Message:
    """Returns what the attempt's result is to say of them."""
    told: Message = {"problem": problem, "directories": directories}
    with contextlib.suppress(OSError):  # Then they stay, and no end is promised.
        os.makedirs(f"{spool}/kept", mode=0o700, exist_ok=True)
        entry = encode({name: claim[name] for name in ("account", "tmpdir", "jobdir")})
        rawfiles.write(
            f"{spool}/kept/{os.path.basename(claim['jobdir'])}", entry, os.O_TRUNC, 0o600
        )
        told["days"] = DAYS
    return told


class Sweeper:
    def __init__(self, spool: str, in_child: Callable[[Callable[[], None]], None]) -> None:
        self._notes, self._in_child, self._due = f"{spool}/kept", in_child, 0.0

    def poll(self) -> None:
        if time.monotonic() >= self._due:
            self._due, oldest = time.monotonic() + SWEEP_SECONDS, time.time() - DAYS * 86400
            with contextlib.suppress(OSError), os.scandir(self._notes) as notes:
                if expired := [note.path for note in notes if note.stat().st_mtime < oldest]:
                    self._in_child(lambda: _remove(expired))


def _remove(notes: list[str]) -> None:
    """This touches users' paths, so the daemon leaves it to a child."""
    for path in notes:
        with contextlib.suppress(OSError, ValueError, accounts.AccountError):
            entry = json.loads(rawfiles.read(path))
            account = accounts.look_up(entry["account"], True)
            scratch.remove(entry["tmpdir"], entry["jobdir"], account, [])
        with contextlib.suppress(OSError):
            os.unlink(path)
