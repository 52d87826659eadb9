"""The file of `srun --multi-prog`, each line of which has some ranks and their command."""

import re

from portal.commands.common.call import Call
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.dialects.options import GivenOption, ParsedOptions
from scheduling.dialects.slurm.options import SBATCH
from scheduling.indices import IndexSet

Line = tuple[list[tuple[int, int]], list[str]]  # Ranges of ranks, with both ends, and a command.
_QUOTED = r"'[^']*'|\\."
_OTHER_RANKS = (0, units.MAX_COUNT)  # What `*` stands for. A rank takes the first line that has it.


def read(call: Call, options: ParsedOptions) -> tuple[ParsedOptions, list[Line]]:
    """Return the lines of the step's program at this position, if it has --multi-prog.

    Unless the options give a number of tasks, the file's highest rank is added to them as that.
    """
    if "multi-prog" not in options:
        return options, []
    path = options.operands[0]
    lines = parse(call.file(path), path)
    ranges = [pair for ranges, _ in lines for pair in ranges]
    if _OTHER_RANKS not in ranges and not options.has_any("ntasks", "ntasks-per-node"):
        count = max(last for _, last in ranges) + 1
        given = GivenOption(SBATCH.by_name["--ntasks"], "--ntasks", str(count), count, None)
        options = ParsedOptions([*options.given, given], options.operands)
    return options, lines


def parse(text: str, path: str) -> list[Line]:
    lines = []
    continued = ""
    for number, line in enumerate([*text.splitlines(), ""], 1):
        line, continued = continued + line, ""
        if line.endswith("\\"):
            continued = line[:-1]
        elif line.strip() and not line.lstrip().startswith("#"):
            try:
                lines.append(_parse_line(line))
            except ValueError as error:
                message = f"{excerpt(path)}, line {number}: {error}"
                raise RequestError(ErrorCode.SCRIPT, message) from None
    if not lines:
        raise RequestError(ErrorCode.SCRIPT, f"{excerpt(path)} names no program")
    return lines


def _unquote(match: re.Match[str]) -> str:
    text = match[0]
    return {"'": text[1:-1], "\\": text[1:], "%": f"\0{text[1:]}"}[text[0]]


def _parse_line(line: str) -> Line:
    """As in Slurm, only single quotes and backslashes quote. In `%t` and `%o`, `%` becomes NUL."""
    if "\0" in line or "'" in re.sub(_QUOTED, "", line):
        raise ValueError("a quote is not closed, or the line is not text")
    words = re.findall(rf"(?:{_QUOTED}|\S)+", line)
    ranks, *command = (re.sub(f"{_QUOTED}|%[to]", _unquote, word) for word in words)
    if not (command and re.fullmatch(r"\*|\d+(-\d+)?(,\d+(-\d+)?)*", ranks, re.A)):
        raise ValueError("expected ranks and a command, such as `0,2-3 ./worker %t`")
    if ranks == "*":
        return [_OTHER_RANKS], command
    ranges = []
    for first, _, last in (item.partition("-") for item in ranks.split(",")):
        low = units.parse_count(first, 0, units.MAX_COUNT - 1)
        ranges.append((low, units.parse_count(last or first, low, units.MAX_COUNT - 1)))
    return ranges, command


def check_ranks(lines: list[Line], task_count: int, path: str) -> None:
    """Raise unless each of the tasks has exactly one line, and no line names another."""
    ranges = [pair for ranges, _ in lines for pair in ranges]
    named = [IndexSet.parse(f"{low}-{high}") for low, high in ranges if (low, high) != _OTHER_RANKS]
    covered = IndexSet.union(named)
    missing = IndexSet.parse(f"0-{task_count - 1}") - covered
    problem = ""
    if sum(map(len, named)) > len(covered):
        problem = "a rank is on two lines"
    elif covered and covered.last >= task_count:
        problem = f"it names rank {covered.last}, and the step has {task_count} tasks"
    elif missing and _OTHER_RANKS not in ranges:
        problem = f"task id {missing.first} is not configured"
    elif _OTHER_RANKS in ranges[:-1]:
        problem = "the line for * must be the last"
    if problem:
        raise RequestError(
            ErrorCode.SCRIPT, f"Configuration file {excerpt(path)} invalid: {problem}"
        )
