"""Whole small files, without the objects and system calls that `open` adds for each."""

from __future__ import annotations

import os


def read(path: str) -> bytes:
    descriptor, data = os.open(path, os.O_RDONLY), b""
    try:
        while piece := os.read(descriptor, 16384):
            data += piece
    finally:
        os.close(descriptor)
    return data


def write(path: str, data: bytes, flags: int, mode: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags, mode)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)
