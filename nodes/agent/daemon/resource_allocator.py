"""Which of the node's CPUs and GPUs each attempt has."""

from __future__ import annotations

import os
from collections import Counter

from ..host import gpus
from ..protocol import LaunchRequest, Message


class CpuGpuAllocator:
    def __init__(self, denies_devices: bool) -> None:
        self._denies_devices = denies_devices
        self._load = Counter(dict.fromkeys(sorted(os.sched_getaffinity(0)), 0))
        self._cpus: dict[int, list[int]] = {}
        self._lent: set[int] = set()
        self._gpus: dict[int, list[int]] = {}

    def choose(self, order: LaunchRequest) -> Message:
        """The least used CPUs, and GPUs that no other attempt has, as entries of a claim."""
        cpus = sorted(sorted(self._load, key=self._load.__getitem__)[: order["ncpus"]])
        if not order["node_gpus"]:
            return {"cpus": cpus, "gpu_numbers": [], "gpus": "", "cuda_devices": "", "denied": []}
        found = gpus.discover()
        devices = order["gpu_devices"] or [card.device for card in found]
        taken = {number for numbers in self._gpus.values() for number in numbers}
        own = [n for n in range(order["node_gpus"]) if n not in taken][: order["ngpus"]]
        # Prologs and epilogs run outside the job, where CUDA's numbers are not the job's.
        uuids = {card.device: card.uuid for card in found}
        names = [uuids.get(devices[n]) if n < len(devices) else None for n in own]
        claim: Message = {"cpus": cpus, "gpu_numbers": own}
        claim["gpus"] = ",".join(name or str(n) for n, name in zip(own, names))
        claim["denied"] = [device for n, device in enumerate(devices) if n not in own]
        if uuids.keys() >= set(devices):  # The site may have listed only some of the cards.
            claim["denied"] += [device for device in uuids if device not in devices]
        claim["cuda_devices"] = ",".join(map(str, self._cuda_numbers(own, devices, list(uuids))))
        if len(own) < order["ngpus"]:
            claim["fault"] = "its GPUs are held by processes that have not ended"
        return claim

    def _cuda_numbers(self, own: list[int], devices: list[str], cards: list[str]) -> list[int]:
        """CUDA numbers from 0 the cards that a process can open. `cards` is in PCI bus order."""
        if any(n >= len(devices) for n in own):
            return own
        if self._denies_devices:
            return list(range(len(own)))
        wanted = {os.path.realpath(devices[n]) for n in own}
        # A container may have only some of the driver's cards. Elsewhere they may lack files yet.
        for visible in ([card for card in cards if os.access(card, os.R_OK)], cards):
            if wanted.issubset(visible):
                return sorted(map(visible.index, wanted))
        return own

    def take(self, attempt: int, claim: Message) -> None:
        self._cpus[attempt] = [cpu for cpu in claim.get("cpus", []) if cpu in self._load]
        self._gpus[attempt] = claim.get("gpu_numbers", [])
        self._load.update(self._cpus[attempt])

    def lend(self, attempt: int, lends: bool) -> None:
        """The job that preempts another should get the CPUs that the other has left idle."""
        if lends != (attempt in self._lent):
            self._lent ^= {attempt}
            (self._load.subtract if lends else self._load.update)(self._cpus[attempt])

    def give_back(self, attempt: int) -> None:
        self.lend(attempt, False)
        self._load.subtract(self._cpus.pop(attempt))
        del self._gpus[attempt]
