"""Makes every SQLite transaction, and every write outside one, wait in the writers' queue.

Sessions, tokens, mail and django-q2 write without the scheduler lock, but SQLite has one write lock
for them all. So the queue is here, where none of them can go round it.
"""

from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.db.backends.sqlite3 import base

from scheduling.db.sqlite.writer_queue import WriterQueue

_WRITES = ("INSERT", "UPDATE", "DELETE")


class DatabaseWrapper(base.DatabaseWrapper):
    """A connection that writes only in its turn."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._writers = WriterQueue(settings.PRIVATE_DIR)
        self.execute_wrappers.append(self._execute_in_turn)

    def _wait_for_turn(self) -> None:
        if not self.is_in_memory_db():
            with self.wrap_database_errors:
                self._writers.wait_for_turn(self.settings_dict["OPTIONS"]["timeout"])

    def _execute_in_turn(self, execute: Callable[..., Any], sql: str, *arguments: Any) -> Any:
        if self.connection.in_transaction or not sql.lstrip()[:6].upper().startswith(_WRITES):
            return execute(sql, *arguments)
        self._wait_for_turn()
        try:
            return execute(sql, *arguments)
        finally:
            self._writers.leave()

    def _start_transaction_under_autocommit(self) -> None:
        self._wait_for_turn()
        try:
            super()._start_transaction_under_autocommit()  # type: ignore[misc]
        except BaseException:
            self._writers.leave()
            raise

    def _commit(self) -> None:
        super()._commit()  # type: ignore[misc]  # If it fails, Django rolls back.
        self._writers.leave()

    def _rollback(self) -> None:
        try:
            super()._rollback()  # type: ignore[misc]
        finally:
            self._writers.leave()

    def _close(self) -> None:
        try:
            super()._close()  # type: ignore[misc]
        finally:
            self._writers.leave()
