"""Finds the client's address when a reverse proxy on this host has forwarded the request."""

import socket
from wsgiref.types import WSGIEnvironment

from nodes.agent.util.accounts import is_system_uid, peer_uid
from portal.config import home


def client_address(peer: socket.socket, environ: WSGIEnvironment) -> str:
    """Return the client's IP address. X-Forwarded-For counts only if the peer is a local proxy.

    The proxy itself adds the header's last address. The client could have forged the others.
    """
    if peer.family == socket.AF_UNIX:
        peer_address = "127.0.0.1"
        is_proxy = is_system_uid(peer_uid(peer))
    else:
        peer_address = str(environ.get("REMOTE_ADDR", ""))
        is_proxy = bool(home.URL) and peer_address in ("127.0.0.1", "::1")
    forwarded = environ.get("HTTP_X_FORWARDED_FOR", "").rpartition(",")[2].strip()
    return forwarded if is_proxy and forwarded else peer_address
