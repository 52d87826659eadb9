"""Cleans a job script's text, and finds its directives and its interpreter."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.core.units import KB, MB, format_size
from scheduling.dialects.options import DASHES, OptionTable, ParsedOptions

MAX_SCRIPT_BYTES = 4 * MB
MAX_HEADER_CHARACTERS = 256 * KB

_TYPOGRAPHIC = str.maketrans(
    dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000", " ")
    | dict.fromkeys("\u200b\u200c\u200d\u2060\ufeff\u00ad", "")
    | dict.fromkeys("\u201c\u201d\u201e", '"')
    | dict.fromkeys("\u2018\u2019", "'")
)
_TYPOGRAPHIC_MARK = re.compile(f"[{''.join(map(chr, _TYPOGRAPHIC))}]")
_BEFORE_COMMENT = re.compile(r"""(?:[^#"'\\]+|\\.|"(?:\\.|[^"\\])*"|'[^']*'|(?<=\S)#)*""")
_QUOTING = re.compile(r"""[#"'\\]""")
_OPTION_START = rf"\s*[-{DASHES}]"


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

    def found_in(self, script: str) -> bool:
        """Return whether the script has a directive of this system with an option in it."""
        return any(re.match(_OPTION_START, text) for _, text in self.directives(script, []))

    def directives(self, script: str, warnings: list[str]) -> Iterator[tuple[int, str]]:
        """Yield each directive's line number, and its text after the prefix.

        A warning is added for the first directive that is skipped because of where it stands.
        """
        if not self.prefix:
            return
        marker = re.compile(rf"(\s*)({re.escape(self.prefix)})(?=\s|[-{DASHES}]|$)", re.I)
        lines = enumerate(plain_punctuation(script).split("\n"), 1)
        first_command = 0
        has_warned = False
        for number, line in lines:
            if not (match := marker.match(line)):
                if not first_command and line.strip()[:1] not in ("", "#", ":"):
                    first_command = number
                continue
            indent, prefix = match.groups()
            text = line[match.end() :]
            skip_reason = ""
            if first_command and not self.may_follow_commands:
                skip_reason = f"it comes after the first command, on line {first_command}"
            elif indent and not self.may_be_indented:
                skip_reason = "it is indented"
            elif prefix != self.prefix and not re.match(_OPTION_START, text):
                continue  # Prose, such as "#pbs settings".
            if skip_reason:
                if not has_warned and re.match(_OPTION_START, text):
                    has_warned = True
                    warnings.append(f"line {number}: this {self.prefix} is not read: {skip_reason}")
                continue
            parts = [text]
            while self.may_continue and parts[-1].rstrip().endswith("\\"):
                parts[-1] = parts[-1].rstrip()[:-1]
                _, continuation = next(lines, (0, ""))
                parts.append(continuation)
            yield number, "".join(parts)

    def read(self, script: str, table: OptionTable, warnings: list[str]) -> ParsedOptions:
        """Parse all of the script's directives with this option table."""
        given = []
        size = 0
        for number, text in self.directives(script, warnings):
            size += len(text) + 8  # The prefix counts too, so that empty directives are bounded.
            if size > MAX_HEADER_CHARACTERS:
                limit = format_size(MAX_HEADER_CHARACTERS)
                raise RequestError(
                    ErrorCode.TOO_BIG, f"directives may fill {limit} at most", line=number
                )
            options = table.scan(split_words(text, number), line=number)
            if options.operands:
                stray = excerpt(" ".join(options.operands))
                raise RequestError(
                    ErrorCode.DIRECTIVE,
                    f"{self.prefix} {excerpt(text.strip())}: '{stray}' belongs to no option; "
                    "quote a value that has blanks, and start a comment with #",
                    stray,
                    number,
                )
            given += options.given
        return ParsedOptions(given)


def plain_punctuation(text: str) -> str:
    """Replace typographic quotes and blanks, as pasted from a web page, with ASCII ones."""
    return _TYPOGRAPHIC_MARK.sub(lambda mark: mark[0].translate(_TYPOGRAPHIC), text)


def trailing_comment(directive: str) -> str:
    """Return the comment that ends a line, with its `#`, or "" if there is no comment."""
    match = _BEFORE_COMMENT.match(directive)
    rest = directive[match.end() :] if match else directive
    return rest if rest.startswith("#") else ""


def split_words(text: str, line: int) -> list[str]:
    """Split a directive into words as a shell would, without its comment."""
    if text.isprintable() and not _QUOTING.search(text):  # The usual case; shlex is slow.
        return text.split()
    try:
        return shlex.split(text.removesuffix(trailing_comment(text)))
    except ValueError:
        shown = excerpt(text.strip())
        message = f"{shown}: a quote is not closed, or the line ends in a backslash"
        raise RequestError(ErrorCode.DIRECTIVE, message, shown, line) from None
