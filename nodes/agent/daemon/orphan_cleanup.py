"""Cleaning up an attempt whose shepherd died without recording a result."""

from __future__ import annotations

import contextlib
import signal
import time

from ..confinement import JobCgroup
from ..confinement.base import pids_with_variable, signal_pids
from ..job import failed_stageout
from ..launch import rlimits, scratch
from ..protocol import Message
from ..state.spool import Spool
from ..util import accounts


def clean_up_orphan(spool: Spool, attempt: int, job_cgroup: JobCgroup, message: str) -> None:
    """Kill the attempt's processes, remove its directories, and record it as lost.

    Files that it had not yet staged out are left in place.
    """
    journal = spool.read(attempt)
    result = {**journal.get("started", {}), "type": "ended", "attempt": attempt}
    job_cgroup.kill()
    job_cgroup.remove()
    if claim := journal.get("claim"):
        # Without cgroups, the job's processes were known only as the shepherd's descendants.
        while pids := _surviving_pids(claim):
            signal_pids(pids, signal.SIGKILL)
            time.sleep(0.01)
        if "staging" in journal:
            result["kept"] = failed_stageout.record(
                spool.path, claim, message, journal["staging"]["directories"]
            )
        else:
            with contextlib.suppress(accounts.AccountError):
                account = accounts.look_up(claim["account"], allow_system=True)
                scratch.remove(claim["tmpdir"], claim["jobdir"], account)
    spool.record_end({**result, "cause": "lost", "message": message})
    spool.sync(attempt)


def _surviving_pids(claim: Message) -> list[int]:
    """Find the job's processes by the rlimit mark or the variable that they inherited."""
    marked = rlimits.pids_with_mark(claim["mark"]) if claim.get("mark") else []
    return marked + pids_with_variable(f"FAIRWAY_JOB_DIR={claim['jobdir']}")
