"""Bringing a job back. This is a child of the shepherd's, which inherits the job when it exits.

The job gets a pid namespace, where its pids are free, and a mount namespace, where the new
attempt's directories also have the names that the job knows. CRIU opens none of the job's files:
they are opened here with the user's rights, and handed over.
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
from ...util import descriptors
from . import tools
from .archive import CheckpointArchive
from .dumping import DIRECTORIES
from .images import Images, OpenFile, inherited_name
from .tools import RefusedError

_FRESH = ".fairway-fresh"  # Holds what the new attempt has put in a directory.
_BUILD_ID_WITHIN_BYTES = 1 << 20
_INIT_POLL_SECONDS = 0.5


def restore(launcher: Launcher, parcel: CheckpointArchive, work: str) -> None:
    """Prints the checkpoint's facts, then the pids of the `script` and of its `init`."""
    facts, account = parcel.unseal(), launcher.account
    os.write(1, encode({name: facts[name] for name in ("names", "streams", "keeps_output")}))
    images = _fetch_images(parcel, work)
    images.vet(account)
    files = images.open_files()
    images.forget_paths()
    harvested = launcher.order["harvested"]
    nice = HARVESTED_NICE if harvested else os.nice(0) if facts["harvested"] else None
    images.renew(account.groups, nice)
    with _saved_directories(launcher, parcel, f"{work}/tar.log"):
        _show_under_old_names(launcher, facts["names"])
        descriptors.allow()
        with account.borrowed():
            os.umask(launcher.order["umask"])
            opened = {file.id: _reopen(file, facts["streams"].values()) for file in files}
        pids = _revive(launcher, images, work, opened)
    if images.has_stopped_process():  # It was suspended.
        launcher.job_cgroup.resume()
    os.write(1, encode(pids))


def _fetch_images(parcel: CheckpointArchive, work: str) -> Images:
    """Root works only on this copy, which the user cannot change once it has been checked."""
    sizes = {name: size for name, (size, _) in parcel.contents.items() if name.endswith(".img")}
    tools.need_room(work, sum(sizes.values()))
    os.mkdir(directory := f"{work}/images")
    for name in sizes:
        with open(f"{directory}/{name}", "wb") as file:
            parcel.copy(name, file)
    return Images(directory)


@contextlib.contextmanager
def _saved_directories(launcher: Launcher, parcel: CheckpointArchive, log: str) -> Iterator[None]:
    """Fill the attempt's directories from the checkpoint, and undo that if the restore fails."""
    account, directories = launcher.account, [launcher.places[place] for place in DIRECTORIES]
    with account.borrowed():
        for directory in directories:
            names = os.listdir(directory)
            os.mkdir(f"{directory}/{_FRESH}")
            for name in names:
                os.rename(f"{directory}/{name}", f"{directory}/{_FRESH}/{name}")
    try:
        for place in DIRECTORIES:
            _unpack(launcher, parcel, place, log)
        with account.borrowed():  # These describe the nodes that it has now.
            for name, content in launcher.order["files"].items():
                place, _, leaf = name.partition("/")
                with open(f"{launcher.places[place]}/{leaf}", "wb") as file:
                    file.write(content.encode("utf-8", "surrogateescape"))
        yield
    except BaseException:
        launcher.job_cgroup.kill()
        account.run(lambda: [*map(_put_back, directories)], scratch.CLEAN_UP_SECONDS)
        raise
    for directory in directories:
        scratch.empty(f"{directory}/{_FRESH}", account)


def _put_back(directory: str) -> None:
    for name in set(os.listdir(directory)) - {_FRESH}:
        shutil.rmtree(f"{directory}/{name}", ignore_errors=True)
        with contextlib.suppress(OSError):
            os.unlink(f"{directory}/{name}")
    for name in os.listdir(f"{directory}/{_FRESH}"):
        os.rename(f"{directory}/{_FRESH}/{name}", f"{directory}/{name}")
    os.rmdir(f"{directory}/{_FRESH}")


def _unpack(launcher: Launcher, parcel: CheckpointArchive, place: str, log: str) -> None:
    reading, writing = os.pipe()

    def prepare() -> None:
        os.dup2(reading, 0)
        launcher.account.become()

    command = ["tar", "--extract", "--same-permissions", "--ignore-zeros", "--file=-"]
    tar = tools.start([*command, "-C", launcher.places[place]], prepare, log)
    os.close(reading)
    with contextlib.suppress(BrokenPipeError), open(writing, "wb") as stream:
        parcel.copy(f"{place}.tar", stream)
    tools.finish(tar, log, f"cannot fill {launcher.places[place]}")


def _show_under_old_names(launcher: Launcher, names: dict[str, str]) -> None:
    scratch.make(names["tmpdir"], names["jobdir"], launcher.account, shared=True)
    tools.call("unshare", tools.NEW_MOUNTS)
    tools.mount("", "/", "", tools.RECURSIVE | tools.SLAVE)
    for place in DIRECTORIES:
        # By descriptor, for the user may put a link in the place of either.
        flags = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
        new, old = (os.open(path, flags) for path in (launcher.places[place], names[place]))
        tools.mount(
            f"/proc/self/fd/{new}", f"/proc/self/fd/{old}", "", tools.BIND | tools.RECURSIVE
        )


def _reopen(file: OpenFile, streams: Collection[str]) -> int:
    flags = file.flags & ~(os.O_CREAT | os.O_TRUNC | os.O_EXCL) | os.O_NOCTTY
    is_stream = file.path in streams and stat.S_ISREG(file.mode)
    try:
        descriptor = os.open(file.path, flags | os.O_NONBLOCK | os.O_CREAT * is_stream, 0o666)
    except OSError as error:
        raise RefusedError(f"cannot open {file.path} again: {error.strerror}") from None
    found = os.fstat(descriptor)
    # A link may lead to /proc/self, which is this process and not the job.
    is_redirected = re.match(r"/proc/[0-9]", os.readlink(f"/proc/self/fd/{descriptor}"))
    is_changed = stat.S_IFMT(found.st_mode) != stat.S_IFMT(file.mode) or bool(is_redirected)
    if file.size is not None and not is_changed:
        is_changed = found.st_size < file.size
        if file.is_mapped and flags & os.O_ACCMODE == os.O_RDONLY:
            start = os.pread(descriptor, _BUILD_ID_WITHIN_BYTES * bool(file.build_id), 0)
            is_changed = found.st_size != file.size or file.build_id not in start
    if is_changed:
        raise RefusedError(f"{file.path} has changed since")
    if not flags & os.O_PATH:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
        if stat.S_ISREG(file.mode) or stat.S_ISDIR(file.mode):
            os.lseek(descriptor, file.position, os.SEEK_SET)
    return descriptor


def _revive(launcher: Launcher, images: Images, work: str, opened: dict[int, int]) -> Message:
    def prepare() -> None:
        launcher.job_cgroup.enter()
        for descriptor in opened.values():
            os.set_inheritable(descriptor, True)

    # As a sibling of CRIU's, the script is a child of this process and not of the init.
    arguments = ["restore", "--restore-detached", "--restore-sibling"]
    arguments += [f"--inherit-fd=fd[{fd}]:{inherited_name(file)}" for file, fd in opened.items()]
    (is_ready, says_ready), (hears_of_end, _) = os.pipe(), os.pipe()
    with open("/proc/thread-self/children") as children:  # Before /proc is that of the job.
        with tools.children_in(None):
            if (init := os.fork()) == 0:
                _be_init(says_ready, hears_of_end, images)
            os.close(says_ready)
            if not os.read(is_ready, 1):
                raise tools.ObstacleError("cannot make a pid namespace")
            criu = tools.start_criu(work, arguments, prepare)
        tools.finish(criu, f"{work}/criu.log", "CRIU cannot restore it")
        (script,) = set(map(int, children.read().split())) - {init}
    return {"script": script, "init": init}


def _be_init(says_ready: int, hears_of_end: int, images: Images) -> NoReturn:
    """Reap the namespace's orphans until it is empty. This process is no part of the job."""
    try:
        os.setsid()
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        tools.mount("proc", "/proc", "proc", tools.NOSUID_NODEV_NOEXEC)
        # CRIU's own processes must not take the job's pids. A kernel refuses one past its limit.
        with contextlib.suppress(OSError), open("/proc/sys/kernel/ns_last_pid", "w") as file:
            file.write(str(max(images.pids())))
        os.dup2(hears_of_end, 0)
        os.write(says_ready, b".")
        os.closerange(1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        os.read(0, 1)
        while True:
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            os.kill(-1, 0)  # Raises once nobody else is left.
            signal.sigtimedwait([signal.SIGCHLD], _INIT_POLL_SECONDS)
    finally:
        os._exit(0)
