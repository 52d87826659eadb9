"""Large payloads in the spool: the scripts, arguments and variables that no `start` carries.

The daemon fetches each once, however many attempts need it, and the shepherds read it from its
file. So a shepherd that waits for one needs neither the same daemon nor the same link.
scheduling/loop/payloads.py is the controller's side.
"""

from __future__ import annotations

import binascii
import contextlib
import json
import os
import time

from ..protocol import PayloadFields, encode
from ..util import rawfiles

# A payload that no attempt uses is kept this long, for the next tasks of its array.
UNUSED_SECONDS = 10
MAX_UNUSED = 8


def pack(fields: PayloadFields) -> str:
    """Return a payload as the `data` of a `payload` message.

    The script stays outside the JSON, in which a byte that is not text would take six.
    """
    script = fields["script"].encode("utf-8", "surrogateescape")
    return binascii.b2a_base64(encode({**fields, "script": ""}) + script, newline=False).decode()


def path(spool_path: str, key: str) -> str:
    return f"{spool_path}/payloads/{key}"


def read(spool_path: str, key: str) -> PayloadFields:
    """Return a payload that has been fetched."""
    with open(path(spool_path, key), "rb") as file:
        fields: PayloadFields = json.loads(file.readline())
        fields["script"] = file.read().decode("utf-8", "surrogateescape")
    return fields


class PayloadStore:
    """The daemon's record of which attempts use which payloads, and the payloads' files."""

    def __init__(self, spool_path: str) -> None:
        self._spool_path = spool_path
        self._directory = f"{spool_path}/payloads"
        self._keys: dict[int, str] = {}  # By attempt.
        self._unused_since: dict[str, float] = {}  # By key, with the longest unused first.

    def has(self, key: str) -> bool:
        return os.path.exists(path(self._spool_path, key))

    def attempts_using(self, key: str) -> list[int]:
        return [attempt for attempt, used in self._keys.items() if used == key]

    def missing_keys(self) -> list[str]:
        """Return the keys of the payloads that attempts are waiting for."""
        return [key for key in dict.fromkeys(self._keys.values()) if not self.has(key)]

    def reserve(self, attempt: int, key: str) -> None:
        self._keys[attempt] = key
        self._unused_since.pop(key, None)

    def release(self, attempt: int) -> None:
        key = self._keys.pop(attempt, None)
        if key and key not in self._keys.values():
            self._unused_since[key] = time.monotonic()

    def save(self, key: str, data: str) -> None:
        """Write the `data` of a `payload` message. Its file appears complete or not at all."""
        os.makedirs(self._directory, 0o700, exist_ok=True)
        draft = f"{self._directory}/draft"
        try:
            rawfiles.write(draft, binascii.a2b_base64(data), os.O_TRUNC, 0o600)
            os.rename(draft, path(self._spool_path, key))
        except OSError:
            self._remove("draft")
            raise

    def remove_expired(self) -> None:
        cutoff = time.monotonic() - UNUSED_SECONDS
        for key, since in list(self._unused_since.items()):
            if since < cutoff or len(self._unused_since) > MAX_UNUSED:
                self._remove(key)

    def remove_unused(self) -> None:
        """Remove every file that no attempt uses, since another site's keys may be the same."""
        with contextlib.suppress(FileNotFoundError):
            for key in set(os.listdir(self._directory)).difference(self._keys.values()):
                self._remove(key)

    def _remove(self, key: str) -> None:
        self._unused_since.pop(key, None)
        with contextlib.suppress(OSError):
            os.unlink(path(self._spool_path, key))
