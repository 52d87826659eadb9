"""Putting qsub, sbatch and the rest into the home, where they shadow nothing until asked to."""

import os
import shlex
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from portal import client, home
from portal.cli import CommandError

# The system's Python starts faster than a virtual environment's, and every user can read it.
_SYSTEM_PYTHON = "/usr/bin/python3"
_PROGRAM = """\
#!{python} -IS
import sys
sys.path.insert(0, {library!a})
from fairway_client.main import main
main({socket!a})
"""


def _python() -> str:
    if os.path.exists(_SYSTEM_PYTHON):
        test = "import sys; sys.exit(sys.version_info < (3, 9))"
        if subprocess.call([_SYSTEM_PYTHON, "-IS", "-c", test]) == 0:
            return _SYSTEM_PYTHON
    return os.path.realpath(sys.executable)


def _write(path: Path, text: str, mode: int) -> None:
    """Whole, since running jobs may be starting these programs."""
    if not path.exists() or path.read_text() != text:
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            draft.write(text)
        os.chmod(draft.name, mode)
        os.replace(draft.name, path)


def install() -> None:
    package, python = home.CLIENT / "fairway_client", _python()
    umask = os.umask(0o022)
    try:
        home.make()
        for directory in (package, home.COMMANDS):
            directory.mkdir(parents=True, exist_ok=True)
        for source in Path(client.__file__).parent.glob("*.py"):
            _write(package / source.name, source.read_text(), 0o644)
        subprocess.call([python, "-IS", "-m", "compileall", "-q", package])
        program = _PROGRAM.format(python=python, library=str(home.CLIENT), socket=str(home.SOCKET))
        for name in client.COMMANDS:
            _write(home.COMMANDS / name, program, 0o755)
    except OSError as error:
        raise CommandError(f"cannot write {error.filename}: {error.strerror}") from None
    finally:
        os.umask(umask)


def print_exports(options: Namespace) -> None:
    if not home.COMMANDS.is_dir():
        install()
    print(f"export FAIRWAY_HOME={shlex.quote(str(home.HOME))}")
    print(f'export PATH={shlex.quote(str(home.COMMANDS))}:"$PATH"')
