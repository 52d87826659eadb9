"""The job's first process, from the fork to the exec."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
from collections.abc import Iterator
from typing import NoReturn

from . import scratch
from .accounts import Account
from .confinement import Enclosure
from .protocol import Order, Output, encode

DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
SCRIPT_NAME = "script"


class LaunchError(Exception):
    pass


@contextlib.contextmanager
def doing(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise LaunchError(f"cannot {what}: {getattr(error, 'strerror', None) or error}") from None


def become_job(
    order: Order, account: Account, enclosure: Enclosure, tmpdir: str, report: int
) -> NoReturn:
    """Run the script. `report` gets the output paths, then any error, and closes at the exec."""
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        os.setsid()
        with doing("enter the job's cgroup"):
            enclosure.enter()
        account.become()
        jobdir = scratch.job_directory(tmpdir)
        places = {"home": account.home, "tmpdir": tmpdir, "jobdir": jobdir}
        places.update(uid=str(account.uid), gid=str(account.gid), pid=str(os.getpid()))
        with doing(f"write the script to {jobdir}"):
            _write_files(order, places)
        os.umask(order["umask"])
        places["workdir"] = os.path.join(account.home, account.expand(order["workdir"]))
        with doing(f"enter the working directory {places['workdir']}"):
            os.chdir(places["workdir"])
        _open_streams(order, account, places)
        os.write(report, encode({"stdout": places["stdout"], "stderr": places["stderr"]}))
        environment = _environment(order, account, places)
        interpreter = order["interpreter"] or [_login_shell(account)]
        command = [*interpreter, f"{jobdir}/{SCRIPT_NAME}", *order["arguments"]]
        with doing("set the job's limits"):
            _set_limits(order)
        with doing(f"run {command[0]}"):
            _execute(command, environment)
    except BaseException as error:
        os.write(report, encode({"error": str(error) or repr(error)}))
    finally:
        os._exit(127)


def _execute(command: list[str], environment: dict[str, str]) -> None:
    # os.execvpe imports a module, which this user may have no right to read.
    program = command[0]
    if "/" not in program:
        found = (f"{directory}/{program}" for directory in environment["PATH"].split(":"))
        program = next((path for path in found if os.access(path, os.X_OK)), program)
    os.execve(program, command, environment)


def _login_shell(account: Account) -> str:
    """Sites often deny logins on nodes by the shell; that is no reason to deny jobs."""
    return "/bin/sh" if account.shell.endswith(("/nologin", "/false")) else account.shell


def _write_files(order: Order, places: dict[str, str]) -> None:
    for name, content in {**order["files"], f"jobdir/{SCRIPT_NAME}": order["script"]}.items():
        place, _, leaf = name.partition("/")
        descriptor = os.open(f"{places[place]}/{leaf}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o700)
        with open(descriptor, "wb") as file:
            file.write(content.encode("utf-8", "surrogateescape"))


def _open_streams(order: Order, account: Account, places: dict[str, str]) -> None:
    def resolve(output: Output) -> str:
        path = os.path.join(places["workdir"], account.expand(output["path"]))
        if path.endswith("/") or os.path.isdir(path):
            return os.path.join(path, output["name_in_directory"])
        return path

    def attach(path: str, descriptor: int) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if order["append"] else os.O_TRUNC)
        with doing(f"write to {path}"):
            try:
                opened = os.open(path, flags, 0o666)
            except FileNotFoundError:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                opened = os.open(path, flags, 0o666)
        os.dup2(opened, descriptor)

    places["stdout"] = resolve(order["stdout"])
    places["stderr"] = resolve(order["stderr"] or order["stdout"])
    attach(places["stdout"], 1)
    if places["stderr"] == places["stdout"]:
        os.dup2(1, 2)
    else:
        attach(places["stderr"], 2)
    places["stdin"] = os.path.join(places["workdir"], account.expand(order["stdin"]))
    with doing(f"read {places['stdin']}"):
        os.dup2(os.open(places["stdin"], os.O_RDONLY), 0)


def _environment(order: Order, account: Account, places: dict[str, str]) -> dict[str, str]:
    environment = {"HOME": account.home, "SHELL": account.shell, "PATH": DEFAULT_PATH}
    environment.update(order["environment"])
    environment.update(USER=account.name, LOGNAME=account.name, PWD=places["workdir"])
    environment.update(TMPDIR=places["tmpdir"], FAIRWAY_JOB_DIR=places["jobdir"])
    for name, (place, suffix) in order["node_environment"].items():
        environment[name] = places[place] + suffix
    on_path = order["extra_path"] in environment["PATH"].split(":")
    if not on_path and os.path.isdir(order["extra_path"]):
        environment["PATH"] = f"{order['extra_path']}:{environment['PATH']}"
    return environment


def _set_limits(order: Order) -> None:
    def lower(first: int | None, second: int) -> int:
        if first is None:
            return second
        return first if second == resource.RLIM_INFINITY else min(first, second)

    for name, (soft, hard) in order["rlimits"].items():
        limit = getattr(resource, f"RLIMIT_{name}")
        ceiling = lower(hard, resource.getrlimit(limit)[1])
        resource.setrlimit(limit, (lower(soft, ceiling), ceiling))
