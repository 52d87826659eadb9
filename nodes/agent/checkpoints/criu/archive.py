"""A CRIU checkpoint in the user's directory, signed so that any change is detected.

    seal      an HMAC, then a manifest with every other file's size and SHA-256
    NAME      an image, or a tar file of one of the attempt's directories

The directory is accessed only with the user's rights.

`hashlib` and `hmac` are imported where they are used, which is in a checkpoint's worker. Their
OpenSSL would add 4 MB to the daemon and its shepherds, and slow every fork.
"""

from __future__ import annotations

import errno
import json
import os
import stat
from typing import BinaryIO

from ...protocol import Message
from ...util.accounts import Account
from ..store import DONE
from .tools import RefusedError

SEAL = "seal"
FORMAT = 1
_CHUNK_BYTES = 1 << 20
_MAX_SEAL_BYTES = 64 << 20


class CheckpointArchive:
    """Writes or reads one checkpoint's files. `key` is the task's secret for the HMAC."""

    def __init__(self, path: str, account: Account, key: str) -> None:
        self.path = path
        self.account = account
        self.key = key
        self.contents: dict[str, tuple[int, str]] = {}  # Each file's size and SHA-256.

    def _open(self, name: str, flags: int) -> int:
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            with self.account.impersonate():
                descriptor = os.open(f"{self.path}/{name}", flags, 0o600)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ELOOP):
                raise
            raise RefusedError(f"its file {name} is not there") from None
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise RefusedError(f"its file {name} has been changed")
        return descriptor

    def _create(self, name: str) -> BinaryIO:
        return open(self._open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb")

    def _signature(self, text: bytes) -> bytes:
        import hmac

        return hmac.new(self.key.encode(), text, "sha256").hexdigest().encode()

    def clear(self) -> None:
        """Remove any files that a failed dump has left."""
        with self.account.impersonate():
            names = os.listdir(self.path)
            if DONE in names:
                raise RefusedError("the one before it is still being stored")
            for name in names:
                os.unlink(f"{self.path}/{name}")

    def add(self, name: str, source: BinaryIO) -> None:
        import hashlib

        digest = hashlib.sha256()
        size = 0
        # The writing also has the user's rights, because root's would bypass the user's quota.
        with self._create(name) as file, self.account.impersonate():
            while chunk := source.read(_CHUNK_BYTES):
                digest.update(chunk)
                size += file.write(chunk)
        self.contents[name] = size, digest.hexdigest()

    def seal(self, facts: Message) -> None:
        """Write the signed manifest, with `facts` in it, and mark the checkpoint as done."""
        text = json.dumps({"format": FORMAT, "contents": self.contents, **facts}).encode()
        with self._create(SEAL) as file:
            file.write(self._signature(text) + b"\n" + text)
        self._create(DONE).close()

    def unseal(self) -> Message:
        """Verify and load the manifest, and return the facts that were sealed with it."""
        import hmac

        with open(self._open(SEAL, os.O_RDONLY), "rb") as file:
            signature, _, text = file.read(_MAX_SEAL_BYTES).partition(b"\n")
        if not hmac.compare_digest(signature, self._signature(text)):
            raise RefusedError("its seal has been changed, or is that of another job")
        facts: Message = json.loads(text)
        if facts["format"] != FORMAT:
            raise RefusedError("it was written by a newer release")
        self.contents = facts["contents"]
        return facts

    def extract(self, name: str, target: BinaryIO) -> None:
        """Copy a file out, and verify it. Trust `target` only once this has returned."""
        import hashlib

        digest = hashlib.sha256()
        left, expected = self.contents[name]
        with open(self._open(name, os.O_RDONLY), "rb") as file:
            while chunk := file.read(min(left, _CHUNK_BYTES)):
                digest.update(chunk)
                left -= target.write(chunk)
            if file.read(1) or digest.hexdigest() != expected:
                raise RefusedError(f"its file {name} has been changed")
