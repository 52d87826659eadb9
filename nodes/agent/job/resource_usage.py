"""Measuring an attempt's resource usage on this node: running time, CPU time and memory.

A new usage figure starts in `UsageMeter.figures`, whose keys go into the `usage` and `ended`
reports. It passes through these files (`git grep peak_vmem` shows an example):

    nodes/agent/confinement/                reads the counter, for each kind of cgroup
    scheduling/loop/multinode_results.py    sums it over the job's nodes
    scheduling/lifecycle/attempts.py        copies it from the report to the attempt
    scheduling/models/attempts.py           stores it, which needs a migration
    portal/commands/, scheduling/mail/      show it, as in sacct and qacct
    scheduling/importing/                   reads it from other systems' accounting records

Shepherds of an older release do not report a new figure, so its readers must allow for its absence.
"""

from __future__ import annotations

import time

from ..confinement import JobCgroup
from ..protocol import Message
from .steps import Steps


class UsageMeter:
    """The clock of one attempt's running time, and the peaks of its memory samples."""

    def __init__(self, job_cgroup: JobCgroup, steps: Steps) -> None:
        self.job_cgroup = job_cgroup
        self._steps = steps
        self._script_peak = 0  # Of all that is in no step.
        self._paused_at: float | None = None
        self._resident = self._peak_resident = self._peak_virtual = 0
        self.start()

    @property
    def is_paused(self) -> bool:
        return self._paused_at is not None

    def start(self, earlier_seconds: float = 0) -> None:
        """Set the running time to `earlier_seconds`, which were used before the job started."""
        now = time.monotonic()
        self._started_at = now - earlier_seconds
        if self.is_paused:
            self._paused_at = now

    def pause(self) -> None:
        self._paused_at = time.monotonic()

    def resume(self) -> None:
        if self._paused_at is not None:
            self._started_at += time.monotonic() - self._paused_at
            self._paused_at = None

    def running_seconds(self) -> float:
        return (self._paused_at or time.monotonic()) - self._started_at

    def sample(self) -> None:
        """Measure the job's memory now, and update the peaks."""
        in_steps = self._steps.resident_bytes()
        self._resident = self.job_cgroup.resident_bytes()
        # A step may grow or shrink between two readings, so the higher one is taken off.
        in_steps = max(in_steps, self._steps.resident_bytes())
        self._script_peak = max(self._script_peak, self._resident - in_steps)
        self._peak_resident = max(self._peak_resident, self._resident)
        self._peak_virtual = max(self._peak_virtual, self.job_cgroup.virtual_bytes())

    def record_process_peak(self, peak_bytes: int, is_in_step: bool) -> None:
        """Count the peak resident memory of a process that has ended."""
        self._peak_resident = max(self._peak_resident, peak_bytes)
        if not is_in_step:
            self._script_peak = max(self._script_peak, peak_bytes)

    def figures(self) -> Message:
        """Return the usage so far, under the keys that the reports use."""
        # The cgroup's peak includes the page cache, so it is too high. The peak of the largest
        # process leaves out the others, so it is too low. Samples narrow the gap between the two.
        resident = self._peak_resident
        resident = min(resident, self.job_cgroup.peak_ceiling_bytes() or resident)
        script = {"script_peak_mem_bytes": min(self._script_peak, resident)}
        return {
            **(script if self._steps.count else {}),
            "cpu_seconds": round(self.job_cgroup.cpu_seconds(), 3),
            "running_seconds": round(self.running_seconds(), 3),
            "mem_bytes": self._resident,
            "peak_mem_bytes": resident,
            "peak_vmem_bytes": max(self._peak_virtual, resident),
        }
