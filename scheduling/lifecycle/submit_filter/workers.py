"""The processes that run the submit filter. Each serves one request at a time, and is reused."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

MAX_IDLE_WORKERS = 2  # For each process of the controller.
MAX_ANSWER_BYTES = 16 << 20


class FilterError(Exception):
    """The filter raised an exception, took too long, or ended its process."""


class _Worker:
    def __init__(self, source: str) -> None:
        self.source = source
        self._socket, its_end = socket.socketpair()
        self._unsent = json.dumps(source).encode() + b"\n"
        # The controller's own variables may hold the database's password.
        kept = {name: text for name, text in os.environ.items() if not name.startswith("FAIRWAY_")}
        with its_end:
            self._process = subprocess.Popen(
                [sys.executable, "-I", Path(__file__).with_name("runner.py")],
                stdin=its_end.fileno(),
                stdout=its_end.fileno(),
                cwd="/",
                env=kept,
                start_new_session=True,
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, question: dict[str, Any], seconds: int) -> dict[str, Any]:
        deadline = time.monotonic() + seconds
        self._socket.settimeout(seconds)
        line = json.dumps(question | {"seconds": seconds}).encode() + b"\n"
        self._socket.sendall(self._unsent + line)
        self._unsent = b""
        answer = bytearray()
        while not answer.endswith(b"\n"):
            self._socket.settimeout(max(deadline - time.monotonic(), 0.001))
            if not (data := self._socket.recv(1 << 20)):
                raise FilterError("it ended its process")
            answer += data
            if len(answer) > MAX_ANSWER_BYTES:
                raise FilterError("its changes are too large")
        return dict(json.loads(answer))

    def kill(self) -> None:
        """End the worker, and any program that the filter has started."""
        self._socket.close()
        if self._process.returncode is None:  # Otherwise its id may be another's by now.
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            # One that is stuck on a mount is reaped whenever it ends.
            threading.Thread(target=self._process.wait, daemon=True).start()


_idle: list[_Worker] = []
os.register_at_fork(after_in_child=_idle.clear)


def _take_worker(source: str) -> _Worker:
    with suppress(IndexError):
        while True:
            if (worker := _idle.pop()).source == source and worker.is_alive:
                return worker
            worker.kill()
    return _Worker(source)


def ask(source: str, question: dict[str, Any], seconds: int) -> dict[str, Any]:
    """Return the filter's answer, with a `refusal` or its `changes`. Raises `FilterError`."""
    worker = None
    try:
        worker = _take_worker(source)
        answer = worker.ask(question, seconds)
        if len(_idle) < MAX_IDLE_WORKERS:
            _idle.append(worker)
            worker = None
    except TimeoutError:
        raise FilterError(f"it took over {seconds} s") from None
    except OSError as error:
        raise FilterError(f"its process cannot be reached: {error}") from None
    finally:
        if worker:
            worker.kill()
    if "failure" in answer:
        raise FilterError(answer["failure"])
    return answer
