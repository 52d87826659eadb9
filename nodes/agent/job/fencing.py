"""Fencing: stopping an attempt on a node that the controller cannot reach.

This is done before the attempt's task runs again, and before a job that depends on it starts. The
old attempt can spoil the new one's work only through a file system that both nodes reach, so the
new attempt puts a stop file there:

    .fairway-stop-TOKEN      the stop file; only the two attempts' nodes know the token
    .fairway-stop-TOKEN.N    the acknowledgement from the old attempt's Nth node: empty while its
                             processes are being killed, and `stopped` once they are gone

The files are in the old attempt's working directory, in the directories of its output, and in
~/.fairway-stop. Only child processes that run as its user touch them, since NFS may squash root and
a mount may hang.

An attempt checks for a stop file only while its node gets no pings from a controller. If the file
systems do not answer either, the attempt is suspended until one or the other does. So a new attempt
may start if it has no acknowledgement `CUT_OFF_SECONDS + STOP_FILE_SECONDS` after contact was lost:
the old attempt is then dead, or suspended, or reaches none of these directories.

scheduling/loop/fencing.py is the controller's side.
"""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import time
from typing import NoReturn

from ..confinement.base import signal_pids
from ..launch import hooks
from ..protocol import CUT_OFF_SECONDS, STOP_FILE_SECONDS, LaunchRequest, Paths, Predecessor
from ..state.spool import LAST_CONTACT_FILE
from ..util import rawfiles
from ..util.accounts import Account

POLL_SECONDS = 3
# The time limit of one check. With POLL_SECONDS, it must fit in STOP_FILE_SECONDS.
ANSWER_SECONDS = 4
KILL_SECONDS = 120  # How long a node that has acknowledged gets to kill its processes.
FILE_SECONDS = 30
MAX_AGE_SECONDS = 30 * 86400  # Stop files that are older than this are deleted.
PREFIX = ".fairway-stop"
_STOPPED = b"stopped\n"
_STOP_FILE_TEXT = (
    b"A job of yours was given up while its node did not answer.\n"
    b"This file tells that run to stop. Once that node is back, it may be deleted.\n"
)
# The exit codes of a check.
_NO_STOP_FILE = 0
_STOP_FILE = 1
_NO_ANSWER = 2
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG)


def record_contact(spool_path: str) -> None:
    """Record that a controller has reached this node. The daemon calls this at each ping.

    The time is kept on disk, so that shepherds can read it even if the daemon has died.
    """
    with contextlib.suppress(OSError):
        os.close(os.open(f"{spool_path}/{LAST_CONTACT_FILE}", os.O_CREAT, 0o600))
        os.utime(f"{spool_path}/{LAST_CONTACT_FILE}")


def is_cut_off(spool_path: str) -> bool:
    """Return whether this node has gone too long without a ping from a controller."""
    try:
        last_contact = os.stat(f"{spool_path}/{LAST_CONTACT_FILE}").st_mtime
    except OSError:
        return True
    return abs(time.time() - last_contact) > CUT_OFF_SECONDS


def _directories(paths: Paths, account: Account) -> list[str]:
    """Return the directories in which a stop file for an attempt is written and checked for."""
    workdir = os.path.join(account.home, account.expand(paths["workdir"]))
    directories = [f"{account.home}/{PREFIX}", workdir]
    for output in filter(None, (paths["stdout"], paths["stderr"])):
        path = os.path.join(workdir, account.expand(output["path"]))
        if not path.startswith("/dev/"):
            directories.append(path if os.path.isdir(path) else os.path.dirname(path))
    return list(dict.fromkeys(map(os.path.normpath, directories)))


def _refresh_nfs_cache(directory: str) -> None:
    """Open a directory, because NFS otherwise caches for a minute that a name in it is missing."""
    try:
        os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
    except FileNotFoundError:
        _refresh_nfs_cache(os.path.dirname(directory))
    except PermissionError:
        pass


def _size(path: str) -> int | None:
    """Return a file's size, or None if there is no such file. Any other failure is raised."""
    try:
        _refresh_nfs_cache(os.path.dirname(path))
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise
    try:
        return os.fstat(descriptor).st_size
    finally:
        os.close(descriptor)


def _write(path: str, content: bytes) -> None:
    with contextlib.suppress(OSError):  # One of the directories is enough.
        rawfiles.write(path, content, os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


class StopFileWatcher:
    """The old attempt's side, which checks for a stop file while the node is cut off.

    Each check runs in a child of the shepherd, whose pid is `pid`.
    """

    def __init__(
        self, spool_path: str, request: LaunchRequest, account: Account, control_fifo: int
    ) -> None:
        self.spool_path = spool_path
        self.request = request
        self.account = account
        self.control_fifo = control_fifo
        self.pid = 0
        self.has_stop_file = False
        self.is_isolated = False  # Neither the controller nor the file systems answer.
        self._checked_at = time.monotonic()

    @property
    def seconds_left(self) -> float:
        """The time until `poll` should next be called."""
        return 0.5 if self.pid else max(self._checked_at + POLL_SECONDS - time.monotonic(), 0)

    def poll(self) -> None:
        """Start a check if one is due, and set `is_isolated` if the current check hangs."""
        if self.seconds_left and not self.pid:
            return
        is_cut = is_cut_off(self.spool_path)
        now = time.monotonic()
        if not is_cut:
            self.is_isolated = False
        if self.pid:
            # Without cgroups, the child is suspended together with the job.
            signal_pids([self.pid], signal.SIGCONT)
            if is_cut and now - self._checked_at > ANSWER_SECONDS:
                self.is_isolated = True
            return
        self._checked_at = now
        if is_cut and not self.has_stop_file:
            with contextlib.suppress(OSError):
                self.pid = os.fork()
                if self.pid == 0:
                    self._check_and_exit()

    def on_check_ended(self, status: int) -> None:
        """Take the outcome of a check from its child's wait status."""
        code = os.waitstatus_to_exitcode(status)
        self.pid = 0
        self.has_stop_file = code == _STOP_FILE
        self.is_isolated = code not in (_STOP_FILE, _NO_STOP_FILE)

    def close(self) -> None:
        """End any check."""
        if self.pid:
            signal_pids([self.pid], signal.SIGKILL)

    def confirm_stop(self) -> None:
        """Tell the new attempt that the job's processes are gone. Call this as their user."""
        self._acknowledge(_STOPPED)

    def _check_and_exit(self) -> NoReturn:
        outcome = _NO_ANSWER
        try:
            hooks.reset_signals()
            os.close(self.control_fifo)
            self.account.become()
            outcome = _STOP_FILE if self._acknowledge(b"") else _NO_STOP_FILE
        finally:
            os._exit(outcome)

    def _acknowledge(self, content: bytes) -> bool:
        """Write an acknowledgement beside the stop file. Returns False if there is no stop file."""
        for directory in _directories(self.request, self.account):
            path = f"{directory}/{PREFIX}-{self.request['stop_token']}"
            if _size(path) is not None:
                _write(f"{path}.{self.request['position']}", content)
                return True
        return False


def stop_predecessors(predecessors: list[Predecessor], account: Account) -> NoReturn:
    """The new attempt's side: write stop files, and wait for the acknowledgements.

    This runs in a child, which exits with 0 when the new attempt may start. `account` is that of
    the predecessors, since no other account may have access to their directories.
    """
    account.become()
    targets = [
        (predecessor, _directories(predecessor["paths"], account)) for predecessor in predecessors
    ]
    with contextlib.suppress(OSError):
        os.mkdir(f"{account.home}/{PREFIX}", 0o700)
    for predecessor, directories in targets:
        for directory in directories:
            _write(f"{directory}/{PREFIX}-{predecessor['token']}", _STOP_FILE_TEXT)
    began = time.monotonic()
    timeout = STOP_FILE_SECONDS + max(
        predecessor["quiet_seconds_left"] for predecessor in predecessors
    )
    while True:
        sizes = [size for target in targets for size in _acknowledgement_sizes(*target)]
        if all(sizes):
            break
        is_being_killed = 0 in sizes
        if time.monotonic() - began > (KILL_SECONDS if is_being_killed else timeout):
            for directory in {kept for target in targets for kept in _thin_stop_files(*target)}:
                with contextlib.suppress(OSError):
                    _remove_old_stop_files(directory)
            os._exit(0)
        time.sleep(0.2)
    remove_stop_files(predecessors, account)
    os._exit(0)


def _acknowledgement_sizes(predecessor: Predecessor, directories: list[str]) -> list[int | None]:
    """Return the size of each node's acknowledgement, or None where there is none yet."""
    largest = []
    for position in predecessor["positions"]:
        name = f"{PREFIX}-{predecessor['token']}.{position}"
        sizes = [_size(f"{directory}/{name}") for directory in directories]
        largest.append(max((size for size in sizes if size is not None), default=None))
    return largest


def remove_stop_files(predecessors: list[Predecessor], account: Account) -> None:
    """Remove the stop files of predecessors that have ended. Call this as their user."""
    for predecessor in predecessors:
        for directory in _directories(predecessor["paths"], account):
            _remove(predecessor, directory)


def _remove(predecessor: Predecessor, directory: str) -> None:
    for suffix in ("", *(f".{position}" for position in predecessor["positions"])):
        with contextlib.suppress(OSError):
            os.unlink(f"{directory}/{PREFIX}-{predecessor['token']}{suffix}")


def _thin_stop_files(predecessor: Predecessor, directories: list[str]) -> list[str]:
    """Reduce a predecessor's stop files to one on each file system, and return their directories.

    A suspended attempt must still find a stop file when its file systems answer again.
    """
    kept: dict[int, str] = {}
    for directory in directories:
        with contextlib.suppress(OSError):
            device = os.stat(f"{directory}/{PREFIX}-{predecessor['token']}").st_dev
            if kept.setdefault(device, directory) != directory:
                _remove(predecessor, directory)
    return list(kept.values())


def _remove_old_stop_files(directory: str) -> None:
    with os.scandir(directory) as entries:
        for entry in (entry for entry in entries if entry.name.startswith(f"{PREFIX}-")):
            if entry.stat(follow_symlinks=False).st_mtime < time.time() - MAX_AGE_SECONDS:
                os.unlink(entry.path)
