"""The gateway's tunnels to the nodes. Each is opened when it is needed, and closed when idle."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from django import db

from nodes.agent.protocol import Message
from nodes.agent.tunnel.multiplexer import Stream, StreamEndpoint, Tunnel, splice
from nodes.ssh import transport
from portal.commands.common.callers import Caller
from portal.gateway.threads import in_database_thread
from scheduling.config import cluster_config

# An idle tunnel is then closed, which ends the node's tunnel endpoint and frees its memory.
IDLE_SECONDS = 300


_ENDPOINT_ROLE = "tunnel"  # The name by which the agent starts its tunnel endpoint.


class Tunnels:
    """At most one tunnel to each node, each over its own SSH connection."""

    def __init__(self, on_call: Callable[[StreamEndpoint, Caller], Awaitable[None]]) -> None:
        """`on_call` serves each connection that a command on a node opens."""
        self._on_call = on_call
        self._ssh_threads = ThreadPoolExecutor(32)
        self._tunnels: dict[int, asyncio.Future[Tunnel | None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def join(
        self,
        endpoint: StreamEndpoint,
        node: int,
        attempt: int,
        session: str,
        already_read: bytes = b"",
    ) -> None:
        """Carry a session between `endpoint` and a node, until either side closes."""
        if tunnel := await asyncio.shield(self.open(node)):
            stream = tunnel.open({"attempt": attempt, "session": session})
            await stream.write(already_read)
            await splice(endpoint, stream)

    def open(self, node: int) -> asyncio.Future[Tunnel | None]:
        """Return a future for the node's tunnel, opening one if needed.

        It gives None on failure.
        """
        if node not in self._tunnels:
            self._tunnels[node] = asyncio.get_running_loop().create_future()
            task = asyncio.create_task(self._run_tunnel(node, self._tunnels[node]))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        return self._tunnels[node]

    async def _run_tunnel(self, node: int, opened: asyncio.Future[Tunnel | None]) -> None:
        async def from_node(stream: Stream, header: Message) -> None:
            await self._on_call(stream, Caller(str(header["account"]), int(header["uid"]), node))

        def connect() -> transport.Stream:
            connection = stack.enter_context(closing(transport.connect(target)))
            return stack.enter_context(
                closing(connection.run_agent(_ENDPOINT_ROLE, connection.spool))
            )

        loop = asyncio.get_running_loop()
        stack = ExitStack()
        try:
            config = await in_database_thread(cluster_config.current)
            target = config.nodes[node].target(config.site.key)
            channel = await loop.run_in_executor(self._ssh_threads, connect)
            tunnel = Tunnel(channel.recv, channel.sendall, from_node, 2)
            opened.set_result(tunnel)
            await tunnel.run(IDLE_SECONDS)
        except (*transport.FAILURES, KeyError, db.Error):
            opened.set_result(None)  # The scheduler logs a node's failures, and callers try again.
            await asyncio.sleep(1)
        finally:
            del self._tunnels[node]
            await loop.run_in_executor(self._ssh_threads, stack.close)
