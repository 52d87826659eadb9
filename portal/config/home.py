"""Where a site keeps its state, and where it is reached. Importable without Django."""

import os
from pathlib import Path

from portal.config import env_file

env_file.load()

HOME = Path(os.environ.get("FAIRWAY_HOME") or "~/.fairway").expanduser().absolute()
PRIVATE = HOME / "private"  # The database, the secret and the SSH key.
LOGS = HOME / "logs"
MAIL = HOME / "mail"
COMMANDS = HOME / "bin"
SOCKET = HOME / "run" / "socket"
LINES = HOME / "run" / "lines"  # The switchboard's socket.
WEB = HOME / "run" / "web"  # The portal's socket, for nginx.
BROWSERS = PRIVATE / "browsers"  # Where the web server hands WebSockets to the switchboard.
ADDRESS = HOME / "run" / "address"
LOCKS = {"scheduler": PRIVATE / "up.lock", "web": PRIVATE / "web.lock"}  # Held while each runs.
URL = os.environ.get("FAIRWAY_SITE_URL", "").strip().rstrip("/")


def make() -> None:
    """Other users must reach the commands and their socket, and nothing else."""
    modes = {HOME: 0o755, SOCKET.parent: 0o755, PRIVATE: 0o700, LOGS: 0o700, MAIL: 0o700}
    for directory, mode in modes.items():
        if not directory.is_dir():
            directory.mkdir(mode, parents=True, exist_ok=True)
            directory.chmod(mode)


def address() -> str:
    """The portal's URL: the site's own, or else as `fairway up` last recorded it."""
    return URL or (ADDRESS.read_text().strip() if ADDRESS.exists() else "http://127.0.0.1:8000")
