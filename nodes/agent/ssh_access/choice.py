"""Choosing which of a user's jobs on this node an ssh session joins.

It is the job that the connection comes from, or else the one that the user has named in `FILE`, or
else the newest. Whatever the user's own processes and files say only picks among their own jobs.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
from collections.abc import Callable

from ..launch import hooks
from ..protocol import Message
from ..util.accounts import Account

FILE = "~/.fairway/ssh-job"
WAIT_SECONDS = 5  # For the user's home, and for the node that the connection comes from.
# This runs on that node, and prints the attempt of the process that has the connection.
_FIND_OWNER = """\
for inode in $(awk '$2 ~ /:{source_port:04X}$/ && $3 ~ /:{port:04X}$/ {{print $10}}' /proc/net/tcp*)
do find /proc/[0-9]*/fd -lname "socket:?$inode?" 2>/dev/null; done | cut -d/ -f3 |
while read -r pid; do tr '\\0' '\\n' <"/proc/$pid/environ"; done |
sed -n 's/^FAIRWAY_JOB_ATTEMPT=//p'
"""


def choose(jobs: list[Message], account: Account) -> Message:
    """Return one of the shepherds' answers, which are sorted with the newest job first."""
    if len(jobs) > 1 and (source := _source_job(jobs, account)):
        return source
    for wanted in _named_ids(account) if len(jobs) > 1 else ():
        for job in jobs:
            if wanted in job["ids"]:
                return job
    return jobs[0]


def _source_job(jobs: list[Message], account: Account) -> Message | None:
    """Return the job that the connection comes from, as far as that can be told."""
    try:
        address, source_port, own_address, port = os.environ["SSH_CONNECTION"].split()
    except (KeyError, ValueError):  # OpenSSH passes it to PAM from version 8.0.
        return None
    if address == own_address or address.startswith("127."):  # It comes from this node.
        script = _FIND_OWNER.format(source_port=int(source_port), port=int(port))
        return _job_printed_by(["/bin/sh", "-c", script], jobs, account)
    host = address
    with contextlib.suppress(OSError):
        host = socket.gethostbyaddr(address)[0]
    there = [(job, node) for job in jobs if (node := _node_at(job["nodes"], address, host))]
    if not there:
        return None
    job, node = there[0]
    script = _FIND_OWNER.format(source_port=int(source_port), port=int(port))
    command = [f"{job['bin']}/fairway-rsh", "-n", node, script]
    candidates = [job for job, _ in there]
    return (len(there) > 1 and _job_printed_by(command, candidates, account)) or job


def _node_at(nodes: dict[str, str], address: str, host: str) -> str:
    """Return the node with that address or name. A second network's name is such as n1-ib."""
    for matches in (
        lambda node: nodes[node] == address,
        lambda node: re.match(rf"{re.escape(node)}(-[a-z]+\d?)?(\.|$)", host),
    ):
        if found := next(filter(matches, nodes), ""):
            return found
    return ""


def _job_printed_by(command: list[str], jobs: list[Message], account: Account) -> Message | None:
    variables = {"PATH": os.defpath, "FAIRWAY_JOB_ATTEMPT": str(jobs[0]["attempt"])}
    printed = _output_as(account, lambda: os.execve(command[0], command, variables)).split()
    return next((job for job in jobs if str(job["attempt"]) in printed), None)


def _named_ids(account: Account) -> list[str]:
    """Return the ids in the user's file, with an array's task as `12.3` in any dialect."""

    def print_file() -> None:
        with open(account.expand(FILE), "rb") as file:
            os.write(1, file.read(hooks.MAX_OUTPUT_BYTES))

    matches = (
        re.match(r"(\d+)(?:[._\[](\d+))?", word) for word in _output_as(account, print_file).split()
    )
    return [".".join(filter(None, match.groups())) for match in matches if match]


def _output_as(account: Account, run: Callable[[], object]) -> str:
    """Run something as the user, for a limited time, and return what it prints."""

    def run_as_user() -> None:
        os.chdir("/")
        account.become()
        run()

    child = hooks.Subprocess(run_as_user)
    child.wait(WAIT_SECONDS)
    return child.output().stdout
