"""Work that is written as a generator, so that the loop can do it a step at a time."""

from collections.abc import Generator
from typing import TypeVar

_Result = TypeVar("_Result")


def run_all(steps: Generator[None, None, _Result]) -> _Result:
    """Do all the steps at once, and return their result."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: _Result = end.value
    return result
