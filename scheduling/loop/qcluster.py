"""Runs the django-q2 cluster, one of whose workers hosts the scheduling loop.

django-q2 polls for tasks and leases them, which suits cleanup but not a loop that must respond in a
millisecond and run for months. So the loop is not a task: each worker tries a file lock as it
starts, and the winner runs the loop in place of reading the task queue. If that worker dies, the
cluster replaces it, and the replacement takes the lock.

This relies on private parts of django-q2. Check each of them before upgrading it:

- `Cluster.start` looks up `Sentinel` in `django_q.cluster`, where this module replaces it. The
  replacement overrides `Sentinel.start` and `Sentinel.reincarnate`.
- `Cluster.start` raises RuntimeError if the sentinel ends early, and `Cluster.sentinel` is the
  sentinel's process.
- The sentinel forks every other process. At its start these are `Conf.WORKERS` workers, a monitor
  and a pusher, so any further fork is a replacement.
- A worker sends `post_spawn` before it reads the task queue, and has no timeout until it takes a
  task. A receiver of that signal can therefore keep the worker indefinitely.
- The pusher logs a broker's error to the "django-q" logger, with its traceback, and then exits.
"""

import fcntl
import logging
import multiprocessing
import os
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from typing import Any

from django import db
from django_q import cluster as django_q_cluster
from django_q.cluster import Cluster, Sentinel
from django_q.conf import Conf
from django_q.signals import post_spawn, pre_execute

from scheduling import process_records
from scheduling.core.processes import die_with_parent
from scheduling.db import lock_holds
from scheduling.loop import main_loop, periodic_tasks
from scheduling.mail import sender

log = logging.getLogger(__name__)
STOP_SECONDS = 8  # If an orderly stop takes longer, SIGALRM ends the cluster.
POLL_SECONDS = 0.1
_NON_WORKER_PROCESSES = 2  # The monitor and the pusher.


class _FailureRecorder(logging.Handler):
    """Records the error that ends django-q2's pusher, which logs that error and raises none."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info:
            _, error, _ = record.exc_info
            if error:
                process_records.record_failure(error)


class _RecordingSentinel(Sentinel):  # type: ignore[misc]
    """A sentinel that records why it failed, and which signal ended a worker."""

    def start(self) -> None:
        try:
            super().start()
        except Exception as error:
            log.exception("the django-q2 cluster failed")
            process_records.record_failure(error)
            os._exit(1)

    def reincarnate(self, process: Any) -> None:
        if (process.exitcode or 0) < 0:
            for part in ("loop", "tasks"):
                process_records.record_signal(part, process.pid, -process.exitcode)
        super().reincarnate(process)


def _name_operation(task: dict[str, Any], **_: Any) -> None:
    """Attribute a task's holds of the scheduler lock to its module and function."""
    lock_holds.set_operation(".".join(task["func"].split(".")[-2:]))


class _ClusterHooks:
    """The hooks that choose the loop's worker. Every process of the cluster inherits a copy."""

    def __init__(self, lock_fd: int) -> None:
        self._lock_path = f"/proc/self/fd/{lock_fd}"
        self._main_pid = os.getpid()
        self._forks_by_parent: Counter[int] = Counter()
        # Only the main process keeps the writing end, and it closes that end to stop the loop
        # and the sending of mail.
        self._stop_reader, self._stop_writer = os.pipe()

    def install(self) -> None:
        os.register_at_fork(before=self._count_fork, after_in_child=self._after_fork)
        post_spawn.connect(self._on_worker_started, weak=False)
        pre_execute.connect(_name_operation)

    def stop_loop(self) -> None:
        """Make the loop return, so that its worker can exit as the others do."""
        os.close(self._stop_writer)

    def _try_loop_lock(self) -> int | None:
        """Take the lock of the loop's worker and return its descriptor, or None if it is held."""
        lock_fd = os.open(self._lock_path, os.O_RDWR)  # An inherited descriptor would share a lock.
        try:
            fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock_fd)
            return None
        return lock_fd

    def _count_fork(self) -> None:
        self._forks_by_parent[os.getpid()] += 1

    def _after_fork(self) -> None:
        die_with_parent()
        is_replacement = self._forks_by_parent[os.getppid()] > Conf.WORKERS + _NON_WORKER_PROCESSES
        if is_replacement:
            self._end_cluster_unless_loop_died()
        is_sentinel = os.getppid() == self._main_pid
        if is_sentinel:
            os.close(self._stop_writer)
            os.setpgid(0, 0)  # A signal to the whole process group would hang the shutdown.

    def _end_cluster_unless_loop_died(self) -> None:
        """Kill the sentinel, unless the process that this one replaces was the loop's worker.

        A process that is killed may be holding one of django-q2's own locks, which would stall
        every task. Only the loop's worker never holds one.
        """
        lock_fd = self._try_loop_lock()
        if lock_fd is None:
            os.kill(os.getppid(), signal.SIGKILL)
        else:
            os.close(lock_fd)

    def _on_worker_started(self, **_: Any) -> None:
        lock_fd = self._try_loop_lock()
        if lock_fd is None:
            process_records.register("tasks")
            sender.start(self._stop_reader)
            process_records.record_ready()
        else:
            main_loop.run(self._stop_reader)
            os.close(lock_fd)


def run_cluster() -> None:
    """Run the cluster until SIGTERM or SIGINT. No process of the cluster outlives this one."""
    # django-q2 forks its workers, but makes their locks for the default start method. Python
    # 3.14's default would add a process to track the locks, and leave them in /dev/shm if killed.
    multiprocessing.set_start_method("fork", force=True)
    periodic_tasks.schedule_all()
    db.connections.close_all()
    with tempfile.TemporaryFile() as lock_file:
        hooks = _ClusterHooks(lock_file.fileno())
        hooks.install()
        logging.getLogger("django-q").addHandler(_FailureRecorder(logging.ERROR))
        django_q_cluster.Sentinel = _RecordingSentinel  # django-q2 has no setting for it.
        cluster = Cluster()
        stop_signals: list[int] = []
        for stop_signal in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop_signal, lambda number, _: stop_signals.append(number))
        with suppress(RuntimeError):  # The sentinel has ended, and has recorded the cause.
            cluster.start()
        while not stop_signals and cluster.sentinel.is_alive():
            time.sleep(POLL_SECONDS)
        if not stop_signals:
            return  # The cluster has failed, and `fairway up` starts another.
        signal.alarm(STOP_SECONDS)
        hooks.stop_loop()
        cluster.stop()
