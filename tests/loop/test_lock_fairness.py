"""Those who wait for the scheduler lock, or for SQLite's write lock, are served in order."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from django.db import OperationalError, connection, connections, transaction

from scheduling.config import cluster_config
from scheduling.db import locking
from scheduling.db.locking import QUEUE_LOCK, scheduler_lock
from scheduling.db.sqlite import writer_queue
from scheduling.db.sqlite.base import DatabaseWrapper
from tests.support.waiting import until

JOIN_THE_QUEUE = """
import pathlib, runpy, sys
queue = runpy.run_path(sys.argv[1])["WriterQueue"](pathlib.Path(sys.argv[2]))
queue.wait_for_turn(60)
sys.stdin.read()
"""


class SqliteFile:
    """A database in a file, since the tests' own is in memory and has no other writers."""

    def __init__(self, directory):
        self.directory = directory
        with closing(self.connect()) as database:
            database.cursor().execute("CREATE TABLE turns (name)")
        (directory / "writers.lock").touch()

    def connect(self, timeout=60):
        options = {"transaction_mode": "IMMEDIATE", "timeout": timeout}
        own = {"NAME": self.directory / "database", "OPTIONS": options}
        return DatabaseWrapper(connection.settings_dict | own, "file")

    def write(self, name, timeout=60):
        with closing(self.connect(timeout)) as database:
            database.cursor().execute("INSERT INTO turns VALUES (%s)", [name])

    def turns(self):
        with closing(self.connect()) as database:
            return [name for (name,) in database.cursor().execute("SELECT name FROM turns")]

    def queue_length(self):
        """The writer whose turn it is, and those who wait."""
        inode = (self.directory / "writers.lock").stat().st_ino
        with open("/proc/locks") as locks:
            return sum(f":{inode} " in line for line in locks)

    def start_process(self):
        arguments = [writer_queue.__file__, self.directory]
        command = [sys.executable, "-S", "-c", JOIN_THE_QUEUE, *arguments]
        return subprocess.Popen(command, stdin=subprocess.PIPE)


@pytest.fixture
def sqlite(tmp_path, settings, django_db_blocker):
    settings.PRIVATE_DIR = tmp_path
    with django_db_blocker.unblock():
        file = SqliteFile(tmp_path)
        connections["file"] = file.connect()
        yield file
        connections["file"].close()
        del connections["file"]


def test_sqlite_serves_writers_in_order_and_one_who_comes_again_is_last(sqlite, monkeypatch):
    monkeypatch.setattr(writer_queue, "POLL_SECONDS", 600)  # Only a wake-up ends a wait.
    threads = [threading.Thread(target=sqlite.write, args=[name]) for name in range(5)]
    with transaction.atomic("file"), transaction.atomic("file"):
        for length, thread in enumerate(threads, 2):
            thread.start()
            until(lambda: sqlite.queue_length() == length)  # noqa: B023
    with transaction.atomic("file"):
        connections["file"].cursor().execute("INSERT INTO turns VALUES ('again')")
    for thread in threads:
        thread.join()
    assert sqlite.turns() == [0, 1, 2, 3, 4, "again"]


def test_sqlite_gives_up_the_turn_after_a_failure(sqlite):
    with pytest.raises(OperationalError), transaction.atomic("file"):
        connections["file"].cursor().execute("INSERT INTO missing VALUES (1)")
    assert sqlite.queue_length() == 0
    with pytest.raises(OperationalError):
        connections["file"].cursor().execute("INSERT INTO missing VALUES (1)")
    assert sqlite.queue_length() == 0
    with transaction.atomic("file"):
        with pytest.raises(OperationalError, match="database is locked"):
            sqlite.write("too late", timeout=0.01)
        assert sqlite.queue_length() == 1


def test_sqlite_passes_a_stopped_waiter_and_a_killed_holder(sqlite, monkeypatch):
    monkeypatch.setattr(writer_queue, "STALLED_SECONDS", 0.01)
    with sqlite.start_process() as holder:
        until(lambda: sqlite.queue_length() == 1)
        with sqlite.start_process() as waiter:
            try:
                until(lambda: (sqlite.directory / "writers.pipe").exists())
                waiter.send_signal(signal.SIGSTOP)
                os.waitpid(waiter.pid, os.WUNTRACED)
                holder.kill()
                sqlite.write("passed")
            finally:
                waiter.kill()
    assert sqlite.turns() == ["passed"]


def test_ctrl_z_stops_a_subcommand_only_between_its_holds(db, monkeypatch):
    def is_blocked():
        return signal.SIGTSTP in signal.pthread_sigmask(signal.SIG_BLOCK, [])

    monkeypatch.setattr(locking, "_deferred_signals", set())
    locking.defer_ctrl_z()
    with scheduler_lock():
        with scheduler_lock():
            pass
        assert is_blocked()
    assert not is_blocked()


if connection.vendor == "postgresql":  # As under `make test-postgresql`.

    def test_postgresql_serves_waiters_in_order_and_one_who_comes_again_is_last(db):
        turns = []

        def take_turn(name):
            with scheduler_lock():
                cluster_config.announce_change()  # An updated row has no queue of its own.
                turns.append(name)
                transaction.set_rollback(True)

        def in_thread(name):
            with closing(connections["default"]):
                take_turn(name)
                if name == "first":
                    take_turn("again")

        def waiters():
            query = f"SELECT count(*) FROM pg_locks WHERE objid = {QUEUE_LOCK} AND NOT granted"
            return connection.connection.execute(query).fetchone()[0]

        names = ["first", "second", "third"]
        threads = [threading.Thread(target=in_thread, args=[name]) for name in names]
        with scheduler_lock():
            for length, thread in enumerate(threads, 1):
                thread.start()
                until(lambda: waiters() == length)  # noqa: B023
            transaction.set_rollback(True)  # A rollback to its savepoint releases the lock.
        for thread in threads:
            thread.join()
        assert turns == [*names, "again"]
