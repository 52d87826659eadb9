"""Dumping a job with CRIU, after which the job runs on.

This code runs in a child of the shepherd, which may be killed. CRIU itself is never killed, because
it may have injected code into the job. CRIU keeps the job frozen until its action script returns,
and that script waits for a line from this process, or for this process to end.
"""

from __future__ import annotations

import contextlib
import os
import shutil

from ...confinement.base import descendants
from ...launch.job_process import Launcher
from ...protocol import Message
from ...util.namespaces import enter_mounts
from . import tools
from .archive import CheckpointArchive
from .images import Images
from .tools import RefusedError

DIRECTORIES = ("tmpdir", "jobdir")
_ACTION_SCRIPT = """#!/bin/sh
[ "$CRTOOLS_SCRIPT_ACTION" = post-dump ] || exit 0
echo > /proc/$PPID/fd/1 && read -r word < /proc/$PPID/fd/0
"""


def dump(
    launcher: Launcher,
    archive: CheckpointArchive,
    work_dir: str,
    script_pid: int,
    init_pid: int,
    facts: Message,
) -> None:
    """Save the job's processes and directories in `archive`, and seal it with `facts`.

    `work_dir` is a directory that only root can use. `init_pid` is 0 unless the job was restored.
    """
    tools.require_disk_space(work_dir, launcher.job_cgroup.resident_bytes())
    archive.clear()
    images = Images(f"{work_dir}/images")
    os.mkdir(images.directory)
    with open(os.open(f"{work_dir}/hold", os.O_WRONLY | os.O_CREAT, 0o700), "w") as file:
        file.write(_ACTION_SCRIPT)
    criu, frozen_read, release_write = _start_criu(work_dir, script_pid, init_pid)
    try:
        if os.read(frozen_read, 1):
            _require_single_tree(launcher, script_pid)
            images.check_safety(launcher.account)
            for key in DIRECTORIES:
                _save_directory(launcher, archive, key, f"{work_dir}/tar.log")
            os.write(release_write, b"\n")
    except BaseException:
        os.close(release_write)
        os.waitpid(criu, 0)
        raise
    tools.finish(criu, f"{work_dir}/criu.log", "CRIU cannot save the job")
    for name in images.names():
        with open(f"{images.directory}/{name}", "rb") as image:
            archive.add(name, image)
    shutil.rmtree(images.directory)
    archive.seal(facts)


def _start_criu(work_dir: str, script_pid: int, init_pid: int) -> tuple[int, int, int]:
    """Start CRIU. Returns its pid, a pipe that signals the freeze, and a pipe that ends it.

    A restored job has namespaces of its own, and CRIU must see it from inside them.
    """
    frozen_read, frozen_write = os.pipe()
    release_read, release_write = os.pipe()
    with open(f"/proc/{script_pid}/status") as lines:
        pids = next(line for line in lines if line.startswith("NSpid:")).split()[1:]
    namespaces = f"/proc/{init_pid or 'self'}/ns"

    def prepare() -> None:
        os.dup2(release_read, 0)
        os.dup2(frozen_write, 1)
        if init_pid:
            enter_mounts(os.open(f"{namespaces}/mnt", os.O_RDONLY))

    arguments = [
        "dump",
        "--tree",
        pids[-1],
        "--leave-running",
        "--action-script",
        f"{work_dir}/hold",
    ]
    with tools.pid_namespace_for_children(f"{namespaces}/pid"):
        criu = tools.start_criu(work_dir, arguments, prepare)
    os.close(frozen_write)
    return criu, frozen_read, release_write


def _require_single_tree(launcher: Launcher, script_pid: int) -> None:
    """Refuse a job that has a process outside its script's tree, which CRIU would not save."""
    for pid in set(launcher.job_cgroup.pids()) - set(descendants(script_pid)):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as file:
            name = file.read().strip()
            raise RefusedError(f"the job's process {name!r} does not descend from its script")


def _save_directory(launcher: Launcher, archive: CheckpointArchive, key: str, log: str) -> None:
    """Add one of the job's directories to the archive, as a tar file that the user makes."""
    read_end, write_end = os.pipe()

    def prepare() -> None:
        os.dup2(write_end, 1)
        launcher.account.become()

    command = ["tar", "--create", "--sparse", "--format=posix", "--file=-"]
    tar = tools.start([*command, "-C", launcher.node_values[key], "."], prepare, log)
    os.close(write_end)
    with open(read_end, "rb") as stream:
        archive.add(f"{key}.tar", stream)
    tools.finish(tar, log, f"cannot save {launcher.node_values[key]}")
