"""The tunnel endpoint: the node's end of the tunnel to the gateway (portal/gateway).

Commands that are run on the node go out through it, and sessions come in. The gateway starts the
endpoint when it has a session for this node, or when a command has found no tunnel and has written
to the daemon's wake-up socket. The gateway closes the tunnel once it has been idle for a while.
"""

from __future__ import annotations

import asyncio
import os
import select

from ..job.sessions import NAME_BYTES
from ..protocol import SILENCE_SECONDS, Message
from ..state.spool import short_path
from ..util import descriptors
from ..util.accounts import name_for_uid, peer_uid
from .multiplexer import SocketEndpoint, Stream, Tunnel, splice


def serve(spool_path: str) -> None:
    """Run the tunnel over stdin and stdout until it is closed."""
    descriptors.raise_limit()
    asyncio.new_event_loop().run_until_complete(_serve(spool_path))


def _receive(size: int) -> bytes:
    return os.read(0, size) if select.select([0], [], [], SILENCE_SECONDS)[0] else b""


def _send_all(data: bytes) -> None:
    while data:
        data = data[os.write(1, data) :]


async def _serve(spool_path: str) -> None:
    async def forward_session(stream: Stream, header: Message) -> None:
        """Connect a stream that the gateway opened to the shepherd of its attempt."""
        try:
            with short_path(f"{spool_path}/attempts/{int(header['attempt'])}.sock") as path:
                shepherd = SocketEndpoint(*await asyncio.open_unix_connection(path))
        except OSError:
            return
        await shepherd.write(header["session"].encode().ljust(NAME_BYTES)[:NAME_BYTES])
        await splice(stream, shepherd)

    async def forward_command(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Connect a local command to the gateway, together with the caller's identity."""
        uid = peer_uid(writer.get_extra_info("socket"))
        account = await asyncio.get_running_loop().run_in_executor(None, name_for_uid, uid)
        await splice(SocketEndpoint(reader, writer), tunnel.open({"account": account, "uid": uid}))

    os.set_blocking(0, True)
    os.set_blocking(1, True)
    tunnel = Tunnel(_receive, _send_all, forward_session, first_number=1)
    temporary_path = f"{spool_path}/commands.{os.getpid()}"
    with short_path(temporary_path) as path:
        await asyncio.start_unix_server(forward_command, path, backlog=1024)
    os.chmod(temporary_path, 0o666)  # Anyone may connect, since the kernel identifies the caller.
    os.replace(temporary_path, f"{spool_path}/commands")
    await tunnel.run()
    # Exit without closing the streams one by one, so that no session mistakes the loss of the
    # tunnel for a hang-up.
    os._exit(0)
