"""Sorts the lines of a listing in bounded memory, with an external merge sort."""

import heapq
import marshal
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import IO, Any, Self

MEMORY_BYTES = 4_000_000  # More than this is written to a temporary file.
_BLOCK_BYTES = 50_000  # The merge holds one block of each run.
_OVERHEAD_BYTES = 250  # What a line's key and Python's objects take, roughly.

KeyedLine = tuple[Any, str]  # The key is made of numbers, strings, bytes and tuples.
_key = itemgetter(0)


class SortedLines:
    """Collects lines with their keys, and yields the lines in order. Equal keys keep their order.

    It is a context manager, which removes the temporary file.
    """

    def __init__(self) -> None:
        self._unsorted: list[KeyedLine] = []
        self._unsorted_bytes = 0
        self._file: IO[bytes] | None = None
        self._runs: list[list[tuple[int, int]]] = []  # The offset and length of each run's blocks.
        self._last_key: Any = None  # Of the last run.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    def __bool__(self) -> bool:
        return bool(self._unsorted or self._runs)

    def __iter__(self) -> Iterator[str]:
        self._unsorted.sort(key=_key)
        runs = [*map(self._read_run, self._runs), self._unsorted]
        return map(itemgetter(1), heapq.merge(*runs, key=_key))

    def add(self, keys: Iterable[Any], lines: list[str]) -> None:
        self._unsorted += zip(keys, lines, strict=True)
        self._unsorted_bytes += sum(map(len, lines)) + _OVERHEAD_BYTES * len(lines)
        if self._unsorted_bytes > MEMORY_BYTES:
            self._write_run()

    def _write_run(self) -> None:
        """Move the lines from memory to the file. If they continue the last run, they join it."""
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115  (`__exit__` closes it.)
        lines = sorted(self._unsorted, key=_key)
        if not self._runs or _key(lines[0]) < self._last_key:
            self._runs.append([])
        self._last_key = _key(lines[-1])
        count = max(len(lines) * _BLOCK_BYTES // self._unsorted_bytes, 1)
        for start in range(0, len(lines), count):
            block = zlib.compress(marshal.dumps(lines[start : start + count]), 1)
            self._runs[-1].append((self._file.tell(), len(block)))
            self._file.write(block)
        self._unsorted = []
        self._unsorted_bytes = 0

    def _read_run(self, blocks: list[tuple[int, int]]) -> Iterator[KeyedLine]:
        assert self._file
        for offset, length in blocks:
            self._file.seek(offset)
            yield from marshal.loads(zlib.decompress(self._file.read(length)))
