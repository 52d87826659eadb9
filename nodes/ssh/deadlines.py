"""Time limits for Paramiko's calls, several of which have none or do not report a timeout."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def deadline(
    seconds: float, interrupt: Callable[[], object], timeout_error: Exception
) -> Iterator[None]:
    """Raise `timeout_error` if a block takes too long. `interrupt` must make the block end."""
    has_passed = threading.Event()

    def expire() -> None:
        has_passed.set()
        with suppress(Exception):
            interrupt()

    timer = threading.Timer(seconds, expire)
    timer.daemon = True
    timer.start()
    try:
        yield
    except Exception:
        if not has_passed.is_set():
            raise
    finally:
        timer.cancel()
    if has_passed.is_set():
        raise timeout_error
