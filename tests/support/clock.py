"""A clock that stands still until the test moves it."""

import time
from contextlib import contextmanager
from datetime import UTC
from unittest import mock

import time_machine


def frozen_at(moment):
    """Stop the date and time of this whole process. The context's value can `shift(seconds)`."""
    return time_machine.travel(moment.astimezone(UTC), tick=False)


@contextmanager
def all_clocks_frozen_at(moment):
    """Stop the monotonic clock too, on which the scheduler measures its intervals.

    time-machine leaves that clock alone. Here it is the function `time.time` itself, so a module
    that keeps a reference to it has a running clock again after the test. Meanwhile no timeout
    expires, so do not wait for a thread or a process.
    """
    with frozen_at(moment) as clock, mock.patch.object(time, "monotonic", time.time):
        yield clock
