"""Parsers for the options that lay a step's tasks out and bind them. They raise ValueError."""

import re
from collections.abc import Callable
from typing import NamedTuple

from scheduling.core import units

MAX_LIST_ITEMS = 10_000
_CPU_LEVELS = {
    **{"none": "none", "no": "none", "rank": "rank", "rank_ldom": "rank_ldom"},
    **{name: f"{stem}s" for stem in ("thread", "core", "socket", "ldom", "board")
       for name in (stem, f"{stem}s")},
}  # fmt: skip
_VERBOSITY = {"v": True, "verbose": True, "q": False, "quiet": False}


class Distribution(NamedTuple):
    """How tasks go to nodes, and then to the sockets of each."""

    nodes: str = "block"  # Or pack, cyclic, plane or arbitrary.
    sockets: str = "cyclic"  # Or block or fcyclic.
    plane_size: int = 0


class Binding(NamedTuple):
    """The value of --cpu-bind or --gpu-bind. An empty `kind` leaves the choice to srun."""

    kind: str = ""
    values: tuple[int, ...] = ()
    is_verbose: bool = False


def distribution(text: str) -> Distribution:
    """Parse `NODES[:SOCKETS[:CORES]][,Pack|NoPack]`. A core's threads are never shared out."""
    orders = r"\*|block|f?cyclic"
    pattern = rf"(\*|block|cyclic|arbitrary|plane=(\d+))?(?::({orders})(?::(?:{orders}))?)?"
    methods, _, packing = re.sub(r"^(?=(no)?pack$)", "*,", text.lower()).partition(",")
    if not (match := re.fullmatch(pattern, methods, re.A)) or packing not in ("", "pack", "nopack"):
        raise ValueError("expected block, cyclic, plane=N or arbitrary, as in block:cyclic")
    nodes = (match[1] or "*").partition("=")[0].replace("*", "block")
    sockets = (match[3] or "*").replace("*", "block" if nodes == "plane" else "cyclic")
    plane_size = units.parse_count(match[2]) if match[2] else 0
    is_packed = nodes == "block" and packing == "pack"
    return Distribution("pack" if is_packed else nodes, sockets, plane_size)


def _repeated(text: str, parse: Callable[[str], int]) -> tuple[int, ...]:
    """Parse a list such as `0*2,1`, in which an item may have a count."""
    values: list[int] = []
    for item in text.split(","):
        value, _, count = item.partition("*")
        if not re.fullmatch(r"(0x)?[0-9a-f]{1,1024}", value, re.A):
            raise ValueError("expected a list of numbers or masks, such as 0,2 or 0x3*2,0xc")
        values += [parse(value)] * units.parse_count(count or "1", 1, MAX_LIST_ITEMS)
        if len(values) > MAX_LIST_ITEMS:
            raise ValueError(f"a list may have {MAX_LIST_ITEMS:,} items at most")
    return tuple(values)


def _binding(text: str, lists: tuple[str, ...]) -> Binding:
    """Split off `verbose` or `quiet`, and parse the values of one of these kinds of list."""
    words = text.lower().split(",")
    is_verbose = any(_VERBOSITY.get(word) for word in words)
    rest = ",".join(word for word in words if word not in _VERBOSITY)
    kind, _, values = rest.replace("=", ":").partition(":")
    if kind not in lists:
        return Binding(rest, (), is_verbose)

    def parse(value: str) -> int:
        if kind.startswith("mask") or value.startswith("0x"):
            return int(value, 16)
        return units.parse_count(value, 0)

    return Binding(kind, _repeated(values, parse), is_verbose)


def cpu_binding(text: str) -> Binding:
    binding = _binding(text, ("map_cpu", "mask_cpu", "map_ldom", "mask_ldom"))
    if binding.values or not binding.kind:
        return binding
    if binding.kind not in _CPU_LEVELS:
        raise ValueError(
            "expected none, threads, cores, sockets, ldoms, rank, map_cpu: or mask_cpu:"
        )
    return binding._replace(kind=_CPU_LEVELS[binding.kind])


def gpu_binding(text: str) -> Binding:
    binding = _binding(text, ("map_gpu", "mask_gpu", "single", "per_task"))
    is_count = binding.kind in ("single", "per_task")
    if (is_count and 0 in binding.values) or not (
        binding.values or binding.kind in ("", "none", "closest")
    ):
        raise ValueError("expected closest, single:N, per_task:N, map_gpu:, mask_gpu: or none")
    return binding


def patience(text: str) -> int:
    """Parse --immediate into the seconds to wait. As in Slurm, its default of 1 means no wait."""
    seconds = units.parse_count(text or "1", 0)
    return seconds if seconds > 1 else 0
