"""The agent's memory on local disk.

    identity        the format, which site and node own the spool, and the highest numbers seen
    started         the starts of jobs that are not rerunnable: see attempt_history.py
    socket          where a new link meets the daemon
    news            a FIFO on which shepherds tell the daemon of starts and usage
    commands        where qsub and the rest meet the gate, if one is open
    bell            where they ask the daemon to have one opened
    bin, client     those commands
    attempts/N      the journal of attempt N: a claim, then each report that is not of usage
    attempts/N.sock where the gate brings sessions to N's shepherd
    attempts/N.ctl  a FIFO for orders to N's shepherd, which is alive while the FIFO has a reader
    attempts/N.criu CRIU's images, while a checkpoint of N is taken or restored
    kept/           notes of files that could not be staged out: see failed_stageout.py

Making the journal claims the attempt, so none runs twice. The claim is not synced to disk: only a
reboot can lose it, and the controller never repeats an order to a different boot.

A result is synced as soon as it is written, so that it outlasts a power cut while the controller is
away. Its report does not wait for that: the controller commits what it hears, and a result that has
reached neither disk is lost in whichever order the two are tried.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import shutil
import time
from collections.abc import Iterator

from ..host import disk_space
from ..protocol import Message, encode
from ..util import rawfiles

FORMAT = 1


@contextlib.contextmanager
def short_path(path: str) -> Iterator[str]:
    """A socket's path may be 107 bytes long at most; this one is short wherever the spool is."""
    directory = os.open(os.path.dirname(path), os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{os.path.basename(path)}"
    finally:
        os.close(directory)


class Spool:
    def __init__(self, path: str) -> None:
        self.path = path
        self.news = f"{path}/news"
        os.makedirs(f"{path}/attempts", mode=0o700, exist_ok=True)

    def identity(self) -> Message:
        try:
            with open(f"{self.path}/identity") as file:
                return dict(json.load(file))
        except FileNotFoundError:
            return {"format": FORMAT, "id": os.urandom(4).hex(), "owner": None, "epoch": 0}

    def save_identity(self, identity: Message) -> None:
        with open(f"{self.path}/identity.new", "wb") as file:
            file.write(encode(identity))
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, f"{self.path}/identity")

    def remove_builds_before(self, build: str) -> None:
        """Shepherds of an earlier build have read all that they need of it."""
        newest = os.stat(f"{self.path}/code/{build}").st_mtime
        for entry in os.scandir(f"{self.path}/code"):
            is_older = entry.name.endswith(".pyz") and entry.stat().st_mtime < newest
            if is_older or entry.name.endswith(".installed"):
                os.unlink(entry.path)

    def journal(self, attempt: int) -> str:
        return f"{self.path}/attempts/{attempt}"

    def control(self, attempt: int) -> str:
        return f"{self.journal(attempt)}.ctl"

    def door(self, attempt: int) -> str:
        return f"{self.journal(attempt)}.sock"

    def images(self, attempt: int) -> str:
        return f"{self.journal(attempt)}.criu"

    def attempts(self) -> list[int]:
        return sorted(int(name) for name in os.listdir(f"{self.path}/attempts") if name.isdigit())

    def record(self, attempt: int, entry: Message) -> None:
        # The leading line end keeps an entry apart from one that a full disk cut short.
        rawfiles.write(self.journal(attempt), b"\n" + encode(entry), os.O_APPEND, 0o600)

    def sync(self, attempt: int) -> None:
        try:
            with open(self.journal(attempt), "rb", buffering=0) as file:
                os.fdatasync(file.fileno())
        except FileNotFoundError:  # The controller has committed the result already.
            pass
        except OSError as error:
            self.tell({"type": "unwell", "drain": self._complaint(error)})

    def _complaint(self, error: OSError) -> str:
        return disk_space.complaint(self.path) or f"cannot write to {self.path}: {error.strerror}"

    def announce(self, report: Message) -> None:
        with contextlib.suppress(OSError):  # A full disk must not cost a running job.
            self.record(report["attempt"], report)
        self.tell(report)

    def tell(self, message: Message) -> None:
        """Tell the daemon, as far as one listens: one that starts later reads the journal."""
        line = encode(message)
        if len(line) > select.PIPE_BUF:  # Only shorter writes are kept whole.
            line = encode({"type": "reread", "attempt": message["attempt"]})
        with contextlib.suppress(OSError):
            news = os.open(self.news, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(news, line)
            finally:
                os.close(news)

    def record_end(self, result: Message) -> None:
        """Write the result. While the disk is full, keep it here and tell the controller."""
        result["ended_at"] = time.time()
        while True:
            try:
                self.record(result["attempt"], result)
                return
            except FileNotFoundError:  # The spool was removed, so nobody will ask.
                return
            except OSError as error:
                self.tell({"drain": self._complaint(error), **result})
                time.sleep(1)

    def read(self, attempt: int) -> dict[str, Message]:
        """The whole entries of a journal, by type."""
        entries = {}
        for line in filter(None, rawfiles.read(self.journal(attempt)).split(b"\n")):
            with contextlib.suppress(ValueError):
                entry = json.loads(line)
                entries[entry["type"]] = entry
        return entries

    def forget(self, attempt: int) -> None:
        if os.access(self.images(attempt), os.F_OK):
            shutil.rmtree(self.images(attempt), ignore_errors=True)
        for path in (self.control(attempt), self.door(attempt), self.journal(attempt)):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
