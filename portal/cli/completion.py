"""`fairway completion`: prints a shell's completion script for `fairway`.

Completion for qsub, sbatch and the rest is in portal/commands/completion.py.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import shtab

from portal.cli.parser import build


def _mark_paths(parser: ArgumentParser) -> None:
    """Mark, for shtab, the arguments that are files or directories, in every subcommand."""
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                _mark_paths(command)
        elif action.metavar == "DIRECTORY":
            action.complete = shtab.DIRECTORY  # type: ignore[attr-defined]
        elif action.type is Path or action.metavar == "SCRIPT":
            action.complete = shtab.FILE  # type: ignore[attr-defined]


def run(options: Namespace) -> None:
    parser, _ = build()
    _mark_paths(parser)
    print(shtab.complete(parser, options.shell))
