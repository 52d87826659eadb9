"""`fairway-completion SHELL`: completion for qsub, sbatch and the rest, from their options' tables.

It is a command like them, since a login host has them and no `fairway`.
"""

import re
from argparse import ArgumentParser
from collections.abc import Iterable, Mapping

import shtab

from portal.client import SHELLS
from portal.cluster_guide import queues
from portal.commands.common import flavours
from portal.commands.common.call import Call
from scheduling.dialects.options import Option, Table
from scheduling.lifecycle.admission import projects_of

_PATHS = {"PATH": shtab.FILE, "FILE": shtab.FILE, "DIRECTORY": shtab.DIRECTORY}
_TAKES_FILES = re.compile(r"\b(script|program|command)\b")
_WORDS = re.compile(r"[a-z\d]+(\|[a-z\d]+)+")  # Such as y|n.


def _add(
    parser: ArgumentParser, option: Option, names: list[str], known: dict[str, list[str]]
) -> None:
    text, argument = option.description.replace("%", "%%"), option.argument
    if not argument or argument.startswith("["):
        parser.add_argument(*names, action="count", help=text)
        return
    kind = re.split(r"\W", argument)[0]
    choices = argument.split("|") if _WORDS.fullmatch(argument) else known.get(kind) or None
    action = parser.add_argument(*names, action="append", metavar=kind, choices=choices, help=text)
    if kind in _PATHS:
        action.complete = _PATHS[kind]  # type: ignore[attr-defined]


def _parser(name: str, tables: Iterable[Table], known: dict[str, list[str]]) -> ArgumentParser:
    """Where two systems have an option of one name, the first table's counts."""
    parser, seen, takes_files = ArgumentParser(name, add_help=False), set[str](), False
    for table in tables:
        takes_files |= bool(_TAKES_FILES.search(table.usage))
        for option in table.options:
            names = [spelling for spelling in option.names if spelling not in seen]
            seen.update(names)
            if names and not (option.ignored or option.refused):
                _add(parser, option, names, known)
    if takes_files:
        parser.add_argument("file", nargs="*").complete = shtab.FILE  # type: ignore[attr-defined]
    return parser


def run(call: Call, systems: Mapping[str, Mapping[str, tuple[Table, object]]]) -> int:
    if (shell := " ".join(call.arguments).lower()) not in SHELLS:
        call.print_error(f"usage: {call.name} {'|'.join(SHELLS)}")
        return 2
    known = {
        "QUEUE": list(queues.open_to(call.user, call.config)),
        "PROJECT": [project.name for project in projects_of(call.user, call.config)],
    }
    tables: dict[str, list[Table]] = {}
    for system in dict.fromkeys((flavours.user_flavour(call), *systems)):
        for name, (table, _) in systems[system].items():
            tables.setdefault(name, []).append(table)
    call.print(*(shtab.complete(_parser(name, own, known), shell) for name, own in tables.items()))
    return 0
