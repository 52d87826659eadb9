"""Finds where a script for sh or bash assigns its variables.

The scanner splits the text into commands and words. It understands quotes, substitutions, comments
and here documents, so that it never mistakes other text for an assignment. It does not check the
script's grammar.
"""

import re
from typing import NamedTuple

# The scanner's work, in tries of a pattern. A word takes about ten, and a here document few.
MAX_STEPS = 1_000_000
# A pattern needs memory for each repeat of a group, so the repeats are bounded.
_MORE = "{1,100000}"
_ANY = "{0,100000}"
_BETWEEN_WORDS = re.compile(rf"(?:[ \t]++|\\\n){_ANY}(?:#[^\n]*)?")
_HERE_DOCUMENT = re.compile(rf"""[0-9]*<<(-?)[ \t]*((?:[^\s;&|()<>'"]++|'[^']*'|"[^"]*"){_MORE})""")
_REDIRECTION = re.compile(r"[0-9]*(?:<<<|&>>?|[<>]&|>[>|]?|<>?)(?!\()")
_PLAIN = re.compile(
    rf"""(?:[^\s;&|()<>'"`$\\]++|\\.){_MORE}|'[^']*'|\$'(?:[^'\\]++|\\.){_ANY}'""", re.S
)
_BACKQUOTED = re.compile(rf"`(?:[^`\\]++|\\.){_ANY}`", re.S)
_IN_QUOTES = re.compile(rf"""(?:[^"`$\\]++|\\.){_MORE}""", re.S)
_IN_BRACES = re.compile(rf"""(?:[^}}'"`$\\]++|\\.){_MORE}|'[^']*'""", re.S)
_ARITHMETIC = re.compile(r"\(\((?:[^()]++|\((?:[^()]++|\([^()]*\)){0,300}\)){0,300}\)\)")
_ASSIGNMENT = re.compile(r"""(["']?)([A-Za-z_][A-Za-z0-9_]*)=""")
_NAMES = re.compile(r"(?<![\w$])([A-Za-z_]\w*)[ \t]*=(?!=)")
# A command can follow each of these directly.
_KEYWORDS = {"if", "then", "elif", "else", "while", "until", "do", "time", "!", "{"}
_PREFIXES = {"builtin", "command", "exec", "nohup"}
_DECLARATIONS = {"export", "declare", "typeset", "readonly", "local"}
_COMMANDS_THAT_ASSIGN = {"read", "mapfile", "readarray", "getopts", "setenv"}


class Assignment(NamedTuple):
    """One place where the script sets a variable."""

    name: str
    start: int  # With `end`, the span of `NAME=value` in the script.
    end: int
    is_plain: bool = True  # False for a loop, `read`, `eval`, an array and the like.


def find(script: str) -> list[Assignment]:
    """Return the script's assignments, in the order in which they appear."""
    scanner = _Scanner(script)
    try:
        scanner.scan_commands()
    except RecursionError:
        raise ValueError("the script's substitutions are nested too deeply") from None
    return sorted(scanner.assignments, key=lambda assignment: assignment.start)


class _Scanner:
    """Moves through a script once, and collects its assignments."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        self.assignments: list[Assignment] = []
        self.steps = 0

    def _count(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise ValueError("the script has too many commands to find its variables")

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Match the pattern at the current position, and move past the match."""
        self._count(1)
        if match := pattern.match(self.text, self.position):
            self.position = match.end()
        return match

    def _skip(self, *starts: str) -> bool:
        """Move past the first of these texts that comes next, and return whether one did."""
        for start in starts:
            if self.text.startswith(start, self.position):
                self.position += len(start)
                return True
        return False

    def scan_commands(self, is_nested: bool = False) -> None:
        """Scan to the end of the text or, if nested, to the closing parenthesis."""
        words: list[tuple[int, int]] = []
        documents: list[re.Match[str]] = []
        depth = 0
        is_redirection_target = False
        while self._take(_BETWEEN_WORDS) and self.position < len(self.text):
            start = self.position
            character = self.text[start]
            is_here_string = self.text.startswith("<<<", start)
            if not is_here_string and (match := self._take(_HERE_DOCUMENT)):
                documents.append(match)
            elif self._take(_REDIRECTION):
                is_redirection_target = True
            elif self._take(_ARITHMETIC):
                self._record_names(start, self.position)
            elif character in "\n;&|()":
                self._read_command(words)
                self.position = start + 1
                words = []
                if character == "(":
                    depth += 1
                elif character == ")":
                    depth -= 1
                if is_nested and depth < 0:
                    return
                if character == "\n":
                    for opening in documents:
                        self._skip_document(opening)
                    documents = []
            else:
                self._skip_word()
                if not is_redirection_target:
                    words.append((start, self.position))
                is_redirection_target = False
        self._read_command(words)

    def _skip_document(self, opening: re.Match[str]) -> None:
        delimiter = re.escape(re.sub(r"""['"\\]""", "", opening[2]))
        self._count(100 + 10 * len(delimiter))  # For compiling the pattern.
        indent = "\t*" if opening[1] else ""
        end = re.compile(f"^{indent}{delimiter}$", re.M).search(self.text, self.position)
        self.position = end.end() if end else len(self.text)

    def _skip_word(self) -> None:
        start = self.position
        while self._take(_PLAIN) or self._skip_quoted_or_expansion():
            pass
        is_array = self.text.startswith("=(", self.position - 1) and self.position > start
        if (is_array and self._skip("(")) or (self.position == start and self._skip("<(", ">(")):
            self.scan_commands(is_nested=True)
        self.position = max(self.position, start + 1)  # Past a quote that is never closed.

    def _skip_quoted_or_expansion(self) -> bool:
        if not self._skip('"'):
            return self._skip_expansion()
        while self._take(_IN_QUOTES) or self._skip_expansion():
            pass
        self._skip('"')
        return True

    def _skip_expansion(self) -> bool:
        if self._skip("${"):
            while self._take(_IN_BRACES) or self._skip_quoted_or_expansion():
                pass
            self._skip("}")
        elif self._skip("$"):
            if not self._take(_ARITHMETIC) and self._skip("("):
                self.scan_commands(is_nested=True)
        else:
            return bool(self._take(_BACKQUOTED))
        return True

    def _record_names(self, start: int, end: int) -> None:
        """Record each `NAME=` in a span of arithmetic, or in the arguments of `eval` or `let`."""
        self._count(end - start)
        for name in dict.fromkeys(_NAMES.findall(self.text, start, end)):
            self.assignments.append(Assignment(name, start, end, is_plain=False))

    def _read_command(self, words: list[tuple[int, int]]) -> None:
        """Record the assignments of one simple command. Each word is a span of the text."""
        command = previous = ""
        for position, (start, end) in enumerate(words):
            word = self.text[start:end]
            match = _ASSIGNMENT.match(word)
            # A word in quotes, "A=1", is an assignment only as an argument of export or the like.
            if match and (command in (*_DECLARATIONS, "env") or not (command or match[1])):
                is_array = word.startswith("(", match.end())
                self.assignments.append(Assignment(match[2], start, end, not is_array))
            elif not command or (command == "env" and not word.startswith("-")):
                precedes_command = (
                    word in _KEYWORDS or word in _PREFIXES or "function" in (word, previous)
                )
                command = "" if precedes_command else word.rpartition("/")[2] or word
                if command in ("eval", "let", "set", "@") and words[position + 1 :]:
                    if not self.text.startswith("-", words[position + 1][0]):
                        self._record_names(end, words[-1][1])
            elif (
                command in _COMMANDS_THAT_ASSIGN
                or (previous == command and command in ("for", "select"))
                or (command, previous) == ("printf", "-v")
            ):
                self.assignments.append(Assignment(word, start, end, is_plain=False))
            previous = word
