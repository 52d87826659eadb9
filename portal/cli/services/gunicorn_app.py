"""Opens the web server's sockets, and runs gunicorn on them."""

import errno
import logging
import os
import socket
from pathlib import Path

from django.conf import settings
from gunicorn.app.base import BaseApplication
from gunicorn.glogging import Logger

from nodes.agent.state.spool import short_path
from portal.cli import CommandError
from portal.config import home

DEFAULT_PORT = 8000


def listen(host: str, port: int | None) -> socket.socket:
    """Return a listening TCP socket, or raise CommandError."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    port = DEFAULT_PORT if port is None else port
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise CommandError(f"port {port} is in use; choose another with --port") from None
        raise CommandError(f"cannot listen on {host}, port {port}: {error.strerror}") from None


def record_address(listener: socket.socket) -> None:
    """Record the URL of a listening socket for other commands, and let Django accept its host."""
    name, port = listener.getsockname()[:2]
    if name in ("0.0.0.0", "::"):
        name = socket.gethostname()
    name = f"[{name}]" if ":" in name else name
    settings.ALLOWED_HOSTS.append(name)
    home.ADDRESS.write_text(f"http://{name}:{port}\n")


def listen_on_unix_socket(path: Path) -> socket.socket:
    """Return a listening Unix socket that any user may connect to.

    That is safe, since the kernel identifies each caller to the server.
    """
    listener = socket.socket(socket.AF_UNIX)
    path.unlink(missing_ok=True)
    with short_path(str(path)) as address:
        listener.bind(address)
    path.chmod(0o666)
    listener.listen(2048)
    return listener


def is_serving(path: Path) -> bool:
    """Return whether a worker answers on the command socket.

    A connection alone proves nothing, since the socket accepts connections before any worker runs.
    """
    with socket.socket(socket.AF_UNIX) as connection, short_path(str(path)) as address:
        connection.settimeout(1)
        try:
            connection.connect(address)
            # The body is not a valid call, so it has no effect.
            connection.sendall(b"POST / HTTP/1.0\r\nContent-Length: 1\r\n\r\n?")
            return connection.recv(5) == b"HTTP/"
        except OSError:
            return False


class SharedLog(Logger):  # type: ignore[misc]
    """A gunicorn logger that sends its errors to Fairway's own log."""

    def setup(self, cfg: object) -> None:
        super().setup(cfg)
        error_log = logging.getLogger("gunicorn.error")
        error_log.handlers = []
        error_log.propagate = True


class WebServer(BaseApplication):  # type: ignore[misc]
    """gunicorn, configured to serve the portal on sockets that are already open."""

    def __init__(self, *listeners: socket.socket) -> None:
        self.listeners = listeners
        super().__init__()

    def load_config(self) -> None:
        workers = os.environ.get("FAIRWAY_WEB_WORKERS") or min(len(os.sched_getaffinity(0)), 4)
        options = {
            "bind": [f"fd://{listener.detach()}" for listener in self.listeners],
            "workers": workers,
            "worker_class": "portal.server.worker.Worker",
            "threads": 6,
            "worker_connections": 4000,  # Most of them may be waiting for their turn.
            "preload_app": True,
            "graceful_timeout": 3,
            "control_socket_disable": True,
            "loglevel": "warning",
            "logger_class": "portal.cli.services.gunicorn_app.SharedLog",
            "proc_name": "fairway",
            # The sockets are inherited, as under systemd, so gunicorn must not unlink them.
            "when_ready": lambda arbiter: setattr(arbiter, "systemd", True),
        }
        for name, value in options.items():
            self.cfg.set(name, value)

    def load(self) -> object:
        from portal.wsgi import application

        return application
