"""Collects the output of the tasks on one node, in whole lines, for srun, files and sattach."""

from __future__ import annotations

import os
import select

from ..server_connection import write
from ..session import Channel
from . import paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ..session import Note, Session, Watch
    from .task import Task

MAX_LINE_BYTES = 1 << 20  # A longer line is passed on in pieces.
# A progress bar ends no line, so after this much it is passed on up to a carriage return.
_PROGRESS_BYTES = 1024


def labelled(data: bytes, label: bytes, is_within_line: bool) -> bytes:
    """Put a label before each line that begins in the data."""
    lines = data[:-1].replace(b"\n", b"\n" + label) + data[-1:]
    return lines if is_within_line else label + lines


def label_of(rank: int, task_count: int) -> bytes:
    return b"%*d: " % (len(str(task_count - 1)), rank)


class _Stream:
    """One task's stdout or stderr, as it is read. `file` is -1 if it goes to srun."""

    def __init__(self, rank: int, number: int, pipe: int, file: int, is_shown: bool) -> None:
        self.rank = rank
        self.number = number
        self.pipe = pipe
        self.file = file
        self.is_shown = is_shown  # Otherwise only sattach sees it.
        self.pending = bytearray()
        self.is_within_line = False


class TaskOutput:
    """Channels 1 and 2 of a step host. `on_data` also gets each rank's unlabelled lines."""

    def __init__(
        self, session: Session, request: Note, on_data: Callable[[int, int, bytes], None]
    ) -> None:
        self.problem = ""
        self._session = session
        self._settings = settings = request["settings"]
        self._task_count = request["task_count"]
        self._on_data = on_data
        self._is_buffered = not (settings["is_unbuffered"] or settings["has_terminal"])
        self._is_labelled = settings["is_labelled"] and not settings["has_terminal"]
        self._files = paths.OutputFiles(settings["appends"])
        self._streams: list[_Stream] = []
        session.channels.update({1: Channel(), 2: Channel()})

    @property
    def is_drained(self) -> bool:
        return not self._streams

    def add_terminal(self, terminal: int) -> None:
        self._streams.append(_Stream(0, 1, os.dup(terminal), -1, is_shown=True))

    def add_task(self, task: Task) -> list[int]:
        """Return new descriptors for a task's stdout and stderr. Raises OSError."""
        descriptors = []
        for number, target in ((1, self._settings["stdout"]), (2, self._settings["stderr"])):
            letters = paths.letters(target["path"])
            file = self._files.open(task.path(target["path"])) if letters else -1
            if "t" in letters and not self._is_labelled:  # The file is the task's alone.
                descriptors.append(os.dup(file))
                continue
            reader, writer = os.pipe()
            os.set_blocking(reader, False)
            is_shown = target["rank"] in (None, task.rank) and not self._settings["has_terminal"]
            self._streams.append(_Stream(task.rank, number, reader, file, is_shown))
            descriptors.append(writer)
        return descriptors

    def watches(self) -> Iterator[Watch]:
        for stream in list(self._streams):
            if self._is_for_srun(stream) and not self._session.channels[stream.number].is_wanted:
                self._close(stream)  # The task then gets SIGPIPE.
            elif self._may_read(stream):
                yield stream.pipe, select.POLLIN, lambda _, s=stream: self._read(s)  # type: ignore[misc]

    def drain(self) -> None:
        """Read what is left once the tasks have ended, as far as srun has room for it."""
        for stream in list(self._streams):
            while stream.pipe >= 0 and self._may_read(stream):
                self._read(stream, is_last=True)

    def _is_for_srun(self, stream: _Stream) -> bool:
        return stream.is_shown and stream.file < 0

    def _may_read(self, stream: _Stream) -> bool:
        return not self._is_for_srun(stream) or self._session.channels[stream.number].credit > 0

    def _read(self, stream: _Stream, *, is_last: bool = False) -> None:
        try:
            data = os.read(stream.pipe, 1 << 16)
        except BlockingIOError:
            if not is_last:
                return
            data = b""
        except OSError:  # A terminal gives EIO once its last process has closed it.
            data = b""
        pending = stream.pending
        searched = len(pending)
        pending += data
        count = len(pending)
        if not data and self._is_labelled and (pending or stream.is_within_line):
            pending += b"\n"
            count += 1
        elif data and self._is_buffered and count < MAX_LINE_BYTES:
            count = pending.rfind(b"\n", searched) + 1
            if not count and len(pending) >= _PROGRESS_BYTES:
                count = pending.rfind(b"\r", 0, -1) + 1
        if count:
            self._deliver(stream, bytes(pending[:count]))
            del pending[:count]
        if not data:
            self._close(stream)

    def _deliver(self, stream: _Stream, data: bytes) -> None:
        self._on_data(stream.rank, stream.number, data)
        is_within_line, stream.is_within_line = stream.is_within_line, not data.endswith(b"\n")
        if self._is_labelled:
            data = labelled(data, label_of(stream.rank, self._task_count), is_within_line)
        if self._is_for_srun(stream):
            self._session.send(stream.number, data)
        elif stream.is_shown:
            try:
                write(stream.file, data)
            except OSError as error:
                self.problem = f"cannot write the output of task {stream.rank}: {error.strerror}"

    def _close(self, stream: _Stream) -> None:
        self._streams.remove(stream)
        os.close(stream.pipe)
        stream.pipe = -1
