"""A template's parameters. Each becomes a shell variable, set before the first command.

A value is never pasted where the script uses it, so no quoting there can make a command of it.
"""

import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from scheduling.core.errors import excerpt
from scheduling.dialects import script, shell_assignments
from scheduling.dialects.script_editing.header import first_command

MAX_PARAMETERS = 50
MAX_LENGTH = 4000
_SHELLS = {"sh", "bash", "dash", "ksh", "zsh"}
_NAME = r"[A-Za-z_][A-Za-z0-9_]{0,63}"
_CHOSEN_SHELL = re.compile(
    r"""^[ \t]*#(?:PBS|\$)(?:[ \t][^#\n]*)?[ \t]-S[ \t]*["']?([\w./-]+)""", re.M
)
_CONSTANT = re.compile(rf"""(?:export )?({_NAME})=(?:[\w@%+=:,./-]|'[^']*'|"[^"$`\\]*")*""")
Parameter = dict[str, str]  # Its name, default and label.


def check_value(name: str, text: str) -> None:
    """Grid Engine reads directives anywhere, even on the second line of a quoted text."""
    if len(text) > MAX_LENGTH or not text.isprintable():
        raise ValueError(f"{name} takes one line of text, of {MAX_LENGTH} characters at most")


def check(parameters: Any, text: str) -> None:
    if not isinstance(parameters, list) or len(parameters) > MAX_PARAMETERS:
        raise ValueError(f"a template has a list of {MAX_PARAMETERS} parameters at most")
    seen = set()
    for found in parameters:
        is_whole = isinstance(found, dict) and found.keys() == {"name", "default", "label"}
        if not is_whole or not all(isinstance(value, str) for value in found.values()):
            raise ValueError("a parameter has three texts: name, default and label")
        if not re.fullmatch(_NAME, name := found["name"]):
            raise ValueError(f"{excerpt(name)!r} is not a variable's name: use letters, digits, _")
        if name in seen:
            raise ValueError(f"{name} is there twice")
        seen.add(name)
        check_value(name, found["default"])
        check_value(name, found["label"])
    if seen:
        _assignments_to_replace(text, seen)


def from_lines(text: str) -> list[Parameter]:
    """`NAME=default  # label`, one a line. A default is quoted as in the shell if it must be."""
    found = []
    for number, line in enumerate(text.removeprefix("\ufeff").splitlines(), 1):
        comment = script.comment_of(line)
        try:
            words = " ".join(shlex.split(line.removesuffix(comment)))
        except ValueError:
            raise ValueError(f"line {number}: a quote is not closed") from None
        if words:
            name, _, default = words.partition("=")
            label = comment[1:].strip()
            found.append({"name": name.strip(), "default": default.strip(), "label": label})
    return found


def as_lines(parameters: list[Parameter]) -> str:
    return "\n".join(
        f"{p['name']}={p['default'] and shlex.quote(p['default'])}"
        + (p["label"] and f"  # {p['label']}")
        for p in parameters
    )


def _assignments_to_replace(
    text: str, names: Collection[str]
) -> list[shell_assignments.Assignment]:
    """The assignments that would take these variables' values away. One that builds on the value,
    as `A=$(realpath "$A")` does, stays; one that only gives a default does not."""
    programs = {word.rpartition("/")[2] for word in script.shebang(text)}
    chosen = [path.rpartition("/")[2] for path in _CHOSEN_SHELL.findall(text)]
    if (programs and not programs & _SHELLS) or not _SHELLS.issuperset(chosen):
        raise ValueError("parameters are shell variables, so the script must be for sh or bash")
    found: list[shell_assignments.Assignment] = []
    for each in shell_assignments.find(text):
        if each.name not in names or (found and each.start < found[-1].end):
            continue
        value = text[each.start : each.end].partition("=")[2]
        is_default = re.fullmatch(rf'"?\$\{{{each.name}:?[-=][^}}]*\}}"?', value)
        unquoted = value if '"' in value else re.sub(r"'[^']*'", "", value)
        if not is_default and re.search(rf"(?<!\\)\$(\{{#?|\(\(.*?\b)?{each.name}\b", unquoted):
            continue
        if not each.is_plain:
            line = text.count("\n", 0, each.start) + 1
            raise ValueError(
                f"line {line} of the script sets {each.name} in a way that would replace the "
                f"parameter's value; write {each.name}=value there, or use another name"
            )
        found.append(each)
    return found


def fill(text: str, parameters: list[Parameter], given: Mapping[str, str]) -> str:
    """Each value is set before the first command, and wherever else the script assigns it."""
    values = {found["name"]: found["default"] for found in parameters}
    if unknown := given.keys() - values.keys():
        raise ValueError(f"the template has no parameter {excerpt(min(unknown))!r}")
    values |= given
    for name, value in values.items():
        check_value(name, value)
    settings = {name: f"{name}={shlex.quote(value)}" for name, value in values.items()}
    pieces, end = [], 0
    for found in _assignments_to_replace(text, values) if values else ():
        pieces += [text[end : found.start], settings[found.name]]
        end = found.end
    lines = "".join([*pieces, text[end:]]).split("\n")
    start = first_command(lines)
    for line in lines[start:]:  # Those that the script begins with are set early enough.
        code = line.removesuffix(script.comment_of(line)).rstrip()
        if not (match := _CONSTANT.fullmatch(code)) and code.strip():
            break
        if match:
            settings.pop(match[1], None)
    lines[start:start] = settings.values()
    return "\n".join(lines)
