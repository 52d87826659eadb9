"""The store of a task's checkpoints, in a directory that all nodes see.

This code runs only as the task's user. The directory holds:

    A.N.draft  where attempt A writes its checkpoint N, and last of all a file `done`
    A.next     a link to that draft, which is the name that the job is given
    A.N        a complete checkpoint: the draft, synced to disk and renamed

A restart uses the highest A.N. An attempt on a node that was only cut off may still be running, so
once a later attempt has an entry here, an earlier one changes nothing.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil

DONE = "done"


class Store:
    """One attempt's access to the store. `restart` is the checkpoint to restart from, or ""."""

    def __init__(self, path: str, attempt: int) -> None:
        self.path = path
        self.attempt = attempt
        self.count = 0
        self.next = f"{path}/{attempt}.next"
        self.restart = ""

    def open(self) -> None:
        """Create the directory and the first draft, and find the checkpoint to restart from."""
        os.makedirs(self.path, mode=0o700, exist_ok=True)
        if os.lstat(self.path).st_uid != os.getuid():
            raise PermissionError(0, "it belongs to someone else")
        self._start_draft(1)
        if complete := self._complete():
            self.restart = f"{self.path}/{complete[-1]}"

    def commit(self) -> bool:
        """Turn the draft into a checkpoint if it is done, and return whether it was."""
        draft = self._draft(self.count + 1)
        if not os.path.lexists(f"{draft}/{DONE}") or self._is_superseded():
            return False
        for directory, _, files in os.walk(draft, topdown=False):
            for path in (f"{directory}/{name}" for name in files):
                if os.path.isfile(path) and not os.path.islink(path):
                    _sync(path)
            _sync(directory)
        self._start_draft(self.count + 2)  # The draft that follows the one being committed.
        self.count += 1
        os.rename(draft, self.latest)
        _sync(self.path)
        # The job may still be reading the checkpoint that it restarted from.
        self._keep_only(self.latest, self.restart, self.next, self._draft(self.count + 1))
        return True

    @property
    def latest(self) -> str:
        return f"{self.path}/{self.attempt}.{self.count}"

    def close(self, *, finished: bool) -> None:
        """Delete everything but the last complete checkpoint, and that too if `finished`."""
        if not self._is_superseded():
            to_keep = [] if finished else self._complete()[-1:]
            self._keep_only(*to_keep)
            with contextlib.suppress(OSError):
                os.rmdir(self.path)

    def _draft(self, number: int) -> str:
        return f"{self.path}/{self.attempt}.{number}.draft"

    def _start_draft(self, number: int) -> None:
        draft = self._draft(number)
        os.makedirs(draft, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.symlink(os.path.basename(draft), f"{draft}.link")
        os.replace(f"{draft}.link", self.next)

    def _entries(self) -> list[str]:
        return [name for name in os.listdir(self.path) if re.match(r"[0-9]+\.", name)]

    def _complete(self) -> list[str]:
        """Return the names of the complete checkpoints, oldest first."""
        names = (name for name in self._entries() if re.fullmatch(r"[0-9]+\.[0-9]+", name))
        return sorted(names, key=lambda name: tuple(map(int, name.split("."))))

    def _is_superseded(self) -> bool:
        return any(int(name.partition(".")[0]) > self.attempt for name in self._entries())

    def _keep_only(self, *paths: str) -> None:
        # Callers drop a complete checkpoint only if there is a later one, or none is needed.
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
