"""Reading the examples out of a Markdown page, and running them. CONTRIBUTING.md has the rules."""

import re
import shlex
from dataclasses import dataclass
from typing import NamedTuple

from markdown_it import MarkdownIt

_MARK = re.compile(r"<!-- (not run|file|first|output of): (\S.*?) -->", re.S)
_END_OF_STEP = "\0"


class Step(NamedTuple):
    line: int
    command: str
    output: str | None = None  # None is any. A command that is shown to print may also fail.


@dataclass
class Example:
    line: int
    language: str
    text: str
    marks: dict[str, str]

    @property
    def steps(self):
        """What to run in the page's shell. Raises if that is unclear."""
        line, marks = self.line, self.marks
        if "not run" in marks:
            return []
        steps = [Step(line, marks["first"])] if "first" in marks else []
        if "file" in marks:
            steps.append(Step(line, f"printf %s {shlex.quote(self.text)} >{marks['file']}"))
        elif "output of" in marks:
            steps.append(Step(line, marks["output of"], self.text))
        elif self.language == "sh":
            steps.append(Step(line, self.text))
        elif self.language == "console":
            steps += _dialogue(self.text, line)
        elif self.language != "toml":
            raise ValueError(f"line {line}: say how to run it, or mark it <!-- not run: WHY -->")
        return steps


def _dialogue(text, line):
    if not text.startswith("$ "):
        raise ValueError(f"line {line}: a console example starts with `$ `")
    for found in re.finditer(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
        yield Step(line + 1 + text.count("\n", 0, found.start()), found[1], found[2])


def read(text):
    found, marks = [], {}
    for token in MarkdownIt().parse(text):
        if token.type == "html_block":
            marks |= _MARK.findall(token.content)
            continue
        if token.type in ("fence", "code_block"):
            found.append(Example(token.map[0] + 1, token.info.strip(), token.content, marks))
        elif marks:
            raise ValueError(f"no example follows the mark {marks}")
        marks = {}
    return found


def is_as_shown(shown, printed):
    """`...` stands for any text, or alone for any lines. Runs of blanks count as one."""

    def lines(text):
        return [" ".join(line.split()) for line in text.strip("\n").splitlines()]

    def pattern(line):
        return r"(.*\n)*" if line == "..." else re.escape(line).replace(r"\.\.\.", ".*") + r"\n"

    actual = "".join(f"{line}\n" for line in lines(printed.removeprefix("\ufeff")))
    return bool(re.fullmatch("".join(map(pattern, lines(shown))), actual))


def run(steps, sh, prelude=""):
    """In one shell, so that variables last. Returns a complaint about each that goes wrong."""
    script = ["set -e -o pipefail", "exec 2>&1", prelude]
    for step in steps:
        script += [f"{{ {step.command}\n}}{' || true' * bool(step.output)}", r"printf '\0'"]
    *outputs, rest = sh.run("\n".join(script)).stdout.split(_END_OF_STEP)
    complaints = [
        f"line {step.line}: $ {step.command}\nshows:\n{step.output}but prints:\n{printed}"
        for step, printed in zip(steps, outputs, strict=False)
        if step.output is not None and not is_as_shown(step.output, printed)
    ]
    for step in steps[len(outputs) :][:1]:
        complaints.append(f"line {step.line}: $ {step.command}\nfails:\n{rest}")
    return complaints
