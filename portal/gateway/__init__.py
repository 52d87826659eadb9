"""The process that joins connections: it has the trunks to the nodes' gates.

    a command on a node         ->  the web server, with the node's word for who is calling
    a session from anywhere     ->  the shepherd of the caller's own attempt, on one of its nodes
    a browser's terminal        ->  the same, once the web server has handed its connection over
    a call to stage files       ->  answered here, since it may take hours

It keeps nothing. If it restarts, commands call again and sessions go on where they were.
"""

import asyncio
import json
import socket

from django import db

from nodes.agent.protocol import Message
from nodes.agent.tunnel.multiplexer import Socket, StreamEndpoint
from nodes.agent.util import descriptors
from nodes.agent.util.accounts import peer_uid
from portal.commands.common.callers import Caller
from portal.gateway import browsers, calls
from portal.gateway.threads import with_database
from portal.gateway.tunnels import Tunnels
from scheduling import process_records
from scheduling.config import cluster_config
from scheduling.core.errors import RequestError
from scheduling.db import notify
from scheduling.models import Attempt

REQUEST_SECONDS = 60


def run(listener: socket.socket) -> None:
    descriptors.allow()
    asyncio.run(Gateway().serve(listener))


class Gateway:
    def __init__(self) -> None:
        self._trunks = Tunnels(self._answer)

    async def serve(self, listener: socket.socket) -> None:
        async def from_here(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            uid = peer_uid(writer.get_extra_info("socket"))
            caller = await with_database(lambda: Caller.here(uid))
            await self._answer(Socket(reader, writer), caller)

        browsers.listen(self._trunks)
        bell = notify.listen_for_tunnel_requests()
        asyncio.get_running_loop().add_reader(bell, lambda: self._trunks.to(int(bell.recv(32))))
        # From Python 3.13 on, start_unix_server looks up the name by which the socket was bound,
        # and that was a path through a descriptor which has since been closed.
        server = await asyncio.start_server(from_here, sock=listener)
        process_records.note_ready()
        await server.serve_forever()

    async def _answer(self, end: StreamEndpoint, caller: Caller) -> None:
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                first, rest = await calls.read_to(end, b"", b"\n")
                if not first.startswith(b"SESSION "):
                    body = await calls.read_body(end, rest)
            if first.startswith(b"SESSION "):
                await self._join(end, caller, json.loads(first.removeprefix(b"SESSION ")), rest)
            else:
                await calls.answer(end, caller, body)
        except (OSError, ValueError, KeyError, TypeError, RecursionError, RequestError, db.Error):
            pass  # To the caller this is a broken way, and it asks the web server why.
        finally:
            end.drop()

    async def _join(
        self, end: StreamEndpoint, caller: Caller, wanted: Message, sent: bytes
    ) -> None:
        def find_node() -> int:
            own = Attempt.objects.filter(
                job__owner=caller.user(cluster_config.current()), ended_at=None
            )
            placements = own.filter(pk=int(wanted["attempt"])).values_list("placement", flat=True)
            nodes = {part["name"]: part["node"] for found in placements for part in found}
            return int(nodes[wanted["node"]])

        node, session = await with_database(find_node), str(wanted["session"])[:32]
        await self._trunks.join(end, node, int(wanted["attempt"]), session, sent)
