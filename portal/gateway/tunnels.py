"""The trunks to the nodes' gates. Each is opened when it is wanted, and closed when idle."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from django import db

from nodes.agent.protocol import Message
from nodes.agent.tunnel.multiplexer import Stream, StreamEndpoint, Tunnel, splice
from nodes.ssh import transport
from portal.commands.common.callers import Caller
from portal.gateway.threads import with_database
from scheduling.config import cluster_config

IDLE_SECONDS = 300  # After which a trunk is closed, and its gate leaves the node's memory.


class Tunnels:
    def __init__(self, answer: Callable[[StreamEndpoint, Caller], Awaitable[None]]) -> None:
        """`answer` is for the calls that come from nodes."""
        self._answer, self._dialling = answer, ThreadPoolExecutor(32)
        self._trunks: dict[int, asyncio.Future[Tunnel | None]] = {}
        self._keepers: set[asyncio.Task[None]] = set()

    async def join(
        self, end: StreamEndpoint, node: int, attempt: int, session: str, sent: bytes = b""
    ) -> None:
        """Carry a session until either side leaves. `sent` has been read from `end` already."""
        if tunnel := await asyncio.shield(self.to(node)):
            await (line := tunnel.open({"attempt": attempt, "session": session})).write(sent)
            await splice(end, line)

    def to(self, node: int) -> asyncio.Future[Tunnel | None]:
        if node not in self._trunks:
            self._trunks[node] = asyncio.get_running_loop().create_future()
            self._keepers.add(task := asyncio.create_task(self._keep(node, self._trunks[node])))
            task.add_done_callback(self._keepers.discard)
        return self._trunks[node]

    async def _keep(self, node: int, opened: asyncio.Future[Tunnel | None]) -> None:
        async def from_node(line: Stream, header: Message) -> None:
            await self._answer(line, Caller(str(header["account"]), int(header["uid"]), node))

        def dial() -> transport.Stream:
            link = stack.enter_context(closing(transport.connect(target)))
            return stack.enter_context(closing(link.run_agent("gate", link.spool)))

        loop, stack = asyncio.get_running_loop(), ExitStack()
        try:
            config = await with_database(cluster_config.current)
            target = config.nodes[node].target(config.site.key)
            stream = await loop.run_in_executor(self._dialling, dial)
            opened.set_result(tunnel := Tunnel(stream.recv, stream.sendall, from_node, 2))
            await tunnel.run(IDLE_SECONDS)
        except (*transport.FAILURES, KeyError, db.Error):
            opened.set_result(None)  # The loop logs a node's trouble, and callers try again.
            await asyncio.sleep(1)
        finally:
            del self._trunks[node]
            await loop.run_in_executor(self._dialling, stack.close)
