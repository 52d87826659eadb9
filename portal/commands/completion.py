"""`fairway-completion SHELL` prints shell completion for the commands, from their option tables.

It is served like the other commands, because a login host has those but no `fairway` program.
"""

import re
from argparse import ArgumentParser
from collections.abc import Iterable, Mapping

import shtab

from portal.client import SHELLS
from portal.cluster_guide import queues
from portal.commands.common import flavours
from portal.commands.common.call import Call
from scheduling.dialects.options import Option, OptionTable
from scheduling.lifecycle.admission import chargeable_projects

_PATHS = {"PATH": shtab.FILE, "FILE": shtab.FILE, "DIRECTORY": shtab.DIRECTORY}
_TAKES_FILES = re.compile(r"\b(script|program|command)\b")
_LITERAL_CHOICES = re.compile(r"[a-z\d]+(\|[a-z\d]+)+")  # Such as y|n.


def _add_option(
    parser: ArgumentParser, option: Option, names: list[str], site_choices: dict[str, list[str]]
) -> None:
    text = option.description.replace("%", "%%")
    argument = option.argument
    if not argument or argument.startswith("["):
        parser.add_argument(*names, action="count", help=text)
        return
    kind = re.split(r"\W", argument)[0]
    choices = (
        argument.split("|")
        if _LITERAL_CHOICES.fullmatch(argument)
        else site_choices.get(kind) or None
    )
    action = parser.add_argument(*names, action="append", metavar=kind, choices=choices, help=text)
    if kind in _PATHS:
        action.complete = _PATHS[kind]  # type: ignore[attr-defined]


def _to_argparse(
    name: str, tables: Iterable[OptionTable], site_choices: dict[str, list[str]]
) -> ArgumentParser:
    """Describe a command for shtab. If two systems have the same option, the first table wins."""
    parser = ArgumentParser(name, add_help=False)
    seen: set[str] = set()
    takes_files = False
    for table in tables:
        takes_files |= bool(_TAKES_FILES.search(table.usage))
        for option in table.options:
            names = [spelling for spelling in option.names if spelling not in seen]
            seen.update(names)
            if names and not (option.ignored or option.refused):
                _add_option(parser, option, names, site_choices)
    if takes_files:
        parser.add_argument("file", nargs="*").complete = shtab.FILE  # type: ignore[attr-defined]
    return parser


def run(call: Call, systems: Mapping[str, Mapping[str, tuple[OptionTable, object]]]) -> int:
    shell = " ".join(call.arguments).lower()
    if shell not in SHELLS:
        call.print_error(f"usage: {call.name} {'|'.join(SHELLS)}")
        return 2
    site_choices = {
        "QUEUE": list(queues.projects_by_open_queue(call.user, call.config)),
        "PROJECT": [project.name for project in chargeable_projects(call.user, call.config)],
    }
    tables: dict[str, list[OptionTable]] = {}
    for system in dict.fromkeys((flavours.user_flavour(call), *systems)):
        for name, (table, _) in systems[system].items():
            tables.setdefault(name, []).append(table)
    for name, its_tables in tables.items():
        call.print(shtab.complete(_to_argparse(name, its_tables, site_choices), shell))
    return 0
