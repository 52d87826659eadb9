"""Reads the calls that user commands send to the gateway, and has them answered."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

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

_STAGING_THREADS = ThreadPoolExecutor(8)
_OK = b"HTTP/1.0 200 OK\r\n\r\n"


async def answer(endpoint: StreamEndpoint, caller: Caller, body: bytes) -> None:
    """Answer a call: stage files in this process, and forward anything else to the web server."""
    call = Call(wire.unpack(body), caller)
    if call.name == "fairway-stage":

        def stage() -> bytes:
            with closing(db.connection):
                return server.respond(call)

        await endpoint.write(_OK + await in_database_thread(stage, _STAGING_THREADS))
        return
    with short_path(str(home.SOCKET)) as address:
        web_server = SocketEndpoint(*await asyncio.open_unix_connection(address))
    try:
        headers = {"Host": "fairway", "Connection": "close", "Content-Length": str(len(body))}
        headers["Fairway-Caller"] = json.dumps(caller)
        http = h11.Connection(h11.CLIENT)
        head = http.send(h11.Request(method="POST", target="/", headers=[*headers.items()]))
        await web_server.write(head + body)
        await endpoint.write(_OK + await _read_message_body(http, web_server))
    finally:
        web_server.drop()


async def _read_message_body(http: h11.Connection, endpoint: StreamEndpoint) -> bytes:
    """Return the body of the next HTTP request or response.

    Raises ValueError if the message is cut short, too large or not HTTP.
    """
    body = bytearray()
    try:
        while True:
            event = http.next_event()
            if isinstance(event, h11.EndOfMessage):
                break
            if event is h11.NEED_DATA:
                http.receive_data(await endpoint.read())
            elif isinstance(event, h11.Data):
                body += event.data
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
    return bytes(body)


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
    return await _read_message_body(http, endpoint)
