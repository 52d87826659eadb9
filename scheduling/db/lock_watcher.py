"""A thread that finds out what a long hold of the scheduler lock spends its time on.

It samples the holder's stack, so that the steps of a pass need no clock. It also logs a hold that
goes on and on, since that may never reach its own end.
"""

import logging
import sys
import time
import traceback
from time import perf_counter
from types import FrameType

from django import db

from scheduling.db import lock_holds

SAMPLE_SECONDS = 0.025
STILL_HELD_SECONDS = 5  # A hold is logged after this long, and again each time that it doubles.


def _step(frame: FrameType | None, caller: FrameType) -> str:
    """Return the name of the function that `caller` is calling, on the stack of `frame`."""
    while frame and frame.f_back is not caller:
        frame = frame.f_back
    if not frame:
        return caller.f_code.co_qualname
    return "commit" if frame.f_code.co_name == "__exit__" else frame.f_code.co_qualname


class Sampler:
    """The sampling of one hold."""

    def __init__(self, thread_id: int, hold: lock_holds.Hold) -> None:
        self._thread_id = thread_id
        self._hold = hold
        self._sampled_at = perf_counter()
        self._next_log_seconds = STILL_HELD_SECONDS

    def sample(self) -> None:
        """Put the time since the last sample down to what the holder is doing now."""
        hold = self._hold
        frame = sys._current_frames().get(self._thread_id)
        now = perf_counter()
        elapsed, self._sampled_at = now - self._sampled_at, now

        step = _step(frame, hold.caller)
        hold.seconds_by_step[step] = hold.seconds_by_step.get(step, 0) + elapsed

        held = now - (hold.taken_at or now)
        if held > self._next_log_seconds:
            self._next_log_seconds *= 2
            stack = "".join(traceback.format_stack(frame)).rstrip()
            hold.summary(held).log(logging.WARNING, "has held", f", and is still at:\n{stack}")


def _current_hold() -> tuple[int, lock_holds.Hold] | None:
    holds = lock_holds.holds_by_thread.copy().items()
    return next(((thread, hold) for thread, hold in holds if hold.taken_at is not None), None)


def watch() -> None:
    """Sample this process's holds, for as long as it lasts. Between holds the thread sleeps."""
    while True:
        lock_holds.hold_begun.wait()
        lock_holds.hold_begun.clear()
        time.sleep(SAMPLE_SECONDS)  # Most holds are over by then.
        if current := _current_hold():
            thread_id, hold = current
            sampler = Sampler(thread_id, hold)
            while lock_holds.holds_by_thread.get(thread_id) is hold:
                sampler.sample()
                time.sleep(SAMPLE_SECONDS)
            db.connections.close_all()  # It may have looked up a user's name.
