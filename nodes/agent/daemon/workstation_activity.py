"""Whether a workstation's owner is using it: `away`, `back`, or `staying`.

Jobs here run at the lowest priority, so the time of processes at any other is the owner's.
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
LOAD_LOOKS = 3  # The load is a mean over so many.
DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
DAY, WEEK = 1440, 7 * 1440  # In minutes.
_HAS_KEYS = 0b10  # EV_KEY: keyboards, mice and touch pads, but not sensors.
_DAY = f"({'|'.join(DAYS)})[a-z]*"
_TIME = "([01]?[0-9]|2[0-3]|24(?=:00)):([0-5][0-9])"
_SPAN = re.compile(rf"(?:{_DAY}(?: ?- ?{_DAY})?)? ?(?:{_TIME} ?- ?{_TIME})?")


def parse_hours(text: str) -> list[tuple[int, int]]:
    """`Mon-Fri 18:00-08:00, Sat-Sun` as starts and lengths, in minutes from Monday's midnight."""
    spans = []
    for part in filter(None, (" ".join(part.split()) for part in text.split(","))):
        if not (match := _SPAN.fullmatch(part.lower().replace("\u2013", "-"))):
            raise ValueError(f"Expected hours such as Mon-Fri 18:00-08:00, Sat-Sun, not {part}.")
        first, last = (
            DAYS.index(day) for day in (match[1] or "mon", match[2] or match[1] or "sun")
        )
        start, end = (int(match[n] or 0) * 60 + int(match[n + 1] or 0) for n in (3, 5))
        for day in range(first, first + (last - first) % 7 + 1):
            spans.append((day * DAY + start, (end - start) % DAY or DAY))
    return spans


def is_within(spans: list[tuple[int, int]], moment: time.struct_time) -> bool:
    minute = moment.tm_wday * DAY + moment.tm_hour * 60 + moment.tm_min
    return not spans or any((minute - start) % WEEK < length for start, length in spans)


class WorkstationActivity:
    def __init__(self, rules: Message) -> None:
        self.rules = rules
        self.state, self.sign = "", ""
        self.looked_at = -math.inf
        self._active_at = self._came_at = -math.inf
        self._ticks: deque[tuple[float, int]] = deque(maxlen=LOAD_LOOKS + 1)
        self._inputs: dict[str, int] = {}

    def look(self) -> bool:
        """Returns whether the state has changed."""
        self.looked_at, now, before = time.monotonic(), time.time(), self.state
        signs = {
            "typing at a terminal": min(self._typed_at(), now),
            "using the keyboard or mouse": now if self._has_input() else -math.inf,
            "running programs": now if self._load() > self.rules["load"] else -math.inf,
        }
        sign = max(signs, key=signs.__getitem__)
        if signs[sign] > self._active_at:
            self._active_at, self.sign = signs[sign], f"its owner is {sign}"
        if not is_within(parse_hours(self.rules["hours"]), time.localtime(now)):
            self.state, self.sign = "staying", "it is outside the hours in which it takes jobs"
        elif now - self._active_at >= self.rules["idle_seconds"]:
            self.state = "away"
        elif self.state in ("", "away"):
            self.state, self._came_at = "back", now
        elif self._active_at - self._came_at >= self.rules["give_up_seconds"]:
            self.state = "staying"
        return self.state != before

    def close(self) -> None:
        while self._inputs:
            os.close(self._inputs.popitem()[1])

    def _typed_at(self) -> float:
        """A terminal's access time is that of its last input, to within eight seconds."""
        latest = -math.inf
        for path in (*glob.glob("/dev/pts/[0-9]*"), *glob.glob("/dev/tty[1-9]*")):
            with contextlib.suppress(OSError):
                latest = max(latest, os.stat(path).st_atime)
        return latest

    def _has_input(self) -> bool:
        """A graphical desktop touches no terminal. What the devices say is thrown away unread."""
        for path in set(glob.glob("/dev/input/event*")) - self._inputs.keys():
            kinds = f"/sys/class/input/{os.path.basename(path)}/device/capabilities/ev"
            with contextlib.suppress(OSError), open(kinds) as file:
                if int(file.read(), 16) & _HAS_KEYS:
                    self._inputs[path] = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        found = False
        for path, descriptor in list(self._inputs.items()):
            try:
                found |= bool(os.read(descriptor, 1 << 16))
            except BlockingIOError:
                pass
            except OSError:  # It was unplugged.
                os.close(self._inputs.pop(path))
        return found

    def _load(self) -> float:
        """In cores."""
        with open("/proc/stat") as file:
            self._ticks.append((time.monotonic(), int(file.readline().split()[1])))
        (began, first), (ended, last) = self._ticks[0], self._ticks[-1]
        return (last - first) / os.sysconf("SC_CLK_TCK") / max(ended - began, LOAD_LOOKS)
