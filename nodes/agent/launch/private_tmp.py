"""A job's own /tmp and /dev/shm, in a mount namespace that all of its processes on a node enter.

/tmp is a directory beside the job's TMPDIR. /dev/shm is a tmpfs, whose pages count against the
job's memory, and are freed when the shepherd lets go of the namespace or dies.

What the job needs of the node's /tmp or /dev/shm stays visible: for a path such as /tmp/a/b, the
node's /tmp/a is bound into the private one. If the job needs the directory itself, as when it works
in /tmp, it keeps the node's, because its results would otherwise be deleted with it.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterable

from ..util import namespaces
from ..util.accounts import Account
from .errors import LaunchStep

_X11_SOCKETS = "/tmp/.X11-unix"


def directories() -> tuple[str, str]:
    """Return /tmp and /dev/shm, either of which may be a link to another directory."""
    return os.path.realpath("/tmp"), os.path.realpath("/dev/shm")


class PrivateTmp:
    """A shepherd's hold on its job's mount namespace, which starts as a copy of the node's."""

    def __init__(self) -> None:
        with namespaces.returning_to_own_mounts():
            namespaces.call_libc("unshare", namespaces.CLONE_NEWNS)
            namespaces.stop_propagating()
            self._descriptor = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"  # For root's other processes.

    def enter(self) -> None:
        namespaces.enter_mounts(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)

    def mount(
        self, account: Account, backing: str, mem_bytes: int, needed: list[str], outputs: list[str]
    ) -> list[str]:
        """Make the mounts, and return the directories that must stay the node's.

        `backing` becomes /tmp. The job must reach the `needed` paths, and will create `outputs`.
        Call this in a child, since it touches the user's paths.
        """
        namespaces.enter_mounts(os.open(self.path, os.O_RDONLY))
        tmp, shm = directories()
        with account.impersonate():
            for directory in (tmp, shm):
                _create_outputs(directory, outputs)
            paths = _spellings([*needed, *outputs, _X11_SOCKETS])
            entries = {each: _open_entries(each, paths) for each in (tmp, shm) if each not in paths}
            own_tmp = os.open(backing, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        if tmp in entries:
            namespaces.bind(own_tmp, os.open(tmp, os.O_PATH))
        if shm in entries:
            options = f"mode=1777,size={mem_bytes}"
            namespaces.mount("tmpfs", shm, "tmpfs", namespaces.MS_NOSUID_NODEV, options)
        for directory, sources in entries.items():
            for name, source in sources.items():
                with account.impersonate():
                    target = _make_mount_point(f"{directory}/{name}", source)
                namespaces.bind(source, target, namespaces.MS_REC)
        return [directory for directory in (tmp, shm) if directory not in entries]


def _spellings(paths: Iterable[str]) -> set[str]:
    """Return each path as it is written and as it resolves, since a link may lead in or out."""
    return {spell(path) for path in paths for spell in (os.path.normpath, os.path.realpath)}


def _entry_name(directory: str, path: str) -> str:
    """Return the name in `directory` by which a path leads through it, or ""."""
    return path[len(directory) + 1 :].partition("/")[0] if path.startswith(f"{directory}/") else ""


def _create_outputs(directory: str, outputs: list[str]) -> None:
    """Create the entries that output files need in the node's directory, so they can be bound."""
    for path in _spellings(outputs):
        if name := _entry_name(directory, path):
            with LaunchStep(f"write to {path}"):
                if path != f"{directory}/{name}":
                    os.makedirs(f"{directory}/{name}", exist_ok=True)
                elif os.path.isfile(path) or not os.path.exists(path):  # Not a named pipe.
                    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666))


def _open_entries(directory: str, paths: set[str]) -> dict[str, int]:
    """Open those entries of the node's directory through which the paths lead."""
    opened = {}
    for name in {_entry_name(directory, path) for path in paths} - {""}:
        with LaunchStep(f"reach {directory}/{name}"), contextlib.suppress(FileNotFoundError):
            opened[name] = os.open(f"{directory}/{name}", os.O_PATH)
    return opened


def _make_mount_point(path: str, source: int) -> int:
    if stat.S_ISDIR(os.fstat(source).st_mode):
        os.mkdir(path, 0o700)
    else:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    return os.open(path, os.O_PATH | os.O_NOFOLLOW)
