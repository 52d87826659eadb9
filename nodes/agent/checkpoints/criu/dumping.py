"""Saving a job, which then runs on. This is a child of the shepherd's, and may be killed.

CRIU itself is never killed, for its code may be inside the job. It holds the job still until its
action script returns, and that waits for a word from here, or for this process to be gone.
"""

from __future__ import annotations

import contextlib
import os
import shutil

from ...launch.job_process import Launcher
from ...protocol import Message
from . import tools
from .archive import CheckpointArchive
from .images import Images
from .tools import RefusedError

DIRECTORIES = ("tmpdir", "jobdir")
_HOLD = """#!/bin/sh
[ "$CRTOOLS_SCRIPT_ACTION" = post-dump ] || exit 0
echo > /proc/$PPID/fd/1 && read -r word < /proc/$PPID/fd/0
"""


def dump(
    launcher: Launcher, parcel: CheckpointArchive, work: str, script: int, init: int, facts: Message
) -> None:
    """`work` is a directory that only root has. `init` is 0 unless the job was restored."""
    tools.need_room(work, launcher.job_cgroup.resident_bytes())
    parcel.empty()
    images = Images(f"{work}/images")
    os.mkdir(images.directory)
    with open(os.open(f"{work}/hold", os.O_WRONLY | os.O_CREAT, 0o700), "w") as file:
        file.write(_HOLD)
    criu, is_held, release = _start_criu(work, script, init)
    try:
        if os.read(is_held, 1):
            _refuse_strays(launcher, script)
            images.vet(launcher.account)
            for place in DIRECTORIES:
                _archive(launcher, parcel, place, f"{work}/tar.log")
            os.write(release, b"\n")
    except BaseException:
        os.close(release)
        os.waitpid(criu, 0)
        raise
    tools.finish(criu, f"{work}/criu.log", "CRIU cannot save the job")
    for name in images.names():
        with open(f"{images.directory}/{name}", "rb") as image:
            parcel.add(name, image)
    shutil.rmtree(images.directory)
    parcel.seal(facts)


def _start_criu(work: str, script: int, init: int) -> tuple[int, int, int]:
    """A restored job has namespaces of its own, and CRIU must see it from inside them."""
    (is_held, says_held), (hears_release, release) = os.pipe(), os.pipe()
    with open(f"/proc/{script}/status") as lines:
        pids = next(line for line in lines if line.startswith("NSpid:")).split()[1:]
    spaces = f"/proc/{init or 'self'}/ns"

    def prepare() -> None:
        os.dup2(hears_release, 0)
        os.dup2(says_held, 1)
        if init:
            tools.call("setns", os.open(f"{spaces}/mnt", os.O_RDONLY), tools.NEW_MOUNTS)

    arguments = ["dump", "--tree", pids[-1], "--leave-running", "--action-script", f"{work}/hold"]
    with tools.children_in(f"{spaces}/pid"):
        criu = tools.start_criu(work, arguments, prepare)
    os.close(says_held)
    return criu, is_held, release


def _refuse_strays(launcher: Launcher, script: int) -> None:
    """CRIU saves the script's descendants, and the job would come back without any other."""
    family, unvisited = set(), [script]
    while unvisited:
        family.add(pid := unvisited.pop())
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/children") as file:
                unvisited += map(int, file.read().split())
    for pid in set(launcher.job_cgroup.pids()) - family:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as file:
            name = file.read().strip()
            raise RefusedError(f"the job's process {name!r} does not descend from its script")


def _archive(launcher: Launcher, parcel: CheckpointArchive, place: str, log: str) -> None:
    reading, writing = os.pipe()

    def prepare() -> None:
        os.dup2(writing, 1)
        launcher.account.become()

    command = ["tar", "--create", "--sparse", "--format=posix", "--file=-"]
    tar = tools.start([*command, "-C", launcher.places[place], "."], prepare, log)
    os.close(writing)
    with open(reading, "rb") as stream:
        parcel.add(f"{place}.tar", stream)
    tools.finish(tar, log, f"cannot save {launcher.places[place]}")
