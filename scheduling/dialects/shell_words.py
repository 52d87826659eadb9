"""Splits text into words by the rules of `shlex.split`, whose time is quadratic in a long word."""

import re

_WORD = re.compile(r"""(?:[^ \t\r\n'"\\]++|\\.|'[^']*+'|"(?:[^"\\]++|\\.)*")*""", re.S)
_QUOTED = re.compile(r"""\\(.)|'([^']*+)'|"((?:[^"\\]++|\\.)*)\"""", re.S)
_ESCAPED_IN_QUOTES = re.compile(r'\\(["\\])')
_BLANKS = re.compile(r"[ \t\r\n]*")


def split(text: str) -> list[str]:
    """Return the words without their quotes. Raise ValueError if a quote is not closed."""
    words = []
    position = _end_of(_BLANKS, text, 0)
    while position < len(text):
        end = _end_of(_WORD, text, position)
        if end == position:
            raise ValueError("a quote is not closed, or the text ends in a backslash")
        words.append(_QUOTED.sub(_unquote, text[position:end]))
        position = _end_of(_BLANKS, text, end)
    return words


def _end_of(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _unquote(match: re.Match[str]) -> str:
    escaped, single_quoted, double_quoted = match.groups(default="")
    if "\\" in double_quoted:
        return _ESCAPED_IN_QUOTES.sub(r"\1", double_quoted)
    return escaped or single_quoted or double_quoted
