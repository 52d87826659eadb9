"""The threads that send mail, for each user in turn.

They run in the django-q2 worker, but not as its tasks, so that mail neither waits for a long task
nor delays one. A user has at most one thread, so slow recipients hold up only that user's mail.
"""

import logging
import select
import threading
import time

from django import db

from scheduling.mail import outbox

log = logging.getLogger(__name__)
POLL_SECONDS = 0.25
MAX_THREADS = 8
TURN_SECONDS = 2  # After this long, a thread starts no more mail, and the next user can have it.
FAILURE_PAUSE_SECONDS = 5
# Mail that waits for a retry is passed over in each round. If there is very much of it, the pause
# between rounds grows to this multiple of the time that the search took.
PAUSE_PER_SEARCH_SECOND = 4


class Sender:
    """Finds the users who have mail due, and gives each a turn on a thread."""

    def __init__(self) -> None:
        self._free_threads = threading.Semaphore(MAX_THREADS)
        self._busy_keys: set[str] = set()
        self._is_stopping = False

    def run(self, stop_fd: int) -> None:
        """Send mail until `stop_fd` becomes readable. The mail that is being sent is finished."""
        pause = 0.0
        while not select.select([stop_fd], [], [], pause)[0]:
            try:
                pause = max(POLL_SECONDS, PAUSE_PER_SEARCH_SECOND * self._run_round())
            except Exception as error:
                log.error("cannot look for mail to send: %r", error)
                db.connections.close_all()
                pause = FAILURE_PAUSE_SECONDS
        self._is_stopping = True

    def _run_round(self) -> float:
        """Start a turn for each user who has mail due. Return the seconds spent in searching."""
        began = time.monotonic()
        waited = 0.0
        for key in outbox.fairness_keys():
            if key not in self._busy_keys and outbox.next_due(key):
                waiting_since = time.monotonic()
                self._free_threads.acquire()
                waited += time.monotonic() - waiting_since
                self._busy_keys.add(key)
                threading.Thread(target=self._take_turn, args=[key], daemon=False).start()
        return time.monotonic() - began - waited

    def _take_turn(self, key: str) -> None:
        deadline = time.monotonic() + TURN_SECONDS
        try:
            outbox.send_due(key, lambda: self._is_stopping or time.monotonic() > deadline)
        except Exception:
            log.exception("sending mail failed")
            time.sleep(FAILURE_PAUSE_SECONDS)
        finally:
            db.connections.close_all()
            self._busy_keys.discard(key)
            self._free_threads.release()


def start(stop_fd: int) -> None:
    """Send mail from this process, in the background, until `stop_fd` becomes readable."""
    threading.Thread(target=Sender().run, args=[stop_fd], daemon=True).start()
