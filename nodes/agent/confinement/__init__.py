"""Confining a job to its CPUs, memory and devices, and tracking all of its processes.

base.py has the interface. There is a backend for cgroup v2, one for cgroup v1, and one for nodes
without cgroups (plain.py). docs/confinement.md compares them.
"""

from __future__ import annotations

from .base import CgroupBackend, JobCgroup
from .cgroup_v1 import CgroupV1
from .cgroup_v2 import CgroupV2
from .plain import Plain

__all__ = ["CgroupBackend", "JobCgroup", "detect_backend"]


def detect_backend(probe_name: str) -> CgroupBackend:
    """Return the strongest backend that works here. Detection moves no process between cgroups."""
    return CgroupV2.detect(probe_name) or CgroupV1.detect(probe_name) or Plain()
