"""The files of a step's input and output, whose names may differ from task to task."""

from __future__ import annotations

import os

# The server writes srun's %s, %t, %n and %N between two NULs, as the letter and a width. They stand
# for the step's number, the task's rank, the node's id and the node's name.
_MARK = "\0"


def expand(path: str, number: int, rank: int = 0, place: int = 0, node: str = "") -> str:
    values = {"s": number, "t": rank, "n": place, "N": node}
    pieces = path.split(_MARK)
    pieces[1::2] = [str(values[field[0]]).zfill(int(field[1:] or 0)) for field in pieces[1::2]]
    return "".join(pieces)


def letters(path: str) -> set[str]:
    """Return the letters of the fields by which a path differs between a step's tasks."""
    return {field[0] for field in path.split(_MARK)[1::2]} - {"s"}


class OutputFiles:
    """Opens each output file once, so that two streams that share it do not truncate it twice."""

    def __init__(self, appends: bool) -> None:
        self._flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if appends else os.O_TRUNC)
        self._descriptors: dict[str, int] = {}

    def open(self, path: str) -> int:
        path = os.path.abspath(path)
        if path not in self._descriptors:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._descriptors[path] = os.open(path, self._flags, 0o666)
        return self._descriptors[path]
