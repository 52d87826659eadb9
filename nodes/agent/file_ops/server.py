"""The `files` and `sftp` commands, which become a user and then serve that user's files."""

from __future__ import annotations

import errno
import json
import os
import sys
import threading
from collections.abc import Callable

from ..protocol import OPERATION_KEY, Message, encode
from ..util import accounts
from . import reading, writing
from .responder import Responder

SFTP_DIRECTORIES = ("lib/openssh", "libexec/openssh", "lib/ssh", "libexec/ssh", "libexec")


def sftp_server() -> str | None:
    """Return the path of OpenSSH's sftp-server, if it is installed."""
    paths = (f"/usr/{directory}/sftp-server" for directory in SFTP_DIRECTORIES)
    return next(filter(os.path.exists, paths), None)


def serve_sftp() -> None:
    """Become the user that a line of JSON names, answer it, and exec OpenSSH's SFTP server."""
    request = json.loads(sys.stdin.buffer.readline())
    try:
        account = accounts.look_up(request["account"], request["allow_system_account"])
        server = sftp_server()
        if not server:
            raise accounts.AccountError("it has no sftp-server, which comes with OpenSSH's server")
    except accounts.AccountError as error:
        os.write(1, encode({"error": str(error)}))
        return
    (account.with_group(*request["groups"]) or account).become()
    os.chdir("/")
    os.write(1, encode({"home": account.home}))
    os.execve(server, [server, "-u", f"{request['umask']:03o}"], {})


def _load_operations(*, is_long: bool) -> dict[str, Callable[..., Message]]:
    """Return the operations by name. Only a channel for long operations has those on trees."""
    operations: list[Callable[..., Message]] = [
        reading.describe,
        reading.entries,
        reading.head,
        reading.read,
        reading.send,
        writing.discard,
        writing.make,
        writing.save,
        writing.write,
    ]
    if is_long:
        from . import trees

        operations += [trees.delete, trees.move, trees.pack]
    return {operation.__name__: operation for operation in operations}


def serve() -> None:
    """Become the user that the first line names, and run operations until the channel ends."""
    hello = json.loads(sys.stdin.buffer.readline())
    responder = Responder()
    # Everything is imported now, because the user cannot read the agent's archive.
    operations = _load_operations(is_long=hello["long"])
    try:
        account = accounts.look_up(hello["account"], hello["allow_system_account"])
    except accounts.AccountError as error:
        responder.send({"error": str(error), "code": "ACCOUNT"})
        return
    account.become()
    os.chdir("/")
    os.umask(os.umask(0) | 0o022)
    threading.Thread(target=responder.run_watchdog, daemon=True).start()
    responder.send({})
    while (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        request = json.loads(line)
        if size := request.pop("bytes"):
            request["data"] = sys.stdin.buffer.read(size)
            if len(request["data"]) < size:
                return
        responder.begin()
        answer = _run(operations[request.pop(OPERATION_KEY)], responder, account, request)
        data = answer.pop("data", b"")
        responder.send({**answer, "home": account.home}, data)


def _run(
    operation: Callable[..., Message],
    responder: Responder,
    account: accounts.Account,
    request: Message,
) -> Message:
    """Resolve the request's paths, and run the operation. A failure becomes an error answer."""
    request["path"] = os.path.join(account.home, account.expand(request["path"]))
    if operation is not reading.read:  # As in a shell, `..` undoes the step before it.
        request["path"] = os.path.normpath("/" + request["path"].lstrip("/"))
    if "to" in request:
        request["to"] = account.expand(request["to"])
    try:
        return operation(responder, **request)
    except OSError as error:
        code = errno.errorcode.get(error.errno or 0, "EIO")
        return {"error": error.strerror or str(error), "code": code}
    except RecursionError:
        return {"error": "its directories are nested too deeply", "code": "ELOOP"}
    except (ValueError, OverflowError) as error:
        return {"error": str(error), "code": "EINVAL"}
