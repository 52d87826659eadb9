"""Copying files between nodes over SFTP. At both ends the server runs as the user."""

import json
import posixpath
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from fnmatch import fnmatchcase

import paramiko

from nodes.agent.protocol import encode
from nodes.ssh import transport
from nodes.ssh.transport import NodeError, Stream, Target

MAX_LEVELS = 100
_REQUESTS_AHEAD = 64


class _Wire:
    """A stream, with as much of a channel's interface as Paramiko's client uses."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self.recv, self.close = stream, stream.recv, stream.close

    def send(self, data: bytes) -> int:
        self._stream.sendall(data)
        return len(data)

    def recv_ready(self) -> bool:
        return True

    def get_name(self) -> str:
        return "agent"


class Files:
    def __init__(self, client: paramiko.SFTPClient, home: str) -> None:
        self.client, self.home = client, home

    def resolve(self, path: str, start: str = "~") -> str:
        for_home = (self.home + p[1:] if (p + "/").startswith("~/") else p for p in (start, path))
        return posixpath.join(self.home, *for_home)

    def mode(self, path: str) -> int:
        """0 if nothing is there."""
        try:
            return self.client.stat(path).st_mode or 0
        except FileNotFoundError:
            return 0

    def is_directory(self, path: str) -> bool:
        return path.endswith("/") or stat.S_ISDIR(self.mode(path))

    def matches(self, pattern: str) -> list[str]:
        """A path, or all that the wildcards in its last part stand for."""
        directory, name = posixpath.split(pattern.rstrip("/"))
        if self.mode(pattern) or not set(name) & set("*?["):
            return [pattern.rstrip("/")]
        names = (n for n in self.client.listdir(directory) if n[0] != "." or name[0] == ".")
        return [f"{directory}/{n}" for n in sorted(names) if fnmatchcase(n, name)] or [pattern]

    def make_directory(self, path: str) -> None:
        if not self.mode(path):
            self.make_directory(posixpath.dirname(path))
            try:
                self.client.mkdir(path)
            except OSError:
                if not self.mode(path):  # Else another job has just made it.
                    raise


@contextmanager
def open_files(
    target: Target, account: str, umask: int, groups: list[str | int | None], *, allow_system: bool
) -> Iterator[Files]:
    """New files get the first of `groups` that the account is in on that host."""
    with closing(transport.connect(target)) as link, closing(link.run_agent("sftp")) as stream:
        request = {"account": account, "allow_system_account": allow_system, "umask": umask}
        stream.sendall(encode({**request, "groups": groups}))
        line = b""
        while not line.endswith(b"\n"):
            if not (data := stream.recv(4096)):
                raise NodeError(stream.complaint() or "no answer")
            line += data
        if "error" in (header := json.loads(line)):
            raise NodeError(header["error"])
        yield Files(paramiko.SFTPClient(_Wire(stream)), header["home"])  # type: ignore[arg-type]


def copy(source: Files, path: str, sink: Files, destination: str, level: int = 0) -> None:
    """A file, or a directory with all in it. A file appears whole, or not at all."""
    found = source.client.lstat(path) if level else source.client.stat(path)
    mode, draft = (
        found.st_mode or 0,
        f"{posixpath.dirname(destination)}/.fairway-{uuid.uuid4().hex}",
    )
    if stat.S_ISDIR(mode) and level < MAX_LEVELS:
        names = source.client.listdir(path)
        sink.make_directory(destination)
        for name in names:
            if "/" in name or name in (".", ".."):
                raise NodeError("a directory's listing is malformed")
            copy(source, f"{path}/{name}", sink, f"{destination}/{name}", level + 1)
        return
    if not level:
        sink.make_directory(posixpath.dirname(destination))
    try:
        if stat.S_ISLNK(mode):
            sink.client.symlink(source.client.readlink(path) or "", draft)
        else:
            pour(source, path, sink, draft, "wx", stat.S_IMODE(mode) & 0o777)
            sink.client.utime(draft, (found.st_atime or 0, found.st_mtime or 0))
        sink.client.posix_rename(draft, destination)
    except transport.FAILURES:
        with suppress(*transport.FAILURES):
            sink.client.remove(draft)
        raise


def pour(
    source: Files, path: str, sink: Files, destination: str, how: str, mode: int | None = None
) -> None:
    """Write one file into another, which is opened as `how` says."""
    found = source.client.stat(path)
    if not stat.S_ISREG(found.st_mode or 0):
        raise NodeError(f"{path} is not a plain file, or lies too deep")
    with source.client.open(path) as reading, sink.client.open(destination, how) as writing:
        if mode is not None:
            writing.chmod(mode)
        before = writing.tell()
        reading.prefetch(found.st_size, _REQUESTS_AHEAD)
        writing.set_pipelined()
        shutil.copyfileobj(reading, writing, 1 << 15)
        written = writing.tell() - before
    # An error in a write that was not waited for shows only in the size.
    result = sink.client.stat(destination)
    if stat.S_ISREG(result.st_mode or 0) and (result.st_size or 0) < before + written:
        raise NodeError("only part of it could be written; is the disk full?")
