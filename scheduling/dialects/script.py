"""Cleans a job script's text, and finds its directives and its interpreter."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.core.jobspec import MAX_COMPONENTS
from scheduling.core.units import KB, MB, format_size
from scheduling.dialects import shell_words
from scheduling.dialects.options import (
    DASHES,
    GivenOption,
    OptionBudget,
    OptionTable,
    ParsedOptions,
)

MAX_SCRIPT_BYTES = 4 * MB
MAX_HEADER_CHARACTERS = 256 * KB
_PREFIX_CHARACTERS = 8  # What a directive's prefix counts as, so that empty ones are bounded too.

_TYPOGRAPHIC = str.maketrans(
    dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000", " ")
    | dict.fromkeys("\u200b\u200c\u200d\u2060\ufeff\u00ad", "")
    | dict.fromkeys("\u201c\u201d\u201e", '"')
    | dict.fromkeys("\u2018\u2019", "'")
)
_BEFORE_COMMENT = re.compile(r"""(?:[^#"'\\]+|\\.|"(?:\\.|[^"\\])*"|'[^']*'|(?<=\S)#)*""")
_QUOTING = re.compile(r"""[#"'\\]""")
_BLANK = r"[^\S\n]"
_OPTION_START = rf"{_BLANK}*+[-{DASHES}]"
_LINE = re.compile(r"[^\n]*")
# A line and those that continue it. The bound keeps the pattern's memory small.
_LINES = re.compile(rf"(?:[^\n]*\\{_BLANK}*+\n){{0,{MAX_HEADER_CHARACTERS}}}[^\n]*")
_COMMAND = re.compile(rf"^{_BLANK}*+[^\s#]", re.M)
_CONTINUATION = re.compile(rf"\\{_BLANK}*+(?:\n|\Z)")


def decode(data: bytes) -> str:
    """Decode a script. Bytes that are not UTF-8 are preserved, and reach the node unchanged."""
    return data.decode("utf-8", "surrogateescape")


def clean(text: str) -> str:
    """Return the script with Unix line ends and no byte-order mark, or raise if it is unusable."""
    try:
        size = len(text.encode("utf-8", "surrogateescape"))
    except UnicodeError:
        raise RequestError(ErrorCode.SCRIPT, "the script is not valid Unicode text") from None
    if size > MAX_SCRIPT_BYTES:
        raise RequestError(
            ErrorCode.TOO_BIG, f"a script may be {format_size(MAX_SCRIPT_BYTES)} at most"
        )
    if "\0" in text:
        raise RequestError(
            ErrorCode.SCRIPT,
            "the script holds NUL bytes: it is a binary program, or was saved as UTF-16; "
            "submit a text file in the UTF-8 encoding",
        )
    text = text.removeprefix("\ufeff")
    text = text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
    if not text.strip():
        raise RequestError(ErrorCode.SCRIPT, "the script is empty", "empty")
    return text


def shebang(script: str) -> list[str]:
    """Return the interpreter that the first non-blank line names, and its options."""
    first = script.lstrip()[:1000].partition("\n")[0].translate(_TYPOGRAPHIC)
    return first[2:].split() if first.startswith("#!") else []


@dataclass(frozen=True)
class HeaderRules:
    """The rules by which one system recognises the directives in a script."""

    prefix: str
    may_be_indented: bool = False
    may_follow_commands: bool = False
    may_continue: bool = False  # After a backslash at the end of the line.
    separators: tuple[str, ...] = ()  # These words begin the next component of a heterogeneous job.

    def found_in(self, script: str) -> bool:
        """Return whether the script has a directive of this system with an option in it."""
        directives = islice(
            self.directives(script, []), MAX_HEADER_CHARACTERS // _PREFIX_CHARACTERS
        )
        return any(
            re.match(_OPTION_START, text) or text.strip().lower() in self.separators
            for _, text in directives
        )

    def directives(self, script: str, warnings: list[str]) -> Iterator[tuple[int, str]]:
        """Yield each directive's line number, and its text after the prefix.

        A warning is added for the first directive that is skipped because of where it stands. A
        script may have millions of lines, so regular expressions pass over those of no interest.
        """
        script = "\n" + plain_punctuation(script)  # Each line then follows a line break.
        if not self.prefix or self.prefix.lower() not in script.lower():
            return
        position = number = first_command = 0
        has_warned = False
        while match := self._next_line(bool(first_command), has_warned).search(script, position):
            number += script.count("\n", position, match.start() + 1)
            position = match.end()
            if match.lastgroup == "command":
                first_command = number
            elif match.lastgroup == "skipped":
                has_warned = True
                reason = "it is indented"
                if first_command:
                    reason = f"it comes after the first command, on line {first_command}"
                warnings.append(f"line {number}: this {self.prefix} is not read: {reason}")
            elif rest := (_LINES if self.may_continue else _LINE).match(script, position):
                yield number, _CONTINUATION.sub("", rest[0]) if self.may_continue else rest[0]
                number += rest[0].count("\n")
                position = rest.end()

    def _next_line(self, is_after_command: bool, has_warned: bool) -> re.Pattern[str]:
        """Return a pattern that finds a `directive`, a `skipped` one, or the first `command`."""
        prefix = re.escape(self.prefix)
        marker = rf"(?i:{prefix})(?=\s|[-{DASHES}]|\Z)"
        # In another letter case and with no option, it is prose, such as "#pbs settings".
        with_option = rf"(?i:{prefix})(?={_OPTION_START})"
        kinds = []
        if not is_after_command:
            indent = f"{_BLANK}*+" if self.may_be_indented else ""
            kinds.append(f"(?P<directive>{indent}(?:(?={prefix}){marker}|{with_option}))")
        if not has_warned:
            kinds.append(f"(?P<skipped>{_BLANK}*+{with_option})")
        if not (is_after_command or self.may_follow_commands):
            kinds.append(rf"(?P<command>{_BLANK}*+(?!{marker})[^\s#:])")
        return re.compile(f"\n(?:{'|'.join(kinds) or '(?!)'})")

    def read(self, script: str, table: OptionTable, warnings: list[str]) -> list[ParsedOptions]:
        """Parse all of the script's directives, and return the options of each component."""
        components: list[list[GivenOption]] = [[]]
        size = 0
        budget = OptionBudget()
        for number, text in self.directives(script, warnings):
            size += len(text) + _PREFIX_CHARACTERS
            if size > MAX_HEADER_CHARACTERS:
                limit = format_size(MAX_HEADER_CHARACTERS)
                raise RequestError(
                    ErrorCode.TOO_BIG, f"directives may fill {limit} at most", line=number
                )
            options = table.scan(split_words(text, number), line=number, budget=budget)
            components[-1] += options.given
            if not options.given and " ".join(options.operands).lower() in self.separators:
                components.append([])
                check_component_count(len(components), number)
            elif options.operands:
                stray = excerpt(" ".join(options.operands))
                raise RequestError(
                    ErrorCode.DIRECTIVE,
                    f"{self.prefix} {excerpt(text.strip())}: '{stray}' belongs to no option; "
                    "quote a value that has blanks, and start a comment with #",
                    stray,
                    number,
                )
        return [ParsedOptions(given) for given in components]


def check_component_count(count: int, line: int | None = None) -> None:
    if count > MAX_COMPONENTS:
        message = f"a heterogeneous job may have {MAX_COMPONENTS} components at most"
        raise RequestError(ErrorCode.TOO_BIG, message, line=line)


def plain_punctuation(text: str) -> str:
    """Replace typographic quotes and blanks, as pasted from a web page, with ASCII ones."""
    if not text.isascii():
        for code, plain in _TYPOGRAPHIC.items():  # This is far quicker than `str.translate`.
            text = text.replace(chr(code), str(plain))
    return text


def first_command_offset(script: str) -> int:
    """Return where the first line that is neither blank nor a comment starts, or else the end."""
    match = _COMMAND.search(script)
    return match.start() if match else len(script)


def trailing_comment(directive: str) -> str:
    """Return the comment that ends a line, with its `#`, or "" if there is no comment."""
    match = _BEFORE_COMMENT.match(directive)
    rest = directive[match.end() :] if match else directive
    return rest if rest.startswith("#") else ""


def split_words(text: str, line: int) -> list[str]:
    """Split a directive into words as a shell would, without its comment."""
    if text.isprintable() and not _QUOTING.search(text):  # The usual case.
        return text.split()
    try:
        return shell_words.split(text.removesuffix(trailing_comment(text)))
    except ValueError:
        shown = excerpt(text.strip())
        message = f"{shown}: a quote is not closed, or the line ends in a backslash"
        raise RequestError(ErrorCode.DIRECTIVE, message, shown, line) from None
