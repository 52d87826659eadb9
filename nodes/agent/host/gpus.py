"""Discovering the node's NVIDIA cards and MIG instances from the driver's files under /proc."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from . import mig

MAJOR = 195  # The kernel's fixed major device number for NVIDIA cards.
UNKNOWN_NUMA_NODE = -1
_BRANDS = ("nvidia", "tesla", "geforce", "quadro", "grid")
_SERIES = ("rtx", "gtx", "gt", "titan", "pro")
_VARIANTS = ("ti", "super", "ada")


class Gpu(NamedTuple):
    """A card, or a MIG instance of one. `device` is the path of the device file that is its own."""

    device: str
    uuid: str  # Empty until the driver has read it from the card.
    model: str
    numa_node: int = UNKNOWN_NUMA_NODE
    profile: str = ""  # Only an instance has one.
    parents: tuple[str, ...] = ()  # An instance also needs the files of its card and GPU instance.

    @property
    def card(self) -> str:
        """The device file of the whole card."""
        return self.parents[0] if self.parents else self.device

    @property
    def type(self) -> str:
        return self.profile or short_type(self.model)


def short_type(model: str) -> str:
    """Return the name by which jobs ask for a model: `NVIDIA A100-SXM4-80GB` is `a100`."""
    words = [word for word in re.findall(r"[a-z0-9]+", model.lower()) if word not in _BRANDS]
    series = []
    while len(words) > 1 and words[0] in _SERIES:
        series.append(words.pop(0))
    if not words:
        return "unknown"
    if re.fullmatch(r"[a-z]\d+", words[0]):  # It needs no series to be understood, as with A6000.
        series = []
    return "".join([*series, words[0], *(word for word in words[1:] if word in _VARIANTS)])


def discover(root: str = "/") -> list[Gpu]:
    """Return the cards in PCI bus order, like nvidia-smi, with MIG instances in place of theirs.

    Device numbers may be in another order.
    """
    directory = os.path.join(root, "proc/driver/nvidia/gpus")
    try:
        addresses = os.listdir(directory)
    except OSError:
        return []
    instances = mig.instances(root)
    found = []
    for address in sorted(addresses, key=lambda name: (len(name), name.lower())):
        fields = _read_fields(f"{directory}/{address}/information")
        minor = fields.get("Device Minor", "")
        uuid = fields.get("GPU UUID", "")
        if minor.isdigit() and fields.get("GPU Excluded") != "Yes":
            card = Gpu(
                os.path.join(root, f"dev/nvidia{minor}"),
                "" if "?" in uuid else uuid,
                fields.get("Model", "Unknown"),
                _numa_node(root, address),
            )
            own = [instance for instance in instances if instance.card == int(minor)]
            parts = [_part_of(card, each, mig.names(instances).get(each), root) for each in own]
            found += list(filter(None, parts)) if own else [card]
    return found


def _part_of(card: Gpu, instance: mig.Instance, name: mig.Name | None, root: str) -> Gpu | None:
    paths = mig.access_paths(instance, root)
    minors = [_read_fields(path).get("DeviceFileMinor", "") for path in paths]
    if not all(map(str.isdigit, minors)):
        return None
    outer, inner = (os.path.join(root, f"dev/nvidia-caps/nvidia-cap{minor}") for minor in minors)
    # CUDA also knows an instance by its card and its two numbers.
    by_numbers = f"MIG-{card.uuid}/{instance.gpu_instance}/{instance.compute_instance}"
    profile, uuid = name or ("mig", by_numbers)
    return card._replace(device=inner, uuid=uuid, profile=profile, parents=(card.device, outer))


def _numa_node(root: str, address: str) -> int:
    try:
        with open(os.path.join(root, f"sys/bus/pci/devices/{address.lower()}/numa_node")) as file:
            return int(file.read())
    except (OSError, ValueError):
        return UNKNOWN_NUMA_NODE


def device_numbers(path: str) -> tuple[int, int] | None:
    """Return the major and minor numbers of a GPU's device file, judged by its name alone."""
    match = re.fullmatch(r"(.*/)dev/nvidia(-caps/nvidia-cap)?(\d+)", path, re.A)
    if not match:
        return None
    if not match[2]:
        return MAJOR, int(match[3])
    with open(f"{match[1]}proc/devices") as lines:
        majors = [words[0] for words in map(str.split, lines) if words[1:] == ["nvidia-caps"]]
    return (int(majors[0]), int(match[3])) if majors else None


def _read_fields(path: str) -> dict[str, str]:
    try:
        with open(path, errors="replace") as lines:
            pairs = [line.partition(":") for line in lines]
    except OSError:
        return {}
    return {name.strip(): value.strip() for name, _, value in pairs}
