"""Keeping the files that could not be staged out, so that their owner can fetch them.

The files stay in scratch, and the spool has a record for each such attempt. They are deleted when
the record is `RETENTION_DAYS` old.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable

from ..launch import scratch
from ..protocol import Message, encode
from ..state.spool import FAILED_STAGEOUT_DIRECTORY
from ..util import accounts, rawfiles

RETENTION_DAYS = 30
SWEEP_SECONDS = 3600


def record(spool_path: str, claim: Message, problem: str, directories: list[str]) -> Message:
    """Record that an attempt's files are kept. Returns the `kept` entry for its result."""
    report: Message = {"problem": problem, "directories": directories}
    records = f"{spool_path}/{FAILED_STAGEOUT_DIRECTORY}"
    # Without a record the files are never deleted, so the report then gives no time limit.
    with contextlib.suppress(OSError):
        os.makedirs(records, mode=0o700, exist_ok=True)
        entry = encode({name: claim[name] for name in ("account", "tmpdir", "jobdir")})
        rawfiles.write(f"{records}/{os.path.basename(claim['jobdir'])}", entry, os.O_TRUNC, 0o600)
        report["days"] = RETENTION_DAYS
    return report


class Sweeper:
    """Deletes kept files once they have expired."""

    def __init__(self, spool_path: str, run_in_child: Callable[[Callable[[], None]], None]) -> None:
        self._records = f"{spool_path}/{FAILED_STAGEOUT_DIRECTORY}"
        self._run_in_child = run_in_child
        self._next_sweep = 0.0

    def poll(self) -> None:
        """Sweep, if that is due. A child does the deleting, since it touches users' paths."""
        if time.monotonic() < self._next_sweep:
            return
        self._next_sweep = time.monotonic() + SWEEP_SECONDS
        cutoff = time.time() - RETENTION_DAYS * 86400
        with contextlib.suppress(OSError), os.scandir(self._records) as entries:
            if expired := [entry.path for entry in entries if entry.stat().st_mtime < cutoff]:
                self._run_in_child(lambda: _remove(expired))


def _remove(record_paths: list[str]) -> None:
    for path in record_paths:
        with contextlib.suppress(OSError, ValueError, accounts.AccountError):
            entry = json.loads(rawfiles.read(path))
            account = accounts.look_up(entry["account"], allow_system=True)
            scratch.remove(entry["tmpdir"], entry["jobdir"], account)
        with contextlib.suppress(OSError):
            os.unlink(path)
