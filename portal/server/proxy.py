"""Whose request it is, when a proxy on this host has passed it on."""

import socket
from wsgiref.types import WSGIEnvironment

from nodes.agent.util.accounts import is_system_uid, peer_uid
from portal.config import home


def client_address(peer: socket.socket, environ: WSGIEnvironment) -> str:
    """The last address in the header is the proxy's own word. Those before it are the client's."""
    own = str(environ.get("REMOTE_ADDR", ""))
    if peer.family == socket.AF_UNIX:
        own, is_proxy = "127.0.0.1", is_system_uid(peer_uid(peer))
    else:
        is_proxy = bool(home.URL) and own in ("127.0.0.1", "::1")
    given = environ.get("HTTP_X_FORWARDED_FOR", "").rpartition(",")[2].strip()
    return given if is_proxy and given else own
