"""Becoming a user. The agent touches a user's paths only after it has."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
import signal
import socket
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..protocol import LaunchRequest

FIRST_ORDINARY_UID = 1000
NOBODY_UID = 65534


class AccountError(Exception):
    """This agent may not act for that account."""


class MissingAccountError(AccountError):
    pass


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str
    shell: str

    def expand(self, path: str) -> str:
        return self.home + path[1:] if path == "~" or path.startswith("~/") else path

    def own_gid(self, group: str) -> int | None:
        """The id of the group with that name or number, if this account is in it."""
        try:
            gid = grp.getgrnam(group).gr_gid if not group.isdecimal() else int(group)
        except (KeyError, ValueError):
            return None
        return gid if gid in self.groups else None

    def in_group(self, *groups: str | int | None) -> Account | None:
        """This account with the first of these groups that it is in, and that the agent can set."""
        for group in groups:
            gid = None if group in (None, "") else self.own_gid(str(group))
            if gid is not None and (os.getuid() == 0 or gid == os.getgid()):
                return self._replace(gid=gid)
        return None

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
        while os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]):  # By its user, past the alarm.
            os.kill(pid, signal.SIGKILL)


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


def find(name: str) -> Account:
    try:
        entry = pwd.getpwnam(name)
    except KeyError:
        raise MissingAccountError(f"this node has no Unix account named {name}") from None
    groups = os.getgrouplist(name, entry.pw_gid)
    shell = entry.pw_shell or "/bin/sh"
    return Account(name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir, shell)


def look_up(name: str, allow_system: bool) -> Account:
    """An account that this agent may act for."""
    account = find(name)
    if os.getuid() not in (0, account.uid):
        raise AccountError(f"the agent on this node is not root, so it cannot act for {name}")
    if not allow_system and is_system_uid(account.uid):
        raise AccountError(f"{name} is a system account, and jobs may not run as one")
    return account


def for_job(order: LaunchRequest) -> tuple[Account, str]:
    """The job's account with the job's group, and a warning if that is not the submitter's."""
    account = look_up(order["account"], order["allow_system_account"])
    group, submit_gid = order.get("group"), order.get("submit_gid")
    if chosen := account.in_group(group):
        return chosen, ""
    why = "the agent on this node is not root"
    if os.getuid() == 0:
        why = f"{account.name} is not in it on this node"
    if order.get("group_is_required"):
        raise AccountError(f"the job cannot have the group {group}: {why}")
    if submit_gid is None or (chosen := account.in_group(submit_gid)):
        return chosen or account, ""
    return account, f"the job does not have the group {submit_gid} that you submitted it in: {why}"
