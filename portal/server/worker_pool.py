"""The web server's threads. One that must wait for long steps aside, and a new one takes its place.

So slow downloads and dead nodes hold up no other request. Simply having many threads would not
do, since each keeps a connection to the database.

Work that many ask for at once, and that is all CPU, goes through a lane: it gets a few threads
however much of it waits, and the rest stay free.
"""

import queue
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from django.db import close_old_connections, connections
from gunicorn.workers.gthread import ThreadWorker

from nodes.user_io import channels
from scheduling import process_records

MAX_ASIDE = 300
SPARE_SECONDS = 10  # After which a spare thread closes its connection, which a pooler may need.
Work = tuple[Future[Any], Callable[[], Any]]
# A thread waits this long for a busy one after each query, perhaps while it has the turn.
SWITCH_SECONDS = 0.0005
Result = TypeVar("Result")
_own = threading.local()


def release_worker_slot() -> bool:
    """For the rest of this request. False if too many have already."""
    pool: Threads | None = getattr(_own, "pool", None)
    if pool:
        if not pool.places_aside.acquire(blocking=False):
            return False
        _own.has_place = True
        _leave_pool()
    return True


def _leave_pool() -> None:
    if pool := getattr(_own, "pool", None):
        _own.pool = None
        pool.add_thread()
        for connection in connections.all(initialized_only=True):
            if not connection.in_atomic_block:
                connection.close()


class BoundedPool:
    """One call at a time runs where it is. Others step aside, and queue for the lane's threads."""

    def __init__(self, threads: int) -> None:
        self._in_place, self._threads = threading.Lock(), ThreadPoolExecutor(threads)

    def run(self, work: Callable[[], Result]) -> Result:
        if self._in_place.acquire(blocking=False):
            try:
                return work()
            finally:
                self._in_place.release()

        def queued() -> Result:
            close_old_connections()
            return work()

        _leave_pool()  # It takes no place from a download. gunicorn limits the connections.
        return self._threads.submit(queued).result()


class Threads(Executor):
    """Work goes to the thread that had some last, whose connection has its statements prepared."""

    def __init__(self, count: int) -> None:
        self.places_aside = threading.Semaphore(MAX_ASIDE)
        self._lock, self._waiting = threading.Lock(), deque[Work]()
        self._idle: list[queue.SimpleQueue[Work]] = []
        for _ in range(count):
            self.add_thread()

    def add_thread(self) -> None:
        threading.Thread(target=self._serve, daemon=True).start()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        work = (future := Future[Any](), partial(fn, *args, **kwargs))
        with self._lock:
            (self._idle.pop().put if self._idle else self._waiting.append)(work)
        return future

    def _next(self) -> Work:
        with self._lock:
            if self._waiting:
                return self._waiting.popleft()
            self._idle.append(tray := queue.SimpleQueue[Work]())
        while True:
            try:
                return tray.get(timeout=SPARE_SECONDS)
            except queue.Empty:
                if self._idle[-1:] != [tray]:  # The last is the next to get work.
                    connections.close_all()

    def _serve(self) -> None:
        _own.pool, _own.has_place = self, False
        while _own.pool:
            future, call = self._next()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
        if _own.has_place:
            self.places_aside.release()
        connections.close_all()


class Worker(ThreadWorker):  # type: ignore[misc]
    def init_process(self) -> None:
        """It returns when the worker ends."""
        process_records.begin("web")
        try:
            super().init_process()
        except BaseException as error:
            process_records.note_failure(error)
            raise

    def run(self) -> None:
        process_records.note_ready()
        super().run()

    def get_thread_pool(self) -> Threads:
        channels.release_worker_slot = release_worker_slot
        sys.setswitchinterval(SWITCH_SECONDS)
        return Threads(self.cfg.threads)
