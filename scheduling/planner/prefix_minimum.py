"""A map from whole numbers to values, which quickly finds the least value below a key."""

import math

_BITS = 8  # Of a key, for each level of the tree.
_LEVELS = 4
MAX_KEY = 2 ** (_BITS * _LEVELS) - 1


class PrefixMinimum:
    """A radix tree in which each node knows the least value under each of its children.

    Keys are from 0 to `MAX_KEY`. An operation takes the same few steps however many there are.
    """

    def __init__(self) -> None:
        # The children of each node, by the node's level and the leading bits of its keys.
        self._nodes: dict[tuple[int, int], dict[int, float]] = {}

    def set(self, key: int, value: float) -> None:
        """Give a key a value. Infinity removes the key."""
        for level in range(_LEVELS):
            parent = key >> _BITS
            children = self._nodes.setdefault((level, parent), {})
            children[key] = value
            if value == math.inf:
                del children[key]
            if not children:
                del self._nodes[level, parent]
            key, value = parent, min(children.values(), default=math.inf)

    def least_below(self, key: int) -> float:
        """Return the least value of the keys that are less than this one, or infinity."""
        least = math.inf
        for level in range(_LEVELS):
            children = self._nodes.get((level, key >> _BITS), {})
            least = min([least, *(value for child, value in children.items() if child < key)])
            key >>= _BITS
        return least
