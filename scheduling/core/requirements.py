"""The language in which a job says what kind of node it needs. It is parsed, and never evaluated
as Python.

    arch == "x86_64" and mem_total >= 64GB and "avx512" in features

A comparison with an attribute that a node lacks, or of a text with a number, is false.
"""

import operator
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, NamedTuple

from scheduling.core import units
from scheduling.core.errors import excerpt

MAX_LENGTH = 4000
MAX_DEPTH = 20
Facts = Mapping[str, Any]
Term = Callable[[Facts], Any]

_TOKEN = re.compile(r""""[^"]*"|'[^']*'|[<>=!]=|&&|\|\||[\w.]+|\S""")
_SPELLINGS = {"&&": "and", "||": "or", "!": "not", "=": "=="}
_KEYWORDS = ("and", "or", "not", "in", "like")
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda item, items: isinstance(items, frozenset) and item in items,
    "like": fnmatchcase,
}


class Requirement(NamedTuple):
    test: Term
    names: frozenset[str]  # The attributes that it reads.


@lru_cache(maxsize=1024)
def parse(text: str) -> Requirement:
    """Raises ValueError. Texts and names are compared in lower case."""
    if len(text) > MAX_LENGTH or not text.isprintable():
        raise ValueError(f"a requirement is one line of {MAX_LENGTH} characters at most")
    parser = _Parser([_SPELLINGS.get(token, token) for token in _TOKEN.findall(text.lower())])
    test = parser.either(0)
    if parser.tokens:
        raise parser.expected("`and`, `or` or a comparison")
    return Requirement(test, frozenset(parser.names))


def checked(text: str) -> str:
    """The text, if it is a requirement. The empty text is none."""
    return text.strip() and parse(text.strip()) and text.strip()


def _compare(name: str, left: Any, right: Any) -> bool:
    if left is not None and (name == "in" or isinstance(left, str) == isinstance(right, str)):
        with suppress(TypeError):
            return right is not None and bool(_COMPARISONS[name](left, right))
    return False


class _Parser:
    def __init__(self, tokens: list[str]) -> None:
        self.tokens, self.names = tokens[::-1], set[str]()

    def takes(self, *words: str) -> str:
        return self.tokens.pop() if self.tokens and self.tokens[-1] in words else ""

    def expected(self, what: str) -> ValueError:
        place = f"at {excerpt(self.tokens[-1])}" if self.tokens else "at the end"
        return ValueError(f"expected {what} {place}")

    def either(self, depth: int) -> Term:
        terms = [self.both(depth)]
        while self.takes("or"):
            terms.append(self.both(depth))
        return terms[0] if len(terms) == 1 else lambda facts: any(term(facts) for term in terms)

    def both(self, depth: int) -> Term:
        terms = [self.comparison(depth)]
        while self.takes("and"):
            terms.append(self.comparison(depth))
        return terms[0] if len(terms) == 1 else lambda facts: all(term(facts) for term in terms)

    def comparison(self, depth: int) -> Term:
        if depth > MAX_DEPTH:
            raise ValueError(f"a requirement may be nested {MAX_DEPTH} deep at most")
        if self.takes("not"):
            inner = self.comparison(depth + 1)
            return lambda facts: not inner(facts)
        left, negated = self.value(depth), bool(self.takes("not"))
        if not (name := self.takes(*(("in", "like") if negated else _COMPARISONS))):
            if negated:
                raise self.expected("`in` or `like`")
            return left
        right = self.value(depth)
        return lambda facts: _compare(name, left(facts), right(facts)) != negated

    def value(self, depth: int) -> Term:
        if self.takes("("):
            inner = self.either(depth + 1)
            if not self.takes(")"):
                raise self.expected(")")
            return inner
        if self.takes("["):
            items = {self.constant()}
            while self.takes(","):
                items.add(self.constant())
            if not self.takes("]"):
                raise self.expected("]")
            return lambda _: frozenset(items)
        token = self.tokens[-1] if self.tokens else ""
        if re.fullmatch(r"[a-z_][\w.]*", token) and token not in (*_KEYWORDS, "true", "false"):
            self.names.add(self.tokens.pop())
            return lambda facts: facts.get(token)
        constant = self.constant()
        return lambda _: constant

    def constant(self) -> object:
        token = self.tokens[-1] if self.tokens else ""
        found: object
        if len(token) > 1 and token[0] in "\"'":
            found = token[1:-1]
        elif token in ("true", "false"):
            found = token == "true"
        elif re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,18})?", token):
            found = float(token)
        elif token[:1].isdecimal():
            found = units.parse_size(token)
        else:
            raise self.expected("an attribute, a number, a size or a text in quotes")
        self.tokens.pop()
        return found
