"""Reading and writing small files whole, with fewer objects and system calls than `open` uses."""

from __future__ import annotations

import os


def read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    data = b""
    try:
        while chunk := os.read(descriptor, 16384):
            data += chunk
    finally:
        os.close(descriptor)
    return data


def write(path: str, data: bytes, flags: int, mode: int) -> None:
    """Write to a file, creating it if needed. `flags` is added to O_WRONLY and O_CREAT."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags, mode)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)
