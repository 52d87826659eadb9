"""Holding a job to its CPUs, memory and devices, and finding all of its processes."""

from __future__ import annotations

from .base import CgroupBackend, JobCgroup
from .cgroup_v1 import CgroupV1
from .cgroup_v2 import CgroupV2
from .plain import Plain

__all__ = ["CgroupBackend", "JobCgroup", "best"]


def best(probe_name: str) -> CgroupBackend:
    """The strongest means that really works here. Finding it out moves no process."""
    return CgroupV2.detect(probe_name) or CgroupV1.detect(probe_name) or Plain()
