"""Looking up Unix accounts, and switching to them.

The agent touches a user's paths only with that user's rights.
"""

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
    """The node has no account of that name."""

    pass


class Account(NamedTuple):
    """A Unix account, as this node's name service describes it."""

    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str
    shell: str

    def expand(self, path: str) -> str:
        """Replace a leading `~` in a path by the home directory."""
        return self.home + path[1:] if path == "~" or path.startswith("~/") else path

    def member_gid(self, group: str) -> int | None:
        """Return the id of the group with that name or number, if this account is a member."""
        try:
            gid = int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
        except (KeyError, ValueError):
            return None
        return gid if gid in self.groups else None

    def with_group(self, *groups: str | int | None) -> Account | None:
        """Return this account with the first usable one of `groups` as its primary group.

        A group is usable if the account is a member and the agent can set it. Returns None if no
        group is usable.
        """
        for group in groups:
            gid = None if group in (None, "") else self.member_gid(str(group))
            if gid is not None and (os.getuid() == 0 or gid == os.getgid()):
                return self._replace(gid=gid)
        return None

    def become(self) -> None:
        """Switch this process to the account permanently. Does nothing if the agent is not root."""
        if os.getuid() == 0:
            os.setgroups(self.groups)
            os.setgid(self.gid)
            os.setuid(self.uid)

    @contextlib.contextmanager
    def impersonate(self) -> Iterator[None]:
        """Run a block with this account's effective ids, and then restore root's."""
        if os.getuid() != 0 or self.uid == 0:
            yield
            return
        groups = os.getgroups()
        gid = os.getegid()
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
        """Run `action` as this account in a child, and wait for it.

        The child is killed at the deadline, so a hung mount cannot block the caller.
        """
        pid = os.fork()
        if pid == 0:
            try:
                signal.alarm(deadline_seconds)
                self.become()
                action()
            finally:
                os._exit(0)
        # The user can stop the child, and a stopped process does not act on its alarm.
        while os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]):
            os.kill(pid, signal.SIGKILL)


def peer_uid(connection: socket.socket) -> int:
    """Return the uid at the other end of a Unix socket, as the kernel reports it."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    _pid, uid, _gid = struct.unpack("iII", credentials)
    return int(uid)


def name_for_uid(uid: int) -> str:
    """Return the name of the account with this uid, or the uid as text if there is none."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def is_system_uid(uid: int) -> bool:
    return uid < FIRST_ORDINARY_UID or uid == NOBODY_UID


def find(name: str) -> Account:
    """Return the account of that name, whether or not the agent may act for it."""
    try:
        entry = pwd.getpwnam(name)
    except KeyError:
        raise MissingAccountError(f"this node has no Unix account named {name}") from None
    groups = os.getgrouplist(name, entry.pw_gid)
    shell = entry.pw_shell or "/bin/sh"
    return Account(name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir, shell)


def look_up(name: str, allow_system: bool) -> Account:
    """Return the account of that name, or raise AccountError if the agent may not act for it."""
    account = find(name)
    if os.getuid() not in (0, account.uid):
        raise AccountError(f"the agent on this node is not root, so it cannot act for {name}")
    if not allow_system and is_system_uid(account.uid):
        raise AccountError(f"{name} is a system account, and jobs may not run as one")
    return account


def for_job(request: LaunchRequest) -> tuple[Account, str]:
    """Return the job's account with its group set, and a warning if the submit group was lost."""
    account = look_up(request["account"], request["allow_system_account"])
    group = request.get("group")
    if chosen := account.with_group(group):
        return chosen, ""
    if os.getuid() == 0:
        reason = f"{account.name} is not in it on this node"
    else:
        reason = "the agent on this node is not root"
    if request.get("group_is_required"):
        raise AccountError(f"the job cannot have the group {group}: {reason}")
    submit_gid = request.get("submit_gid")
    if submit_gid is None:
        return account, ""
    if chosen := account.with_group(submit_gid):
        return chosen, ""
    warning = f"the job does not have the group {submit_gid} that you submitted it in: {reason}"
    return account, warning
