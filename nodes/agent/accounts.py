"""Becoming a user. The agent touches a user's paths only after it has."""

from __future__ import annotations

import contextlib
import os
import pwd
import signal
import socket
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

FIRST_ORDINARY_UID = 1000
NOBODY_UID = 65534


class AccountError(Exception):
    """This agent may not act for that account."""


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str
    shell: str

    def expand(self, path: str) -> str:
        return self.home + path[1:] if path == "~" or path.startswith("~/") else path

    def become(self) -> None:
        """Drop root for good."""
        if os.getuid() == 0:
            os.setgroups(self.groups)
            os.setgid(self.gid)
            os.setuid(self.uid)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Make and remove files with this user's rights, then return to root's."""
        if os.getuid() != 0 or self.uid == 0:
            yield
            return
        groups, gid = os.getgroups(), os.getegid()
        try:
            os.setgroups(self.groups)
            os.setegid(self.gid)
            os.seteuid(self.uid)
            yield
        finally:
            os.seteuid(0)
            os.setegid(gid)
            os.setgroups(groups)

    def run(self, action: Callable[[], object], deadline_seconds: int) -> None:
        """Do something in a child that has become this user, and that a hung mount cannot keep."""
        pid = os.fork()
        if pid == 0:
            try:
                signal.alarm(deadline_seconds)
                self.become()
                action()
            finally:
                os._exit(0)
        os.waitpid(pid, 0)


def peer_uid(connection: socket.socket) -> int:
    """Who is at the other end of a Unix socket, by the kernel's word."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iII", credentials)[1])


def name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def is_system_uid(uid: int) -> bool:
    return uid < FIRST_ORDINARY_UID or uid == NOBODY_UID


def look_up(name: str, allow_system: bool) -> Account:
    try:
        entry = pwd.getpwnam(name)
    except KeyError:
        raise AccountError(f"this node has no Unix account named {name}") from None
    if os.getuid() not in (0, entry.pw_uid):
        raise AccountError(f"the agent on this node is not root, so it cannot act for {name}")
    if not allow_system and is_system_uid(entry.pw_uid):
        raise AccountError(f"{name} is a system account, and jobs may not run as one")
    groups = os.getgrouplist(name, entry.pw_gid)
    shell = entry.pw_shell or "/bin/sh"
    return Account(name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir, shell)
