"""Options as tables of data, and the one scanner that reads them for every command."""

import re
import textwrap
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from scheduling.core import requirements
from scheduling.core.errors import ErrorCode, RequestError, excerpt, suggestion

# What word processors and web pages make of a hyphen.
DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212"
PLAIN_DASHES = str.maketrans(dict.fromkeys(DASHES, "-"))


@dataclass(frozen=True)
class Option:
    """`argument` names the value: empty for a flag, in brackets if optional, two words for two."""

    spellings: str  # Separated by blanks; the last is the option's key.
    argument: str = ""
    help: str = ""
    parse: Callable[[str], Any] = str
    sets: str = ""  # The field of JobSpec that takes the value as it is.
    ignored: str = ""  # Why it has no effect here. The user is warned.
    refused: str = ""  # Why going on without it would be wrong.
    own: bool = False  # Fairway's, and the same in every dialect.

    @property
    def names(self) -> list[str]:
        return self.spellings.split()

    @property
    def key(self) -> str:
        return self.names[-1].lstrip("-")

    @property
    def synopsis(self) -> str:
        return f"{', '.join(self.names)} {self.argument}".strip()

    @property
    def description(self) -> str:
        if self.ignored:
            return f"Accepted with a warning: {self.ignored}."
        return f"Refused: {self.refused}." if self.refused else self.help


REQUIREMENTS = Option(
    "--requirements",
    "EXPRESSION",
    "What its nodes must be like.",
    requirements.checked,
    sets="requirements",
    own=True,
)


class GivenOption(NamedTuple):
    option: Option
    name: str
    text: str
    value: Any
    line: int | None

    def __str__(self) -> str:
        joint = "=" if self.name.startswith("--") else " "
        return f"{self.name}{joint}{excerpt(self.text)}" if self.option.argument else self.name

    @contextmanager
    def quoted_in_errors(self, error_code: ErrorCode = ErrorCode.VALUE) -> Iterator[None]:
        """Turn a ValueError into a refusal that quotes this option and its line."""
        try:
            yield
        except ValueError as error:
            hint = ""
            if self.line and "$" in self.text:
                hint = " (directives do not expand variables; give the option on the command line)"
            message = f"{self}: {error}{hint}"
            raise RequestError(error_code, message, self.option.names[-1], self.line) from None
        except RequestError as refusal:
            message = f"{self}: {refusal.message}"
            raise RequestError(refusal.error_code, message, refusal.subject, self.line) from None


class ParsedOptions:
    """The options of one command line or one script's header, in order, and the other words."""

    def __init__(self, given: Iterable[GivenOption] = (), operands: Iterable[str] = ()) -> None:
        self.given, self.operands = list(given), list(operands)
        self._last = {item.option.key: item for item in self.given}

    def __contains__(self, key: str) -> bool:
        return key in self._last

    def __getitem__(self, key: str) -> Any:
        return self._last[key].value

    def get(self, key: str, default: Any = None) -> Any:
        return self._last[key].value if key in self._last else default

    def last(self, key: str) -> GivenOption:
        return self._last[key]

    def occurrences(self, *keys: str) -> list[GivenOption]:
        return [item for item in self.given if item.option.key in keys]

    def refuse_empty(self, *keys: str) -> None:
        """An unset shell variable must not turn a filter into one that lets everything through."""
        for item in self.occurrences(*keys):
            if item.option.argument[:1] not in ("", "[") and not item.text.strip(", "):
                raise RequestError(ErrorCode.VALUE, f"the value of {item.name} is empty", item.name)

    def get_list(self, key: str) -> list[str]:
        """The comma-separated words of every use of an option."""
        self.refuse_empty(key)
        return [word for item in self.occurrences(key) for word in item.text.split(",") if word]


class Table:
    """A command's options. With `whole_words` they are read as Grid Engine does, else as getopt."""

    def __init__(self, usage: str, *options: Option, whole_words: bool = False) -> None:
        self.usage, self.options, self.whole_words = usage, options, whole_words
        self.by_name = {name: option for option in options for name in option.names}

    def scan(
        self, words: Sequence[str], *, anywhere: bool = False, line: int | None = None
    ) -> ParsedOptions:
        """Options end at the first other word, unless they may be `anywhere`."""
        rest, given, operands = deque(words), [], []
        while rest:
            word = self._straightened(rest.popleft())
            if word == "--" and not self.whole_words:
                break
            if word.startswith("-") and word != "-":
                given += self._read(word, rest, line)
            else:
                operands.append(word)
                if not anywhere:
                    break
        return ParsedOptions(given, [*operands, *rest])

    def _straightened(self, word: str) -> str:
        """Undo typographic dashes in an option's name. One of them may stand for two hyphens."""
        if word.isascii() or word[0] not in DASHES + "-":
            return word
        name, equals, value = word.partition("=")
        plain = name.translate(PLAIN_DASHES)
        if name[0] in DASHES and f"-{plain}" in self.by_name:
            plain = f"-{plain}"
        elif not plain.startswith("--") and not self.whole_words:
            plain = "-" + name[1:]  # The rest may be a value.
        return plain + equals + value

    def _read(self, word: str, rest: deque[str], line: int | None) -> list[GivenOption]:
        if self.whole_words:
            return [self._take(self._known(word, word, line), None, rest, line)]
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            name = self._unabbreviated(name, word, line)
            return [self._take(name, value if equals else None, rest, line)]
        if f"-{word.partition('=')[0]}" in self.by_name and "=" in word:
            raise RequestError(
                ErrorCode.OPTION, f"{excerpt(word)}: write two dashes: -{word}", word, line
            )
        found = []
        for position in range(1, len(word)):
            name = self._known(f"-{word[position]}", word, line)
            if self.by_name[name].argument:
                found.append(self._take(name, word[position + 1 :] or None, rest, line))
                break
            found.append(self._take(name, None, rest, line))
        return found

    def _known(self, name: str, word: str, line: int | None) -> str:
        if name in self.by_name:
            return name
        typed = word.partition("=")[0]
        hint = suggestion(typed, self.by_name)
        if len(name) == 2 and name.swapcase() in self.by_name:
            hint = f"; did you mean {name.swapcase()}? Letter case matters"
        raise RequestError(
            ErrorCode.OPTION, f"unknown option {excerpt(typed)}{hint}", excerpt(word), line
        )

    def _unabbreviated(self, name: str, word: str, line: int | None) -> str:
        lower = name.lower()
        if name in self.by_name or lower in self.by_name:
            return name if name in self.by_name else lower
        matches = {self.by_name[known]: known for known in self.by_name if known.startswith(lower)}
        # An option of Fairway's own does not spoil an abbreviation that the real system takes.
        matches = {option: known for option, known in matches.items() if not option.own} or matches
        if len(matches) > 1:
            choices = ", ".join(sorted(matches.values()))
            raise RequestError(
                ErrorCode.OPTION, f"{name} is ambiguous: {choices}", excerpt(word), line
            )
        return matches.popitem()[1] if matches else self._known(name, word, line)

    def _take(
        self, name: str, glued: str | None, rest: deque[str], line: int | None
    ) -> GivenOption:
        option = self.by_name[name]
        values = [] if glued is None else [glued]
        if option.argument.startswith("["):
            if self.whole_words and rest and not rest[0].startswith("-"):
                values.append(rest.popleft())
        elif option.argument:
            while rest and len(values) < len(option.argument.split()):
                values.append(rest.popleft())
            if len(values) < len(option.argument.split()):
                raise RequestError(ErrorCode.OPTION, f"{name} needs {option.argument}", name, line)
        elif values:
            raise RequestError(ErrorCode.OPTION, f"{name} takes no value", name, line)
        given = GivenOption(option, name, " ".join(values), True, line)
        if not option.argument:
            return given
        with given.quoted_in_errors():
            return given._replace(value=option.parse(given.text))

    def help(self) -> str:
        lines = [f"usage: {self.usage}", ""]
        unused = [option.names[-1] for option in self.options if option.ignored]
        for option in self.options:
            if not option.ignored:
                text = textwrap.wrap(option.description, 64)
                if len(option.synopsis) > 30:
                    text.insert(0, "")
                lines.append(f"  {option.synopsis:<30}  {text[0]}".rstrip())
                lines += [" " * 34 + more for more in text[1:]]
        if unused:
            note = f"Accepted with a warning, and without effect: {', '.join(unused)}"
            lines += ["", *textwrap.wrap(note, 98, break_on_hyphens=False)]
        return "\n".join(lines)


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected {' or '.join(choices)}")
        return text.lower()

    return parse


def yes_or_no(text: str) -> bool:
    if not re.fullmatch(r"y(es)?|no?|t(rue)?|f(alse)?|[01]", text, re.I | re.A):
        raise ValueError("expected y or n")
    return text[0] in "yYtT1"
