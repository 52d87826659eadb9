"""CRIU's image files: what they say of a job, and whether root may safely restore that.

An image is a magic number and a series of Protocol Buffers messages, each after its length. The
field numbers here are those of CRIU's images/*.proto. Whatever is not known to be safe is refused.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...util.accounts import Account
from .tools import RefusedError

_MAGIC_BYTES = 8
_VARINT, _FIXED_WIDTHS = 0, {1: 8, 5: 4}
_KNOWN_IMAGES = re.compile(
    r"(cgroup|core|cpuinfo|fdinfo|filelocks|files|fs|ids|inventory|memfd|mm|pagemap|pagemap-shmem"
    r"|pages|pipes-data|pstree|seccomp|sk-queues|timens)(-[0-9]+)?\.img"
)
_REGULAR, _UNIX_SOCKET = 1, 5
# Pipes, eventfd, epoll, signalfd, timerfd and memfd, which have no name outside the job.
_NAMELESS = {2, 6, 7, 9, 17, 18}
_UNSAVED = {3: "a named pipe", 4: "a network socket", 8: "an inotify watch", 11: "a terminal"}
_MAPS_A_FILE = 1 << 6 | 1 << 7
_STOPPED = 3


class Record:
    """One message. A value is a number or bytes."""

    def __init__(self, data: bytes) -> None:
        self.fields: list[tuple[int, Any]] = []  # Each with its tag.
        at = 0
        while at < len(data):
            tag, at = _read_number(data, at)
            width = _FIXED_WIDTHS.get(tag & 7)
            if width is None:
                width, at = _read_number(data, at)
            if tag & 7 == _VARINT:
                self.fields.append((tag, width))
            else:
                self.fields.append((tag, data[at : at + width]))
                at += width

    def all(self, number: int) -> list[Any]:
        return [value for tag, value in self.fields if tag >> 3 == number]

    def one(self, number: int, default: Any = None) -> Any:
        return (self.all(number) or [default])[-1]

    def part(self, number: int) -> Record:
        return Record(self.one(number, b""))

    def put(self, number: int, *values: int | bytes) -> Record:
        self.fields = [field for field in self.fields if field[0] >> 3 != number]
        self.fields += [(number << 3 | 2 * isinstance(value, bytes), value) for value in values]
        return self

    def __bytes__(self) -> bytes:
        pieces = []
        for tag, value in self.fields:
            pieces.append(_number(tag))
            if tag & 7 not in _FIXED_WIDTHS:
                pieces.append(_number(value if tag & 7 == _VARINT else len(value)))
            if tag & 7 != _VARINT:
                pieces.append(value)
        return b"".join(pieces)


def _read_number(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value, at


def _number(value: int) -> bytes:
    value &= (1 << 64) - 1
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])


class OpenFile(NamedTuple):
    """A file or directory that the job has open, mapped, or as its working directory."""

    id: int
    path: str
    flags: int
    position: int
    mode: int
    size: int | None  # None if it is only appended to.
    is_mapped: bool
    build_id: bytes


class Images:
    def __init__(self, directory: str) -> None:
        self.directory = directory

    def names(self, prefix: str = "") -> list[str]:
        return sorted(name for name in os.listdir(self.directory) if name.startswith(prefix))

    def read(self, name: str) -> Iterator[Record]:
        with open(f"{self.directory}/{name}", "rb") as file:
            file.seek(_MAGIC_BYTES)
            while length := file.read(4):
                yield Record(file.read(struct.unpack("=I", length)[0]))

    def write(self, name: str, records: list[Record]) -> None:
        with open(f"{self.directory}/{name}", "r+b") as file:
            file.seek(_MAGIC_BYTES)
            file.truncate()
            for data in map(bytes, records):
                file.write(struct.pack("=I", len(data)) + data)

    def pids(self) -> list[int]:
        """Of all processes and threads, as the job sees them. The first is the script's."""
        return [pid for each in self.read("pstree.img") for pid in (each.one(1), *each.all(5))]

    def has_stopped_process(self) -> bool:
        return any(core.part(3).one(1) == _STOPPED for _, core in self._cores())

    def _cores(self) -> Iterator[tuple[str, Record]]:
        return ((name, next(self.read(name))) for name in self.names("core-"))

    def vet(self, account: Account) -> None:
        self._vet_rights(account)
        for entry in self.read("files.img"):
            kind = entry.one(1)
            if kind == _UNIX_SOCKET:
                if entry.part(16).one(11):
                    raise RefusedError("the job has a named Unix socket open")
            elif kind == _REGULAR:
                if re.match(rb"/proc/[0-9]", path := entry.part(3).one(6)):
                    raise RefusedError(f"the job has {os.fsdecode(path)} open")
            elif kind not in _NAMELESS:
                raise RefusedError(f"the job has {_UNSAVED.get(kind, 'a special file')} open")
        for name in self.names():
            if name.startswith(("remap-fpath", "ghost-file")):  # Root would make it anew, by path.
                raise RefusedError("the job has a deleted file open")
            if not _KNOWN_IMAGES.fullmatch(name):
                raise RefusedError(f"the job has a namespace or the like of its own ({name})")

    def _vet_rights(self, account: Account) -> None:
        """The user can read the images, so they must hold nothing that the user could not."""
        for _, core in self._cores():
            if not (rights := core.part(5).part(10)).fields:  # A zombie.
                continue
            uids, gids = ({rights.one(n) for n in range(first, 9, 2)} for first in (1, 2))
            has_capabilities = account.uid and any(rights.all(10))
            if uids != {account.uid} or gids - {account.gid, *account.groups} or has_capabilities:
                raise RefusedError(f"a process of the job has rights that {account.name} has not")
        if any(next(self.read(name)).one(15) != 1 for name in self.names("mm-")):
            raise RefusedError("a process of the job does not let its memory be read")

    def open_files(self) -> list[OpenFile]:
        """One entry may serve a descriptor and mappings too, so it has the access of them all."""
        mapped: dict[int, set[int]] = {}
        for name in self.names("mm-"):
            for area in map(Record, next(self.read(name)).all(14)):
                if area.one(7) & _MAPS_A_FILE:
                    mapped.setdefault(area.one(4), set()).add(area.one(10, 0) & os.O_ACCMODE)
        found = []
        for file in (each.part(3) for each in self.read("files.img") if each.one(1) == _REGULAR):
            number, flags = file.one(1), file.one(2)
            if mapped.get(number, set()) - {flags & os.O_ACCMODE}:
                flags = flags & ~os.O_ACCMODE | os.O_RDWR
            build_id = b"".join(struct.pack("=I", word) for word in file.all(11))
            facts = file.one(3), file.one(10), file.one(8), number in mapped, build_id
            found.append(OpenFile(number, os.fsdecode(file.one(6)), flags, *facts))
        return found

    def forget_paths(self) -> None:
        """Name each file `inherited_name(id)`, so that CRIU has no path of the user's to open."""
        entries = list(self.read("files.img"))
        for entry in entries:
            if entry.one(1) == _REGULAR:
                file = entry.part(3)
                entry.put(3, bytes(file.put(6, f"/{inherited_name(file.one(1))}".encode())))
        self.write("files.img", entries)

    def renew(self, groups: list[int], nice: int | None) -> None:
        """Give every thread the user's groups of today, no cgroup, and perhaps a nice value."""
        for name, core in self._cores():
            if (thread := core.part(5)).fields:
                thread.put(10, bytes(thread.part(10).put(14, *groups)))
                if nice is not None:
                    thread.put(3, nice)
                if (process := core.part(3)).all(9):
                    core.put(3, bytes(process.put(9, 0)))
                self.write(name, [core.put(5, bytes(thread))])


def inherited_name(file_id: int) -> str:
    """Nothing can be made under /proc, so this is never a real path."""
    return f"proc/fairway/{file_id}"
