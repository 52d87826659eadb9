"""Finding where a script for sh or bash assigns its variables.

It splits the text into commands and words, and knows quotes, substitutions, comments and here
documents, so that it takes no text for an assignment. It does not check the script's grammar.
"""

import re
from typing import NamedTuple

_BETWEEN_WORDS = re.compile(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")
_HERE_DOCUMENT = re.compile(r"""[0-9]*<<(-?)[ \t]*((?:[^\s;&|()<>'"]|'[^']*'|"[^"]*")+)""")
_REDIRECTION = re.compile(r"[0-9]*(?:<<<|&>>?|[<>]&|>[>|]?|<>?)(?!\()")
_PLAIN = re.compile(r"""(?:[^\s;&|()<>'"`$\\]|\\.)+|'[^']*'|\$'(?:[^'\\]|\\.)*'""", re.S)
_BACKQUOTED = re.compile(r"`(?:[^`\\]|\\.)*`", re.S)
_IN_QUOTES = re.compile(r"""(?:[^"`$\\]|\\.)+""", re.S)
_IN_BRACES = re.compile(r"""(?:[^}'"`$\\]|\\.)+|'[^']*'""", re.S)
_ARITHMETIC = re.compile(r"\(\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)\)")
_ASSIGNMENT = re.compile(r"""(["']?)([A-Za-z_][A-Za-z0-9_]*)=""")
_NAMES = re.compile(r"(?<![\w$])([A-Za-z_]\w*)[ \t]*=(?!=)")
# A command can follow each of these directly.
_KEYWORDS = {"if", "then", "elif", "else", "while", "until", "do", "time", "!", "{"}
_PREFIXES = {"builtin", "command", "exec", "nohup"}
_DECLARATIONS = {"export", "declare", "typeset", "readonly", "local"}
_READERS = {"read", "mapfile", "readarray", "getopts", "setenv"}


class Assignment(NamedTuple):
    name: str
    start: int  # With `end`, the span of `NAME=value` in the script.
    end: int
    is_plain: bool = True  # False for a loop, `read`, `eval`, an array and the like.


def find(script: str) -> list[Assignment]:
    scanner = _Scanner(script)
    try:
        scanner.commands()
    except RecursionError:
        raise ValueError("the script's substitutions are nested too deeply") from None
    return sorted(scanner.found, key=lambda found: found.start)


class _Scanner:
    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0
        self.found: list[Assignment] = []

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.at):
            self.at = match.end()
        return match

    def _skip(self, *starts: str) -> bool:
        for start in starts:
            if self.text.startswith(start, self.at):
                self.at += len(start)
                return True
        return False

    def commands(self, is_nested: bool = False) -> None:
        """To the end of the text or, if nested, to the closing parenthesis."""
        words: list[tuple[int, int]] = []
        documents: list[re.Match[str]] = []
        depth, is_target = 0, False
        while self._take(_BETWEEN_WORDS) and self.at < len(self.text):
            start, character = self.at, self.text[self.at]
            if not self.text.startswith("<<<", start) and (match := self._take(_HERE_DOCUMENT)):
                documents.append(match)
            elif self._take(_REDIRECTION):
                is_target = True
            elif self._take(_ARITHMETIC):
                self._note_names(start, self.at)
            elif character in "\n;&|()":
                self._read_command(words)
                self.at, words = start + 1, []
                depth += (character == "(") - (character == ")")
                if is_nested and depth < 0:
                    return
                while character == "\n" and documents:
                    self._skip_document(documents.pop(0))
            else:
                self._word()
                words += [(start, self.at)] * (not is_target)
                is_target = False
        self._read_command(words)

    def _skip_document(self, opening: re.Match[str]) -> None:
        last = re.escape(re.sub(r"""['"\\]""", "", opening[2]))
        indent = "\t*" if opening[1] else ""
        end = re.compile(f"^{indent}{last}$", re.M).search(self.text, self.at)
        self.at = end.end() if end else len(self.text)

    def _word(self) -> None:
        start = self.at
        while self._take(_PLAIN) or self._quoted_or_expanded():
            pass
        is_array = self.text.startswith("=(", self.at - 1) and self.at > start
        if (is_array and self._skip("(")) or (self.at == start and self._skip("<(", ">(")):
            self.commands(is_nested=True)
        self.at = max(self.at, start + 1)  # Past a quote that is never closed.

    def _quoted_or_expanded(self) -> bool:
        if not self._skip('"'):
            return self._expanded()
        while self._take(_IN_QUOTES) or self._expanded():
            pass
        self._skip('"')
        return True

    def _expanded(self) -> bool:
        if self._skip("${"):
            while self._take(_IN_BRACES) or self._quoted_or_expanded():
                pass
            self._skip("}")
        elif self._skip("$"):
            if not self._take(_ARITHMETIC) and self._skip("("):
                self.commands(is_nested=True)
        else:
            return bool(self._take(_BACKQUOTED))
        return True

    def _note_names(self, start: int, end: int) -> None:
        for match in _NAMES.finditer(self.text, start, end):
            self.found.append(Assignment(match[1], start, end, is_plain=False))

    def _read_command(self, words: list[tuple[int, int]]) -> None:
        command, previous = "", ""
        for position, (start, end) in enumerate(words):
            word = self.text[start:end]
            match = _ASSIGNMENT.match(word)
            # Only as an argument is a word that is quoted as a whole an assignment.
            if match and (command in (*_DECLARATIONS, "env") or not (command or match[1])):
                is_array = word.startswith("(", match.end())
                self.found.append(Assignment(match[2], start, end, not is_array))
            elif not command or (command == "env" and not word.startswith("-")):
                is_before = word in _KEYWORDS or word in _PREFIXES or "function" in (word, previous)
                command = "" if is_before else word.rpartition("/")[2] or word
                if command in ("eval", "let", "set", "@") and words[position + 1 :]:
                    if not self.text.startswith("-", words[position + 1][0]):
                        self._note_names(end, words[-1][1])
            elif (
                command in _READERS
                or (previous == command and command in ("for", "select"))
                or (command, previous) == ("printf", "-v")
            ):
                self.found.append(Assignment(word, start, end, is_plain=False))
            previous = word
