"""srun's output channels, which all write to the same two streams without tearing a line."""

from __future__ import annotations

import os

from ..session import Channel


class _SharedChannel(Channel):
    """A channel whose host sends whole lines. `writers` has the one that is in the midst of one."""

    def __init__(self, sink: int, writers: set[Channel]) -> None:
        super().__init__(sink=sink)
        self._writers = writers

    def writable_count(self, max_bytes: int) -> int:
        if self._writers and self not in self._writers:
            return 0
        # A write that ends with a line is not torn by another srun's, either.
        return self.unwritten.rfind(b"\n", 0, max_bytes) + 1 or super().writable_count(max_bytes)

    def on_written(self, count: int) -> None:
        is_within_line = self.unwritten[count - 1 : count] != b"\n" and count < len(self.unwritten)
        (self._writers.add if is_within_line else self._writers.discard)(self)
        super().on_written(count)

    def close_sink(self) -> None:
        self._writers.discard(self)


def share_output(channels_of_hosts: list[dict[int, Channel]]) -> None:
    """Replace each host's channels 1 and 2. Those that lead to the same file take turns."""
    writers_by_file: dict[tuple[int, int], set[Channel]] = {}
    for channels in channels_of_hosts:
        for number in (1, 2):
            sink = channels[number].sink or number
            status = os.fstat(sink)
            writers = writers_by_file.setdefault((status.st_dev, status.st_ino), set())
            channels[number] = _SharedChannel(sink, writers)
