"""Writing the commands into a directory: the portal's home, or an agent's spool."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path

from . import COMMANDS, INNER_COMMANDS

# The system's Python starts faster than a virtual environment's, and every user can read it.
_SYSTEM_PYTHON = "/usr/bin/python3"
_PROGRAM = """\
#!{python} -ISXutf8
import sys
sys.path.insert(0, {library!a})
from fairway_client.{module} import main
main({arguments})
"""
# See task_environment.py. Unlike sh, bash hands on exported functions, and with -p it reads no BASH_ENV.
_RANK = """\
#!/bin/bash -p
eval "$FAIRWAY_JOB_RESTORE"
exec "$@"
"""


def _python() -> str:
    own = os.path.realpath(sys.executable)
    test = ["-IS", "-c", "import sys; sys.exit(sys.version_info < (3, 9))"]
    # An old system may have a newer Python beside its own.
    for python in (_SYSTEM_PYTHON, *(f"{_SYSTEM_PYTHON}.{minor}" for minor in range(20, 8, -1))):
        if os.path.realpath(python) == own:
            return python
        if os.access(python, os.X_OK) and not subprocess.call([python, *test]):
            return python
    return own


def _write(path: Path, text: str, mode: int) -> bool:
    """Whole, since running jobs may be starting these programs. Returns whether it was new."""
    if path.exists() and path.read_text("utf-8") == text:
        return False
    with tempfile.NamedTemporaryFile("wb", dir=path.parent, delete=False) as draft:
        draft.write(text.encode())
    os.chmod(draft.name, mode)
    os.replace(draft.name, path)
    return True


def sources() -> dict[str, str]:
    files = resources.files(__package__).iterdir()
    return {file.name: file.read_text("utf-8") for file in files if file.name.endswith(".py")}


def install(root: Path, calls: str, lines: str, bell: str = "") -> None:
    """The last three are the paths of sockets: see `calling.Way`."""
    package, python, umask = root / "client" / "fairway_client", _python(), os.umask(0o022)
    try:
        for directory in (package, root / "bin"):
            directory.mkdir(parents=True, exist_ok=True)
        written = [_write(package / name, text, 0o644) for name, text in sources().items()]
        if any(written):
            subprocess.call([python, "-IS", "-m", "compileall", "-fq", package])
        programs = dict.fromkeys(
            (*COMMANDS, *INNER_COMMANDS), ("main", ascii((calls, lines, bell)))
        )
        for name, (module, arguments) in {
            **programs,
            "fairway-keeper": ("session_host", ""),
        }.items():
            text = _PROGRAM.format(
                python=python, library=str(package.parent), module=module, arguments=arguments
            )
            _write(root / "bin" / name, text, 0o755)
        _write(root / "bin" / "fairway-rank", _RANK, 0o755)
    finally:
        os.umask(umask)


def on_node(spool: str) -> None:
    install(Path(spool), f"{spool}/commands", f"{spool}/commands", f"{spool}/bell")
