"""Passes a browser's WebSocket from the web server, which has few threads, to the gateway.

A view decides whether the user may connect. The connection's descriptor then travels with a ticket,
over a socket in the home's private directory, which no other account can reach.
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
from portal.gateway.threads import in_database_thread
from portal.gateway.tunnels import Tunnels
from portal.gateway.websocket import WebSocket
from scheduling.models import Token

CHECK_SECONDS = 30  # How often an open terminal's sign-in is checked again.
_HANDSHAKE_HEADERS = ("Connection", "Upgrade", "Sec-WebSocket-Key", "Sec-WebSocket-Version")


class Ticket(NamedTuple):
    """The session that a browser may connect to, and the credential that allowed it."""

    node: int
    attempt: int
    session: str
    user: int
    cookie: str = ""  # The key of the Django session, unless the user came with an API token.
    token: str = ""

    def is_valid(self) -> bool:
        """Return whether the user's sign-in or token still holds."""
        if self.token:
            return bool(Token.owner_of(self.token))
        is_active = User.objects.filter(pk=self.user, is_active=True).exists()
        return is_active and bool(SessionStore(self.cookie).load())


def hand_over(request: HttpRequest, ticket: Ticket) -> HttpResponse | None:
    """Pass the request's connection to the gateway. This runs in the web server.

    Returns a response that nobody will read, or None if the request is not a WebSocket handshake.
    Raises OSError if the gateway cannot be reached.
    """
    headers = {name: request.headers.get(name, "") for name in _HANDSHAKE_HEADERS}
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        return None
    response = ServerProtocol().accept(Request("/", Headers(headers)))
    connection = request.META.get("gunicorn.socket")
    if response.status_code != 101 or not connection:
        return None
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as gateway:
        gateway.settimeout(2)
        with short_path(str(home.HANDOVER_SOCKET)) as address:
            gateway.connect(address)
        message = json.dumps([response.serialize().decode(), ticket])
        socket.send_fds(gateway, [message.encode()], [connection.fileno()])
    # gunicorn would go on to write a response and shut the connection down. So its descriptor is
    # replaced with a socket whose peer has closed.
    stand_in, closed_peer = socket.socketpair()
    with stand_in, closed_peer:
        os.dup2(stand_in.fileno(), connection.fileno(), inheritable=False)
    return HttpResponse(status=101)


def listen(tunnels: Tunnels) -> None:
    """Start accepting connections from `hand_over`. This runs in the gateway."""

    def accept() -> None:
        message, descriptors, *_ = socket.recv_fds(listener, 4096, 1)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            handshake_response, ticket = json.loads(message)
            serving = _serve(
                socket.socket(fileno=descriptor), handshake_response, Ticket(*ticket), tunnels
            )
            task = asyncio.create_task(serving)
            tasks.add(task)
            task.add_done_callback(tasks.discard)

    tasks: set[asyncio.Task[None]] = set()  # The event loop keeps only weak references to tasks.
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    home.HANDOVER_SOCKET.unlink(missing_ok=True)
    with short_path(str(home.HANDOVER_SOCKET)) as address:
        listener.bind(address)
    asyncio.get_running_loop().add_reader(listener, accept)


async def _serve(
    connection: socket.socket, handshake_response: str, ticket: Ticket, tunnels: Tunnels
) -> None:
    """Finish the handshake, and carry the session until it ends or the user signs out."""

    async def drop_at_sign_out() -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            with suppress(db.Error):
                if not await in_database_thread(ticket.is_valid):
                    return browser.drop()

    reader, writer = await asyncio.open_connection(sock=connection)
    writer.write(handshake_response.encode())
    browser = WebSocket(reader, writer)
    sign_out_check = asyncio.create_task(drop_at_sign_out())
    try:
        await tunnels.join(browser, ticket.node, ticket.attempt, ticket.session)
    finally:
        sign_out_check.cancel()
        browser.drop()
