"""The gateway: the process that holds the tunnels to the nodes, and routes connections over them.

    a command on a node         ->  the web server, with the caller's identity as the node gives it
    a session from anywhere     ->  the shepherd of the caller's own attempt, on one of its nodes
    a browser's terminal        ->  the same, once the web server has handed its connection over
    a call to stage files       ->  answered here, since it may take hours

The gateway keeps no state. If it restarts, commands call again and sessions resume.
"""

import asyncio
import json
import socket

from django import db

from nodes.agent.protocol import Message
from nodes.agent.tunnel.multiplexer import SocketEndpoint, StreamEndpoint
from nodes.agent.util import descriptors
from nodes.agent.util.accounts import peer_uid
from portal.commands.common.callers import Caller
from portal.gateway import browsers, calls
from portal.gateway.threads import in_database_thread
from portal.gateway.tunnels import Tunnels
from scheduling import process_records
from scheduling.config import cluster_config
from scheduling.core.errors import RequestError
from scheduling.db import notify
from scheduling.models import Attempt

REQUEST_SECONDS = 60  # The time that a caller has to send its request.


def run(listener: socket.socket) -> None:
    """Run the gateway on a listening Unix socket, until the process is ended."""
    descriptors.raise_limit()
    asyncio.run(Gateway().serve(listener))


class Gateway:
    """The router of connections from this host, from the nodes and from browsers."""

    def __init__(self) -> None:
        self._tunnels = Tunnels(self._route)

    async def serve(self, listener: socket.socket) -> None:
        """Accept local connections, browsers' connections and the loop's tunnel requests."""

        async def on_local_connection(
            reader: asyncio.StreamReader, writer: asyncio.StreamWriter
        ) -> None:
            uid = peer_uid(writer.get_extra_info("socket"))
            caller = await in_database_thread(lambda: Caller.here(uid))
            await self._route(SocketEndpoint(reader, writer), caller)

        browsers.listen(self._tunnels)
        wakeup_socket = notify.listen_for_tunnel_requests()
        asyncio.get_running_loop().add_reader(
            wakeup_socket, lambda: self._tunnels.open(int(wakeup_socket.recv(32)))
        )
        # From Python 3.13 on, start_unix_server looks up the name by which the socket was bound,
        # and that was a path through a descriptor which has since been closed.
        server = await asyncio.start_server(on_local_connection, sock=listener)
        process_records.record_ready()
        await server.serve_forever()

    async def _route(self, endpoint: StreamEndpoint, caller: Caller) -> None:
        """Serve one connection, which starts with either a SESSION line or an HTTP request."""
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                first_line, rest = await calls.read_until(endpoint, b"", b"\n")
                if not first_line.startswith(b"SESSION "):
                    body = await calls.read_body(endpoint, rest)
            if first_line.startswith(b"SESSION "):
                await self._connect_session(
                    endpoint, caller, json.loads(first_line.removeprefix(b"SESSION ")), rest
                )
            else:
                await calls.answer(endpoint, caller, body)
        except (OSError, ValueError, KeyError, TypeError, RecursionError, RequestError, db.Error):
            pass  # The caller sees a broken connection, and asks the web server for the reason.
        finally:
            endpoint.drop()

    async def _connect_session(
        self, endpoint: StreamEndpoint, caller: Caller, address: Message, already_read: bytes
    ) -> None:
        """Connect a client to a session, if the attempt is the caller's own and is running."""

        def find_node() -> int:
            attempts = Attempt.objects.filter(
                job__owner=caller.user(cluster_config.current()), ended_at=None
            )
            placements = attempts.filter(pk=int(address["attempt"])).values_list(
                "placement", flat=True
            )
            nodes = {part["name"]: part["node"] for placement in placements for part in placement}
            return int(nodes[address["node"]])

        node = await in_database_thread(find_node)
        session = str(address["session"])[:32]
        await self._tunnels.join(endpoint, node, int(address["attempt"]), session, already_read)
