"""A task's checkpoints, in a directory that all nodes see. Only the task's user runs this code.

    A.N.draft  where attempt A writes its checkpoint N, and last of all a file `done`
    A.next     a link to that draft, which is the name that the job is given
    A.N        a whole checkpoint: the draft, synced to disk and renamed

The highest A.N is the one to restart from. An attempt on a node that was only cut off may still be
at work, so once a later attempt has an entry here, an earlier one changes nothing.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil

DONE = "done"


class Store:
    def __init__(self, path: str, attempt: int) -> None:
        self.path, self.attempt, self.count = path, attempt, 0
        self.next = f"{path}/{attempt}.next"
        self.restart = ""

    def open(self) -> None:
        os.makedirs(self.path, mode=0o700, exist_ok=True)
        if os.lstat(self.path).st_uid != os.getuid():
            raise PermissionError(0, "it belongs to someone else")
        self._begin(1)
        if whole := self._whole():
            self.restart = f"{self.path}/{whole[-1]}"

    def commit(self) -> bool:
        """Make a checkpoint of the draft, if that is done."""
        draft = self._draft(self.count + 1)
        if not os.path.lexists(f"{draft}/{DONE}") or self._is_superseded():
            return False
        for directory, _, files in os.walk(draft, topdown=False):
            for path in (f"{directory}/{name}" for name in files):
                if os.path.isfile(path) and not os.path.islink(path):
                    _sync(path)
            _sync(directory)
        self._begin(self.count + 2)
        self.count += 1
        os.rename(draft, self.latest)
        _sync(self.path)
        # The job may still be reading the one that it restarted from.
        self._keep_only(self.latest, self.restart, self.next, self._draft(self.count + 1))
        return True

    @property
    def latest(self) -> str:
        return f"{self.path}/{self.attempt}.{self.count}"

    def close(self, *, finished: bool) -> None:
        """Leave the last whole checkpoint or, of a task that has finished, nothing."""
        if not self._is_superseded():
            self._keep_only(*([] if finished else self._whole()[-1:]))
            with contextlib.suppress(OSError):
                os.rmdir(self.path)

    def _draft(self, number: int) -> str:
        return f"{self.path}/{self.attempt}.{number}.draft"

    def _begin(self, number: int) -> None:
        os.makedirs(draft := self._draft(number), exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.symlink(os.path.basename(draft), f"{draft}.link")
        os.replace(f"{draft}.link", self.next)

    def _entries(self) -> list[str]:
        return [name for name in os.listdir(self.path) if re.match(r"[0-9]+\.", name)]

    def _whole(self) -> list[str]:
        names = (name for name in self._entries() if re.fullmatch(r"[0-9]+\.[0-9]+", name))
        return sorted(names, key=lambda name: tuple(map(int, name.split("."))))

    def _is_superseded(self) -> bool:
        return any(int(name.partition(".")[0]) > self.attempt for name in self._entries())

    def _keep_only(self, *paths: str) -> None:
        # A whole checkpoint goes only when there is a later one, or no need of any.
        for name in set(self._entries()) - set(map(os.path.basename, paths)):
            shutil.rmtree(f"{self.path}/{name}", ignore_errors=True)
            with contextlib.suppress(OSError):
                os.unlink(f"{self.path}/{name}")


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
