"""The system calls for namespaces and mounts, which Python 3.9 lacks."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator

CLONE_NEWNS = 0x20000
CLONE_NEWPID = 0x20000000
MS_BIND = 0x1000
MS_REC = 0x4000
MS_SLAVE = 0x80000
MS_NOSUID_NODEV = 2 | 4
MS_NOSUID_NODEV_NOEXEC = MS_NOSUID_NODEV | 8
# These two calls came with Linux 5.2. Their numbers are the same on x86, Arm, POWER and RISC-V.
_OPEN_TREE = 428
_MOVE_MOUNT = 429
_AT_FDCWD = -100
_AT_RECURSIVE = 0x8000
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_F_EMPTY_PATH = 4
_libc = ctypes.CDLL(None, use_errno=True)


def call_libc(name: str, *arguments: object) -> int:
    """Call a function of libc, and raise OSError if it fails."""
    if (result := getattr(_libc, name)(*arguments)) < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return int(result)


def mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    call_libc("mount", *names, ctypes.c_ulong(flags), options.encode() or None)


def bind(source: int, target: int, flags: int = 0) -> None:
    """Bind by descriptors, which a user cannot replace with links as they could paths."""
    mount(f"/proc/self/fd/{source}", f"/proc/self/fd/{target}", "", MS_BIND | flags)


def stop_propagating() -> None:
    """Keep this namespace's new mounts to itself. It still gets the node's, as an automounter's."""
    mount("", "/", "", MS_REC | MS_SLAVE)


def enter_mounts(namespace: int) -> None:
    """Move this process into a mount namespace. Its working directory becomes /."""
    call_libc("setns", namespace, CLONE_NEWNS)


@contextlib.contextmanager
def returning_to_own_mounts() -> Iterator[None]:
    """After the block, put this process back into the mount namespace that it is in now."""
    own = os.open("/proc/self/ns/mnt", os.O_RDONLY)
    try:
        yield
    finally:
        try:
            enter_mounts(own)
        finally:
            os.close(own)


def copy_mounts(namespace: int, path: str) -> None:
    """Mount on a path what another namespace has there, with all that is mounted beneath it."""
    name = os.fsencode(path)
    with returning_to_own_mounts():
        enter_mounts(namespace)
        tree = _syscall(_OPEN_TREE, _AT_FDCWD, name, _OPEN_TREE_CLONE | _AT_RECURSIVE)
    _syscall(_MOVE_MOUNT, tree, b"", _AT_FDCWD, name, _MOVE_MOUNT_F_EMPTY_PATH)
    os.close(tree)


def _syscall(*arguments: int | bytes) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    return call_libc("syscall", *words)
