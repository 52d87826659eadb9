"""The client for a machine outside the cluster, which calls the portal by HTTPS with an API token.

This is the entry point of fairway.pyz, and it runs on any operating system.
"""

from __future__ import annotations

import http.client
import ipaddress
import os
import platform
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator

from . import COMMANDS
from .main import describe_call, run
from .server_connection import CUT_SHORT, RETRY_SECONDS, ServerSockets, fail, read_answer

USAGE = """\
usage: python fairway.pyz COMMAND [ARGUMENT ...]

FAIRWAY_URL        the portal's address
FAIRWAY_TOKEN      your API token
FAIRWAY_DIRECTORY  the directory on the cluster that jobs are submitted from; by default your home
"""
TIMEOUT_SECONDS = 600  # A call may wait for its turn behind the user's others.
_FORWARDED_VARIABLES = ("FAIRWAY_FLAVOUR", "TZ")  # The rest of the environment is not sent.


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A handler that follows no redirect, since the token would be sent to the new address."""

    def redirect_request(self, *_: object) -> None:
        """Return None, which makes urllib raise HTTPError."""


class _HttpsServer(ServerSockets):
    """The server as it is reached through the API, in place of its Unix sockets."""

    def __init__(self, url: str, token: str) -> None:
        self.url = f"{url.rstrip('/')}/api/v1/commands/"
        self.token = token

    def ask_once(self, body: bytes, is_slow: bool = False) -> Iterator[tuple[str, bytes]]:
        headers = {"Authorization": f"Bearer {self.token}"}
        headers["Content-Type"] = "application/octet-stream"
        request = urllib.request.Request(self.url, body, headers)
        opener = urllib.request.build_opener(_NoRedirects)
        with opener.open(request, None, TIMEOUT_SECONDS) as answer:
            last_part = yield from read_answer(iter(lambda: answer.read1(1 << 18), b""))
        yield from last_part

    def ask(
        self, body: bytes, retry_forever: bool, is_slow: bool = False
    ) -> Iterator[tuple[str, bytes]]:
        has_yielded = False
        while True:
            try:
                for field in self.ask_once(body):
                    has_yielded = True
                    yield field
                return
            except (OSError, ValueError, http.client.HTTPException) as error:
                if has_yielded:  # Another call would repeat the output.
                    fail(CUT_SHORT)
                code = getattr(error, "code", 503)
                if code == 401:
                    fail("the portal does not know the token in FAIRWAY_TOKEN")
                if not retry_forever or code < 500:
                    fail(f"cannot use {self.url}: {getattr(error, 'reason', error)}")
            time.sleep(RETRY_SECONDS / 10)


def _protects_token(url: str) -> bool:
    """Return whether the URL is HTTPS, or is plain HTTP that never leaves this machine."""
    parts = urllib.parse.urlsplit(url)
    if parts.scheme != "http" or parts.hostname == "localhost":
        return parts.scheme in ("http", "https")
    try:
        return ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return False


def main() -> None:
    """Run the command that the program's own name, or else its first argument, names."""
    if os.path.basename(sys.argv[0]) not in COMMANDS:
        del sys.argv[0]
    url, token = (os.environ.get(f"FAIRWAY_{name}", "").strip() for name in ("URL", "TOKEN"))
    if not (url and token and sys.argv and os.path.basename(sys.argv[0]) in COMMANDS):
        sys.exit(f"{USAGE}\nCommands: {' '.join(COMMANDS)}")
    if not _protects_token(url):
        fail("FAIRWAY_URL must start with https://, or the token could be read on the way")
    if sys.platform == "win32":
        import msvcrt

        msvcrt.setmode(0, os.O_BINARY)
    settings = {name: os.environ[name] for name in _FORWARDED_VARIABLES if name in os.environ}
    call = describe_call(settings, os.environ.get("FAIRWAY_DIRECTORY", ""), platform.node() or "-")
    sys.exit(run(_HttpsServer(url, token), call))
