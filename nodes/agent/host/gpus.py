"""Discovering the node's NVIDIA cards from the driver's files under /proc."""

from __future__ import annotations

import os
from typing import NamedTuple

MAJOR = 195  # The kernel's fixed major device number for NVIDIA cards.


class Gpu(NamedTuple):
    """One card. `device` is the path of its device file."""

    device: str
    uuid: str  # Empty until the driver has read it from the card.
    model: str


def discover(root: str = "/") -> list[Gpu]:
    """Return the cards in PCI bus order, like nvidia-smi.

    Device numbers may be in another order.
    """
    directory = os.path.join(root, "proc/driver/nvidia/gpus")
    try:
        addresses = os.listdir(directory)
    except OSError:
        return []
    cards = []
    for address in sorted(addresses, key=lambda name: (len(name), name.lower())):
        fields = _read_fields(f"{directory}/{address}/information")
        minor = fields.get("Device Minor", "")
        uuid = fields.get("GPU UUID", "")
        if minor.isdigit() and fields.get("GPU Excluded") != "Yes":
            device = os.path.join(root, f"dev/nvidia{minor}")
            cards.append(Gpu(device, "" if "?" in uuid else uuid, fields.get("Model", "Unknown")))
    return cards


def device_numbers(path: str) -> tuple[int, int] | None:
    """Return the major and minor numbers of a card's device file, judged by its name alone."""
    _, is_card, minor = path.rpartition("/dev/nvidia")
    return (MAJOR, int(minor)) if is_card and minor.isdecimal() else None


def _read_fields(path: str) -> dict[str, str]:
    try:
        with open(path, errors="replace") as lines:
            pairs = [line.partition(":") for line in lines]
    except OSError:
        return {}
    return {name.strip(): value.strip() for name, _, value in pairs}
