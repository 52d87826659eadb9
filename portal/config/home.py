"""The paths in Fairway's home directory, and the portal's URL. This module needs no Django."""

import os
from pathlib import Path

from portal.config import env_file

env_file.load()

HOME = Path(os.environ.get("FAIRWAY_HOME") or "~/.fairway").expanduser().absolute()
PRIVATE = HOME / "private"  # The database, the secret and the SSH key.
LOGS = HOME / "logs"
MAIL = HOME / "mail"
COMMANDS = HOME / "bin"
SOCKET = HOME / "run" / "socket"  # Where the web server answers the user commands.
# Where the gateway takes sessions. Clients that run across an upgrade know it by this name.
GATEWAY_SOCKET = HOME / "run" / "lines"
NGINX_SOCKET = HOME / "run" / "web"  # Where the web server serves the portal to nginx.
HANDOVER_SOCKET = PRIVATE / "browsers"  # Where the web server passes WebSockets to the gateway.
ADDRESS = HOME / "run" / "address"  # Holds the URL at which the web server last listened.
# Each service holds a lock on its file while it runs.
LOCKS = {"scheduler": PRIVATE / "up.lock", "web": PRIVATE / "web.lock"}
URL = os.environ.get("FAIRWAY_SITE_URL", "").strip().rstrip("/")


def make() -> None:
    """Create the home's directories. Other users may reach only the commands and the sockets."""
    modes = {HOME: 0o755, SOCKET.parent: 0o755, PRIVATE: 0o700, LOGS: 0o700, MAIL: 0o700}
    for directory, mode in modes.items():
        if not directory.is_dir():
            directory.mkdir(mode, parents=True, exist_ok=True)
            directory.chmod(mode)


def address() -> str:
    """Return the portal's URL: the configured one, or else the one it last listened at."""
    return URL or (ADDRESS.read_text().strip() if ADDRESS.exists() else "http://127.0.0.1:8000")
