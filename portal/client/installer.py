"""Installs the client and a launcher for each command, in Fairway's home or an agent's spool."""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path

from . import COMMANDS, INNER_COMMANDS, container

# The system's Python starts faster than a virtual environment's, and every user can read it.
_SYSTEM_PYTHON = "/usr/bin/python3"
# The agents of every release know the session host and the wake-up socket by these names.
_SESSION_HOST_PROGRAM = "fairway-keeper"
_WAKEUP_SOCKET_NAME = "bell"
_LAUNCHER = """\
#!{python} -ISXutf8
import sys
sys.path.insert(0, {library!a})
from fairway_client.{module} import main
main({arguments})
"""
# The text of `fairway-rank`: see `task_environment.prepare_intel_ranks`. Unlike sh, bash passes on
# exported functions, and with -p it reads no BASH_ENV.
_RANK_WRAPPER = """\
#!/bin/bash -p
eval "$FAIRWAY_JOB_RESTORE"
exec "$@"
"""


def _find_python() -> str:
    """Return the system's Python if it is 3.9 or later, and otherwise the one that runs now."""
    current = os.path.realpath(sys.executable)
    version_check = ["-IS", "-c", "import sys; sys.exit(sys.version_info < (3, 9))"]
    # An old system may have a newer Python beside its own.
    for python in (_SYSTEM_PYTHON, *(f"{_SYSTEM_PYTHON}.{minor}" for minor in range(20, 8, -1))):
        if os.path.realpath(python) == current:
            return python
        if os.access(python, os.X_OK) and not subprocess.call([python, *version_check]):
            return python
    return current


def _write(path: Path, text: str, mode: int) -> bool:
    """Replace a file atomically, and return whether it changed.

    Running jobs may be starting these programs at any moment.
    """
    if path.exists() and path.read_text("utf-8") == text:
        return False
    with tempfile.NamedTemporaryFile("wb", dir=path.parent, delete=False) as draft:
        draft.write(text.encode())
    os.chmod(draft.name, mode)
    os.replace(draft.name, path)
    return True


def sources() -> dict[str, str]:
    """Return the text of each module of the client, by its path in the package."""
    package = resources.files(__package__)
    return {
        f"{prefix}{file.name}": file.read_text("utf-8")
        for prefix, directory in (("", package), ("steps/", package / "steps"))
        for file in directory.iterdir()
        if file.name.endswith(".py")
    }


def _install_library(root: Path, python: str) -> Path:
    """Write and compile the client's modules, and return the directory to import them from.

    Each version of the client has its own directory, and older ones stay. A command imports most
    modules only when it needs them, and an `srun` may wait in the queue across an upgrade.
    """
    modules = sources()
    version = hashlib.sha256(ascii(sorted(modules.items())).encode()).hexdigest()[:12]
    package = root / "client" / version / "fairway_client"
    (package / "steps").mkdir(parents=True, exist_ok=True)
    changed = [_write(package / name, text, 0o644) for name, text in modules.items()]
    if any(changed):
        subprocess.call([python, "-IS", "-m", "compileall", "-fq", package])
    return package.parent


def install(root: Path, command_socket: str, stream_socket: str, wakeup_socket: str = "") -> None:
    """Install the client beneath `root`, with its launchers in `root`/bin.

    The launchers call the server at the given paths: see `server_connection.ServerSockets`.
    """
    python = _find_python()
    old_umask = os.umask(0o022)
    try:
        library = str(_install_library(root, python))
        (root / "bin").mkdir(exist_ok=True)

        def write_launcher(name: str, module: str, arguments: str = "") -> None:
            text = _LAUNCHER.format(
                python=python, library=library, module=module, arguments=arguments
            )
            _write(root / "bin" / name, text, 0o755)

        for name in (*COMMANDS, *INNER_COMMANDS):
            write_launcher(name, "main", ascii((command_socket, stream_socket, wakeup_socket)))
        write_launcher(_SESSION_HOST_PROGRAM, "keeper")
        write_launcher("fairway-container", "container")
        (for_containers := root / container.COMMANDS_DIRECTORY).mkdir(exist_ok=True)
        for name in (*COMMANDS, *INNER_COMMANDS):
            _write(for_containers / name, container.COMMAND_SCRIPT, 0o755)
        for directory in (root / "bin", for_containers):
            _write(directory / "fairway-rank", _RANK_WRAPPER, 0o755)
    finally:
        os.umask(old_umask)


def on_node(spool: str) -> None:
    """Install the client in an agent's spool, where one socket serves commands and streams."""
    endpoint = f"{spool}/commands"
    install(Path(spool), endpoint, endpoint, f"{spool}/{_WAKEUP_SOCKET_NAME}")
