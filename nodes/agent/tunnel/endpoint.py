"""The node's end of a trunk. Commands that are run here go out by it, and sessions come in.

The controller starts a gate when it has a session for this node, or when a command has found no
gate and has rung the daemon's bell. It closes the trunk when that has been idle for a while.
"""

from __future__ import annotations

import asyncio
import os
import select

from ..job.sessions import NAME_BYTES
from ..protocol import SILENCE_SECONDS, Message
from ..state.spool import short_path
from ..util import descriptors
from ..util.accounts import name_of, peer_uid
from .multiplexer import Socket, Stream, Tunnel, splice


def serve(spool: str) -> None:
    descriptors.allow()
    asyncio.new_event_loop().run_until_complete(_serve(spool))


def _receive(size: int) -> bytes:
    return os.read(0, size) if select.select([0], [], [], SILENCE_SECONDS)[0] else b""


def _send_all(data: bytes) -> None:
    while data:
        data = data[os.write(1, data) :]


async def _serve(spool: str) -> None:
    async def let_in(line: Stream, wanted: Message) -> None:
        try:
            with short_path(f"{spool}/attempts/{int(wanted['attempt'])}.sock") as path:
                shepherd = Socket(*await asyncio.open_unix_connection(path))
        except OSError:
            return
        await shepherd.write(wanted["session"].encode().ljust(NAME_BYTES)[:NAME_BYTES])
        await splice(line, shepherd)

    async def let_out(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        uid = peer_uid(writer.get_extra_info("socket"))
        account = await asyncio.get_running_loop().run_in_executor(None, name_of, uid)
        await splice(Socket(reader, writer), tunnel.open({"account": account, "uid": uid}))

    os.set_blocking(0, True)
    os.set_blocking(1, True)
    tunnel = Tunnel(_receive, _send_all, let_in, first_number=1)
    draft = f"{spool}/commands.{os.getpid()}"
    with short_path(draft) as path:
        await asyncio.start_unix_server(let_out, path, backlog=1024)
    os.chmod(draft, 0o666)  # The kernel says who is calling.
    os.replace(draft, f"{spool}/commands")
    await tunnel.run()
    os._exit(0)  # All at once, so that no session takes the loss of this gate for a hang-up.
