"""The `pam` command, which pam_exec runs as root for a user who needs a job to log in.

At the stage `check` it refuses a user who has none. At `join` it has its parent, the sshd process
that will start the session, adopted by one of the jobs. sshd shows the user what it prints.
"""

from __future__ import annotations

import contextlib
import json
import os
import pwd
import socket
import sys
import time
from typing import NoReturn

from ..job.ssh_sessions import RUNNING, SUSPENDED
from ..launch import private_tmp
from ..protocol import Message, encode
from ..state.spool import Spool, short_path
from ..util import accounts, namespaces, rawfiles
from . import choice, pam_setup

ANSWER_SECONDS = 5
_MAX_LINE_BYTES = 1000  # A longer line makes some versions of pam_env drop the rest of the file.


def serve(spool_path: str, stage: str) -> None:
    if stage == "install":
        pam_setup.install(spool_path)
        return
    spool = Spool(spool_path)
    user = os.environ["PAM_USER"]
    with contextlib.suppress(KeyError):
        user = pwd.getpwnam(user).pw_name  # A directory may take the name in any letter case.
    jobs = _running_jobs(spool, user)
    if stage == "join":
        _join(spool, choice.choose(jobs, accounts.find(user)), jobs)


def _refuse(reason: str) -> NoReturn:
    print(f"Access denied by Fairway: {reason}.")
    sys.exit(1)


def _running_jobs(spool: Spool, user: str) -> list[Message]:
    """Return the answers of the user's running jobs, newest first, or refuse the login."""
    claims = {}
    for attempt in spool.attempts():
        with contextlib.suppress(FileNotFoundError):
            journal = spool.read(attempt)
            if journal.get("claim", {}).get("account") == user and "ended" not in journal:
                claims[attempt] = journal["claim"]
    answers = _ask(spool, [attempt for attempt in claims if claims[attempt].get("adopts_ssh")])
    if running := [answer for answer in answers if answer["state"] == RUNNING]:
        return sorted(running, key=lambda answer: -answer["attempt"])
    node = os.uname().nodename
    if any(answer["state"] == SUSPENDED for answer in answers):
        _refuse(f"your job on {node} is suspended")
    if not all(claim.get("adopts_ssh") for claim in claims.values()):
        _refuse(f"your job on {node} began before an upgrade; enter it with srun --jobid")
    _refuse(f"you have no running job on {node}")


def _ask(spool: Spool, attempts: list[int], **question: int) -> list[Message]:
    """Send the shepherds of these attempts an `ssh` message, and return the answers that come."""
    path = spool.answer_socket(asker := os.urandom(8).hex())
    answers: list[Message] = []
    with socket.socket(socket.AF_UNIX) as listener:
        with short_path(path) as address:
            listener.bind(address)
        try:
            listener.listen(4096)
            line = encode({"type": "ssh", "asker": asker, **question})
            asked = sum(_send(spool.control_path(attempt), line) for attempt in attempts)
            deadline = time.monotonic() + ANSWER_SECONDS
            for _ in range(asked):
                with contextlib.suppress(OSError, ValueError):
                    listener.settimeout(max(deadline - time.monotonic(), 0))
                    with listener.accept()[0] as connection, connection.makefile("rb") as stream:
                        connection.settimeout(ANSWER_SECONDS)
                        answers.append(json.loads(stream.readline()))
        finally:
            os.unlink(path)
    return answers


def _send(fifo_path: str, line: bytes) -> bool:
    """Write to a shepherd's FIFO, and return whether it has a reader."""
    try:
        with open(os.open(fifo_path, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as fifo:
            return bool(fifo.write(line))
    except OSError:
        return False


def _join(spool: Spool, job: Message, jobs: list[Message]) -> None:
    name = f"job {job['ids'][0]}"
    adopted = next(iter(_ask(spool, [job["attempt"]], pid=os.getppid())), {})
    if "variables" not in adopted:
        _refuse(f"cannot join {name}: {adopted.get('problem', 'it is no longer running')}")
    print(f"This session is part of {name}, and ends with it.")
    if others := [other["ids"][0] for other in jobs if other is not job]:
        listed = ", ".join(others[:10])
        print(f"To join another ({listed}), put its id in {choice.FILE} and log in again.")
    if not _has_own_mounts():
        print("It lacks the job's variables and any private /tmp: pam_namespace did not run.")
        return
    path = os.environ.get("FAIRWAY_SESSION_PATH", os.defpath)
    _write_variables({**adopted["variables"], "PATH": f"{job['bin']}:{path}"})
    if adopted["namespace"]:
        try:
            namespaces.stop_propagating()
            namespace = os.open(adopted["namespace"], os.O_RDONLY)
            for directory in private_tmp.directories():
                namespaces.copy_mounts(namespace, directory)
        except OSError as error:
            print(f"It cannot see the job's private /tmp and /dev/shm: {error.strerror}.")


def _has_own_mounts() -> bool:
    """Return whether pam_namespace has given this session a namespace, apart from the server's."""
    server = int(rawfiles.read(f"/proc/{os.getppid()}/stat").rpartition(b")")[2].split()[1])
    is_apart = os.readlink("/proc/self/ns/mnt") != os.readlink(f"/proc/{server}/ns/mnt")
    return is_apart and os.path.ismount(pam_setup.SESSION_DIRECTORY)


def _write_variables(variables: dict[str, str]) -> None:
    """Write the variables for pam_env, except those that its format would change."""
    lines = (
        os.fsencode(f"{name}={value}\n")
        for name, value in variables.items()
        if name.isidentifier() and value.isprintable() and not set(value) & set("#\\\"'")
    )
    text = b"".join(line for line in lines if len(line) <= _MAX_LINE_BYTES)
    rawfiles.write(pam_setup.VARIABLES_FILE, text, os.O_EXCL, 0o600)
