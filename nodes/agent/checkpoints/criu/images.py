"""Reading and editing CRIU's image files, and checking that root may safely restore them.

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
# A field's tag is its number shifted left by 3, plus one of these wire types.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}  # The other wire types, and their sizes in bytes.
_KNOWN_IMAGES = re.compile(
    r"(cgroup|core|cpuinfo|fdinfo|filelocks|files|fs|ids|inventory|memfd|mm|pagemap|pagemap-shmem"
    r"|pages|pipes-data|pstree|seccomp|sk-queues|timens)(-[0-9]+)?\.img"
)
# The kinds of open file.
_REGULAR = 1
_UNIX_SOCKET = 5
# Pipes, eventfd, epoll, signalfd, timerfd and memfd, which have no name outside the job.
_NAMELESS = {2, 6, 7, 9, 17, 18}
_UNSUPPORTED = {3: "a named pipe", 4: "a network socket", 8: "an inotify watch", 11: "a terminal"}
_MAPS_A_FILE = 1 << 6 | 1 << 7
_STOPPED = 3  # The state of a task.

# Field numbers, each named for its message and its field.
_PSTREE_PID = 1
_PSTREE_THREADS = 5
_CORE_TASK = 3
_CORE_THREAD = 5
_TASK_STATE = 1
_TASK_CGROUP_SET = 9
_THREAD_NICE = 3
_THREAD_CREDS = 10
_CREDS_UIDS = (1, 3, 5, 7)  # Real, effective, saved and file system.
_CREDS_GIDS = (2, 4, 6, 8)
_CREDS_PERMITTED_CAPABILITIES = 10
_CREDS_GROUPS = 14
_MM_AREAS = 14
_MM_DUMPABLE = 15
_AREA_FILE_ID = 4
_AREA_STATUS = 7
_AREA_OPEN_FLAGS = 10
_FILE_KIND = 1
_FILE_REGULAR = 3
_FILE_UNIX_SOCKET = 16
_UNIX_SOCKET_NAME = 11
_REGULAR_ID = 1
_REGULAR_FLAGS = 2
_REGULAR_POSITION = 3
_REGULAR_PATH = 6
_REGULAR_SIZE = 8
_REGULAR_MODE = 10
_REGULAR_BUILD_ID = 11


class Record:
    """One Protocol Buffers message, decoded without a schema. A value is a number or bytes."""

    def __init__(self, data: bytes) -> None:
        self.fields: list[tuple[int, Any]] = []  # Pairs of a tag and a value.
        offset = 0
        while offset < len(data):
            tag, offset = _decode_varint(data, offset)
            width = _FIXED_WIDTHS.get(tag & 7)
            if width is None:
                width, offset = _decode_varint(data, offset)
            if tag & 7 == _VARINT:
                self.fields.append((tag, width))
            else:
                self.fields.append((tag, data[offset : offset + width]))
                offset += width

    def all(self, number: int) -> list[Any]:
        """Return every value of a repeated field."""
        return [value for tag, value in self.fields if tag >> 3 == number]

    def one(self, number: int, default: Any = None) -> Any:
        return (self.all(number) or [default])[-1]

    def part(self, number: int) -> Record:
        """Return a field that is itself a message. It is empty if the field is absent."""
        return Record(self.one(number, b""))

    def put(self, number: int, *values: int | bytes) -> Record:
        """Replace a field's values, and return this record."""
        self.fields = [field for field in self.fields if field[0] >> 3 != number]
        for value in values:
            wire_type = _LENGTH_DELIMITED if isinstance(value, bytes) else _VARINT
            self.fields.append((number << 3 | wire_type, value))
        return self

    def __bytes__(self) -> bytes:
        pieces = []
        for tag, value in self.fields:
            pieces.append(_encode_varint(tag))
            if tag & 7 not in _FIXED_WIDTHS:
                pieces.append(_encode_varint(value if tag & 7 == _VARINT else len(value)))
            if tag & 7 != _VARINT:
                pieces.append(value)
        return b"".join(pieces)


def _decode_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Decode the varint at an offset. Returns its value and the offset after it."""
    value = shift = 0
    while True:
        value |= (data[offset] & 0x7F) << shift
        offset += 1
        shift += 7
        if data[offset - 1] < 0x80:
            return value, offset


def _encode_varint(value: int) -> bytes:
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
    size: int | None  # None if the file is only appended to.
    is_mapped: bool
    build_id: bytes


class Images:
    """The image files of one dump, in a directory that only root can use."""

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
        """Return the ids of all processes and threads, as the job sees them."""
        pids = []
        for process in self.read("pstree.img"):
            pids += [process.one(_PSTREE_PID), *process.all(_PSTREE_THREADS)]
        return pids

    def has_stopped_process(self) -> bool:
        return any(core.part(_CORE_TASK).one(_TASK_STATE) == _STOPPED for _, core in self._cores())

    def _cores(self) -> Iterator[tuple[str, Record]]:
        return ((name, next(self.read(name))) for name in self.names("core-"))

    def check_safety(self, account: Account) -> None:
        """Raise RefusedError unless root can safely restore these images for the account."""
        self._check_credentials(account)
        for entry in self.read("files.img"):
            kind = entry.one(_FILE_KIND)
            if kind == _UNIX_SOCKET:
                if entry.part(_FILE_UNIX_SOCKET).one(_UNIX_SOCKET_NAME):
                    raise RefusedError("the job has a named Unix socket open")
            elif kind == _REGULAR:
                path = entry.part(_FILE_REGULAR).one(_REGULAR_PATH)
                if re.match(rb"/proc/[0-9]", path):
                    raise RefusedError(f"the job has {os.fsdecode(path)} open")
            elif kind not in _NAMELESS:
                raise RefusedError(f"the job has {_UNSUPPORTED.get(kind, 'a special file')} open")
        for name in self.names():
            # Root would have to create the file again, at a path that the user chose.
            if name.startswith(("remap-fpath", "ghost-file")):
                raise RefusedError("the job has a deleted file open")
            if not _KNOWN_IMAGES.fullmatch(name):
                raise RefusedError(f"the job has a namespace or the like of its own ({name})")

    def _check_credentials(self, account: Account) -> None:
        """Refuse privileged processes, because the user can read their memory in the images."""
        for _, core in self._cores():
            creds = core.part(_CORE_THREAD).part(_THREAD_CREDS)
            if not creds.fields:  # A zombie.
                continue
            uids = {creds.one(field) for field in _CREDS_UIDS}
            gids = {creds.one(field) for field in _CREDS_GIDS}
            has_capabilities = account.uid != 0 and any(creds.all(_CREDS_PERMITTED_CAPABILITIES))
            if uids != {account.uid} or gids - {account.gid, *account.groups} or has_capabilities:
                raise RefusedError(f"a process of the job has rights that {account.name} has not")
        if any(next(self.read(name)).one(_MM_DUMPABLE) != 1 for name in self.names("mm-")):
            raise RefusedError("a process of the job does not let its memory be read")

    def open_files(self) -> list[OpenFile]:
        """Return the job's regular files and directories, with the flags to reopen them with.

        One entry may serve a descriptor and several mappings, so it gets the access of them all.
        """
        mapped = self._mapped_access_modes()
        files = []
        for entry in self.read("files.img"):
            if entry.one(_FILE_KIND) != _REGULAR:
                continue
            file = entry.part(_FILE_REGULAR)
            file_id = file.one(_REGULAR_ID)
            flags = file.one(_REGULAR_FLAGS)
            if mapped.get(file_id, set()) - {flags & os.O_ACCMODE}:
                flags = flags & ~os.O_ACCMODE | os.O_RDWR
            build_id = b"".join(struct.pack("=I", word) for word in file.all(_REGULAR_BUILD_ID))
            open_file = OpenFile(
                id=file_id,
                path=os.fsdecode(file.one(_REGULAR_PATH)),
                flags=flags,
                position=file.one(_REGULAR_POSITION),
                mode=file.one(_REGULAR_MODE),
                size=file.one(_REGULAR_SIZE),
                is_mapped=file_id in mapped,
                build_id=build_id,
            )
            files.append(open_file)
        return files

    def _mapped_access_modes(self) -> dict[int, set[int]]:
        """Return the access modes with which each file is mapped, by the file's id."""
        modes: dict[int, set[int]] = {}
        for name in self.names("mm-"):
            for area in map(Record, next(self.read(name)).all(_MM_AREAS)):
                if area.one(_AREA_STATUS) & _MAPS_A_FILE:
                    mode = area.one(_AREA_OPEN_FLAGS, 0) & os.O_ACCMODE
                    modes.setdefault(area.one(_AREA_FILE_ID), set()).add(mode)
        return modes

    def replace_paths(self) -> None:
        """Replace each path by `inherited_name(id)`, so that CRIU opens no path of the user's."""
        entries = list(self.read("files.img"))
        for entry in entries:
            if entry.one(_FILE_KIND) == _REGULAR:
                file = entry.part(_FILE_REGULAR)
                file.put(_REGULAR_PATH, f"/{inherited_name(file.one(_REGULAR_ID))}".encode())
                entry.put(_FILE_REGULAR, bytes(file))
        self.write("files.img", entries)

    def update_threads(self, groups: list[int], nice: int | None) -> None:
        """Give every thread the user's current groups, no cgroup, and `nice` unless it is None."""
        for name, core in self._cores():
            thread = core.part(_CORE_THREAD)
            if not thread.fields:
                continue
            creds = thread.part(_THREAD_CREDS).put(_CREDS_GROUPS, *groups)
            thread.put(_THREAD_CREDS, bytes(creds))
            if nice is not None:
                thread.put(_THREAD_NICE, nice)
            task = core.part(_CORE_TASK)
            if task.all(_TASK_CGROUP_SET):
                core.put(_CORE_TASK, bytes(task.put(_TASK_CGROUP_SET, 0)))
            self.write(name, [core.put(_CORE_THREAD, bytes(thread))])


def inherited_name(file_id: int) -> str:
    """Return the name under which CRIU inherits an open file.

    Nothing can be created under /proc, so this is never a real path.
    """
    return f"proc/fairway/{file_id}"
