"""Time limits for Paramiko's calls, several of which have none or lose their cause."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def deadline(seconds: float, interrupt: Callable[[], object], late: Exception) -> Iterator[None]:
    """Raises `late` if the block takes longer. `interrupt` must make the block end."""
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
        raise late
