"""Denying a job access to character devices, such as the GPUs of other jobs.

cgroup v1 needs only the devices' numbers, and cgroup v2 needs an eBPF program. The constants and
layouts are those of the kernel's linux/bpf.h.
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
_PROG_LOAD = 5
_PROG_ATTACH = 8
_PROG_TYPE_CGROUP_DEVICE = 15
_CGROUP_DEVICE = 6
_F_ALLOW_MULTI = 2
_DEVCG_DEV_CHAR = 2
# eBPF operation codes.
_LOAD_WORD = 0x61
_AND = 0x57
_MOVE = 0xB7
_SKIP_UNLESS = 0x55
_EXIT = 0x95


def numbers(path: str) -> Numbers:
    """Return the major and minor numbers of a character device."""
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
    """Attach a device filter to a v2 cgroup for its lifetime.

    Its ancestors' filters still apply.
    """
    code = ctypes.create_string_buffer(_assemble_filter(denied))
    licence = ctypes.create_string_buffer(1)
    instruction_count = len(code) // 8
    load_attributes = struct.pack(
        "=IIQQ",
        _PROG_TYPE_CGROUP_DEVICE,
        instruction_count,
        ctypes.addressof(code),
        ctypes.addressof(licence),
    )
    with contextlib.ExitStack() as stack:
        with _unlimited_memlock():
            program = _bpf(_PROG_LOAD, load_attributes)
        stack.callback(os.close, program)
        target = os.open(cgroup, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, target)
        _bpf(_PROG_ATTACH, struct.pack("=IIII", target, program, _CGROUP_DEVICE, _F_ALLOW_MULTI))


def _assemble_filter(denied: Sequence[Numbers]) -> bytes:
    """Assemble a program that returns 0 for any access to a denied device, and 1 otherwise."""

    def instruction(operation: int, register: int = 0, value: int = 0, offset: int = 0) -> bytes:
        source = context if operation == _LOAD_WORD else 0
        return struct.pack("<BBhi", operation, source << 4 | register, offset, value)

    verdict, context, kind, major, minor = range(5)  # The registers.
    program = [
        instruction(_LOAD_WORD, kind, offset=0),
        instruction(_AND, kind, 0xFFFF),  # The upper half is the access: read, write or mknod.
        instruction(_LOAD_WORD, major, offset=4),
        instruction(_LOAD_WORD, minor, offset=8),
    ]
    for denied_major, denied_minor in denied:
        program += [
            instruction(_SKIP_UNLESS, kind, _DEVCG_DEV_CHAR, offset=4),
            instruction(_SKIP_UNLESS, major, denied_major, offset=3),
            instruction(_SKIP_UNLESS, minor, denied_minor, offset=2),
            instruction(_MOVE, verdict, 0),
            instruction(_EXIT),
        ]
    return b"".join([*program, instruction(_MOVE, verdict, 1), instruction(_EXIT)])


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
def _unlimited_memlock() -> Iterator[None]:
    """Lift the limit on locked memory for a block, if that is allowed.

    Before Linux 5.11, all of root's eBPF programs together count against this small limit.
    """
    before = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, before)
