"""The commands on a machine outside the cluster, of any operating system: HTTPS and a token."""

from __future__ import annotations

import ipaddress
import os
import platform
import sys
import time
import urllib.error
import urllib.parse
import urllib.request

from . import COMMANDS, wire
from .main import describe_call, run
from .server_connection import RETRY_SECONDS, ServerSockets, fail

USAGE = """\
usage: python fairway.pyz COMMAND [ARGUMENT ...]

FAIRWAY_URL        the portal's address
FAIRWAY_TOKEN      your API token
FAIRWAY_DIRECTORY  the directory on the cluster that jobs are submitted from; by default your home
"""
_SETTINGS = ("FAIRWAY_FLAVOUR", "TZ")  # The rest of a laptop's environment stays there.


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object) -> None:
        """The token would go along."""


class _Web(ServerSockets):
    def __init__(self, url: str, token: str) -> None:
        self.url, self.token = f"{url.rstrip('/')}/api/v1/commands/", token

    def ask(self, body: bytes, patient: bool, long: bool = False) -> wire.Fields:
        headers = {"Authorization": f"Bearer {self.token}"}
        headers["Content-Type"] = "application/octet-stream"
        request = urllib.request.Request(self.url, body, headers)
        while True:
            try:
                with urllib.request.build_opener(_NoRedirects).open(request, None, 120) as answer:
                    return wire.unpack(answer.read())
            except (OSError, ValueError) as error:
                code = getattr(error, "code", 503)
                if code == 401:
                    fail("the portal does not know the token in FAIRWAY_TOKEN")
                if not patient or code < 500:
                    fail(f"cannot use {self.url}: {getattr(error, 'reason', error)}")
            time.sleep(RETRY_SECONDS / 10)


def _is_private(url: str) -> bool:
    parts = urllib.parse.urlsplit(url)
    if parts.scheme != "http" or parts.hostname == "localhost":
        return parts.scheme in ("http", "https")
    try:
        return ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return False


def main() -> None:
    """The command is the name that the program was called by, or else its first argument."""
    if os.path.basename(sys.argv[0]) not in COMMANDS:
        del sys.argv[0]
    url, token = (os.environ.get(f"FAIRWAY_{name}", "").strip() for name in ("URL", "TOKEN"))
    if not (url and token and sys.argv and os.path.basename(sys.argv[0]) in COMMANDS):
        sys.exit(f"{USAGE}\nCommands: {' '.join(COMMANDS)}")
    if not _is_private(url):
        fail("FAIRWAY_URL must start with https://, or the token could be read on the way")
    if sys.platform == "win32":
        import msvcrt

        msvcrt.setmode(0, os.O_BINARY)
    settings = {name: os.environ[name] for name in _SETTINGS if name in os.environ}
    call = describe_call(settings, os.environ.get("FAIRWAY_DIRECTORY", ""), platform.node() or "-")
    sys.exit(run(_Web(url, token), call))
