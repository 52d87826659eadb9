"""Option tables, and the scanner that parses the options of every command and directive.

A command declares its options as an `OptionTable`. The same table gives its --help text, its shell
completion and its section of docs/commands.md. argparse is not used, because it cannot follow both
getopt's and Grid Engine's rules.
"""

import re
import textwrap
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from scheduling.core import requirements
from scheduling.core.errors import ErrorCode, RequestError, did_you_mean, excerpt

# What word processors and web pages make of a hyphen.
DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212"
PLAIN_DASHES = str.maketrans(dict.fromkeys(DASHES, "-"))
# For one command line, or all of a script's directives.
MAX_OPTIONS = 20_000
MAX_LIST_ITEMS = 200_000
_LIST_SEPARATORS = ",:+?&|"


@dataclass(frozen=True)
class Option:
    """One option of a command.

    `argument` names the option's value. It is empty for a flag, in brackets if the value is
    optional, and two words if the option takes two values.
    """

    spellings: str  # Separated by blanks; the last is the option's key.
    argument: str = ""
    help: str = ""
    parse: Callable[[str], Any] = str
    sets: str = ""  # The field of JobSpec that is set to the parsed value, if that is all it takes.
    ignored: str = ""  # If set, the option has no effect, and the user is warned with this reason.
    refused: str = ""  # If set, the command fails with this reason, as ignoring it would be wrong.
    extension: bool = False  # Added by Fairway, and the same in every dialect.

    @property
    def names(self) -> list[str]:
        return self.spellings.split()

    @property
    def key(self) -> str:
        """The name that code looks the option up by: its last spelling, without the dashes."""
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
    requirements.validated,
    sets="requirements",
    extension=True,
)


class GivenOption(NamedTuple):
    """One occurrence of an option, on a command line or in a directive."""

    option: Option
    name: str  # The spelling that was used.
    text: str  # The value as it was typed.
    value: Any  # The parsed value, or True for a flag.
    line: int | None  # The directive's line number, or None on a command line.

    def __str__(self) -> str:
        separator = "=" if self.name.startswith("--") else " "
        return f"{self.name}{separator}{excerpt(self.text)}" if self.option.argument else self.name

    @contextmanager
    def quoted_in_errors(self, error_code: ErrorCode = ErrorCode.VALUE) -> Iterator[None]:
        """Re-raise a ValueError or RequestError with a message that quotes this option and line."""
        try:
            yield
        except ValueError as error:
            hint = ""
            if self.line and "$" in self.text:
                hint = " (directives do not expand variables; give the option on the command line)"
            message = f"{self}: {error}{hint}"
            raise RequestError(error_code, message, self.option.names[-1], self.line) from None
        except RequestError as error:
            message = f"{self}: {error.message}"
            raise RequestError(error.error_code, message, error.subject, self.line) from None


class ParsedOptions:
    """The options of one command line or one script's header, in order, and its operands.

    Looking up an option's key gives the value of its last occurrence.
    """

    def __init__(self, given: Iterable[GivenOption] = (), operands: Iterable[str] = ()) -> None:
        self.given = list(given)
        self.operands = list(operands)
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
        """Return every occurrence of these options, in the order given."""
        return [item for item in self.given if item.option.key in keys]

    def has_any(self, *keys: str) -> bool:
        return any(key in self._last for key in keys)

    def refuse_empty(self, *keys: str) -> None:
        """Raise if one of these options has an empty value.

        An unset shell variable must not turn a filter into one that lets everything through.
        """
        for item in self.occurrences(*keys):
            if item.option.argument[:1] not in ("", "[") and not item.text.strip(", "):
                raise RequestError(ErrorCode.VALUE, f"the value of {item.name} is empty", item.name)

    def get_list(self, key: str) -> list[str]:
        """Return the comma-separated words of all occurrences of an option."""
        self.refuse_empty(key)
        return [word for item in self.occurrences(key) for word in item.text.split(",") if word]


class OptionBudget:
    """Counts options and the items of their values, so that too many are refused unparsed."""

    def __init__(self) -> None:
        self._options = 0
        self._items = 0

    def spend(self, given: GivenOption) -> None:
        self._options += 1
        self._items += sum(map(given.text.count, _LIST_SEPARATORS))
        if self._options > MAX_OPTIONS or self._items > MAX_LIST_ITEMS:
            message = (
                f"there may be {MAX_OPTIONS:,} options at most, "
                f"with {MAX_LIST_ITEMS:,} items in their lists"
            )
            raise RequestError(ErrorCode.TOO_BIG, message, given.name, given.line)


class OptionTable:
    """A command's usage line and options.

    Options are parsed as getopt_long does. With `whole_words` they are parsed as Grid Engine does:
    `-notify` is one option, and a value is always the next word.
    """

    def __init__(self, usage: str, *options: Option, whole_words: bool = False) -> None:
        self.usage = usage
        self.options = options
        self.whole_words = whole_words
        self.by_name = {name: option for option in options for name in option.names}

    def scan(
        self,
        words: Sequence[str],
        *,
        anywhere: bool = False,
        line: int | None = None,
        budget: OptionBudget | None = None,
    ) -> ParsedOptions:
        """Parse the words. Options end at the first operand, unless they may be `anywhere`."""
        budget = budget or OptionBudget()
        rest = deque(words)
        given = []
        operands = []
        while rest:
            word = self._with_plain_dashes(rest.popleft())
            if word == "--" and not self.whole_words:
                break
            if word.startswith("-") and word != "-":
                for unparsed in self._read_word(word, rest, line):
                    budget.spend(unparsed)
                    given.append(_with_parsed_value(unparsed))
            else:
                operands.append(word)
                if not anywhere:
                    break
        return ParsedOptions(given, [*operands, *rest])

    def _with_plain_dashes(self, word: str) -> str:
        """Replace typographic dashes in an option's name. One of them may stand for two hyphens."""
        if word.isascii() or word[0] not in DASHES + "-":
            return word
        name, equals, value = word.partition("=")
        plain = name.translate(PLAIN_DASHES)
        if name[0] in DASHES and f"-{plain}" in self.by_name:
            plain = f"-{plain}"
        elif not plain.startswith("--") and not self.whole_words:
            plain = "-" + name[1:]  # The rest may be a value.
        return plain + equals + value

    def _read_word(self, word: str, rest: deque[str], line: int | None) -> Iterator[GivenOption]:
        """Read a word that starts with a dash. It may hold several options, as `-xvf` does."""
        if self.whole_words:
            yield self._read_option(self._require_known(word, word, line), None, rest, line)
            return
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            name = self._expand_abbreviation(name, word, line)
            yield self._read_option(name, value if equals else None, rest, line)
            return
        if f"-{word.partition('=')[0]}" in self.by_name and "=" in word:
            raise RequestError(
                ErrorCode.OPTION, f"{excerpt(word)}: write two dashes: -{word}", word, line
            )
        for position in range(1, len(word)):
            name = self._require_known(f"-{word[position]}", word, line)
            if self.by_name[name].argument:
                yield self._read_option(name, word[position + 1 :] or None, rest, line)
                return
            yield self._read_option(name, None, rest, line)

    def _require_known(self, name: str, word: str, line: int | None) -> str:
        """Return `name` if it is an option, and otherwise raise an error with a suggestion."""
        if name in self.by_name:
            return name
        typed = word.partition("=")[0]
        hint = did_you_mean(typed, self.by_name)
        if len(name) == 2 and name.swapcase() in self.by_name:
            hint = f"; did you mean {name.swapcase()}? Letter case matters"
        raise RequestError(
            ErrorCode.OPTION, f"unknown option {excerpt(typed)}{hint}", excerpt(word), line
        )

    def _expand_abbreviation(self, name: str, word: str, line: int | None) -> str:
        lower = name.lower()
        if name in self.by_name or lower in self.by_name:
            return name if name in self.by_name else lower
        matches = {self.by_name[known]: known for known in self.by_name if known.startswith(lower)}
        # An extension must not make an abbreviation ambiguous that the real system accepts.
        native = {option: known for option, known in matches.items() if not option.extension}
        matches = native or matches
        if len(matches) > 1:
            choices = ", ".join(sorted(matches.values()))
            raise RequestError(
                ErrorCode.OPTION, f"{name} is ambiguous: {choices}", excerpt(word), line
            )
        return matches.popitem()[1] if matches else self._require_known(name, word, line)

    def _read_option(
        self, name: str, attached: str | None, rest: deque[str], line: int | None
    ) -> GivenOption:
        """Read one option. Its value is `attached` to its name, or is taken from `rest`."""
        option = self.by_name[name]
        values = [] if attached is None else [attached]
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
        return GivenOption(option, name, " ".join(values), True, line)

    def help(self) -> str:
        """Return the text of --help."""
        lines = [f"usage: {self.usage}", ""]
        ignored = [option.names[-1] for option in self.options if option.ignored]
        for option in self.options:
            if not option.ignored:
                text = textwrap.wrap(option.description, 64)
                if len(option.synopsis) > 30:
                    text.insert(0, "")
                lines.append(f"  {option.synopsis:<30}  {text[0]}".rstrip())
                lines += [" " * 34 + more for more in text[1:]]
        if ignored:
            note = f"Accepted with a warning, and without effect: {', '.join(ignored)}"
            lines += ["", *textwrap.wrap(note, 98, break_on_hyphens=False)]
        return "\n".join(lines)


def _with_parsed_value(given: GivenOption) -> GivenOption:
    if not given.option.argument:
        return given
    with given.quoted_in_errors():
        return given._replace(value=given.option.parse(given.text))


def one_of(*choices: str) -> Callable[[str], str]:
    """Return a parser that accepts these lower-case words, in any letter case."""

    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected {' or '.join(choices)}")
        return text.lower()

    return parse


def yes_or_no(text: str) -> bool:
    if not re.fullmatch(r"y(es)?|no?|t(rue)?|f(alse)?|[01]", text, re.I | re.A):
        raise ValueError("expected y or n")
    return text[0] in "yYtT1"
