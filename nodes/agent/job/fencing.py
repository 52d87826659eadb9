"""Stopping an attempt on a node that the controller cannot reach.

That is done before its task runs again, and before a job that depends on it starts.
Such an attempt can spoil the new one's work only through a file system that both nodes reach, so
that is where the order to stop is put:

    .fairway-stop-TOKEN      written by the new attempt; only the attempts' nodes know the token
    .fairway-stop-TOKEN.N    the old attempt's answer from its Nth node: empty while its processes
                             are being killed, and `stopped` once they are gone

The files lie in the old attempt's working directory, in those of its output, and in
~/.fairway-stop. Only children that have become its user touch them, since NFS may squash root and a
mount may hang.

An attempt looks for the order only while its node hears nothing from a controller. If the file
systems do not answer either, it is suspended until one or the other does. So a new attempt that has
had no answer within `QUIET_SECONDS + NOTICE_SECONDS` of the cut may start: the old one is dead,
or suspended, or reaches none of these directories.
"""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import time
from typing import NoReturn

from ..confinement.base import send_to
from ..launch import hooks
from ..protocol import NOTICE_SECONDS, QUIET_SECONDS, LaunchRequest, Paths, Predecessor
from ..util import rawfiles
from ..util.accounts import Account

POLL_SECONDS = 3
ANSWER_SECONDS = 4  # For one look. With the pause before it, this is within NOTICE_SECONDS.
KILL_SECONDS = 120  # For a node that has answered, until its processes are gone.
FILE_SECONDS = 30
KEPT_SECONDS = 30 * 86400
PREFIX = ".fairway-stop"
_STOPPED = b"stopped\n"
_TEXT = (
    b"A job of yours was given up while its node did not answer.\n"
    b"This file tells that run to stop. Once that node is back, it may be deleted.\n"
)
_NO_ORDER, _ORDER, _NO_ANSWER = 0, 1, 2
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG)


def note_contact(spool_path: str) -> None:
    """The daemon calls this at each ping. Shepherds read the time even if it has died since."""
    with contextlib.suppress(OSError):
        os.close(os.open(f"{spool_path}/heard", os.O_CREAT, 0o600))
        os.utime(f"{spool_path}/heard")


def is_cut_off(spool_path: str) -> bool:
    try:
        return abs(time.time() - os.stat(f"{spool_path}/heard").st_mtime) > QUIET_SECONDS
    except OSError:
        return True


def _directories(order: Paths, account: Account) -> list[str]:
    workdir = os.path.join(account.home, account.expand(order["workdir"]))
    found = [f"{account.home}/{PREFIX}", workdir]
    for output in filter(None, (order["stdout"], order["stderr"])):
        path = os.path.join(workdir, account.expand(output["path"]))
        if not path.startswith("/dev/"):
            found.append(path if os.path.isdir(path) else os.path.dirname(path))
    return list(dict.fromkeys(map(os.path.normpath, found)))


def _refresh(directory: str) -> None:
    """NFS remembers for a minute that a name was missing, unless its directory is opened."""
    try:
        os.close(os.open(directory, os.O_RDONLY | os.O_DIRECTORY))
    except FileNotFoundError:
        _refresh(os.path.dirname(directory))
    except PermissionError:
        pass


def _size(path: str) -> int | None:
    """None if there is no such file. Any other failure is raised."""
    try:
        _refresh(os.path.dirname(path))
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


class Watch:
    """The old attempt's side. Each look is a child of its shepherd."""

    def __init__(
        self, spool_path: str, order: LaunchRequest, account: Account, control: int
    ) -> None:
        self.spool_path, self.order, self.account = spool_path, order, account
        self.control = control
        self.pid = 0
        self.has_order = False
        self.is_unsure = False  # Neither the controller nor the file systems answer.
        self._looked_at = time.monotonic()

    @property
    def seconds_left(self) -> float:
        """Until `tend` should next be called."""
        return 0.5 if self.pid else max(self._looked_at + POLL_SECONDS - time.monotonic(), 0)

    def poll(self) -> None:
        if self.seconds_left and not self.pid:
            return
        is_cut, now = is_cut_off(self.spool_path), time.monotonic()
        self.is_unsure &= is_cut
        if self.pid:
            send_to([self.pid], signal.SIGCONT)  # Without cgroups, it is suspended with the job.
            self.is_unsure |= is_cut and now - self._looked_at > ANSWER_SECONDS
            return
        self._looked_at = now
        if is_cut and not self.has_order:
            with contextlib.suppress(OSError):
                self.pid = os.fork() or self._look()

    def look_ended(self, status: int) -> None:
        code, self.pid = os.waitstatus_to_exitcode(status), 0
        self.has_order, self.is_unsure = code == _ORDER, code not in (_ORDER, _NO_ORDER)

    def close(self) -> None:
        """Call once the job's processes are gone."""
        send_to([self.pid] if self.pid else [], signal.SIGKILL)
        if self.has_order:
            self.account.run(lambda: self._answer(_STOPPED), FILE_SECONDS)

    def _look(self) -> NoReturn:
        outcome = _NO_ANSWER
        try:
            hooks.fresh_signals()
            os.close(self.control)
            self.account.become()
            outcome = _ORDER if self._answer(b"") else _NO_ORDER
        finally:
            os._exit(outcome)

    def _answer(self, content: bytes) -> bool:
        """Beside the order, if there is one."""
        for directory in _directories(self.order, self.account):
            if _size(path := f"{directory}/{PREFIX}-{self.order['stop_token']}") is not None:
                _write(f"{path}.{self.order['position']}", content)
                return True
        return False


def stop_predecessors(earlier: list[Predecessor], account: Account) -> NoReturn:
    """The new attempt's side, in a child. It exits with 0 when the attempt may start.

    `account` is that of the earlier attempts, since no other need have a right to their files.
    """
    account.become()
    places = [(each, _directories(each["paths"], account)) for each in earlier]
    with contextlib.suppress(OSError):
        os.mkdir(f"{account.home}/{PREFIX}", 0o700)
    for each, directories in places:
        for directory in directories:
            _write(f"{directory}/{PREFIX}-{each['token']}", _TEXT)
    began = time.monotonic()
    patience = NOTICE_SECONDS + max(each["quiet_seconds_left"] for each in earlier)
    while not all(sizes := [size for place in places for size in _answers(*place)]):
        if time.monotonic() - began > (KILL_SECONDS if 0 in sizes else patience):
            for directory in {kept for place in places for kept in _leave_orders(*place)}:
                with contextlib.suppress(OSError):
                    _remove_old_orders(directory)
            os._exit(0)
        time.sleep(0.2)
    withdraw(earlier, account)
    os._exit(0)


def _answers(predecessor: Predecessor, directories: list[str]) -> list[int | None]:
    """For each of its nodes, the size of the answer."""
    found = []
    for position in predecessor["positions"]:
        name = f"{PREFIX}-{predecessor['token']}.{position}"
        sizes = [_size(f"{directory}/{name}") for directory in directories]
        found.append(max((size for size in sizes if size is not None), default=None))
    return found


def withdraw(earlier: list[Predecessor], account: Account) -> None:
    """As their user, when the earlier attempts are known to have ended."""
    for each in earlier:
        for directory in _directories(each["paths"], account):
            _remove(each, directory)


def _remove(predecessor: Predecessor, directory: str) -> None:
    for suffix in ("", *(f".{position}" for position in predecessor["positions"])):
        with contextlib.suppress(OSError):
            os.unlink(f"{directory}/{PREFIX}-{predecessor['token']}{suffix}")


def _leave_orders(predecessor: Predecessor, directories: list[str]) -> list[str]:
    """A suspended attempt must find its order when it can look again. One a file system will do.

    Returns the directories in which one is left.
    """
    kept: dict[int, str] = {}
    for directory in directories:
        with contextlib.suppress(OSError):
            device = os.stat(f"{directory}/{PREFIX}-{predecessor['token']}").st_dev
            if kept.setdefault(device, directory) != directory:
                _remove(predecessor, directory)
    return list(kept.values())


def _remove_old_orders(directory: str) -> None:
    with os.scandir(directory) as entries:
        for entry in (entry for entry in entries if entry.name.startswith(f"{PREFIX}-")):
            if entry.stat(follow_symlinks=False).st_mtime < time.time() - KEPT_SECONDS:
                os.unlink(entry.path)
