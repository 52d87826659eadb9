"""A thread that finds out what a long hold of the scheduler lock spends its time on.

It samples the holder's stack, and the job that the holder is `handling`, so that neither the steps
of a pass nor the planner need a clock. It also logs a hold that goes on and on, since that may
never reach its own end, and can interrupt a job that hangs the loop.
"""

import logging
import signal
import sys
import threading
import time
import traceback
from collections import defaultdict
from time import perf_counter
from types import FrameType

from django import db

from scheduling.db import lock_holds
from scheduling.planner.errors import job_being_handled

SAMPLE_SECONDS = 0.025
STILL_HELD_SECONDS = 5  # A hold is logged after this long, and again each time that it doubles.
# A job that takes this much of one pass has hung it. This is CPU time, so that no job is blamed for
# a slow database or a paused machine, and it leaves a wide margin to the loop's watchdog.
HUNG_JOB_SECONDS = 30
_INTERRUPT = signal.SIGUSR2
_hung_job: int | None = None


class HungError(Exception):
    """One job has taken so much of a pass that the work on it was interrupted."""


def interrupt_hung_jobs() -> None:
    """Raise `HungError` inside `handling(job)` if the job hangs a hold of the main thread.

    The loop calls this. It then sets the job aside, as after any other error in it.
    """

    def interrupt(*_: object) -> None:
        if _hung_job is not None and _hung_job == job_being_handled():
            raise HungError(f"it took over {HUNG_JOB_SECONDS} s of one pass")

    signal.signal(_INTERRUPT, interrupt)


def _step(frame: FrameType | None, caller: FrameType) -> str:
    """Name the function that `caller` is calling, on the stack that ends in `frame`.

    Calls within the caller's own module are followed, since a step may have steps of its own.
    """
    called = []  # The innermost first.
    while frame and frame is not caller:
        called.append(frame.f_code)
        frame = frame.f_back
    if not (frame and called):
        return caller.f_code.co_qualname
    step = called.pop()
    if step.co_name == "__exit__":
        return "commit"
    while called and called[-1].co_filename == step.co_filename == caller.f_code.co_filename:
        step = called.pop()
    return step.co_qualname


class Sampler:
    """The sampling of one hold."""

    def __init__(self, thread_id: int, hold: lock_holds.Hold) -> None:
        self._thread_id = thread_id
        self._hold = hold
        self._is_main_thread = thread_id == threading.main_thread().ident
        self._sampled_at = perf_counter()
        self._cpu_seconds = self._read_cpu_seconds()
        self._cpu_seconds_by_job = defaultdict[int, float](float)
        self._next_log_seconds = STILL_HELD_SECONDS

    def _read_cpu_seconds(self) -> float:
        # Only the main thread is sure to exist, and asking about a thread that has ended can crash.
        if not self._is_main_thread:
            return 0
        return time.clock_gettime(time.pthread_getcpuclockid(self._thread_id))

    def sample(self) -> None:
        """Put the time since the last sample down to what the holder is doing now."""
        hold = self._hold
        frame = sys._current_frames().get(self._thread_id)
        job_id = job_being_handled() if self._is_main_thread else None
        now, cpu_seconds = perf_counter(), self._read_cpu_seconds()
        elapsed, self._sampled_at = now - self._sampled_at, now
        cpu_used, self._cpu_seconds = cpu_seconds - self._cpu_seconds, cpu_seconds

        step = _step(frame, hold.caller)
        hold.seconds_by_step[step] = hold.seconds_by_step.get(step, 0) + elapsed
        if job_id is not None:
            hold.seconds_by_job[job_id] = hold.seconds_by_job.get(job_id, 0) + elapsed
            self._cpu_seconds_by_job[job_id] += cpu_used
            if self._cpu_seconds_by_job[job_id] > HUNG_JOB_SECONDS:
                self._interrupt(job_id)

        held = now - (hold.taken_at or now)
        if held > self._next_log_seconds:
            self._next_log_seconds *= 2
            stack = "".join(traceback.format_stack(frame)).rstrip()
            hold.summary(held).log(logging.WARNING, "has held", f", and is still at:\n{stack}")

    def _interrupt(self, job_id: int) -> None:
        global _hung_job
        if signal.getsignal(_INTERRUPT) != signal.SIG_DFL:
            _hung_job = job_id
            self._cpu_seconds_by_job[job_id] -= 1  # If this misses the job, try again in a second.
            signal.pthread_kill(self._thread_id, _INTERRUPT)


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
