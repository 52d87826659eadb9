"""The parameters of a job template. Each becomes a shell variable, set before the first command.

A value is never pasted where the script uses it, so no quoting there can make a command of it.
"""

import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from scheduling.core.errors import excerpt
from scheduling.core.units import format_size
from scheduling.dialects import script, shell_assignments, shell_words

MAX_PARAMETERS = 50
MAX_LENGTH = 4000
MAX_CONSTANT_LENGTH = 10 * MAX_LENGTH  # A longer line is not taken for a plain assignment.
_SHELLS = {"sh", "bash", "dash", "ksh", "zsh"}
_NAME = r"[A-Za-z_][A-Za-z0-9_]{0,63}"
_CHOSEN_SHELL = re.compile(
    r"""^[ \t]*#(?:PBS|\$)(?:[ \t][^#\n]*)?[ \t]-S[ \t]*["']?([\w./-]+)""", re.M
)
_CONSTANT = re.compile(rf"""(?:export )?({_NAME})=(?:[\w@%+=:,./-]++|'[^']*'|"[^"$`\\]*")*""")
_CODE_LINE = re.compile(r"^[^\S\n]*+[^\s#].*", re.M)
Parameter = dict[str, str]  # The keys are name, default and label.


def check_value(name: str, text: str) -> None:
    """Raise ValueError unless the value is one line of printable text.

    Grid Engine reads directives anywhere, even on the second line of a quoted value.
    """
    if len(text) > MAX_LENGTH or not text.isprintable():
        raise ValueError(f"{name} takes one line of text, of {MAX_LENGTH} characters at most")


def check(parameters: Any, text: str) -> None:
    """Raise ValueError unless the parameters are well formed and can be set in this script."""
    if not isinstance(parameters, list) or len(parameters) > MAX_PARAMETERS:
        raise ValueError(f"a template has a list of {MAX_PARAMETERS} parameters at most")
    seen = set()
    for parameter in parameters:
        has_keys = isinstance(parameter, dict) and parameter.keys() == {"name", "default", "label"}
        if not has_keys or not all(isinstance(value, str) for value in parameter.values()):
            raise ValueError("a parameter has three texts: name, default and label")
        name = parameter["name"]
        if not re.fullmatch(_NAME, name):
            raise ValueError(f"{excerpt(name)!r} is not a variable's name: use letters, digits, _")
        if name in seen:
            raise ValueError(f"{name} is there twice")
        seen.add(name)
        check_value(name, parameter["default"])
        check_value(name, parameter["label"])
    if seen:
        _assignments_to_replace(text, seen)


def from_lines(text: str) -> list[Parameter]:
    """Parse lines of the form `NAME=default # label`. A default may be quoted as in the shell."""
    if len(text) > MAX_PARAMETERS * 3 * MAX_LENGTH:
        raise ValueError(f"a template has {MAX_PARAMETERS} parameters at most, each on a line")
    parameters = []
    for number, line in enumerate(text.removeprefix("\ufeff").splitlines(), 1):
        comment = script.trailing_comment(line)
        try:
            words = " ".join(shell_words.split(line.removesuffix(comment)))
        except ValueError:
            raise ValueError(f"line {number}: a quote is not closed") from None
        if words:
            name, _, default = words.partition("=")
            label = comment[1:].strip()
            parameters.append({"name": name.strip(), "default": default.strip(), "label": label})
    return parameters


def as_lines(parameters: list[Parameter]) -> str:
    """Return the text that `from_lines` parses into these parameters."""
    lines = []
    for parameter in parameters:
        default = shlex.quote(parameter["default"]) if parameter["default"] else ""
        comment = f"  # {parameter['label']}" if parameter["label"] else ""
        lines.append(f"{parameter['name']}={default}{comment}")
    return "\n".join(lines)


def _assignments_to_replace(
    text: str, names: Collection[str]
) -> list[shell_assignments.Assignment]:
    """Return the script's assignments that would overwrite these variables.

    An assignment that builds on the value, as `A=$(realpath "$A")` does, is left alone. One that
    only gives a default, as `A=${A:-1}` does, is replaced.
    """
    programs = {word.rpartition("/")[2] for word in script.shebang(text)}
    chosen_shells = [path.rpartition("/")[2] for path in _CHOSEN_SHELL.findall(text)]
    if (programs and not programs & _SHELLS) or not _SHELLS.issuperset(chosen_shells):
        raise ValueError("parameters are shell variables, so the script must be for sh or bash")
    replaced: list[shell_assignments.Assignment] = []
    for assignment in shell_assignments.find(text):
        if assignment.name not in names or (replaced and assignment.start < replaced[-1].end):
            continue
        value = text[assignment.start : assignment.end].partition("=")[2]
        is_default = re.fullmatch(rf'"?\$\{{{assignment.name}:?[-=][^}}]*\}}"?', value)
        unquoted = value if '"' in value else re.sub(r"'[^']*'", "", value)
        if _uses_variable(unquoted, assignment.name) and not is_default:
            continue
        if not assignment.is_plain:
            line = text.count("\n", 0, assignment.start) + 1
            raise ValueError(
                f"line {line} of the script sets {assignment.name} in a way that would replace "
                f"the parameter's value; write {assignment.name}=value there, or use another name"
            )
        replaced.append(assignment)
    return replaced


def _uses_variable(value: str, name: str) -> bool:
    """Return whether a value expands the variable, or names it after the start of arithmetic."""
    if re.search(rf"(?<!\\)\$(\{{#?)?{name}\b", value):
        return True
    return any(re.search(rf"\b{name}\b", rest) for rest in re.findall(r"(?<!\\)\$\(\((.*)", value))


def fill(text: str, parameters: list[Parameter], given: Mapping[str, str]) -> str:
    """Return the script with each parameter set to its given value, or else its default.

    The value is set before the first command, and wherever else the script assigns the variable.
    """
    values = {parameter["name"]: parameter["default"] for parameter in parameters}
    if unknown := given.keys() - values.keys():
        raise ValueError(f"the template has no parameter {excerpt(min(unknown))!r}")
    if not values:
        return text
    values |= given
    for name, value in values.items():
        check_value(name, value)
    statements = {name: f"{name}={shlex.quote(value)}" for name, value in values.items()}
    pieces = []
    end = 0
    for assignment in _assignments_to_replace(text, values):
        pieces += [text[end : assignment.start], statements[assignment.name]]
        end = assignment.end
    pieces.append(text[end:])
    if sum(map(len, pieces)) > script.MAX_SCRIPT_BYTES:
        limit = format_size(script.MAX_SCRIPT_BYTES)
        raise ValueError(f"with these values the script would be over {limit}")
    text = "".join(pieces)
    start = script.first_command_offset(text)
    # A variable that is among the script's opening assignments is already set early enough.
    for line in _CODE_LINE.finditer(text, start):
        if len(line[0]) > MAX_CONSTANT_LENGTH:
            break
        code = line[0].removesuffix(script.trailing_comment(line[0])).rstrip()
        if not (match := _CONSTANT.fullmatch(code)):
            break
        statements.pop(match[1], None)
    if start == len(text):
        return "\n".join([text, *statements.values()])
    return text[:start] + "\n".join([*statements.values(), text[start:]])
