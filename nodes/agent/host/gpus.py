"""The node's NVIDIA cards, as their driver lists them under /proc."""

from __future__ import annotations

import os
from typing import NamedTuple

MAJOR = 195  # Fixed for NVIDIA's cards, in the kernel's list of devices.


class Gpu(NamedTuple):
    device: str
    uuid: str  # Empty until the driver has read it from the card.
    model: str


def discover(root: str = "/") -> list[Gpu]:
    """The cards in PCI bus order, which is nvidia-smi's and need not be that of their devices."""
    directory = os.path.join(root, "proc/driver/nvidia/gpus")
    try:
        addresses = os.listdir(directory)
    except OSError:
        return []
    found = []
    for address in sorted(addresses, key=lambda name: (len(name), name.lower())):
        fields = _fields(f"{directory}/{address}/information")
        minor, uuid = fields.get("Device Minor", ""), fields.get("GPU UUID", "")
        if minor.isdigit() and fields.get("GPU Excluded") != "Yes":
            device = os.path.join(root, f"dev/nvidia{minor}")
            found.append(Gpu(device, "" if "?" in uuid else uuid, fields.get("Model", "Unknown")))
    return found


def device_numbers(path: str) -> tuple[int, int] | None:
    """The major and minor numbers that a card's device file has, by its name alone."""
    _, is_card, minor = path.rpartition("/dev/nvidia")
    return (MAJOR, int(minor)) if is_card and minor.isdecimal() else None


def _fields(path: str) -> dict[str, str]:
    try:
        with open(path, errors="replace") as lines:
            pairs = [line.partition(":") for line in lines]
    except OSError:
        return {}
    return {name.strip(): value.strip() for name, _, value in pairs}
