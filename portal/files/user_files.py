"""Operations on a user's files. An agent opens the files as that user; this process never does.

Paths go in and out escaped: a byte that is not UTF-8, or is a control character, is written
`\\xNN`. So any name can appear in a page, a form, a URL or JSON. A relative path, like `~`, starts
at the user's home directory.
"""

import codecs
import hashlib
import os
import posixpath
import pwd
import re
from collections import defaultdict, deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar

from django.contrib.auth.models import User

from nodes.agent.protocol import Message
from nodes.models import Node
from nodes.user_io import operations
from nodes.user_io.channels import ChannelKey, FileOperationError
from scheduling.config import cluster_config
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.units import MB, format_size
from scheduling.lifecycle.submit import account_of

MAX_TEXT_BYTES = 2 * MB
MAX_PATH_BYTES = 4095
MAX_NODES_TRIED = 3
SORTS = ("name", "-name", "size", "-size", "modified", "-modified")

_NEEDS_ESCAPE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\udc80-\udcff]|\\(?=x[0-9a-f]{2})"
)
_LINE_END = re.compile(r"(\r\n|\r|\n)")
_ERROR_CODES = {
    **dict.fromkeys(("EACCES", "EPERM", "EROFS", "ACCOUNT"), ErrorCode.PERMISSION),
    **dict.fromkeys(("ENOENT", "ENOTDIR"), ErrorCode.NO_FILE),
    **dict.fromkeys(("ENOSPC", "EDQUOT"), ErrorCode.NO_ROOM),
    **dict.fromkeys(("EBUSY", "ENOTEMPTY"), ErrorCode.STATE),
    **dict.fromkeys(("AWAY", "STUCK", "BUSY", "EIO", "ESTALE", "ENOTCONN"), ErrorCode.UNREADABLE),
    "EEXIST": ErrorCode.EXISTS,
    "EFBIG": ErrorCode.TOO_BIG,
}
_ERROR_TEXTS = {
    "EEXIST": "that name is taken",
    "ENOSPC": "the disk is full",
    "EDQUOT": "your disk quota is used up",
}
_T = TypeVar("_T")


def escape_path(path: str) -> str:
    """Return a path with each unprintable byte written as `\\xNN`."""

    def escape(match: re.Match[str]) -> str:
        return "".join(f"\\x{byte:02x}" for byte in match[0].encode(errors="surrogateescape"))

    return _NEEDS_ESCAPE.sub(escape, path)


def unescape_path(path: str) -> str:
    """Return the real path that an escaped path stands for. Raises RequestError."""
    try:
        raw = path.encode(errors="surrogateescape")
    except UnicodeError:
        raise RequestError(ErrorCode.VALUE, "the path is not valid text") from None
    raw = re.sub(rb"\\x([0-9a-f]{2})", lambda match: bytes([int(match[1], 16)]), raw)
    if b"\0" in raw or len(raw) > MAX_PATH_BYTES:
        raise RequestError(
            ErrorCode.VALUE, f"a path has at most {MAX_PATH_BYTES} bytes, and no NUL"
        )
    return raw.decode(errors="surrogateescape")


@dataclass
class Entry:
    """A file or directory, as a listing shows it. Its path, link and owner are escaped."""

    path: str
    kind: str  # `directory`, `file`, `link` or `special`.
    size: int | None
    modified: datetime | None
    mode: str
    link: str
    owner: str
    inode: int

    @classmethod
    def from_message(cls, facts: Message) -> "Entry":
        seconds = facts.get("modified")
        is_dated = seconds is not None and abs(seconds) < 5e10  # Within the range of datetime.
        return cls(
            escape_path(facts["path"]),
            facts["kind"],
            facts.get("size"),
            datetime.fromtimestamp(facts["modified"], UTC) if is_dated else None,
            facts.get("mode", ""),
            escape_path(facts.get("link", "")),
            escape_path(facts.get("owner", "")),
            facts.get("inode", 0),
        )

    @property
    def name(self) -> str:
        return posixpath.basename(self.path) or "/"

    @property
    def parent(self) -> str:
        return posixpath.dirname(self.path)

    @property
    def has_plain_path(self) -> bool:
        """Whether the path needs no escapes. Only such a path can be a job's directory."""
        return unescape_path(self.path) == self.path


class Listing(NamedTuple):
    """One page of a directory's entries."""

    entries: list[Entry]
    total: int
    hidden: int  # How many more there would be with hidden files.


class Text(NamedTuple):
    """A text file as the editor gets it. `version` is a digest of the file's bytes."""

    text: str  # Its lines end in LF, and it has no byte-order mark.
    version: str
    writable: bool


def read_text(user: User, path: str) -> str:
    """Return the text of a small UTF-8 file, with LF line ends and no byte-order mark."""
    return Files(user).text(path).text


def _file_nodes(account: str) -> list[Node]:
    """Return the nodes that can open this account's files, the best first.

    Submit hosts and nodes that run no jobs are preferred. A local node needs no connection, but can
    act for another account only if Fairway runs as root.
    """
    can_act_locally = not os.getuid() or account == pwd.getpwuid(os.getuid()).pw_name
    sharing = Node.objects.filter(shared_files=True)
    nodes = [node for node in sharing if (can_act_locally if node.local else node.connected)]
    return sorted(nodes, key=lambda n: (not n.submit_host, n.cpus != 0, n.harvest, n.drained))


class Files:
    """The file operations of one user. Each raises RequestError if it fails."""

    def __init__(self, user: User) -> None:
        site = cluster_config.current().site
        account = account_of(user)
        self._keys = [
            ChannelKey(node.target(site.key), account, user.pk == site.operator_id)
            for node in _file_nodes(account)[:MAX_NODES_TRIED]
        ]
        self.home = ""  # Known after the first answer.

    def _with_failover(self, verb: str, path: str, action: Callable[[ChannelKey], _T]) -> _T:
        """Run the action on the first node that can act for the user. `verb` is for messages."""
        if not self._keys:
            raise RequestError(ErrorCode.STATE, "no node that has your files is connected")
        while True:
            try:
                return action(self._keys[0])
            except FileOperationError as error:
                if error.code not in ("AWAY", "ACCOUNT") or len(self._keys) == 1:
                    raise _to_request_error(verb, path, error) from None
                del self._keys[0]

    def _call(
        self, verb: str, operation: str, path: str, is_long: bool = False, **arguments: Any
    ) -> Message:
        """Run one of the agent's file operations, and return its answer."""
        real_path = unescape_path(path)

        def call(key: ChannelKey) -> Message:
            return operations.run(
                key._replace(is_long=is_long), operation, path=real_path, **arguments
            )

        answer = self._with_failover(verb, path, call)
        self.home = escape_path(answer["home"])
        return answer

    def describe(self, path: str) -> Entry:
        return Entry.from_message(self._call("open", "describe", path))

    def entries(
        self, path: str, *, sort: str, hidden: bool, search: str, offset: int, limit: int
    ) -> Listing:
        query = {"sort": sort, "hidden": hidden, "search": unescape_path(search), "offset": offset}
        answer = self._call("list", "entries", path, is_long=False, limit=limit, **query)
        return Listing(
            [Entry.from_message(entry) for entry in answer["entries"]],
            answer["total"],
            answer["hidden"],
        )

    def make(self, path: str, kind: str) -> str:
        """Create a file or a directory, and return its path."""
        return escape_path(self._call("make", "make", path, kind=kind)["path"])

    def move(self, path: str, to: str, *, replace: bool) -> str:
        """Move or rename a file or directory, and return its new path."""
        return escape_path(
            self._call("move", "move", path, is_long=True, to=unescape_path(to), replace=replace)[
                "path"
            ]
        )

    def delete(self, path: str, *, recursive: bool) -> None:
        self._call("delete", "delete", path, is_long=True, recursive=recursive)

    def write(
        self, path: str, upload: str, offset: int, size: int, data: bytes, *, replace: bool
    ) -> str:
        """Write one chunk of an upload. The file appears with the chunk that completes it."""
        chunk = {"upload": upload, "offset": offset, "size": size, "replace": replace}
        return escape_path(
            self._call("upload", "write", path, is_long=True, data=data, **chunk)["path"]
        )

    def discard(self, path: str, upload: str) -> None:
        """Remove what an unfinished upload has written."""
        self._call("cancel the upload of", "discard", path, upload=upload)

    def stream(self, operation: str, path: str, **arguments: Any) -> Generator[bytes, None, None]:
        """Yield the bytes of a "send" or "pack" operation.

        The first chunk is empty, and means that the operation has started without error.
        """

        def begin(key: ChannelKey) -> tuple[Message, Generator[Message, None, None]]:
            frames = operations.run_streaming(
                key._replace(is_long=True), operation, path=unescape_path(path), **arguments
            )
            return next(frames), frames

        first, frames = self._with_failover("download", path, begin)
        try:
            yield b""
            yield first["data"]
            yield from (frame["data"] for frame in frames)
        except FileOperationError as error:
            raise _to_request_error("download", path, error) from None
        finally:
            frames.close()

    def beginning(self, path: str, limit: int) -> str:
        """Return the start of a file, or "" if it is binary.

        Unlike `text`, this accepts a file that is too big to edit or is not UTF-8.
        """
        data: bytes = self._call("read", "head", path, limit=limit)["data"]
        return "" if b"\0" in data else data.decode("utf-8-sig", "replace")

    def _read_editable(self, path: str) -> tuple[bytes, bool]:
        """Return the bytes of an editable text file, and whether the user may write it."""
        answer = self._call("read", "head", path, limit=MAX_TEXT_BYTES + 1)
        if b"\0" in answer["data"]:
            raise RequestError(ErrorCode.UNSUPPORTED, f"{path} is not a text file", path)
        if len(answer["data"]) > MAX_TEXT_BYTES:
            message = f"{path} is over {format_size(MAX_TEXT_BYTES)}, too big to edit here"
            raise RequestError(ErrorCode.TOO_BIG, message, path)
        try:
            answer["data"].decode()
        except UnicodeError:
            raise RequestError(ErrorCode.UNSUPPORTED, f"{path} is not UTF-8 text", path) from None
        return answer["data"], answer["writable"]

    def text(self, path: str) -> Text:
        """Return a file's text for the editor."""
        data, writable = self._read_editable(path)
        return Text(_LINE_END.sub("\n", data.decode("utf-8-sig")), _version(data), writable)

    def save(self, path: str, text: str, version: str) -> str:
        """Replace the text that had that version, and return the new version."""
        old, _ = self._read_editable(path)
        if _version(old) != version:
            if _lines(old.decode("utf-8-sig", "replace")) == _lines(text):
                return _version(old)  # This repeats a save whose answer was lost.
            message = f"cannot save {path}: it has been changed since you opened it"
            raise RequestError(ErrorCode.STATE, message, path)
        if re.search(r"[\0\ud800-\udfff]", text):
            raise RequestError(ErrorCode.VALUE, "text may have no NUL and no half of a character")
        new = _encode_like(old, text)
        if len(new) > MAX_TEXT_BYTES:
            message = f"the text is over {format_size(MAX_TEXT_BYTES)}; upload it as a file"
            raise RequestError(ErrorCode.TOO_BIG, message, path)
        self._call("save", "save", path, old_size=len(old), data=old + new)
        return _version(new)


def _to_request_error(verb: str, path: str, error: FileOperationError) -> RequestError:
    reason = _ERROR_TEXTS.get(error.code, str(error))
    message = f"cannot {verb} {path}: {reason[:1].lower()}{reason[1:]}"
    return RequestError(_ERROR_CODES.get(error.code, ErrorCode.VALUE), message, path)


def _version(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _lines(text: str) -> list[str]:
    """Split text at every kind of line end. The last item is what follows the last line end."""
    return _LINE_END.split(text)[::2]


def _encode_like(old: bytes, text: str) -> bytes:
    """Encode edited text with the old file's byte-order mark and line ends.

    A line that the old file had keeps its end, and a new line gets the commonest one.
    """
    old_text = old.decode("utf-8-sig")
    old_ends = _LINE_END.findall(old_text)
    commonest = max(("\n", "\r\n", "\r"), key=old_ends.count)
    ends = defaultdict[str, deque[str]](deque)
    for line, end in zip(_lines(old_text), old_ends, strict=False):
        ends[line].append(end)
    *lines, rest = _lines(text)
    text = "".join(line + (ends[line].popleft() if ends.get(line) else commonest) for line in lines)
    mark = codecs.BOM_UTF8 if old.startswith(codecs.BOM_UTF8) else b""
    return mark + (text + rest).encode()
