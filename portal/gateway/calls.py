"""Reads the calls that user commands send to the gateway, and has them answered."""

import asyncio
import json
import math
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from weakref import WeakValueDictionary

import h11
from django import db

from nodes.agent.state.spool import short_path
from nodes.agent.tunnel.multiplexer import SocketEndpoint, StreamEndpoint
from portal.client import wire
from portal.commands import server
from portal.commands.common.call import Call
from portal.commands.common.callers import Caller
from portal.config import home
from portal.gateway.threads import in_database_thread

MAX_CALLS_PER_ACCOUNT = 100  # More wait here, so that they use up no web worker's connections.
WINDOW_BYTES = 4 * wire.ACKNOWLEDGED_BYTES  # How far an answer may be ahead of its client.
_STAGING_THREADS = ThreadPoolExecutor(8)
_OK = b"HTTP/1.0 200 OK\r\n\r\n"
_calls_of_account = WeakValueDictionary[str, asyncio.Semaphore]()


class _Client:
    """The client of a call, which may acknowledge the answer: see portal/client/wire.py."""

    def __init__(self, endpoint: StreamEndpoint, acknowledges: bool) -> None:
        self._endpoint = endpoint
        self._room = WINDOW_BYTES if acknowledges else math.inf
        self._acknowledged = asyncio.Event()

    async def write(self, data: bytes) -> None:
        while self._room <= 0:
            self._acknowledged.clear()
            await self._acknowledged.wait()
        self._room -= len(data)
        await self._endpoint.write(data)

    async def read_until_gone(self) -> None:
        while acknowledgements := await self._endpoint.read():
            self._room += len(acknowledgements) * wire.ACKNOWLEDGED_BYTES
            self._acknowledged.set()


async def answer(endpoint: StreamEndpoint, caller: Caller, body: bytes) -> None:
    """Answer a call: stage files in this process, and forward anything else to the web server."""
    fields = wire.unpack(body, server.MAX_FIELDS)
    if ("name", b"fairway-stage") in fields:

        def stage() -> bytes:
            with closing(db.connection):
                return server.respond(Call(fields, caller))

        await endpoint.write(_OK + await in_database_thread(stage, _STAGING_THREADS))
        return
    client = _Client(endpoint, ("acknowledges", b"") in fields)
    tasks = [*map(asyncio.create_task, (_forward(client, caller, body), client.read_until_gone()))]
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()


async def _forward(client: _Client, caller: Caller, body: bytes) -> None:
    """Send a call to the web server, and relay the answer. Cancelling this stops the command."""
    calls = _calls_of_account.setdefault(caller.account, asyncio.Semaphore(MAX_CALLS_PER_ACCOUNT))
    async with calls:
        with short_path(str(home.SOCKET)) as address:
            web_server = SocketEndpoint(*await asyncio.open_unix_connection(address))
        try:
            headers = {"Host": "fairway", "Connection": "close", "Content-Length": str(len(body))}
            headers["Fairway-Caller"] = json.dumps(caller)
            http = h11.Connection(h11.CLIENT)
            head = http.send(h11.Request(method="POST", target="/", headers=[*headers.items()]))
            await web_server.write(head + body)
            unsent_head = _OK
            async for data in _message_body(http, web_server):
                await client.write(unsent_head + data)
                unsent_head = b""
        finally:
            web_server.drop()


async def _message_body(http: h11.Connection, endpoint: StreamEndpoint) -> AsyncIterator[bytes]:
    """Yield the body of the next HTTP request or response, as it arrives.

    Raises ValueError if the message is cut short, too large or not HTTP.
    """
    try:
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                http.receive_data(await endpoint.read())
            elif isinstance(event, h11.Data):
                yield bytes(event.data)
            elif isinstance(event, h11.Request):
                headers = dict(event.headers)
                is_unbounded = b"transfer-encoding" in headers
                if is_unbounded or int(headers.get(b"content-length", 0)) > server.MAX_CALL_BYTES:
                    await endpoint.write(_OK + server.TOO_LARGE)
                    raise ValueError
            elif not isinstance(event, h11.Response):
                raise ValueError
    except h11.RemoteProtocolError:
        raise ValueError from None


async def read_until(
    endpoint: StreamEndpoint, data: bytes, separator: bytes
) -> tuple[bytes, bytes]:
    """Read up to a separator, and return what precedes and what follows it. Raises ValueError."""
    while separator not in data:
        more = await endpoint.read() if len(data) <= 4096 else b""
        if not more:
            raise ValueError
        data += more
    before, _, after = data.partition(separator)
    return before, after


async def read_body(endpoint: StreamEndpoint, data: bytes) -> bytes:
    """Return the body of a call. `data` is what has been read after the request's first line."""
    http = h11.Connection(h11.SERVER)
    http.receive_data(b"POST / HTTP/1.0\r\n" + data)
    return b"".join([data async for data in _message_body(http, endpoint)])
