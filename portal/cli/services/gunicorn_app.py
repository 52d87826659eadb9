"""The web server's sockets, and gunicorn on them."""

import errno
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
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    port = DEFAULT_PORT if port is None else port
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise CommandError(f"port {port} is in use; choose another with --port") from None
        raise CommandError(f"cannot listen on {host}, port {port}: {error.strerror}") from None


def record_address(listener: socket.socket) -> None:
    name, port = listener.getsockname()[:2]
    if name in ("0.0.0.0", "::"):
        name = socket.gethostname()
    name = f"[{name}]" if ":" in name else name
    settings.ALLOWED_HOSTS.append(name)
    home.ADDRESS.write_text(f"http://{name}:{port}\n")


def listen_for_commands(path: Path) -> socket.socket:
    """Anyone may connect: the kernel tells the server who it is."""
    listener = socket.socket(socket.AF_UNIX)
    path.unlink(missing_ok=True)
    with short_path(str(path)) as address:
        listener.bind(address)
    path.chmod(0o666)
    listener.listen(2048)
    return listener


def answers(path: Path) -> bool:
    """Whether a worker serves the commands' socket, which takes connections before any does."""
    with socket.socket(socket.AF_UNIX) as way, short_path(str(path)) as address:
        way.settimeout(1)
        try:
            way.connect(address)
            way.sendall(b"POST / HTTP/1.0\r\nContent-Length: 1\r\n\r\n?")  # It is no call.
            return way.recv(5) == b"HTTP/"
        except OSError:
            return False


class SharedLog(Logger):  # type: ignore[misc]
    """gunicorn's complaints go where all others do."""

    def setup(self, cfg: object) -> None:
        super().setup(cfg)
        self.error_log.handlers, self.error_log.propagate = [], True


class WebServer(BaseApplication):  # type: ignore[misc]
    def __init__(self, *listeners: socket.socket) -> None:
        self.listeners = listeners
        super().__init__()

    def load_config(self) -> None:
        workers = os.environ.get("FAIRWAY_WEB_WORKERS") or min(len(os.sched_getaffinity(0)), 4)
        options = {
            "bind": [f"fd://{listener.detach()}" for listener in self.listeners],
            "workers": workers,
            "worker_class": "portal.server.worker_pool.Worker",
            "threads": 6,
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
