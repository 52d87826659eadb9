"""The expression language in which a job states what kind of node it needs.

    arch == "x86_64" and mem_total >= 64GB and "avx512" in features

An expression is parsed, and never evaluated as Python. A comparison with an attribute that a node
lacks, or of a text with a number, is false.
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
    """A parsed expression: a test of a node's facts, and the names of the facts that it reads."""

    test: Term
    names: frozenset[str]


@lru_cache(maxsize=1024)
def parse(text: str) -> Requirement:
    """Parse an expression, or raise ValueError. Texts and names are compared in lower case."""
    if len(text) > MAX_LENGTH or not text.isprintable():
        raise ValueError(f"a requirement is one line of {MAX_LENGTH} characters at most")
    parser = _Parser([_SPELLINGS.get(token, token) for token in _TOKEN.findall(text.lower())])
    test = parser.disjunction(0)
    if parser.tokens:
        raise parser.expected("`and`, `or` or a comparison")
    return Requirement(test, frozenset(parser.names))


def validated(text: str) -> str:
    """Return the stripped text, or raise ValueError. An empty text means no requirement."""
    text = text.strip()
    if text:
        parse(text)
    return text


def _compare(name: str, left: Any, right: Any) -> bool:
    if left is not None and (name == "in" or isinstance(left, str) == isinstance(right, str)):
        with suppress(TypeError):
            return right is not None and bool(_COMPARISONS[name](left, right))
    return False


class _Parser:
    """A recursive-descent parser that builds a function of the node's facts for each term."""

    def __init__(self, tokens: list[str]) -> None:
        self.tokens = tokens[::-1]  # Reversed, so that `pop` gives the next token.
        self.names: set[str] = set()

    def accept(self, *words: str) -> str:
        """Consume and return the next token if it is one of `words`, or else return ""."""
        return self.tokens.pop() if self.tokens and self.tokens[-1] in words else ""

    def expected(self, what: str) -> ValueError:
        place = f"at {excerpt(self.tokens[-1])}" if self.tokens else "at the end"
        return ValueError(f"expected {what} {place}")

    def disjunction(self, depth: int) -> Term:
        terms = [self.conjunction(depth)]
        while self.accept("or"):
            terms.append(self.conjunction(depth))
        return terms[0] if len(terms) == 1 else lambda facts: any(term(facts) for term in terms)

    def conjunction(self, depth: int) -> Term:
        terms = [self.comparison(depth)]
        while self.accept("and"):
            terms.append(self.comparison(depth))
        return terms[0] if len(terms) == 1 else lambda facts: all(term(facts) for term in terms)

    def comparison(self, depth: int) -> Term:
        if depth > MAX_DEPTH:
            raise ValueError(f"a requirement may be nested {MAX_DEPTH} deep at most")
        if self.accept("not"):
            inner = self.comparison(depth + 1)
            return lambda facts: not inner(facts)
        left = self.value(depth)
        negated = bool(self.accept("not"))
        name = self.accept("in", "like") if negated else self.accept(*_COMPARISONS)
        if not name:
            if negated:
                raise self.expected("`in` or `like`")
            return left
        right = self.value(depth)
        return lambda facts: _compare(name, left(facts), right(facts)) != negated

    def value(self, depth: int) -> Term:
        if self.accept("("):
            inner = self.disjunction(depth + 1)
            if not self.accept(")"):
                raise self.expected(")")
            return inner
        if self.accept("["):
            items = {self.constant()}
            while self.accept(","):
                items.add(self.constant())
            if not self.accept("]"):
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
        value: object
        if len(token) > 1 and token[0] in "\"'":
            value = token[1:-1]
        elif token in ("true", "false"):
            value = token == "true"
        elif re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,18})?", token):
            value = float(token)
        elif token[:1].isdecimal():
            value = units.parse_size(token)
        else:
            raise self.expected("an attribute, a number, a size or a text in quotes")
        self.tokens.pop()
        return value
