"""The controller's two clocks. Time passes on both, and only the wall clock can be stepped."""

import time
from contextlib import contextmanager
from datetime import UTC, datetime
from unittest import mock

from tests.support.clock import frozen_at

START = datetime(2031, 1, 31, 23, tzinfo=UTC)  # Most seeds then run through a midnight.


class Clocks:
    def __init__(self, wall_clock):
        self._wall_clock = wall_clock
        self._monotonic = 1000.0

    def monotonic(self):
        return self._monotonic

    def advance(self, seconds):
        self._monotonic += seconds
        self._wall_clock.shift(seconds)

    def step_wall_clock(self, seconds):
        """Set the time of day forward or back, as an admin or NTP may."""
        self._wall_clock.shift(seconds)


@contextmanager
def simulated_clocks():
    """Stop the clocks of this process, and yield the `Clocks` that move them."""
    with frozen_at(START) as wall_clock:
        clocks = Clocks(wall_clock)
        with mock.patch.object(time, "monotonic", clocks.monotonic):
            yield clocks
