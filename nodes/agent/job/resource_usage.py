"""What an attempt has used on this node: running time, CPU time and memory."""

from __future__ import annotations

import time

from ..confinement import JobCgroup
from ..protocol import Message


class UsageMeter:
    def __init__(self, job_cgroup: JobCgroup) -> None:
        self.job_cgroup = job_cgroup
        self._paused_at: float | None = None
        self._resident = self._peak_resident = self._peak_virtual = 0
        self.start()

    @property
    def is_paused(self) -> bool:
        return self._paused_at is not None

    def start(self, earlier_seconds: float = 0) -> None:
        now = time.monotonic()
        self._zero = now - earlier_seconds
        if self.is_paused:
            self._paused_at = now

    def pause(self) -> None:
        self._paused_at = time.monotonic()

    def resume(self) -> None:
        if self._paused_at is not None:
            self._zero += time.monotonic() - self._paused_at
            self._paused_at = None

    def running_seconds(self) -> float:
        return (self._paused_at or time.monotonic()) - self._zero

    def sample(self) -> None:
        self._resident = self.job_cgroup.resident_bytes()
        self._peak_resident = max(self._peak_resident, self._resident)
        self._peak_virtual = max(self._peak_virtual, self.job_cgroup.virtual_bytes())

    def note_process(self, peak_bytes: int) -> None:
        """One that has ended."""
        self._peak_resident = max(self._peak_resident, peak_bytes)

    def use(self) -> Message:
        # The kernel's peak includes the page cache, and the largest process may not be the only
        # one, so the truth lies between the two; samples narrow it down.
        resident = self._peak_resident
        resident = min(resident, self.job_cgroup.peak_ceiling_bytes() or resident)
        return {
            "cpu_seconds": round(self.job_cgroup.cpu_seconds(), 3),
            "running_seconds": round(self.running_seconds(), 3),
            "mem_bytes": self._resident,
            "peak_mem_bytes": resident,
            "peak_vmem_bytes": max(self._peak_virtual, resident),
        }
