"""The main loop of the scheduler's process: wait to become the leader, and then run passes.

Between passes the process sleeps until a user's change, an agent's message or a deadline wakes it.
"""

import faulthandler
import itertools
import logging
import os
import select
import signal
import time

from scheduling import process_records
from scheduling.db import election, lock_holds, lock_watcher
from scheduling.loop.scheduler import Scheduler

log = logging.getLogger(__name__)
STANDBY_POLL_SECONDS = 0.5  # Between a standby's tries for the leader lock.
WATCHDOG_SECONDS = 120  # If a pass hangs for this long, SIGALRM ends the process.
FAILURE_PAUSE_SECONDS = 0.5  # While the database is down, each new worker would fail at once.


def run(stop_fd: int) -> None:
    """Run as a standby and then as the leader, and return when `stop_fd` becomes readable.

    Any exception ends the process, and django-q2 starts another in its place.
    """
    process_records.register("loop")
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, chain=True)  # It prints the stacks as it ends.
        lock_holds.set_operation("loop")
        lock_watcher.interrupt_hung_jobs()
        leader_lock = election.open_leader_lock()
        if _wait_for_leadership(leader_lock, stop_fd):
            _lead(leader_lock, stop_fd)
    except BaseException as error:
        process_records.record_failure(error)
        log.exception("the loop failed; a new worker will take over")
        time.sleep(FAILURE_PAUSE_SECONDS)
        os._exit(1)


def _wait_for_leadership(leader_lock: election.LeaderLock, stop_fd: int) -> bool:
    """Return true once this process leads, or false if it is asked to stop first."""
    if leader_lock.try_to_lead():
        return True
    process_records.record_ready()  # As a standby.
    while not leader_lock.try_to_lead():
        readable, _, _ = select.select([stop_fd], [], [], STANDBY_POLL_SECONDS)
        if readable:
            return False
    return True


def _lead(leader_lock: election.LeaderLock, stop_fd: int) -> None:
    scheduler = Scheduler()
    poller = select.poll()
    for descriptor in (stop_fd, leader_lock.fileno(), scheduler.node_manager.links.fileno()):
        poller.register(descriptor, select.POLLIN)
    is_ready = False
    for passes_done in itertools.count():
        pass_due_at = time.monotonic() + scheduler.seconds_until_next_pass()
        while True:
            signal.alarm(WATCHDOG_SECONDS)
            timeout = min(scheduler.do_background_work(), pass_due_at - time.monotonic())
            if passes_done == 1 and not is_ready:  # A pass and background work have both succeeded.
                is_ready = True
                process_records.record_ready()
            readable = dict(poller.poll(max(0, timeout) * 1000))
            if stop_fd in readable:
                signal.alarm(0)
                return
            pass_due_at = min(pass_due_at, time.monotonic() + scheduler.receive_messages())
            has_wakeup = leader_lock.fileno() in readable
            if has_wakeup or time.monotonic() >= pass_due_at:
                break
        leader_lock.drain()
        scheduler.run_pass()
