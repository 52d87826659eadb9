"""The names under which sites count GPUs in their accounting."""

import re
from collections.abc import Iterable

_COUNT = re.compile(r"(n|num_?)?gpus?|gpu_?(count|cards?)|n?accelerators|cuda|nvidia_gpu")
_ALIKE = re.compile(r"gpu|cuda|nvidia|accelerator|gres/(mps|shard)|\b[avhpk]\d{2,3}s?\b")
# These describe GPUs, or their use, and are no number of them.
_DESCRIBES = re.compile(r"mem|util|type|model|arch|mode|cap|clock|power|energy|driver|version")
# Univa's resource maps add the devices, as in 2(0 1).
_NUMBER = re.compile(r"([0-9]{1,9})(?:\.0*)?(?:\(.*)?")
Pairs = Iterable[tuple[str, str]]  # The names and values of resources.


def count(resources: Pairs) -> int:
    """One name's values add up. Two names are two spellings of the same GPUs."""
    totals: dict[str, int] = {}
    for name, value in resources:
        if _COUNT.fullmatch(name := name.lower()):
            number = _NUMBER.fullmatch(value)
            found = int(number[1]) if number else int(value.lower() == "true")
            totals[name] = totals.get(name, 0) + found
    return max(totals.values(), default=0)


def doubts(resources: Pairs, counted: int) -> list[str]:
    """A note for each resource that may stand for GPUs which are not in the `counted` ones."""
    names = set()
    for name, value in resources:
        name, number = name.lower(), _NUMBER.fullmatch(value)
        is_nothing = int(number[1]) == 0 if number else value.lower() in ("false", "none")
        if is_nothing or not _ALIKE.search(name):
            continue
        may_be_more = number and not (_COUNT.fullmatch(name) or _DESCRIBES.search(name))
        if not counted or (number and may_be_more and int(number[1]) > counted):
            names.add(name[:40])
    return [f"Runs with {name}, which is not counted as GPUs" for name in sorted(names)]
