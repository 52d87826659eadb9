"""Copying files between nodes over SFTP, for staging. At both ends the server runs as the user."""

import json
import posixpath
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from fnmatch import fnmatchcase

import paramiko

from nodes.agent.protocol import encode
from nodes.ssh import transport
from nodes.ssh.transport import NodeError, Stream, Target

MAX_LEVELS = 100
_REQUESTS_AHEAD = 64


class _ChannelAdapter:
    """Adapts a stream to as much of a channel's interface as Paramiko's SFTP client uses."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.recv = stream.recv
        self.close = stream.close

    def send(self, data: bytes) -> int:
        self._stream.sendall(data)
        return len(data)

    def recv_ready(self) -> bool:
        return True

    def get_name(self) -> str:
        return "agent"


class RemoteFiles:
    """One user's files on one node. A copy from here calls `check` often, and ends if it raises."""

    def __init__(self, client: paramiko.SFTPClient, home: str, check: Callable[[], None]) -> None:
        self.check = check
        self.client = client
        self.home = home

    def resolve(self, path: str, start: str = "~") -> str:
        """Return the absolute form of a path that is relative to `start`. Both may use `~`."""
        return posixpath.join(self.home, self._expand_home(start), self._expand_home(path))

    def _expand_home(self, path: str) -> str:
        return self.home + path[1:] if path == "~" or path.startswith("~/") else path

    def mode(self, path: str) -> int:
        """Return a path's `st_mode`, or 0 if the path does not exist."""
        try:
            return self.client.stat(path).st_mode or 0
        except FileNotFoundError:
            return 0

    def is_directory(self, path: str) -> bool:
        return path.endswith("/") or stat.S_ISDIR(self.mode(path))

    def glob(self, pattern: str) -> list[str]:
        """Expand the wildcards in the last part of a path.

        With no match, return the path itself.
        """
        directory, name = posixpath.split(pattern.rstrip("/"))
        if self.mode(pattern) or not set(name) & set("*?["):
            return [pattern.rstrip("/")]
        paths = []
        for entry in sorted(self.client.listdir(directory)):
            is_hidden = entry.startswith(".") and not name.startswith(".")
            if not is_hidden and fnmatchcase(entry, name):
                paths.append(f"{directory}/{entry}")
        return paths or [pattern]

    def make_directory(self, path: str) -> None:
        """Create a directory and any missing parents."""
        if not self.mode(path):
            self.make_directory(posixpath.dirname(path))
            try:
                self.client.mkdir(path)
            except OSError:
                if not self.mode(path):  # If it exists now, another job has just created it.
                    raise


@contextmanager
def open_files(
    target: Target,
    account: str,
    umask: int,
    groups: list[str | int | None],
    *,
    allow_system: bool,
    check: Callable[[], None],
) -> Iterator[RemoteFiles]:
    """Start an SFTP session as an account on a node.

    New files get the first of `groups` that the account is a member of on that node.
    """
    with (
        closing(transport.connect(target)) as connection,
        closing(connection.run_agent("sftp")) as stream,
    ):
        request = {"account": account, "allow_system_account": allow_system, "umask": umask}
        stream.sendall(encode({**request, "groups": groups}))
        line = b""
        while not line.endswith(b"\n"):
            data = stream.recv(4096)
            if not data:
                raise NodeError(stream.read_stderr() or "no answer")
            line += data
        header = json.loads(line)
        if "error" in header:
            raise NodeError(header["error"])
        client = paramiko.SFTPClient(_ChannelAdapter(stream))  # type: ignore[arg-type]
        yield RemoteFiles(client, header["home"], check)


def copy(
    source: RemoteFiles, path: str, sink: RemoteFiles, destination: str, level: int = 0
) -> None:
    """Copy a file, or a directory with its contents. A file appears complete or not at all."""
    source.check()
    status = source.client.lstat(path) if level else source.client.stat(path)
    mode = status.st_mode or 0
    draft = f"{posixpath.dirname(destination)}/.fairway-{uuid.uuid4().hex}"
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
            copy_contents(source, path, sink, draft, "wx", stat.S_IMODE(mode) & 0o777)
            sink.client.utime(draft, (status.st_atime or 0, status.st_mtime or 0))
        sink.client.posix_rename(draft, destination)
    except Exception:
        with suppress(*transport.FAILURES):
            sink.client.remove(draft)
        raise


def copy_contents(
    source: RemoteFiles,
    path: str,
    sink: RemoteFiles,
    destination: str,
    open_mode: str,
    mode: int | None = None,
) -> None:
    """Write one file's content to another, which is opened with `open_mode` and given `mode`."""
    status = source.client.stat(path)
    if not stat.S_ISREG(status.st_mode or 0):
        raise NodeError(f"{path} is not a plain file, or lies too deep")
    with (
        source.client.open(path) as source_file,
        sink.client.open(destination, open_mode) as sink_file,
    ):
        if mode is not None:
            sink_file.chmod(mode)
        before = sink_file.tell()
        source_file.prefetch(status.st_size, _REQUESTS_AHEAD)
        sink_file.set_pipelined()
        while data := source_file.read(1 << 15):
            source.check()
            sink_file.write(data)
        written = sink_file.tell() - before
    # Writes are pipelined, so a failed one shows only in the file's size.
    result = sink.client.stat(destination)
    if stat.S_ISREG(result.st_mode or 0) and (result.st_size or 0) < before + written:
        raise NodeError("only part of it could be written; is the disk full?")
