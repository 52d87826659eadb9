"""Shares a limited number of turns among users, so that no user's requests crowd out another's."""

import threading
from collections import Counter, deque
from collections.abc import Callable

POLL_SECONDS = 0.5


class TurnQueue:
    """A semaphore that limits each user's share, and serves the users who wait in rotation.

    It has `total` turns, of which one user may hold `each`. The last `kept_free` turns go only to
    users who hold none.
    """

    def __init__(self, *, total: int, each: int, kept_free: int = 0) -> None:
        self._total = total
        self._each = each
        self._kept_free = kept_free
        self._lock = threading.Lock()
        self._held = Counter[str]()
        self._waiting: dict[
            str, deque[threading.Event]
        ] = {}  # The next user to be served is first.

    def try_take(self, user: str) -> bool:
        """Take a turn if the user may have one at once, and return whether it was taken."""
        with self._lock:
            if has_room := self._has_room(user):
                self._held[user] += 1
            return has_room

    def take(self, user: str, check: Callable[[], None]) -> None:
        """Wait for a turn. `check` is called now and then, and ends the wait by raising."""
        granted = threading.Event()
        with self._lock:
            self._waiting.setdefault(user, deque()).append(granted)
            self._grant()
        try:
            while not granted.wait(POLL_SECONDS):
                check()
            check()
        except BaseException:
            self._withdraw(user, granted)
            raise

    def give_back(self, user: str) -> None:
        with self._lock:
            self._held[user] -= 1
            if not self._held[user]:
                del self._held[user]
            self._grant()

    def waiting(self, user: str) -> int:
        """Return how many of the user's requests are waiting for a turn."""
        return len(self._waiting.get(user, ()))

    def _has_room(self, user: str) -> bool:
        held = self._held[user]
        free = self._total - self._held.total()
        return held < self._each and free > (self._kept_free if held else 0)

    def _grant(self) -> None:
        """Hand out the free turns. A user who gets one goes to the back of the rotation."""
        while (user := next(filter(self._has_room, self._waiting), None)) is not None:
            requests = self._waiting.pop(user)
            self._held[user] += 1
            requests.popleft().set()
            if requests:
                self._waiting[user] = requests

    def _withdraw(self, user: str, granted: threading.Event) -> None:
        with self._lock:
            if not granted.is_set():
                self._waiting[user].remove(granted)
                if not self._waiting[user]:
                    del self._waiting[user]
                return
        self.give_back(user)
