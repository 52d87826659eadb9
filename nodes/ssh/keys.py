"""The site's SSH key, the pinned host keys of its nodes, and their logins.

Every `fairway` command loads this module and few need Paramiko, so Paramiko is imported where it is
used.
"""

from __future__ import annotations

import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import paramiko


def create_once(path: Path, content: bytes) -> None:
    """Write a private file atomically, unless it exists. Of two racing writers, one wins."""
    if path.exists():  # Checked first, so that this succeeds on a full disk.
        return
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)


def site_key(path: Path) -> paramiko.PKey:
    """Return the private key that nodes authorise, creating it on first use."""
    import paramiko
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    if not path.exists():
        private = Ed25519PrivateKey.generate().private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.OpenSSH,
            serialization.NoEncryption(),
        )
        create_once(path, private)
    return paramiko.PKey.from_path(path)


def public_line(key: paramiko.PKey) -> str:
    """Return a public key as it is written in authorized_keys."""
    return f"{key.get_name()} {key.get_base64()}"


def parse_host_key(line: str) -> paramiko.PKey:
    """Parse a public key of the form `TYPE BASE64`, or raise ValueError."""
    import paramiko
    from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

    try:
        entry = HostKeyEntry.from_line("host " + " ".join(line.split()))
    except (InvalidHostKey, paramiko.SSHException, ValueError):
        entry = None
    if entry is None or entry.key is None:
        raise ValueError(
            "this is not a public key such as the line in /etc/ssh/ssh_host_ed25519_key.pub"
        )
    return entry.key


class Login(NamedTuple):
    """Where and as whom to log in."""

    user: str
    host: str
    port: int


def parse_login(text: str) -> Login:
    """Parse `[user@]host[:port]`, or raise ValueError. The defaults are root and port 22."""
    match = re.fullmatch(r"(?:([\w.-]+)@)?(?:([\w.-]+)|\[([\da-fA-F:]+)\])(?::(\d{1,5}))?", text)
    if not match or not 0 < int(match[4] or 22) < 65536:
        raise ValueError(f"{text!r} is not of the form user@host or user@host:port")
    return Login(match[1] or "root", match[2] or match[3], int(match[4] or 22))
