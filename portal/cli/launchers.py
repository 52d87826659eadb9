"""Installs qsub, sbatch and the rest in Fairway's home, and implements `fairway env`.

There they shadow another scheduler's commands only for users who put them on PATH.
"""

import shlex
from argparse import Namespace

from portal.cli import CommandError
from portal.client import installer
from portal.config import home


def install() -> None:
    try:
        home.make()
        installer.install(home.HOME, str(home.SOCKET), str(home.GATEWAY_SOCKET))
    except OSError as error:
        raise CommandError(f"cannot write {error.filename}: {error.strerror}") from None


def print_exports(options: Namespace) -> None:
    """Print the shell commands that put the user commands on PATH."""
    if not home.COMMANDS.is_dir():
        install()
    print(f"export FAIRWAY_HOME={shlex.quote(str(home.HOME))}")
    print(f'export PATH={shlex.quote(str(home.COMMANDS))}:"$PATH"')
