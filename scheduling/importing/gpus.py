"""Counting a past run's GPUs, under the many resource names that sites use for them."""

import re
from collections.abc import Iterable

_GPU_COUNT_NAME = re.compile(r"(n|num_?)?gpus?|gpu_?(count|cards?)|n?accelerators|cuda|nvidia_gpu")
_GPU_LIKE_NAME = re.compile(r"gpu|cuda|nvidia|accelerator|gres/(mps|shard)|\b[avhpk]\d{2,3}s?\b")
# Such resources describe GPUs or their use, and do not count them.
_DESCRIPTIVE_NAME = re.compile(
    r"mem|util|type|model|arch|mode|cap|clock|power|energy|driver|version"
)
# Univa's resource maps add the devices, as in 2(0 1).
_NUMBER = re.compile(r"([0-9]{1,9})(?:\.0*)?(?:\(.*)?")
Pairs = Iterable[tuple[str, str]]  # The names and values of resources.


def count(resources: Pairs) -> int:
    """Return the number of GPUs among the resources.

    The values under one name add up. Two different names are taken to count the same GPUs.
    """
    totals: dict[str, int] = {}
    for name, value in resources:
        name = name.lower()
        if not _GPU_COUNT_NAME.fullmatch(name):
            continue
        if number := _NUMBER.fullmatch(value):
            totals[name] = totals.get(name, 0) + int(number[1])
        elif value.lower() == "true":
            totals[name] = totals.get(name, 0) + 1
    return max(totals.values(), default=0)


def uncounted_warnings(resources: Pairs, counted: int) -> list[str]:
    """Return a warning for each resource that may stand for GPUs beyond the `counted` ones."""
    names = set()
    for name, value in resources:
        name = name.lower()
        number = _NUMBER.fullmatch(value)
        is_nothing = int(number[1]) == 0 if number else value.lower() in ("false", "none")
        if is_nothing or not _GPU_LIKE_NAME.search(name):
            continue
        may_be_more = number and not (
            _GPU_COUNT_NAME.fullmatch(name) or _DESCRIPTIVE_NAME.search(name)
        )
        if not counted or (number and may_be_more and int(number[1]) > counted):
            names.add(name[:40])
    return [f"Runs with {name}, which is not counted as GPUs" for name in sorted(names)]
