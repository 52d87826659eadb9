"""Restoring a job from a CRIU checkpoint.

This code runs in a child of the shepherd, and the shepherd inherits the job when that child exits.
The job gets a pid namespace, in which its old pids are free, and a mount namespace, in which the
new attempt's directories also appear under their old paths. CRIU opens none of the job's files:
they are opened here with the user's rights, and passed to it.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import signal
import stat
from collections.abc import Collection, Iterator
from typing import NoReturn

from ...launch import scratch
from ...launch.job_process import HARVESTED_NICE, Launcher
from ...protocol import Message, encode
from ...util import descriptors, namespaces
from . import tools
from .archive import CheckpointArchive
from .dumping import DIRECTORIES
from .images import Images, OpenFile, inherited_name
from .tools import RefusedError

_FRESH = ".fairway-fresh"  # Holds the new attempt's own files, until the restore has succeeded.
_BUILD_ID_WITHIN_BYTES = 1 << 20
_INIT_POLL_SECONDS = 0.5


def restore(launcher: Launcher, archive: CheckpointArchive, work_dir: str) -> None:
    """Restore the job. Prints the checkpoint's facts as JSON, then the `script` and `init` pids."""
    facts = archive.unseal()
    account = launcher.account
    os.write(1, encode({name: facts[name] for name in ("names", "streams", "keeps_output")}))
    images = _fetch_images(archive, work_dir)
    images.check_safety(account)
    files = images.open_files()
    images.replace_paths()
    nice = None
    if launcher.request["harvested"]:
        nice = HARVESTED_NICE
    elif facts["harvested"]:  # The job was dumped at the lowest priority, and no longer needs it.
        nice = os.nice(0)
    images.update_threads(account.groups, nice)
    with _restored_directories(launcher, archive, f"{work_dir}/tar.log"):
        _mount_at_old_paths(launcher, facts["names"])
        descriptors.raise_limit()
        with account.impersonate():
            os.umask(launcher.request["umask"])
            opened = {file.id: _reopen(file, facts["streams"].values()) for file in files}
        pids = _run_criu(launcher, images, work_dir, opened)
    if images.has_stopped_process():  # The job was suspended when it was dumped.
        launcher.job_cgroup.resume()
    os.write(1, encode(pids))


def _fetch_images(archive: CheckpointArchive, work_dir: str) -> Images:
    """Copy the images to root's directory, where the user cannot change them after the check."""
    sizes = {name: size for name, (size, _) in archive.contents.items() if name.endswith(".img")}
    tools.require_disk_space(work_dir, sum(sizes.values()))
    directory = f"{work_dir}/images"
    os.mkdir(directory)
    for name in sizes:
        with open(f"{directory}/{name}", "wb") as file:
            archive.extract(name, file)
    return Images(directory)


@contextlib.contextmanager
def _restored_directories(
    launcher: Launcher, archive: CheckpointArchive, log: str
) -> Iterator[None]:
    """Fill the attempt's directories from the checkpoint, and undo that if the restore fails."""
    account = launcher.account
    directories = [launcher.node_values[key] for key in DIRECTORIES]
    with account.impersonate():
        for directory in directories:
            names = os.listdir(directory)
            os.mkdir(f"{directory}/{_FRESH}")
            for name in names:
                os.rename(f"{directory}/{name}", f"{directory}/{_FRESH}/{name}")
    try:
        for key in DIRECTORIES:
            _unpack(launcher, archive, key, log)
        # Write the request's files again, since they describe the job's new nodes.
        with account.impersonate():
            for name, content in launcher.request["files"].items():
                key, _, file_name = name.partition("/")
                with open(f"{launcher.node_values[key]}/{file_name}", "wb") as file:
                    file.write(content.encode("utf-8", "surrogateescape"))
        yield
    except BaseException:
        launcher.job_cgroup.kill()
        account.run(lambda: _put_back(directories), scratch.CLEAN_UP_SECONDS)
        raise
    for directory in directories:
        scratch.remove_as_user(f"{directory}/{_FRESH}", account)


def _put_back(directories: list[str]) -> None:
    """Delete what was unpacked, and move the new attempt's own files back."""
    for directory in directories:
        for name in set(os.listdir(directory)) - {_FRESH}:
            shutil.rmtree(f"{directory}/{name}", ignore_errors=True)
            with contextlib.suppress(OSError):
                os.unlink(f"{directory}/{name}")
        for name in os.listdir(f"{directory}/{_FRESH}"):
            os.rename(f"{directory}/{_FRESH}/{name}", f"{directory}/{name}")
        os.rmdir(f"{directory}/{_FRESH}")


def _unpack(launcher: Launcher, archive: CheckpointArchive, key: str, log: str) -> None:
    read_end, write_end = os.pipe()

    def prepare() -> None:
        os.dup2(read_end, 0)
        launcher.account.become()

    command = ["tar", "--extract", "--same-permissions", "--ignore-zeros", "--file=-"]
    tar = tools.start([*command, "-C", launcher.node_values[key]], prepare, log)
    os.close(read_end)
    with contextlib.suppress(BrokenPipeError), open(write_end, "wb") as stream:
        archive.extract(f"{key}.tar", stream)
    tools.finish(tar, log, f"cannot fill {launcher.node_values[key]}")


def _mount_at_old_paths(launcher: Launcher, names: dict[str, str]) -> None:
    """In a new mount namespace, bind the attempt's directories to the paths that the job knows."""
    scratch.make(names["tmpdir"], names["jobdir"], launcher.account, shared=True)
    namespaces.call_libc("unshare", namespaces.CLONE_NEWNS)
    namespaces.stop_propagating()
    for key in DIRECTORIES:
        # Mount by descriptor, because the user could replace either path with a link.
        flags = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
        new = os.open(launcher.node_values[key], flags)
        old = os.open(names[key], flags)
        namespaces.bind(new, old, namespaces.MS_REC)


def _reopen(file: OpenFile, streams: Collection[str]) -> int:
    """Open one of the job's files again, and check that it has not changed.

    The job's output files, `streams`, are created if they are missing.
    """
    flags = file.flags & ~(os.O_CREAT | os.O_TRUNC | os.O_EXCL) | os.O_NOCTTY
    open_flags = flags | os.O_NONBLOCK
    if file.path in streams and stat.S_ISREG(file.mode):
        open_flags |= os.O_CREAT
    try:
        descriptor = os.open(file.path, open_flags, 0o666)
    except OSError as error:
        raise RefusedError(f"cannot open {file.path} again: {error.strerror}") from None
    status = os.fstat(descriptor)
    # A link may lead to /proc/self, which is this process and not the job.
    is_redirected = re.match(r"/proc/[0-9]", os.readlink(f"/proc/self/fd/{descriptor}"))
    is_changed = stat.S_IFMT(status.st_mode) != stat.S_IFMT(file.mode) or bool(is_redirected)
    if file.size is not None and not is_changed:
        is_changed = status.st_size < file.size
        if file.is_mapped and flags & os.O_ACCMODE == os.O_RDONLY:
            start = os.pread(descriptor, _BUILD_ID_WITHIN_BYTES if file.build_id else 0, 0)
            is_changed = status.st_size != file.size or file.build_id not in start
    if is_changed:
        raise RefusedError(f"{file.path} has changed since")
    if not flags & os.O_PATH:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
        if stat.S_ISREG(file.mode) or stat.S_ISDIR(file.mode):
            os.lseek(descriptor, file.position, os.SEEK_SET)
    return descriptor


def _run_criu(launcher: Launcher, images: Images, work_dir: str, opened: dict[int, int]) -> Message:
    """Run CRIU in a new pid namespace. Returns the pids of the script and the namespace's init."""

    def prepare() -> None:
        launcher.job_cgroup.enter()
        for descriptor in opened.values():
            os.set_inheritable(descriptor, True)

    # As a sibling of CRIU's, the script is a child of this process and not of the init.
    arguments = ["restore", "--restore-detached", "--restore-sibling"]
    arguments += [f"--inherit-fd=fd[{fd}]:{inherited_name(file)}" for file, fd in opened.items()]
    ready_read, ready_write = os.pipe()
    parent_exit_read, _ = os.pipe()  # The write end closes when this process exits.
    # Opened now, because the init will mount the job's own /proc.
    with open("/proc/thread-self/children") as children:
        with tools.pid_namespace_for_children(None):
            if (init := os.fork()) == 0:
                _run_init(ready_write, parent_exit_read, images)
            os.close(ready_write)
            if not os.read(ready_read, 1):
                raise tools.NodeUnableError("cannot make a pid namespace")
            criu = tools.start_criu(work_dir, arguments, prepare)
        tools.finish(criu, f"{work_dir}/criu.log", "CRIU cannot restore it")
        (script,) = set(map(int, children.read().split())) - {init}
    return {"script": script, "init": init}


def _run_init(ready_write: int, parent_exit_read: int, images: Images) -> NoReturn:
    """Be the namespace's init, which reaps orphans until none is left.

    It is not part of the job.
    """
    try:
        os.setsid()
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        namespaces.mount("proc", "/proc", "proc", namespaces.MS_NOSUID_NODEV_NOEXEC)
        # Keep CRIU's own processes from taking the job's pids. The write fails if the value is
        # above this kernel's limit.
        with contextlib.suppress(OSError), open("/proc/sys/kernel/ns_last_pid", "w") as file:
            file.write(str(max(images.pids())))
        os.dup2(parent_exit_read, 0)
        os.write(ready_write, b".")
        descriptors.close_from(1)
        os.read(0, 1)
        while True:
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            os.kill(-1, 0)  # This raises once no other process is left.
            signal.sigtimedwait([signal.SIGCHLD], _INIT_POLL_SECONDS)
    finally:
        os._exit(0)
