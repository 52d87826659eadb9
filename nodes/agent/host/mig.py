"""The MIG instances into which an NVIDIA card may be divided.

The driver's files under /proc say which instances exist, and which device files guard them. Their
profiles and UUIDs are only to be had from nvidia-smi, which is run once for each set of instances.
"""

from __future__ import annotations

import functools
import os
import re
from typing import NamedTuple

CAPABILITIES = "proc/driver/nvidia/capabilities"
NVIDIA_SMI_SECONDS = 10  # For each of two runs, which must end before the link counts as silent.


class Instance(NamedTuple):
    """A compute instance, by the driver's numbers. `card` is the minor number of its card."""

    card: int
    gpu_instance: int
    compute_instance: int


class Name(NamedTuple):
    """What nvidia-smi calls an instance."""

    profile: str  # Such as 1g.10gb.
    uuid: str


def _numbered(directory: str, prefix: str) -> list[int]:
    try:
        names = os.listdir(directory)
    except OSError:
        return []
    numbers = (name[len(prefix) :] for name in names if name.startswith(prefix))
    return sorted(int(number) for number in numbers if number.isdigit())


def instances(root: str = "/") -> tuple[Instance, ...]:
    top = os.path.join(root, CAPABILITIES)
    return tuple(
        Instance(card, outer, inner)
        for card in _numbered(top, "gpu")
        for outer in _numbered(f"{top}/gpu{card}/mig", "gi")
        for inner in _numbered(f"{top}/gpu{card}/mig/gi{outer}", "ci")
    )


def access_paths(instance: Instance, root: str) -> tuple[str, str]:
    """Return the files that describe the device files of its GPU instance, and of itself."""
    outer = os.path.join(root, CAPABILITIES, f"gpu{instance.card}/mig/gi{instance.gpu_instance}")
    return f"{outer}/access", f"{outer}/ci{instance.compute_instance}/access"


@functools.lru_cache(maxsize=1)
def names(present: tuple[Instance, ...]) -> dict[Instance, Name]:
    """Return the names of those instances that nvidia-smi knows."""
    if not present:
        return {}
    from xml.etree import ElementTree  # Most nodes never need it.

    listed: dict[tuple[str, str], Name] = {}  # By the card's UUID, and the index on that card.
    card_uuid = ""
    for line in _nvidia_smi("-L").splitlines():
        if match := re.match(r"GPU \d+: .*\(UUID: (\S+)\)", line):
            card_uuid = match[1]
        elif match := re.match(r"\s+MIG (\S+)\s+Device\s+(\d+): \(UUID: (\S+)\)", line):
            listed[card_uuid, match[2]] = Name(match[1].lower(), match[3])
    found = {}
    try:
        for card in ElementTree.fromstring(_nvidia_smi("-q", "-x")).iterfind("gpu"):
            for device in card.iterfind("mig_devices/mig_device"):
                ids = (device.findtext(f"{kind}_instance_id", "") for kind in ("gpu", "compute"))
                instance = Instance(int(card.findtext("minor_number", "")), *map(int, ids))
                if name := listed.get((card.findtext("uuid", ""), device.findtext("index", ""))):
                    found[instance] = name
    except (ElementTree.ParseError, ValueError):
        pass
    return found


def _nvidia_smi(*arguments: str) -> str:
    import subprocess

    try:
        process = subprocess.Popen(
            ["nvidia-smi", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    except OSError:
        return ""
    try:
        return process.communicate(timeout=NVIDIA_SMI_SECONDS)[0].decode(errors="replace")
    except subprocess.TimeoutExpired:
        process.kill()  # It is not waited for, since it may be stuck in the driver.
        return ""
