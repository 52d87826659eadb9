"""Detecting whether a workstation's owner is using it, for nodes with `harvest`.

    away       the owner has been idle for long enough, so jobs run
    back       the owner is active, so jobs are suspended
    staying    the owner has stayed active, or it is outside the allowed hours, so jobs must leave

Harvested jobs run at the lowest priority, so CPU time at normal priority counts as the owner's.
"""

from __future__ import annotations

import contextlib
import glob
import math
import os
import re
import time
from collections import deque

from ..protocol import Message

POLL_SECONDS = 1.0
LOAD_SAMPLES = 3  # The load is the mean over this many polls.
DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
DAY_MINUTES = 24 * 60
WEEK_MINUTES = 7 * DAY_MINUTES
_HAS_KEYS = 0b10  # EV_KEY: keyboards, mice and touch pads, but not sensors.
_DAY = f"({'|'.join(DAYS)})[a-z]*"
_TIME = "([01]?[0-9]|2[0-3]|24(?=:00)):([0-5][0-9])"
_SPAN = re.compile(rf"(?:{_DAY}(?: ?- ?{_DAY})?)? ?(?:{_TIME} ?- ?{_TIME})?")


def parse_hours(text: str) -> list[tuple[int, int]]:
    """Parse text such as `Mon-Fri 18:00-08:00, Sat-Sun` into (start, length) pairs.

    Both are in minutes, and the start is counted from Monday 00:00.
    """
    spans = []
    for raw_part in text.split(","):
        part = " ".join(raw_part.split())
        if not part:
            continue
        match = _SPAN.fullmatch(part.lower().replace("\u2013", "-"))
        if not match:
            raise ValueError(f"Expected hours such as Mon-Fri 18:00-08:00, Sat-Sun, not {part}.")
        from_day, to_day, from_hour, from_minute, to_hour, to_minute = match.groups()
        first_day = DAYS.index(from_day or "mon")
        last_day = DAYS.index(to_day or from_day or "sun")
        start = int(from_hour or 0) * 60 + int(from_minute or 0)
        end = int(to_hour or 0) * 60 + int(to_minute or 0)
        for day in range(first_day, first_day + (last_day - first_day) % 7 + 1):
            spans.append((day * DAY_MINUTES + start, (end - start) % DAY_MINUTES or DAY_MINUTES))
    return spans


def is_within(spans: list[tuple[int, int]], moment: time.struct_time) -> bool:
    """Return whether a moment lies in one of the spans. No spans means any time."""
    minute = moment.tm_wday * DAY_MINUTES + moment.tm_hour * 60 + moment.tm_min
    return not spans or any((minute - start) % WEEK_MINUTES < length for start, length in spans)


class WorkstationActivity:
    """Derives the owner's `state` and its `reason` from terminals, input devices and load."""

    def __init__(self, rules: Message) -> None:
        self.rules = rules
        self.state = ""
        self.reason = ""
        self.polled_at = -math.inf
        self._active_at = self._returned_at = -math.inf
        self._ticks: deque[tuple[float, int]] = deque(maxlen=LOAD_SAMPLES + 1)
        self._inputs: dict[str, int] = {}

    def poll(self) -> bool:
        """Update the state, and return whether it has changed."""
        self.polled_at = time.monotonic()
        now = time.time()
        before = self.state
        last_seen = {
            "typing at a terminal": min(self._typed_at(), now),
            "using the keyboard or mouse": now if self._has_input() else -math.inf,
            "running programs": now if self._load() > self.rules["load"] else -math.inf,
        }
        activity = max(last_seen, key=last_seen.__getitem__)
        if last_seen[activity] > self._active_at:
            self._active_at = last_seen[activity]
            self.reason = f"its owner is {activity}"
        if not is_within(parse_hours(self.rules["hours"]), time.localtime(now)):
            self.state = "staying"
            self.reason = "it is outside the hours in which it takes jobs"
        elif now - self._active_at >= self.rules["idle_seconds"]:
            self.state = "away"
        elif self.state in ("", "away"):
            self.state = "back"
            self._returned_at = now
        elif self._active_at - self._returned_at >= self.rules["give_up_seconds"]:
            self.state = "staying"
        return self.state != before

    def close(self) -> None:
        while self._inputs:
            os.close(self._inputs.popitem()[1])

    def _typed_at(self) -> float:
        """Return the time of the last input on any terminal.

        That is the terminal's access time, which is accurate to eight seconds.
        """
        latest = -math.inf
        for path in (*glob.glob("/dev/pts/[0-9]*"), *glob.glob("/dev/tty[1-9]*")):
            with contextlib.suppress(OSError):
                latest = max(latest, os.stat(path).st_atime)
        return latest

    def _has_input(self) -> bool:
        """Return whether a keyboard or mouse has had events since the last poll.

        A graphical desktop uses no terminal. The events are discarded without being examined.
        """
        for path in set(glob.glob("/dev/input/event*")) - self._inputs.keys():
            capabilities = f"/sys/class/input/{os.path.basename(path)}/device/capabilities/ev"
            with contextlib.suppress(OSError), open(capabilities) as file:
                if int(file.read(), 16) & _HAS_KEYS:
                    self._inputs[path] = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        has_events = False
        for path, descriptor in list(self._inputs.items()):
            try:
                has_events |= bool(os.read(descriptor, 1 << 16))
            except BlockingIOError:
                pass
            except OSError:  # The device was unplugged.
                os.close(self._inputs.pop(path))
        return has_events

    def _load(self) -> float:
        """Return the recent CPU use at normal priority, in cores."""
        with open("/proc/stat") as file:
            user_ticks = int(file.readline().split()[1])
        self._ticks.append((time.monotonic(), user_ticks))
        began, first = self._ticks[0]
        ended, last = self._ticks[-1]
        return (last - first) / os.sysconf("SC_CLK_TCK") / max(ended - began, LOAD_SAMPLES)
