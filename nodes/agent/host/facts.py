"""What this machine has, and how busy it is."""

from __future__ import annotations

import os
import sys

from ..protocol import Message
from . import gpus


def _memory() -> dict[str, int]:
    with open("/proc/meminfo") as lines:
        return {words[0].rstrip(":"): int(words[1]) * 1024 for words in map(str.split, lines)}


def hardware() -> Message:
    system, memory, cards = os.uname(), _memory(), gpus.discover()
    return {
        "hostname": system.nodename,
        "arch": system.machine,
        "kernel": system.release,
        "cpus": len(os.sched_getaffinity(0)),
        "mem_total": memory["MemTotal"],
        "swap_total": memory["SwapTotal"],
        "gpus": len(cards),
        "gpu_models": [card.model for card in cards],
        "python": ".".join(map(str, sys.version_info[:3])),
    }


def load() -> Message:
    with open("/proc/loadavg") as file:
        memory, five_minutes = _memory(), float(file.read().split()[1])
    return {
        "load": five_minutes,
        "mem_free": memory["MemAvailable"],
        "swap_free": memory["SwapFree"],
    }


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
