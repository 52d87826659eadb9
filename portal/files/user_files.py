"""A user's own files. An agent opens them, as that user; this process never does.

Paths go in and out *spelt*: a byte that is not UTF-8, or is a control character, is `\\xNN`. So
any name fits a page, a form, an address and JSON. A relative path, like `~`, starts at home.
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
from nodes.user_io import streams
from nodes.user_io.channels import FileOperationError, Key
from scheduling.config import cluster_config
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.units import MB, size_text
from scheduling.lifecycle.submit import account_of

MAX_TEXT_BYTES = 2 * MB
MAX_PATH_BYTES = 4095
NODES_TRIED = 3
SORTS = ("name", "-name", "size", "-size", "modified", "-modified")

_UNSPEAKABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\udc80-\udcff]|\\(?=x[0-9a-f]{2})"
)
_LINE_END = re.compile(r"(\r\n|\r|\n)")
_FAULTS = {
    **dict.fromkeys(("EACCES", "EPERM", "EROFS", "ACCOUNT"), ErrorCode.PERMISSION),
    **dict.fromkeys(("ENOENT", "ENOTDIR"), ErrorCode.NO_FILE),
    **dict.fromkeys(("ENOSPC", "EDQUOT"), ErrorCode.NO_ROOM),
    **dict.fromkeys(("EBUSY", "ENOTEMPTY"), ErrorCode.STATE),
    **dict.fromkeys(("AWAY", "STUCK", "BUSY", "EIO", "ESTALE", "ENOTCONN"), ErrorCode.UNREADABLE),
    "EEXIST": ErrorCode.EXISTS,
    "EFBIG": ErrorCode.TOO_BIG,
}
_WORDS = {
    "EEXIST": "that name is taken",
    "ENOSPC": "the disk is full",
    "EDQUOT": "your disk quota is used up",
}
_T = TypeVar("_T")


def spelt(path: str) -> str:
    def escape(found: re.Match[str]) -> str:
        return "".join(f"\\x{byte:02x}" for byte in found[0].encode(errors="surrogateescape"))

    return _UNSPEAKABLE.sub(escape, path)


def _meant(path: str) -> str:
    try:
        raw = path.encode(errors="surrogateescape")
    except UnicodeError:
        raise RequestError(ErrorCode.VALUE, "the path is not valid text") from None
    raw = re.sub(rb"\\x([0-9a-f]{2})", lambda found: bytes([int(found[1], 16)]), raw)
    if b"\0" in raw or len(raw) > MAX_PATH_BYTES:
        raise RequestError(
            ErrorCode.VALUE, f"a path has at most {MAX_PATH_BYTES} bytes, and no NUL"
        )
    return raw.decode(errors="surrogateescape")


@dataclass
class Entry:
    path: str
    kind: str  # `directory`, `file`, `link` or `special`.
    size: int | None
    modified: datetime | None
    mode: str
    link: str
    owner: str
    inode: int

    @classmethod
    def of(cls, facts: Message) -> "Entry":
        seconds = facts.get("modified")
        is_dated = seconds is not None and abs(seconds) < 5e10
        return cls(
            spelt(facts["path"]),
            facts["kind"],
            facts.get("size"),
            datetime.fromtimestamp(facts["modified"], UTC) if is_dated else None,
            facts.get("mode", ""),
            spelt(facts.get("link", "")),
            spelt(facts.get("owner", "")),
            facts.get("inode", 0),
        )

    @property
    def name(self) -> str:
        return posixpath.basename(self.path) or "/"

    @property
    def parent(self) -> str:
        return posixpath.dirname(self.path)

    @property
    def is_spelt_plainly(self) -> bool:
        """So that it can be a job's directory."""
        return _meant(self.path) == self.path


class Listing(NamedTuple):
    entries: list[Entry]
    total: int
    hidden: int  # How many more there would be with hidden files.


class Text(NamedTuple):
    text: str  # Its lines end in LF, and it has no byte-order mark.
    version: str
    writable: bool


def read_text(user: User, path: str) -> str:
    """A small UTF-8 file, with LF line ends and no byte-order mark."""
    return Files(user).text(path).text


def _nodes(account: str) -> list[Node]:
    """Those that have the users' files, the best first. This machine needs no link."""
    is_able = not os.getuid() or account == pwd.getpwuid(os.getuid()).pw_name
    sharing = Node.objects.filter(shared_files=True)
    nodes = [node for node in sharing if (is_able if node.local else node.connected)]
    return sorted(nodes, key=lambda n: (not n.submit_host, n.cpus != 0, n.harvest, n.drained))


class Files:
    def __init__(self, user: User) -> None:
        site, account = cluster_config.current().site, account_of(user)
        self._keys = [
            Key(node.target(site.key), account, user.pk == site.operator_id)
            for node in _nodes(account)[:NODES_TRIED]
        ]
        self.home = ""  # Known after the first answer.

    def _attempt(self, verb: str, path: str, action: Callable[[Key], _T]) -> _T:
        """On the first node that can act for the user."""
        if not self._keys:
            raise RequestError(ErrorCode.STATE, "no node that has your files is connected")
        while True:
            try:
                return action(self._keys[0])
            except FileOperationError as error:
                if error.code not in ("AWAY", "ACCOUNT") or len(self._keys) == 1:
                    raise _refusal(verb, path, error) from None
                del self._keys[0]

    def _ask(self, verb: str, errand: str, path: str, long: bool = False, **more: Any) -> Message:
        meant = _meant(path)
        answer = self._attempt(
            verb, path, lambda k: streams.ask(k._replace(is_long=long), errand, path=meant, **more)
        )
        self.home = spelt(answer["home"])
        return answer

    def describe(self, path: str) -> Entry:
        return Entry.of(self._ask("open", "describe", path))

    def entries(
        self, path: str, *, sort: str, hidden: bool, search: str, offset: int, limit: int
    ) -> Listing:
        wish = {"sort": sort, "hidden": hidden, "search": _meant(search), "offset": offset}
        answer = self._ask("list", "entries", path, False, limit=limit, **wish)
        return Listing([Entry.of(e) for e in answer["entries"]], answer["total"], answer["hidden"])

    def make(self, path: str, kind: str) -> str:
        return spelt(self._ask("make", "make", path, kind=kind)["path"])

    def move(self, path: str, to: str, *, replace: bool) -> str:
        return spelt(self._ask("move", "move", path, True, to=_meant(to), replace=replace)["path"])

    def delete(self, path: str, *, recursive: bool) -> None:
        self._ask("delete", "delete", path, True, recursive=recursive)

    def write(
        self, path: str, upload: str, offset: int, size: int, data: bytes, *, replace: bool
    ) -> str:
        """The file appears with the piece that brings it to `size`."""
        piece = {"upload": upload, "offset": offset, "size": size, "replace": replace}
        return spelt(self._ask("upload", "write", path, True, data=data, **piece)["path"])

    def discard(self, path: str, upload: str) -> None:
        self._ask("cancel the upload of", "discard", path, upload=upload)

    def stream(self, errand: str, path: str, **more: Any) -> Generator[bytes, None, None]:
        """The bytes of a `send` or a `pack`. The first piece is empty, and means they will come."""

        def begin(key: Key) -> tuple[Message, Generator[Message, None, None]]:
            frames = streams.frames(key._replace(is_long=True), errand, path=_meant(path), **more)
            return next(frames), frames

        first, frames = self._attempt("download", path, begin)
        try:
            yield b""
            yield first["data"]
            yield from (frame["data"] for frame in frames)
        except FileOperationError as error:
            raise _refusal("download", path, error) from None
        finally:
            frames.close()

    def beginning(self, path: str, limit: int) -> str:
        """Of a file that may be too big to edit, or not UTF-8. Nothing, if it is binary."""
        data: bytes = self._ask("read", "head", path, limit=limit)["data"]
        return "" if b"\0" in data else data.decode("utf-8-sig", "replace")

    def _whole(self, path: str) -> tuple[bytes, bool]:
        answer = self._ask("read", "head", path, limit=MAX_TEXT_BYTES + 1)
        if b"\0" in answer["data"]:
            raise RequestError(ErrorCode.UNSUPPORTED, f"{path} is not a text file", path)
        if len(answer["data"]) > MAX_TEXT_BYTES:
            message = f"{path} is over {size_text(MAX_TEXT_BYTES)}, too big to edit here"
            raise RequestError(ErrorCode.TOO_BIG, message, path)
        try:
            answer["data"].decode()
        except UnicodeError:
            raise RequestError(ErrorCode.UNSUPPORTED, f"{path} is not UTF-8 text", path) from None
        return answer["data"], answer["writable"]

    def text(self, path: str) -> Text:
        data, writable = self._whole(path)
        return Text(_LINE_END.sub("\n", data.decode("utf-8-sig")), _version(data), writable)

    def save(self, path: str, text: str, version: str) -> str:
        """Replace the text that had that version, and return the new version."""
        old, _ = self._whole(path)
        if _version(old) != version:
            if (
                _LINE_END.split(old.decode("utf-8-sig", "replace"))[::2]
                == _LINE_END.split(text)[::2]
            ):
                return _version(old)  # It is a repeat, whose first answer was lost.
            message = f"cannot save {path}: it has been changed since you opened it"
            raise RequestError(ErrorCode.STATE, message, path)
        if re.search(r"[\0\ud800-\udfff]", text):
            raise RequestError(ErrorCode.VALUE, "text may have no NUL and no half of a character")
        if len(new := _in_the_manner_of(old, text)) > MAX_TEXT_BYTES:
            message = f"the text is over {size_text(MAX_TEXT_BYTES)}; upload it as a file"
            raise RequestError(ErrorCode.TOO_BIG, message, path)
        self._ask("save", "save", path, old_size=len(old), data=old + new)
        return _version(new)


def _refusal(verb: str, path: str, error: FileOperationError) -> RequestError:
    why = _WORDS.get(error.code, str(error))
    message = f"cannot {verb} {path}: {why[:1].lower()}{why[1:]}"
    return RequestError(_FAULTS.get(error.code, ErrorCode.VALUE), message, path)


def _version(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _in_the_manner_of(old: bytes, text: str) -> bytes:
    """With the old byte-order mark. A line keeps its end, and a new one gets the commonest."""
    parts, ends = _LINE_END.split(old.decode("utf-8-sig")), defaultdict[str, deque[str]](deque)
    usual = max(("\n", "\r\n", "\r"), key=parts[1::2].count)
    for line, end in zip(parts[::2], parts[1::2], strict=False):
        ends[line].append(end)
    *lines, rest = _LINE_END.split(text)[::2]
    text = "".join(line + (ends[line].popleft() if ends.get(line) else usual) for line in lines)
    return codecs.BOM_UTF8 * old.startswith(codecs.BOM_UTF8) + (text + rest).encode()
