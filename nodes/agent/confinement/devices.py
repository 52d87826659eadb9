"""Denying character devices: their numbers, and the eBPF program that cgroup v2 wants for it.

The constants and layouts are those of the kernel's linux/bpf.h.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import resource
import stat
import struct
import sys
from collections.abc import Iterator, Sequence

from ..host import gpus

Numbers = tuple[int, int]  # Major and minor.

_BPF_SYSCALLS = {"x86_64": 321, "aarch64": 280}
_PROG_LOAD, _PROG_ATTACH = 5, 8
_PROG_TYPE_CGROUP_DEVICE, _CGROUP_DEVICE, _F_ALLOW_MULTI, _DEVCG_DEV_CHAR = 15, 6, 2, 2
_LOAD_WORD, _AND, _MOVE, _SKIP_UNLESS, _EXIT = 0x61, 0x57, 0xB7, 0x55, 0x95


def numbers(path: str) -> Numbers:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        # A card may have no file until a job runs the driver's setuid helper, which makes it.
        if card := gpus.device_numbers(path):
            return card
        raise
    if not stat.S_ISCHR(status.st_mode):
        raise OSError(errno.ENODEV, f"{path} is not a character device")
    return os.major(status.st_rdev), os.minor(status.st_rdev)


def deny(cgroup: str, denied: Sequence[Numbers]) -> None:
    """Attach a filter to a v2 cgroup, for as long as that lasts. Filters above it still count."""
    code, licence = ctypes.create_string_buffer(_program(denied)), ctypes.create_string_buffer(1)
    load = _PROG_TYPE_CGROUP_DEVICE, len(code) // 8, *map(ctypes.addressof, (code, licence))
    with contextlib.ExitStack() as stack:
        with _memory_may_be_locked():
            program = _bpf(_PROG_LOAD, struct.pack("=IIQQ", *load))
        stack.callback(os.close, program)
        target = os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, target)
        _bpf(_PROG_ATTACH, struct.pack("=IIII", target, program, _CGROUP_DEVICE, _F_ALLOW_MULTI))


def _program(denied: Sequence[Numbers]) -> bytes:
    """Returns 0 for any access to a denied device, and 1 otherwise."""

    def step(operation: int, register: int = 0, value: int = 0, offset: int = 0) -> bytes:
        source = context if operation == _LOAD_WORD else 0
        return struct.pack("<BBhi", operation, source << 4 | register, offset, value)

    verdict, context, kind, major, minor = range(5)
    steps = [
        step(_LOAD_WORD, kind, offset=0),
        step(_AND, kind, 0xFFFF),  # The upper half says whether to read, write or mknod.
        step(_LOAD_WORD, major, offset=4),
        step(_LOAD_WORD, minor, offset=8),
    ]
    for device in denied:
        steps += [
            step(_SKIP_UNLESS, kind, _DEVCG_DEV_CHAR, offset=4),
            step(_SKIP_UNLESS, major, device[0], offset=3),
            step(_SKIP_UNLESS, minor, device[1], offset=2),
            step(_MOVE, verdict, 0),
            step(_EXIT),
        ]
    return b"".join([*steps, step(_MOVE, verdict, 1), step(_EXIT)])


def _bpf(command: int, attributes: bytes) -> int:
    number = _BPF_SYSCALLS.get(os.uname().machine)
    if number is None or sys.maxsize < 1 << 32:  # A 32-bit Python has other call numbers.
        raise OSError(errno.ENOSYS, "devices can be denied only on x86_64 and aarch64")
    call = ctypes.CDLL(None, use_errno=True).syscall
    call.argtypes = ctypes.c_long, ctypes.c_long, ctypes.c_char_p, ctypes.c_long
    result: int = call(number, command, attributes, len(attributes))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@contextlib.contextmanager
def _memory_may_be_locked() -> Iterator[None]:
    """Before Linux 5.11, all of root's programs together count against this small limit."""
    before = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, before)
