"""Cleaning up after a shepherd that left no result."""

from __future__ import annotations

import contextlib
import signal
import time

from ..confinement import JobCgroup
from ..confinement.base import send_to, with_variable
from ..job import failed_stageout
from ..launch import rlimits, scratch
from ..protocol import Message
from ..state.spool import Spool
from ..util import accounts


def clean_up_orphan(spool: Spool, attempt: int, job_cgroup: JobCgroup, message: str) -> None:
    """The attempt is recorded as lost. Files that it had yet to stage out are left in place."""
    journal = spool.read(attempt)
    result = {**journal.get("started", {}), "type": "ended", "attempt": attempt}
    job_cgroup.kill()
    job_cgroup.remove()
    if claim := journal.get("claim"):
        tmpdir, jobdir = claim["tmpdir"], claim["jobdir"]
        # Without cgroups, the job's processes were known only as the shepherd's descendants.
        while strays := _strays(claim):
            send_to(strays, signal.SIGKILL)
            time.sleep(0.01)
        if "staging" in journal:
            result["kept"] = failed_stageout.note(
                spool.path, claim, message, journal["staging"]["directories"]
            )
        else:
            with contextlib.suppress(accounts.AccountError):
                scratch.remove(tmpdir, jobdir, accounts.look_up(claim["account"], True), [])
    spool.record_end({**result, "cause": "lost", "message": message})
    spool.sync(attempt)


def _strays(claim: Message) -> list[int]:
    marked = rlimits.marked(claim["mark"]) if claim.get("mark") else []
    return marked + with_variable(f"FAIRWAY_JOB_DIR={claim['jobdir']}")
