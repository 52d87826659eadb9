"""The web server's gunicorn worker."""

import gc
import socket
import sys
from contextlib import suppress
from typing import Any

from gunicorn.workers.gthread import ThreadWorker

from nodes.agent.util import descriptors
from nodes.user_io import channels
from portal.monitoring import lock_monitor
from portal.server import served_request, spare_connections
from portal.server.worker_pool import RequestThreadPool, leave_slot
from scheduling import process_records

# The interpreter's switch interval. After each query a thread waits this long for a busy thread to
# give up the GIL, perhaps while it holds the scheduler lock.
SWITCH_SECONDS = 0.0005
REQUEST_SECONDS = 0.005  # How long a thread keeps its slot for a new connection that is silent.


class Worker(ThreadWorker):  # type: ignore[misc]
    """gunicorn's threaded worker, with Fairway's thread pool and turns, and a process record."""

    def init_process(self) -> None:
        """Run the worker. gunicorn's method returns only when the worker ends."""
        process_records.register("web")
        lock_monitor.start()
        # A listing's jobs, tasks and attempts refer to each other, so only a full collection frees
        # a finished chunk. At the default of 10, over 100 MB of them would pile up first.
        gc.set_threshold(*gc.get_threshold()[:2], 1)
        descriptors.raise_limit()  # Each request that waits for its turn has a socket open.
        try:
            super().init_process()
        except BaseException as error:
            process_records.record_failure(error)
            raise

    def run(self) -> None:
        process_records.record_ready()
        super().run()

    def notify(self) -> None:
        """Tell the arbiter that this worker is alive. gunicorn calls this every second."""
        super().notify()
        spare_connections.close_idle()

    def get_thread_pool(self) -> RequestThreadPool:
        """Return the pool for gunicorn to use, and let file operations release its slots."""
        channels.register_slot_releaser(served_request.begin_long_wait)
        sys.setswitchinterval(SWITCH_SECONDS)
        return RequestThreadPool(self.cfg.threads)

    def handle(self, connection: Any) -> Any:
        """Read a request and answer it. gunicorn would wait in a slot for a client to send one."""
        if not (connection.initialized or connection.wait_for_data(REQUEST_SECONDS)):
            leave_slot()
        return super().handle(connection)

    def handle_request(self, request: Any, connection: Any) -> bool:
        """Answer one request, and return whether its connection may be used for another."""
        with served_request.serving(connection.sock) as served:
            is_kept_alive = bool(super().handle_request(request, connection))
        if served.has_streamed and not is_kept_alive:
            # Otherwise gunicorn's main thread would wait two seconds for a slow reader to close.
            with suppress(OSError):
                connection.sock.shutdown(socket.SHUT_RD)
        return is_kept_alive
