"""Commands' calls that come by the switchboard: reading one, and having it answered."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import h11
from django import db

from nodes.agent.state.spool import short_path
from nodes.agent.tunnel.multiplexer import Socket, StreamEndpoint
from portal.client import wire
from portal.commands import server
from portal.commands.common.call import Call
from portal.commands.common.callers import Caller
from portal.config import home
from portal.gateway.threads import with_database

_COPYING = ThreadPoolExecutor(8)
_OK = b"HTTP/1.0 200 OK\r\n\r\n"


async def answer(end: StreamEndpoint, caller: Caller, body: bytes) -> None:
    if (call := Call(wire.unpack(body), caller)).name == "fairway-stage":

        def stage() -> bytes:
            with closing(db.connection):
                return server.answer(call)

        await end.write(_OK + await with_database(stage, _COPYING))
        return
    with short_path(str(home.SOCKET)) as address:
        web = Socket(*await asyncio.open_unix_connection(address))
    try:
        headers = {"Host": "fairway", "Connection": "close", "Content-Length": str(len(body))}
        headers["Fairway-Caller"] = json.dumps(caller)
        http = h11.Connection(h11.CLIENT)
        head = http.send(h11.Request(method="POST", target="/", headers=[*headers.items()]))
        await web.write(head + body)
        await end.write(_OK + await _body(http, web))
    finally:
        web.drop()


async def _body(http: h11.Connection, end: StreamEndpoint) -> bytes:
    """Of the next request or response. Raises ValueError if it is cut short or is not HTTP."""
    body = bytearray()
    try:
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                http.receive_data(await end.read())
            elif isinstance(event, h11.Data):
                body += event.data
            elif isinstance(event, h11.Request):
                headers = dict(event.headers)
                is_unbounded = b"transfer-encoding" in headers
                if is_unbounded or int(headers.get(b"content-length", 0)) > server.MAX_CALL_BYTES:
                    await end.write(_OK + server.TOO_LARGE)
                    raise ValueError
            elif not isinstance(event, h11.Response):
                raise ValueError
    except h11.RemoteProtocolError:
        raise ValueError from None
    return bytes(body)


async def read_to(end: StreamEndpoint, data: bytes, mark: bytes) -> tuple[bytes, bytes]:
    while mark not in data:
        if len(data) > 4096 or not (more := await end.read()):
            raise ValueError
        data += more
    before, _, after = data.partition(mark)
    return before, after


async def read_body(end: StreamEndpoint, data: bytes) -> bytes:
    """`data` is what has come after the request's first line."""
    http = h11.Connection(h11.SERVER)
    http.receive_data(b"POST / HTTP/1.0\r\n" + data)
    return await _body(http, end)
