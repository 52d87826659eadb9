"""Shell patterns for the names of jobs, as Grid Engine's commands and `-hold_jid` take them."""

import re
from collections.abc import Iterable
from fnmatch import translate

WILDCARD = re.compile(r"[*?\[]")


class NamePatterns:
    """Some patterns. A plain name among them costs one lookup, however many there are."""

    def __init__(self, patterns: Iterable[str]) -> None:
        distinct = set(patterns)
        self._wildcards = {
            pattern: re.compile(translate(pattern))
            for pattern in distinct
            if WILDCARD.search(pattern)
        }
        self._plain = distinct - self._wildcards.keys()
        self._matched: set[str] = set()

    def matches(self, name: str) -> bool:
        """Return whether any of the patterns matches a name."""
        matching = [pattern for pattern, regex in self._wildcards.items() if regex.match(name)]
        if name in self._plain:
            matching.append(name)
        self._matched.update(matching)
        return bool(matching)

    def has_matched(self, pattern: str) -> bool:
        """Return whether a pattern has matched any of the names so far."""
        return pattern in self._matched
