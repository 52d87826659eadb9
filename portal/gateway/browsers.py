"""Passing a browser's connection from the web server, which has few threads, to the switchboard.

A view decides who may come in. The descriptor then travels with a ticket, over a socket in the
home's private directory, which no other account can reach.
"""

import asyncio
import json
import os
import socket
from contextlib import suppress
from typing import NamedTuple

from django import db
from django.contrib.auth.models import User
from django.contrib.sessions.backends.db import SessionStore
from django.http import HttpRequest, HttpResponse
from websockets.datastructures import Headers
from websockets.http11 import Request
from websockets.server import ServerProtocol

from nodes.agent.state.spool import short_path
from portal.config import home
from portal.gateway.threads import with_database
from portal.gateway.tunnels import Tunnels
from portal.gateway.websocket import WebSocket
from scheduling.models import Token

CHECK_SECONDS = 30
_HANDSHAKE = ("Connection", "Upgrade", "Sec-WebSocket-Key", "Sec-WebSocket-Version")


class Ticket(NamedTuple):
    node: int
    attempt: int
    session: str
    user: int
    cookie: str = ""  # One of these two is what the user came in by.
    token: str = ""

    def is_valid(self) -> bool:
        if self.token:
            return bool(Token.owner_of(self.token))
        is_active = User.objects.filter(pk=self.user, is_active=True).exists()
        return is_active and bool(SessionStore(self.cookie).load())


def hand_over(request: HttpRequest, ticket: Ticket) -> HttpResponse | None:
    """In the web server. None if the request is no WebSocket handshake. Raises OSError."""
    given = {name: request.headers.get(name, "") for name in _HANDSHAKE}
    if not all(value.isascii() and value.isprintable() for value in given.values()):
        return None
    answer = ServerProtocol().accept(Request("/", Headers(given)))
    if answer.status_code != 101 or not (connection := request.META.get("gunicorn.socket")):
        return None
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as way:
        way.settimeout(2)
        with short_path(str(home.BROWSERS)) as address:
            way.connect(address)
        message = json.dumps([answer.serialize().decode(), ticket])
        socket.send_fds(way, [message.encode()], [connection.fileno()])
    # Gunicorn would go on to answer and shut down. It gets a socket whose client has left instead.
    stand_in, far = socket.socketpair()
    with stand_in, far:
        os.dup2(stand_in.fileno(), connection.fileno(), inheritable=False)
    return HttpResponse(status=101)


def listen(tunnels: Tunnels) -> None:
    """In the switchboard."""

    def take() -> None:
        message, descriptors, *_ = socket.recv_fds(door, 4096, 1)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            greeting, ticket = json.loads(message)
            visit = _serve(socket.socket(fileno=descriptor), greeting, Ticket(*ticket), tunnels)
            visits.add(task := asyncio.create_task(visit))
            task.add_done_callback(visits.discard)

    door, visits = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM), set[asyncio.Task[None]]()
    home.BROWSERS.unlink(missing_ok=True)
    with short_path(str(home.BROWSERS)) as address:
        door.bind(address)
    asyncio.get_running_loop().add_reader(door, take)


async def _serve(
    connection: socket.socket, greeting: str, ticket: Ticket, tunnels: Tunnels
) -> None:
    async def end_at_sign_out() -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            with suppress(db.Error):
                if not await with_database(ticket.is_valid):
                    return browser.drop()

    reader, writer = await asyncio.open_connection(sock=connection)
    writer.write(greeting.encode())
    browser, watch = WebSocket(reader, writer), asyncio.create_task(end_at_sign_out())
    try:
        await tunnels.join(browser, ticket.node, ticket.attempt, ticket.session)
    finally:
        watch.cancel()
        browser.drop()
