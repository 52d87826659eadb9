"""A user's files, reached as that user, on a channel of its own."""

from __future__ import annotations

import json
import os
import signal
import stat
import sys

from . import accounts
from .protocol import encode

DEADLINE_SECONDS = 20
SFTP_DIRECTORIES = ("lib/openssh", "libexec/openssh", "lib/ssh", "libexec/ssh", "libexec")


def sftp_server() -> str | None:
    paths = (f"/usr/{directory}/sftp-server" for directory in SFTP_DIRECTORIES)
    return next(filter(os.path.exists, paths), None)


def serve_sftp() -> None:
    """Answer a line of JSON with another, and from then on be OpenSSH's SFTP server."""
    request = json.loads(sys.stdin.buffer.readline())
    try:
        account = accounts.look_up(request["account"], request["allow_system_account"])
        if not (server := sftp_server()):
            raise accounts.AccountError("it has no sftp-server, which comes with OpenSSH's server")
    except accounts.AccountError as error:
        os.write(1, encode({"error": str(error)}))
        return
    account.become()
    os.chdir("/")
    os.write(1, encode({"home": account.home}))
    os.execve(server, [server, "-u", f"{request['umask']:03o}"], {})


def serve() -> None:
    """Answer one request with a line of JSON, then the bytes. A negative offset is from the end."""
    signal.alarm(DEADLINE_SECONDS)
    request = json.loads(sys.stdin.buffer.readline())
    data = b""
    try:
        accounts.look_up(request["account"], request["allow_system_account"]).become()
        file = os.open(request["path"], os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        status = os.fstat(file)
        size = status.st_size if stat.S_ISREG(status.st_mode) else 0
        offset = request["offset"]
        offset = max(0, size + offset) if offset < 0 else min(offset, size)
        if offset < size:
            data = os.pread(file, request["limit"], offset)
        header = {"size": max(size, offset + len(data)), "offset": offset}
        sys.stdout.buffer.write(encode(header) + data)
    except (OSError, accounts.AccountError) as error:
        sys.stdout.buffer.write(encode({"error": getattr(error, "strerror", None) or str(error)}))
