"""Choosing an attempt's GPUs, the device files that it is denied, and CUDA's names for them.

A GPU's *number* is its place in the node's list. An attempt's GPUs are in the order of the types in
its launch request, which is how the controller and the job's steps count them.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Mapping

from ..host import gpus
from ..host.gpus import Gpu
from ..protocol import LaunchRequest, Message
from .core_selection import grouped, within_limit_first


class NodeGpus:
    """The node's GPUs, as the site declares them and the driver reports them at this moment."""

    def __init__(self, request: LaunchRequest) -> None:
        self._request = request
        self._found = gpus.discover()
        self._listed = [self._named(path) for path in request["gpu_devices"]] or self._found

    def _named(self, path: str) -> Gpu:
        """Return the GPU of a device file that the site lists. It may be a card with instances."""
        real_path = os.path.realpath(path)
        for gpu in self._found:
            if gpu.device in (path, real_path):
                return gpu
            if gpu.card in (path, real_path):
                return Gpu(gpu.card, "", gpu.model, gpu.numa_node)
        return Gpu(path, "", "")

    def numa_node(self, number: int) -> int:
        is_listed = number < len(self._listed)
        return self._listed[number].numa_node if is_listed else gpus.UNKNOWN_NUMA_NODE

    def choose(
        self, free: list[int], free_cpus: Mapping[int, int], sockets: Mapping[int, int]
    ) -> list[int]:
        """Choose among the free numbers, given each NUMA node's free CPUs and its socket."""
        request = self._request
        types = request.get("node_gpu_types") or []
        wanted = Counter(request.get("gpu_types") or [""] * request["ngpus"])
        chosen: list[int] = []
        for name, count in wanted.items():
            # An admin may have changed the node's types since the attempt was placed.
            suitable = [n for n in free if name not in types or types[n : n + 1] == [name]]
            by_node = grouped((n for n in suitable if n not in chosen), self.numa_node)
            used = set(map(self.numa_node, chosen))
            ranks = {
                node: (node not in used, -min(len(own), count), -self._room(free_cpus, node))
                for node, own in by_node.items()
            }
            order = [n for node in sorted(by_node, key=ranks.__getitem__) for n in by_node[node]]
            within, beyond = within_limit_first(
                order, lambda n: sockets.get(self.numa_node(n)), request.get("gpus_per_socket") or 0
            )
            chosen += sorted([*within, *beyond][:count])
        return chosen

    def _room(self, free_cpus: Mapping[int, int], node: int) -> int:
        return min(free_cpus.get(node, 0), self._request["ncpus"])

    def claim(self, chosen: list[int], denies_devices: bool) -> Message:
        """Return the claim's entries for the chosen GPUs."""
        own = [self._listed[number] for number in chosen if number < len(self._listed)]
        files = [self._files(gpu) for gpu in own]
        # The site may have listed only some of the cards.
        is_drivers = all(gpu.model for gpu in self._listed)
        known = [*self._listed, *(self._found if is_drivers else ())]
        every_file = dict.fromkeys(path for gpu in known for path in self._files(gpu))
        allowed = {path for paths in files for path in paths}
        # Prologs and epilogs get UUIDs: outside the job, CUDA's numbers are different.
        uuids = dict(enumerate(gpu.uuid for gpu in self._listed))
        names = [uuids.get(number) or str(number) for number in chosen]
        has_devices = len(own) == len(chosen)
        # CUDA has no numbers for MIG instances, and numbers the cards otherwise where it sees one.
        needs_uuids = any(gpu.profile for gpu in self._found) and all(gpu.uuid for gpu in own)
        cuda_names = names
        if not (needs_uuids and has_devices):
            numbers = self._cuda_numbers(own, denies_devices) if has_devices else None
            cuda_names = list(map(str, numbers or chosen))
        claim: Message = {
            "gpu_numbers": chosen,
            "gpus": ",".join(names),
            "denied": [path for path in every_file if path not in allowed],
            "cuda_devices": ",".join(cuda_names),
            "gpu_numa_nodes": list(map(self.numa_node, chosen)),
        }
        if denies_devices and has_devices:
            claim["gpu_files"] = files  # For confining steps.
        if len(chosen) < self._request["ngpus"]:
            claim["fault"] = "its GPUs are held by processes that have not ended"
        return claim

    def _files(self, gpu: Gpu) -> list[str]:
        """Return the device files that a GPU needs. A whole card has those of its instances."""
        parts = [part for part in self._found if part.card == gpu.device]
        paths = (path for each in (gpu, *parts) for path in (*each.parents, each.device))
        return list(dict.fromkeys(paths))

    def _cuda_numbers(self, own: list[Gpu], denies_devices: bool) -> list[int] | None:
        """CUDA numbers the cards that a process can open from 0, in PCI bus order."""
        cards = list(dict.fromkeys(gpu.card for gpu in self._found))
        wanted = [gpu.device for gpu in own]
        views: list[Collection[str]] = [wanted]
        if not denies_devices:
            # A container may have only some of the driver's cards. On other nodes, the cards'
            # device files may not exist yet.
            views = [[card for card in cards if os.access(card, os.R_OK)], cards]
        for view in views:
            visible = [card for card in cards if card in view]
            if set(wanted) <= set(visible):
                return list(map(visible.index, wanted))
        return list(range(len(own))) if denies_devices else None
