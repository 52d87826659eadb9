"""The spool: the directory on the node's own disk that holds all of the agent's state.

    identity        the format, which site and node own the spool, and the highest numbers seen
    started         the starts of jobs that are not rerunnable: see attempt_history.py
    heard           its modification time is that of the controller's last ping: see fencing.py
    socket          where a new link connects to the daemon
    news            a FIFO on which the daemon's children send it reports
    commands        the tunnel endpoint's socket for qsub and other commands, if a tunnel is open
    bell            the wake-up socket, on which those commands ask the daemon for a tunnel
    bin, client     those commands
    pam, pam.seen   the rules for users' ssh, if there are any: see ../ssh_access
    code/           the agent's archives
    attempts/N      the journal of attempt N: a claim, then each report other than usage
    attempts/N.steps  the starts and ends of N's steps: see ../daemon/step_reports.py
    attempts/N.sock the session listener of N's shepherd
    attempts/N.ctl  a FIFO for messages to N's shepherd, which is alive while the FIFO has a reader
    attempts/N.criu CRIU's images, while a checkpoint of N is taken or restored
    attempts/ssh.*  where a login by ssh waits for shepherds' answers
    payloads/       large scripts and environments, while attempts use them: see payloads.py
    kept/           records of files that could not be staged out: see failed_stageout.py

Creating the journal claims the attempt, so no attempt runs twice. The claim is not synced to disk:
only a reboot can lose it, and the controller never repeats a launch request to a different boot.

A result is synced as soon as it is written, so that it survives a power cut while the controller is
away. The report of the result does not wait for the sync. The controller commits what it receives,
and a result that has reached neither disk is lost whichever of the two comes first.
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
# These file names are part of the format: shepherds and commands of older releases use them.
REPORT_FIFO = "news"
WAKEUP_SOCKET = "bell"
LAST_CONTACT_FILE = "heard"
FAILED_STAGEOUT_DIRECTORY = "kept"


@contextlib.contextmanager
def short_path(path: str) -> Iterator[str]:
    """Yield a short alias of a path, because a Unix socket's path is limited to 107 bytes."""
    directory = os.open(os.path.dirname(path), os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{os.path.basename(path)}"
    finally:
        os.close(directory)


class Spool:
    """The paths of one spool, and the reading and writing of its files."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.report_fifo = f"{path}/{REPORT_FIFO}"
        os.makedirs(f"{path}/attempts", mode=0o700, exist_ok=True)

    def identity(self) -> Message:
        """Return the contents of the identity file, or a new identity that is not yet saved."""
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
        """Delete the archives that are older than this build, and all installation marks.

        Running shepherds of an earlier build have already imported all that they need.
        """
        newest = os.stat(f"{self.path}/code/{build}").st_mtime
        for entry in os.scandir(f"{self.path}/code"):
            is_older = entry.name.endswith(".pyz") and entry.stat().st_mtime < newest
            if is_older or entry.name.endswith(".installed"):
                os.unlink(entry.path)

    def journal_path(self, attempt: int) -> str:
        return f"{self.path}/attempts/{attempt}"

    def control_path(self, attempt: int) -> str:
        return f"{self.journal_path(attempt)}.ctl"

    def session_socket(self, attempt: int) -> str:
        return f"{self.journal_path(attempt)}.sock"

    def answer_socket(self, asker: str) -> str:
        return f"{self.path}/attempts/ssh.{asker}"

    def steps_path(self, attempt: int) -> str:
        return f"{self.journal_path(attempt)}.steps"

    def images_path(self, attempt: int) -> str:
        return f"{self.journal_path(attempt)}.criu"

    def attempts(self) -> list[int]:
        return sorted(int(name) for name in os.listdir(f"{self.path}/attempts") if name.isdigit())

    def record(self, attempt: int, entry: Message) -> None:
        """Append an entry to an attempt's journal."""
        # The leading newline separates this entry from one that a full disk cut short.
        rawfiles.write(self.journal_path(attempt), b"\n" + encode(entry), os.O_APPEND, 0o600)

    def sync(self, attempt: int) -> None:
        """Flush an attempt's journal to disk. If that fails, ask for the node to be drained."""
        try:
            with open(self.journal_path(attempt), "rb", buffering=0) as file:
                os.fdatasync(file.fileno())
        except FileNotFoundError:  # The controller has committed the result already.
            pass
        except OSError as error:
            self.notify_daemon({"type": "unwell", "drain": self._drain_reason(error)})

    def _drain_reason(self, error: OSError) -> str:
        return (
            disk_space.drain_reason(self.path) or f"cannot write to {self.path}: {error.strerror}"
        )

    def announce(self, report: Message) -> None:
        """Record a report in its attempt's journal, and send it to the daemon."""
        with contextlib.suppress(OSError):  # A full disk must not end a running job.
            self.record(report["attempt"], report)
        self.notify_daemon(report)

    def announce_step(self, report: Message) -> None:
        """Record a step's start or end, and have the daemon send it."""
        attempt = report["attempt"]
        try:
            rawfiles.write(self.steps_path(attempt), b"\n" + encode(report), os.O_APPEND, 0o600)
        except OSError:
            self.notify_daemon_if_short(report)
        else:
            self.notify_daemon({"type": "new_steps", "attempt": attempt})

    def notify_daemon_if_short(self, message: Message) -> None:
        """Send the daemon a message that is in no journal, if it fits into one write."""
        if len(encode(message)) <= select.PIPE_BUF:
            self.notify_daemon(message)

    def notify_daemon(self, message: Message) -> None:
        """Send a message to the daemon, if one is running. A later daemon reads the journal."""
        line = encode(message)
        if len(line) > select.PIPE_BUF:  # Only writes up to this size are atomic.
            line = encode({"type": "reread", "attempt": message["attempt"]})
        with contextlib.suppress(OSError):
            fifo = os.open(self.report_fifo, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(fifo, line)
            finally:
                os.close(fifo)

    def record_end(self, result: Message) -> None:
        """Record an attempt's result. While the disk is full, retry and report it from memory."""
        result["ended_at"] = time.time()
        while True:
            try:
                self.record(result["attempt"], result)
                return
            except FileNotFoundError:  # The spool was removed, so the result is not needed.
                return
            except OSError as error:
                self.notify_daemon({"drain": self._drain_reason(error), **result})
                time.sleep(1)

    def read(self, attempt: int) -> dict[str, Message]:
        """Return the latest complete entry of each type in an attempt's journal."""
        entries = {}
        for line in filter(None, rawfiles.read(self.journal_path(attempt)).split(b"\n")):
            with contextlib.suppress(ValueError):
                entry = json.loads(line)
                entries[entry["type"]] = entry
        return entries

    def forget(self, attempt: int) -> None:
        """Delete an attempt's files."""
        if os.access(self.images_path(attempt), os.F_OK):
            shutil.rmtree(self.images_path(attempt), ignore_errors=True)
        for path in (
            self.control_path(attempt),
            self.session_socket(attempt),
            self.steps_path(attempt),
            self.journal_path(attempt),
        ):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
