"""Commands' calls that come by the switchboard: reading one, and having it answered."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from django import db

from nodes.agent.spool import short_path
from nodes.agent.trunk import End, Socket
from portal import home
from portal.client import wire
from portal.commands import server
from portal.commands.call import Call
from portal.commands.callers import Caller
from portal.switchboard.threads import with_database

_COPYING = ThreadPoolExecutor(8)


async def answer(end: End, caller: Caller, body: bytes) -> None:
    if (call := Call(wire.unpack(body), caller)).name == "fairway-stage":

        def stage() -> bytes:
            with closing(db.connection):
                return server.answer(call)

        await end.write(b"HTTP/1.0 200 OK\r\n\r\n" + await with_database(stage, _COPYING))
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


async def read_to(end: End, data: bytes, mark: bytes) -> tuple[bytes, bytes]:
    while mark not in data:
        if len(data) > 4096 or not (more := await end.read()):
            raise ValueError
        data += more
    before, _, after = data.partition(mark)
    return before, after


async def read_body(end: End, data: bytes) -> bytes:
    head, start = await read_to(end, data, b"\r\n\r\n")
    if (length := _length(head)) > server.MAX_CALL_BYTES:
        await end.write(b"HTTP/1.0 200 OK\r\n\r\n" + server.TOO_LARGE)
        raise ValueError
    body = bytearray(start)
    while len(body) < length:
        if not (more := await end.read()):
            raise ValueError
        body += more
    return bytes(body)
