"""The environment variables of a job's processes.

The controller sets most of them (scheduling/dialects/job_environment.py). This module adds those
whose values only the node knows, and captures those of the user's login shell.
"""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ..protocol import LaunchRequest
from ..util.accounts import Account
from . import hooks, rlimits

DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"
PROFILE_SECONDS = 60
# A remote rank takes these variables from its own node, and not from the srun that started it.
_NODE_VARIABLES = ("TMPDIR", "FAIRWAY_JOB_DIR", "FAIRWAY_JOB_BIN", "CUDA_VISIBLE_DEVICES")
_DESCRIBES_JOB = re.compile(
    r"FAIRWAY_JOB_|SLURMD?_|PBS_|SGE_|OMPI_MCA_|PRTE_MCA_|HYDRA_|I_MPI_HYDRA_"
    r"|(TMPDIR|JOB_ID|JOB_NAME|NSLOTS|NHOSTS|NCPUS|OMP_NUM_THREADS|CUDA_DEVICE_ORDER)$"
)


class LoginProfile(NamedTuple):
    """The variables and resource limits that a login shell has after its start-up files."""

    variables: dict[str, str]
    limits: rlimits.Limits


def build_environment(
    request: LaunchRequest, account: Account, node_values: dict[str, str], base: dict[str, str]
) -> dict[str, str]:
    """Return the job's variables, laid over those in `base`. See `Launcher` for `node_values`."""
    environment = {"HOME": account.home, "SHELL": account.shell, "PATH": DEFAULT_PATH, **base}
    environment.update(request["environment"])
    environment.update(
        USER=account.name,
        LOGNAME=account.name,
        PWD=node_values["workdir"],
        TMPDIR=request.get("named_tmpdir") or node_values["tmpdir"],
        FAIRWAY_JOB_DIR=node_values["jobdir"],
        FAIRWAY_JOB_BIN=node_values["bin"],
        FAIRWAY_JOB_SOCKET=node_values.get("socket", ""),  # See ../job/sessions.py.
        FAIRWAY_JOB_ATTEMPT=str(request["attempt"]),
        FAIRWAY_JOB_TMPDIR=node_values["tmpdir"],  # Shows whether the job has changed TMPDIR.
    )
    per_node_names = [*_NODE_VARIABLES, *request["own_variables"]]
    if request["node_gpus"]:
        environment["CUDA_VISIBLE_DEVICES"] = node_values["cuda_devices"]
        # In any other order, those numbers would mean other cards.
        environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        per_node_names.append("CUDA_DEVICE_ORDER")
        environment["FAIRWAY_JOB_GPU_NUMBERS"] = node_values["gpu_numbers"]  # For srun.
    environment["FAIRWAY_JOB_OWN"] = " ".join(per_node_names)
    for name, (key, suffix) in request["node_environment"].items():
        environment[name] = node_values[key] + suffix
    if node_values["bin"] not in environment["PATH"].split(":"):
        environment["PATH"] = f"{node_values['bin']}:{environment['PATH']}"
    return environment


def session_variables(
    request: LaunchRequest, account: Account, node_values: dict[str, str]
) -> dict[str, str]:
    """Return the variables that describe the job, for a login session that has the user's own."""
    environment = build_environment(request, account, {"pid": "", **node_values}, base={})
    environment["TMPDIR"] = node_values["tmpdir"]
    return {
        name: value
        for name, value in environment.items()
        if value and (_DESCRIBES_JOB.match(name) or name in request["node_environment"])
    } | {name: environment[name] for name in ("CUDA_VISIBLE_DEVICES",) if request["node_gpus"]}


def capture_login_profile(
    shell: str, interpreter: list[str], environment: dict[str, str], jobdir: str
) -> LoginProfile:
    """Run the user's login shell, and return the variables and limits that it ends up with.

    Only bash exports functions, such as `module`. So if the job's interpreter is bash and the login
    shell is not, bash is run as well, for its functions.
    """
    profile = _run_login_shell(shell, environment, jobdir)
    is_bash_job = "bash" in map(os.path.basename, interpreter[:2])
    if is_bash_job and os.path.basename(shell) != "bash" and os.path.exists("/bin/bash"):
        for name, value in _run_login_shell("/bin/bash", environment, jobdir).variables.items():
            if name.startswith("BASH_FUNC_"):
                profile.variables[name] = value
    return profile


def _run_login_shell(shell: str, environment: dict[str, str], jobdir: str) -> LoginProfile:
    """On failure, this writes a warning to the job's stderr and returns an empty profile."""
    path = f"{jobdir}/environment"
    dump = '/bin/cat /proc/self/environ /proc/self/limits > "$FAIRWAY_JOB_DIR/environment"'

    def log_in() -> None:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.execve(shell, [f"-{os.path.basename(shell)}", "-c", dump], environment)

    process = hooks.Subprocess(log_in)
    status = process.wait(PROFILE_SECONDS)
    try:
        with open(path, "rb") as file:
            *items, limits = os.fsdecode(file.read()).split("\0")
        os.unlink(path)
    except OSError:
        reason = hooks.describe_failure("login shell", process, status, PROFILE_SECONDS)
        reason = reason or "your profile ends the login shell"
        os.write(2, os.fsencode(f"Warning: the job has no login environment: {reason}\n"))
        return LoginProfile({}, {})
    pairs = (item.partition("=") for item in items)
    variables = {name: value for name, _, value in pairs if name not in ("", "_", "SHLVL")}
    return LoginProfile(variables, rlimits.parse(limits))
