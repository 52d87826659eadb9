"""The web server's gunicorn worker and its thread pool.

The pool has a fixed number of slots. A thread that must wait for long releases its slot, and a new
thread takes it. So slow downloads and dead nodes hold up no other request. Simply having many
threads would not do, since each keeps a connection to the database.

CPU-heavy work that many users ask for at once goes through a `BoundedPool`. It gets a few threads
however much of it is waiting, and the slots stay free.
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

MAX_RELEASED_THREADS = 300
IDLE_SECONDS = 10  # An idle thread then closes its database connection, which a pooler may need.
Work = tuple[Future[Any], Callable[[], Any]]
# The interpreter's switch interval. After each query a thread waits this long for a busy thread to
# give up the GIL, perhaps while it holds the scheduler lock.
SWITCH_SECONDS = 0.0005
Result = TypeVar("Result")
_thread_state = threading.local()


def release_worker_slot() -> bool:
    """Release this thread's slot for the rest of its request.

    Returns False, and keeps the slot, if too many threads have released theirs already. Outside the
    pool it does nothing.
    """
    pool: RequestThreadPool | None = getattr(_thread_state, "pool", None)
    if pool:
        if not pool.release_permits.acquire(blocking=False):
            return False
        _thread_state.has_permit = True
        _leave_pool()
    return True


def _leave_pool() -> None:
    """Hand this thread's slot to a new thread, and close its idle database connections."""
    if pool := getattr(_thread_state, "pool", None):
        _thread_state.pool = None
        pool.add_thread()
        for connection in connections.all(initialized_only=True):
            if not connection.in_atomic_block:
                connection.close()


class BoundedPool:
    """A limit on the threads that one kind of work may occupy.

    One call at a time runs in its own thread. The others release their slots, and queue for this
    pool's threads.
    """

    def __init__(self, threads: int) -> None:
        self._inline_lock = threading.Lock()
        self._threads = ThreadPoolExecutor(threads)

    def run(self, work: Callable[[], Result]) -> Result:
        if self._inline_lock.acquire(blocking=False):
            try:
                return work()
            finally:
                self._inline_lock.release()

        def queued() -> Result:
            close_old_connections()
            return work()

        # This takes no permit, which a download may need. gunicorn already limits the connections.
        _leave_pool()
        return self._threads.submit(queued).result()


class RequestThreadPool(Executor):
    """The executor that runs gunicorn's requests.

    Work goes to the most recently used thread, whose database connection has its statements
    prepared.
    """

    def __init__(self, count: int) -> None:
        self.release_permits = threading.Semaphore(MAX_RELEASED_THREADS)
        self._lock = threading.Lock()
        self._waiting = deque[Work]()
        self._idle: list[queue.SimpleQueue[Work]] = []
        for _ in range(count):
            self.add_thread()

    def add_thread(self) -> None:
        threading.Thread(target=self._serve, daemon=True).start()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = Future[Any]()
        work = (future, partial(fn, *args, **kwargs))
        with self._lock:
            if self._idle:
                self._idle.pop().put(work)
            else:
                self._waiting.append(work)
        return future

    def _next_work(self) -> Work:
        with self._lock:
            if self._waiting:
                return self._waiting.popleft()
            inbox = queue.SimpleQueue[Work]()
            self._idle.append(inbox)
        while True:
            try:
                return inbox.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                # The thread that is next to get work keeps its connection.
                if self._idle[-1:] != [inbox]:
                    connections.close_all()

    def _serve(self) -> None:
        """Run work until this thread releases its slot, and end when that work is done."""
        _thread_state.pool = self
        _thread_state.has_permit = False
        while _thread_state.pool:
            future, call = self._next_work()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
        if _thread_state.has_permit:
            self.release_permits.release()
        connections.close_all()


class Worker(ThreadWorker):  # type: ignore[misc]
    """gunicorn's threaded worker, with Fairway's thread pool and a process record."""

    def init_process(self) -> None:
        """Run the worker. gunicorn's method returns only when the worker ends."""
        process_records.register("web")
        try:
            super().init_process()
        except BaseException as error:
            process_records.record_failure(error)
            raise

    def run(self) -> None:
        process_records.record_ready()
        super().run()

    def get_thread_pool(self) -> RequestThreadPool:
        """Return the pool for gunicorn to use, and let file operations release its slots."""
        channels.register_slot_releaser(release_worker_slot)
        sys.setswitchinterval(SWITCH_SECONDS)
        return RequestThreadPool(self.cfg.threads)
