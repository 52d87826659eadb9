"""The thread pool of a web worker.

The pool has a fixed number of slots. A thread that must wait for long leaves its slot, and a new
thread takes it. So slow downloads, dead nodes and one user's many requests hold up no other
request. served_request.py decides when a thread leaves.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any

Work = tuple[Future[Any], Callable[[], Any]]
_thread_state = threading.local()


def leave_slot() -> None:
    """Hand this thread's slot, if it has one, to a new thread. This one ends with its request."""
    if pool := getattr(_thread_state, "pool", None):
        _thread_state.pool = None
        pool.add_thread()


class RequestThreadPool(Executor):
    """The executor that runs gunicorn's requests.

    Work goes to the most recently used thread, whose memory is still in the processor's cache.
    """

    def __init__(self, count: int) -> None:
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
        return inbox.get()

    def _serve(self) -> None:
        """Run work until this thread leaves its slot, and end when that work is done."""
        _thread_state.pool = self
        while _thread_state.pool:
            future, call = self._next_work()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
