"""Running the loop in a django-q2 cluster.

django-q2 polls for tasks and leases them, which suits mail but not a loop that must answer in a
millisecond and run for months. So the loop is not a task: as each worker starts it tries a file
lock, and the winner hosts the loop in place of reading the queue. If that worker dies, the cluster
replaces it and the replacement takes the lock.
"""

import fcntl
import itertools
import logging
import multiprocessing
import os
import select
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from typing import Any, NoReturn

from django import db
from django_q import cluster as django_q_cluster
from django_q.cluster import Cluster, Sentinel
from django_q.conf import Conf
from django_q.models import Schedule
from django_q.signals import post_spawn

from scheduling import process_records, retention
from scheduling.accounting import allocation_alerts, daily_rollups
from scheduling.core.processes import die_with_parent
from scheduling.db import election
from scheduling.db.locking import scheduler_lock
from scheduling.loop.scheduler import Scheduler
from scheduling.mail import outbox

log = logging.getLogger(__name__)
WATCHDOG_SECONDS = 120
STOP_SECONDS = 8
MAIL_SECONDS = 4  # Between looks for mail that is due again. Passes are a heartbeat apart at most.


class _Failures(logging.Handler):
    """django-q2 logs the error that ends the process which reads its queue, and raises none."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1]:
            process_records.note_failure(record.exc_info[1])


class _Sentinel(Sentinel):  # type: ignore[misc]
    """It records why it failed, and which signal ended a worker."""

    def start(self) -> None:
        try:
            super().start()
        except Exception as error:
            log.exception("the django-q2 cluster failed")
            process_records.note_failure(error)
            os._exit(1)

    def reincarnate(self, process: Any) -> None:
        if (process.exitcode or 0) < 0:
            for part in ("loop", "tasks"):
                process_records.note_signal(part, process.pid, -process.exitcode)
        super().reincarnate(process)


def run_cluster() -> None:
    """Serve until SIGTERM or SIGINT. No process of the cluster outlives this one."""
    # django-q2 forks its workers, but makes their locks for the default start method. Python
    # 3.14's would add a process to track them, and leave them in /dev/shm after a kill.
    multiprocessing.set_start_method("fork", force=True)
    with scheduler_lock():  # Or two controllers that start together would each make them.
        mail = {"retry mail": outbox.TASK, "allocation mail": allocation_alerts.TASK}
        for name, task in (
            mail | {"daily sums": daily_rollups.TASK, "retention": retention.TASK}
        ).items():
            each_minute = {"func": task, "schedule_type": Schedule.MINUTES, "minutes": 1}
            Schedule.objects.update_or_create(name=name, defaults=each_minute)
    outbox.call_a_worker()  # For what a cluster before this one had taken from the queue.
    db.connections.close_all()
    stop_reading, stop_writing = os.pipe()
    owner, forks = os.getpid(), Counter[int]()
    with tempfile.TemporaryFile() as lock:
        lock_path = f"/proc/self/fd/{lock.fileno()}"

        def take_lock() -> int | None:
            own = os.open(lock_path, os.O_RDWR)  # Opened anew, so that the lock is this process's.
            try:
                fcntl.flock(own, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(own)
                return None
            return own

        def in_child() -> None:
            die_with_parent()
            # A process that is killed may take one of django-q2's own locks with it, and stall
            # every task. Only the loop's worker holds none, so any other loss ends the cluster.
            if forks[os.getppid()] > Conf.WORKERS + 2:  # With its monitor and its pusher.
                if (own := take_lock()) is None:
                    os.kill(os.getppid(), signal.SIGKILL)
                else:
                    os.close(own)
            if os.getppid() == owner:  # The sentinel, which forks all the others.
                os.close(stop_writing)
                os.setpgid(0, 0)  # A signal to the whole group would hang its shutdown.

        def on_spawn(**_: Any) -> None:
            if (own := take_lock()) is not None:
                _host(stop_reading)
                os.close(own)
            else:
                process_records.begin("tasks")
                process_records.note_ready()

        os.register_at_fork(before=lambda: forks.update([os.getpid()]), after_in_child=in_child)
        logging.getLogger("django-q").addHandler(_Failures(logging.ERROR))
        post_spawn.connect(on_spawn, weak=False)
        django_q_cluster.Sentinel = _Sentinel  # There is no setting for it.
        cluster = Cluster()
        stops = {signal.SIGTERM, signal.SIGINT}
        wanted: list[int] = []
        for number in stops:
            signal.signal(number, lambda number, _: wanted.append(number))
        with suppress(RuntimeError):  # The sentinel has ended, and has recorded the cause.
            cluster.start()
        while not wanted and cluster.sentinel.is_alive():
            time.sleep(0.1)
        if not wanted:
            return  # `fairway up` starts another.
        signal.alarm(STOP_SECONDS)
        os.close(stop_writing)
        cluster.stop()


def _host(stop: int) -> None:
    """Returns when the cluster is stopping, so that the worker leaves as the others do."""
    process_records.begin("loop")
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        post = election.open_leader_lock()
        if not post.try_to_lead():
            process_records.note_ready()  # As a standby.
            while not post.try_to_lead():
                if select.select([stop], [], [], 0.5)[0]:
                    return
        _lead(post, stop)
    except BaseException as error:
        process_records.note_failure(error)
        _give_up()


def _lead(post: election.LeaderLock, stop: int) -> None:
    scheduler, mail_at, is_proven = Scheduler(), 0.0, False
    poll = select.poll()
    for descriptor in (stop, post.fileno(), scheduler.node_manager.links.fileno()):
        poll.register(descriptor, select.POLLIN)
    for passes in itertools.count():
        due = time.monotonic() + scheduler.seconds_until_next_pass()
        while True:
            signal.alarm(WATCHDOG_SECONDS)  # Ends this worker if a pass hangs.
            pause = min(scheduler.between_passes(), due - time.monotonic())
            if passes == 1 and not is_proven:  # It has now done each kind of its work once.
                is_proven = True
                process_records.note_ready()
            ready = dict(poll.poll(max(0, pause) * 1000))
            if stop in ready:
                signal.alarm(0)
                return
            due = min(due, time.monotonic() + scheduler.collect())
            if post.fileno() in ready or time.monotonic() >= due:
                break
        post.drain()
        scheduler.run_pass()
        if time.monotonic() >= mail_at:
            mail_at = time.monotonic() + MAIL_SECONDS
            outbox.call_if_overdue()


def _give_up() -> NoReturn:
    log.exception("the loop failed; a new worker will take over")
    time.sleep(0.5)  # In case it fails again at once, as it will while the database is away.
    os._exit(1)
