"""The facts that the agent reports about its machine, which are stored in `Node.facts`."""

from __future__ import annotations

import os
import sys

from ..protocol import Message
from . import gpus, mig, topology


def _read_meminfo() -> dict[str, int]:
    with open("/proc/meminfo") as lines:
        return {words[0].rstrip(":"): int(words[1]) * 1024 for words in map(str.split, lines)}


def hardware() -> Message:
    """Return the facts that are sent once for each link, in `welcome`."""
    system = os.uname()
    memory = _read_meminfo()
    mig.names.cache_clear()  # In case nvidia-smi failed before.
    cards = gpus.discover()
    whole = {gpu.card: gpu for gpu in cards}  # Each card once, however many instances it has.
    return {
        "hostname": system.nodename,
        "address": "".join(os.environ.get("SSH_CONNECTION", "").split()[2:3]),  # This node's own.
        "arch": system.machine,
        "kernel": system.release,
        **topology.summary(topology.discover()),
        "mem_total": memory["MemTotal"],
        "swap_total": memory["SwapTotal"],
        "gpus": len(cards),
        "gpu_models": [card.model for card in cards],
        "gpu_types": [card.type for card in cards],
        "gpu_devices": [card.device for card in cards],
        "gpu_cards": [[card.card, gpus.short_type(card.model)] for card in whole.values()],
        "gpu_numa_nodes": [card.numa_node for card in cards],
        "python": ".".join(map(str, sys.version_info[:3])),
    }


def load() -> Message:
    """Return the facts that change, which are also sent in each `pong`."""
    with open("/proc/loadavg") as file:
        five_minutes = float(file.read().split()[1])
    memory = _read_meminfo()
    return {
        "load": five_minutes,
        "mem_free": memory["MemAvailable"],
        "swap_free": memory["SwapFree"],
    }


def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
