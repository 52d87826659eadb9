"""Assigning the node's CPUs and GPUs to attempts.

The scheduler decides only how many an attempt gets. The choice of which ones is made here, and is
stored in the attempt's claim so that a new daemon can rebuild this state.
"""

from __future__ import annotations

import os
from collections import Counter

from ..host import gpus
from ..protocol import LaunchRequest, Message


class CpuGpuAllocator:
    """Tracks which CPUs and GPUs the running attempts hold."""

    def __init__(self, denies_devices: bool) -> None:
        self._denies_devices = denies_devices
        self._attempts_per_cpu = Counter(dict.fromkeys(sorted(os.sched_getaffinity(0)), 0))
        self._cpus: dict[int, list[int]] = {}
        self._lent: set[int] = set()
        self._gpus: dict[int, list[int]] = {}

    def choose(self, request: LaunchRequest) -> Message:
        """Choose the least used CPUs, and free GPUs. Returns them as entries for the claim."""
        least_used_first = sorted(self._attempts_per_cpu, key=self._attempts_per_cpu.__getitem__)
        cpus = sorted(least_used_first[: request["ncpus"]])
        # A slot is the CPUs of one of the job's cores, which is what a step asks for.
        claim = {"cpus": cpus, "slots": [[cpu] for cpu in cpus]}
        if not request["node_gpus"]:
            return {**claim, "gpu_numbers": [], "gpus": "", "cuda_devices": "", "denied": []}
        return {**claim, **self._choose_gpus(request)}

    def _choose_gpus(self, request: LaunchRequest) -> Message:
        cards = gpus.discover()
        devices = request["gpu_devices"] or [card.device for card in cards]
        taken = {number for numbers in self._gpus.values() for number in numbers}
        free = [number for number in range(request["node_gpus"]) if number not in taken]
        chosen = free[: request["ngpus"]]
        # Prologs and epilogs get UUIDs: outside the job, CUDA's numbers are different.
        uuids = {card.device: card.uuid for card in cards}
        names = []
        for number in chosen:
            uuid = uuids.get(devices[number]) if number < len(devices) else None
            names.append(uuid or str(number))
        denied = [device for number, device in enumerate(devices) if number not in chosen]
        if uuids.keys() >= set(devices):  # The site may have listed only some of the cards.
            denied += [device for device in uuids if device not in devices]
        claim: Message = {
            "gpu_numbers": chosen,
            "gpus": ",".join(names),
            "denied": denied,
            "cuda_devices": ",".join(map(str, self._cuda_numbers(chosen, devices, list(uuids)))),
        }
        if self._denies_devices and all(number < len(devices) for number in chosen):
            claim["gpu_files"] = [[devices[number]] for number in chosen]  # For confining steps.
        if len(chosen) < request["ngpus"]:
            claim["fault"] = "its GPUs are held by processes that have not ended"
        return claim

    def _cuda_numbers(self, chosen: list[int], devices: list[str], cards: list[str]) -> list[int]:
        """Return the values for CUDA_VISIBLE_DEVICES. `cards` is in PCI bus order.

        CUDA numbers the cards that a process can open from 0.
        """
        if any(n >= len(devices) for n in chosen):
            return chosen
        if self._denies_devices:
            return list(range(len(chosen)))
        wanted = {os.path.realpath(devices[n]) for n in chosen}
        # A container may have only some of the driver's cards. On other nodes, the cards' device
        # files may not exist yet.
        for visible in ([card for card in cards if os.access(card, os.R_OK)], cards):
            if wanted.issubset(visible):
                return sorted(map(visible.index, wanted))
        return chosen

    def reserve(self, attempt: int, claim: Message) -> None:
        """Mark the CPUs and GPUs of a claim as in use."""
        self._cpus[attempt] = [
            cpu for cpu in claim.get("cpus", []) if cpu in self._attempts_per_cpu
        ]
        self._gpus[attempt] = claim.get("gpu_numbers", [])
        self._attempts_per_cpu.update(self._cpus[attempt])

    def set_cpus_lent(self, attempt: int, is_lent: bool) -> None:
        """Count a suspended attempt's CPUs as free, or as in use again.

        A job that preempts another should get the CPUs that the other has left idle.
        """
        if is_lent and attempt not in self._lent:
            self._lent.add(attempt)
            self._attempts_per_cpu.subtract(self._cpus[attempt])
        elif not is_lent and attempt in self._lent:
            self._lent.remove(attempt)
            self._attempts_per_cpu.update(self._cpus[attempt])

    def release(self, attempt: int) -> None:
        self.set_cpus_lent(attempt, False)
        self._attempts_per_cpu.subtract(self._cpus.pop(attempt))
        del self._gpus[attempt]
