"""A user's files, reached as that user, on a channel of its own."""

from __future__ import annotations

import errno
import json
import os
import sys
import threading
from collections.abc import Callable

from ..protocol import Message, encode
from ..util import accounts
from . import Wire, reading, writing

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
    (account.in_group(*request["groups"]) or account).become()
    os.chdir("/")
    os.write(1, encode({"home": account.home}))
    os.execve(server, [server, "-u", f"{request['umask']:03o}"], {})


def serve() -> None:
    """Become the user that the first line names, and run errands until the channel ends."""
    hello, wire = json.loads(sys.stdin.buffer.readline()), Wire()
    modules = [reading, writing]
    if hello["long"]:  # The user cannot read the agent's archive, so all is imported first.
        from . import trees

        modules.append(trees)
    errands = {name: value for module in modules for name, value in vars(module).items()}
    try:
        account = accounts.look_up(hello["account"], hello["allow_system_account"])
    except accounts.AccountError as error:
        return wire.send({"error": str(error), "code": "ACCOUNT"})
    account.become()
    os.chdir("/")
    os.umask(os.umask(0) | 0o022)
    threading.Thread(target=wire.watch, daemon=True).start()
    wire.send({})
    while (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        request = json.loads(line)
        if size := request.pop("bytes"):
            request["data"] = sys.stdin.buffer.read(size)
            if len(request["data"]) < size:
                return
        wire.begin()
        answer = _run(errands[request.pop("errand")], wire, account, request)
        data = answer.pop("data", b"")
        wire.send({**answer, "home": account.home}, data)


def _run(
    errand: Callable[..., Message], wire: Wire, account: accounts.Account, request: Message
) -> Message:
    request["path"] = os.path.join(account.home, account.expand(request["path"]))
    if errand is not reading.read:  # As in a shell, `..` undoes the step before it.
        request["path"] = os.path.normpath("/" + request["path"].lstrip("/"))
    if "to" in request:
        request["to"] = account.expand(request["to"])
    try:
        return errand(wire, **request)
    except OSError as error:
        code = errno.errorcode.get(error.errno or 0, "EIO")
        return {"error": error.strerror or str(error), "code": code}
    except RecursionError:
        return {"error": "its directories are nested too deeply", "code": "ELOOP"}
    except (ValueError, OverflowError) as error:
        return {"error": str(error), "code": "EINVAL"}
