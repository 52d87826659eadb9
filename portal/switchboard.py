"""The process that joins connections: it has the trunks to the nodes' gates.

    a command on a node         ->  the web server, with the node's word for who is calling
    a session from anywhere     ->  the shepherd of the caller's own attempt, on one of its nodes
    a call to stage files       ->  answered here, since it may take hours

It keeps nothing. If it restarts, commands call again and sessions go on where they were.
"""

import asyncio
import json
import re
import resource
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import TypeVar

from django import db

from nodes import transport
from nodes.agent.accounts import peer_uid
from nodes.agent.protocol import Message
from nodes.agent.spool import short_path
from nodes.agent.trunk import End, Line, Socket, Trunk, splice
from portal import home
from portal.client import wire
from portal.commands import server
from portal.commands.call import Call
from portal.commands.callers import Caller
from scheduling import site_view
from scheduling.loop import wake
from scheduling.models import Attempt
from scheduling.refusals import Refusal

IDLE_SECONDS = 300  # After which a trunk is closed, and its gate leaves the node's memory.
REQUEST_SECONDS = 60
Result = TypeVar("Result")


def run(listener: socket.socket) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.run(Switchboard().serve(listener))


async def _in(pool: ThreadPoolExecutor, work: Callable[[], Result]) -> Result:
    def with_database() -> Result:
        db.close_old_connections()
        return work()

    return await asyncio.get_running_loop().run_in_executor(pool, with_database)


class Switchboard:
    def __init__(self) -> None:
        self._trunks: dict[int, asyncio.Future[Trunk | None]] = {}
        self._keepers: set[asyncio.Task[None]] = set()
        self._database, self._copying = ThreadPoolExecutor(2), ThreadPoolExecutor(8)
        self._dialling = ThreadPoolExecutor(32)

    async def serve(self, listener: socket.socket) -> None:
        async def from_here(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            uid = peer_uid(writer.get_extra_info("socket"))
            caller = await _in(self._database, lambda: Caller.here(uid))
            await self._answer(Socket(reader, writer), caller)

        bell = wake.listen_for_rings()
        asyncio.get_running_loop().add_reader(bell, lambda: self._trunk(int(bell.recv(32))))
        await (await asyncio.start_unix_server(from_here, sock=listener)).serve_forever()

    # Trunks

    def _trunk(self, node: int) -> asyncio.Future[Trunk | None]:
        if node not in self._trunks:
            self._trunks[node] = asyncio.get_running_loop().create_future()
            self._keepers.add(task := asyncio.create_task(self._keep(node, self._trunks[node])))
            task.add_done_callback(self._keepers.discard)
        return self._trunks[node]

    async def _keep(self, node: int, opened: asyncio.Future[Trunk | None]) -> None:
        async def from_node(line: Line, header: Message) -> None:
            await self._answer(line, Caller(str(header["account"]), int(header["uid"]), node))

        def dial() -> transport.Stream:
            link = stack.enter_context(closing(transport.connect(target)))
            return stack.enter_context(closing(link.run_agent("gate", link.spool)))

        loop, stack = asyncio.get_running_loop(), ExitStack()
        try:
            view = await _in(self._database, site_view.current)
            target = view.nodes[node].target(view.site.key)
            stream = await loop.run_in_executor(self._dialling, dial)
            opened.set_result(trunk := Trunk(stream.recv, stream.sendall, from_node, 2))
            await trunk.run(IDLE_SECONDS)
        except (*transport.FAILURES, KeyError, db.Error):
            opened.set_result(None)  # The loop logs a node's trouble, and callers try again.
            await asyncio.sleep(1)
        finally:
            del self._trunks[node]
            await loop.run_in_executor(self._dialling, stack.close)

    # Callers

    async def _answer(self, end: End, caller: Caller) -> None:
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                first, rest = await _read_to(end, b"", b"\n")
                if not first.startswith(b"SESSION "):
                    body = await _read_body(end, rest)
            if first.startswith(b"SESSION "):
                await self._join(end, caller, json.loads(first.removeprefix(b"SESSION ")), rest)
            else:
                await self._call(end, caller, body)
        except (OSError, ValueError, KeyError, TypeError, RecursionError, Refusal, db.Error):
            pass  # To the caller this is a broken way, and it asks the web server why.
        finally:
            end.drop()

    async def _join(self, end: End, caller: Caller, wanted: Message, sent: bytes) -> None:
        def find_node() -> int:
            own = Attempt.objects.filter(job__owner=caller.user(site_view.current()), ended_at=None)
            placements = own.filter(pk=int(wanted["attempt"])).values_list("placement", flat=True)
            nodes = {part["name"]: part["node"] for found in placements for part in found}
            return int(nodes[wanted["node"]])

        header = {"attempt": int(wanted["attempt"]), "session": str(wanted["session"])[:32]}
        if trunk := await asyncio.shield(self._trunk(await _in(self._database, find_node))):
            await (line := trunk.open(header)).write(sent)
            await splice(end, line)

    async def _call(self, end: End, caller: Caller, body: bytes) -> None:
        if (call := Call(wire.unpack(body), caller)).name == "fairway-stage":

            def stage() -> bytes:
                with closing(db.connection):
                    return server.answer(call)

            await end.write(b"HTTP/1.0 200 OK\r\n\r\n" + await _in(self._copying, stage))
            return
        with short_path(str(home.SOCKET)) as address:
            web = Socket(*await asyncio.open_unix_connection(address))
        try:
            lines = ["POST / HTTP/1.0", f"Content-Length: {len(body)}"]
            lines += [f"Fairway-Caller: {json.dumps(caller)}", "", ""]
            await web.write("\r\n".join(lines).encode() + body)
            received = bytearray()
            with suppress(OSError):
                while not received.endswith(b"end 0\n") or not _is_whole(received):
                    if not (data := await web.read()):
                        break
                    received += data
            await end.write(bytes(received))
        finally:
            web.drop()


def _is_whole(answer: bytearray) -> bool:
    head, _, body = answer.partition(b"\r\n\r\n")
    return len(body) >= _length(bytes(head))


def _length(head: bytes) -> int:
    found = re.search(rb"Content-Length: (\d{1,12})", head)
    return int(found[1]) if found else 0


async def _read_to(end: End, data: bytes, mark: bytes) -> tuple[bytes, bytes]:
    while mark not in data:
        if len(data) > 4096 or not (more := await end.read()):
            raise ValueError
        data += more
    before, _, after = data.partition(mark)
    return before, after


async def _read_body(end: End, data: bytes) -> bytes:
    head, start = await _read_to(end, data, b"\r\n\r\n")
    if (length := _length(head)) > server.MAX_CALL_BYTES:
        await end.write(b"HTTP/1.0 200 OK\r\n\r\n" + server.TOO_LARGE)
        raise ValueError
    body = bytearray(start)
    while len(body) < length:
        if not (more := await end.read()):
            raise ValueError
        body += more
    return bytes(body)
