"""The environment of a step's tasks, with the variables that srun(1) lists as its output."""

from __future__ import annotations

import _socket
import contextlib
import os

from .. import task_environment
from .layout import counts_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..session import Note

# What an enclosing step has set for its own tasks.
_OF_OUTER_STEP = (
    *("PMI_", "PMIX_", "SLURM_CPU_BIND", "SLURM_STEP_", "SLURM_OVERCOMMIT"),
    "FAIRWAY_JOB_STEP_HOLDS",
)
_USERS_OWN = ("PMIX_MCA_", "PMIX_INSTALL_PREFIX", "PMI_DEBUG", "PMI_MAX_", "PMI_MMAP_")
_ALWAYS_EXPORTED = ("SLURM_", "FAIRWAY_JOB_")
_SIZE_VARIABLES = ("NTASKS", "NPROCS", "TASKS_PER_NODE", "NNODES")


def of_step(plan: Note, nodes: list[str], counts: list[int]) -> dict[str, str]:
    """Return the variables that are the same for all tasks. `counts` has each node's tasks."""
    first_job = plan["jobs"][0]
    is_whole_job = nodes == [node["name"] for node in first_job["request"]["nodes"]]
    umask = os.umask(0)
    os.umask(umask)
    address, port = _own_address(plan["address"])
    values = {
        **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), sum(counts)),
        **dict.fromkeys(("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), counts_text(counts)),
        **dict.fromkeys(("NNODES", "STEP_NUM_NODES"), len(nodes)),
        **dict.fromkeys(("LAUNCH_NODE_IPADDR", "SRUN_COMM_HOST"), address),
        **dict.fromkeys(("SRUN_COMM_PORT", "STEP_LAUNCHER_PORT"), port),
        "DISTRIBUTION": "block",
        "STEP_NODELIST": first_job["node_list"] if is_whole_job else ",".join(nodes),
        "UMASK": f"{umask:04o}",
        "PRIO_PROCESS": os.nice(0),
    }
    if plan["step"]["preserves_environment"]:
        values = {name: value for name, value in values.items() if name not in _SIZE_VARIABLES}
    return {f"SLURM_{name}": str(value) for name, value in values.items()} | {"SRUN_DEBUG": "3"}


def _own_address(node_address: str) -> tuple[str, int]:
    """Return this host's address on the way to a node, and a port that no other srun here has.

    Connecting by UDP sends nothing. Nothing is served on the port, but programs use it as a key.
    """
    family = _socket.AF_INET6 if ":" in node_address else _socket.AF_INET
    with contextlib.suppress(OSError):
        probe = _socket.socket(family, _socket.SOCK_DGRAM)
        probe.connect((node_address.encode() or b"127.0.0.1", 9))
        address, port, *_ = probe.getsockname()
        probe.detach()
        return address, port
    return "127.0.0.1", 0


def of_node(request: Note, program: Note, node_environment: dict[str, str]) -> dict[str, str]:
    """Return the environment that the tasks of one program share on this node."""
    caller = {
        name: value
        for name, value in request["environment"].items()
        if not name.startswith(_OF_OUTER_STEP) or name.startswith(_USERS_OWN)
    }
    if (exported := program["exported_names"]) is not None:
        caller = {
            n: v for n, v in caller.items() if n in exported or n.startswith(_ALWAYS_EXPORTED)
        }
    environment = task_environment.environment(caller, node_environment)
    for name, value in request["variables"].items():  # The job's, which the caller may have unset.
        if value is None:  # It describes another component of the job.
            environment.pop(name, None)
        elif name.startswith("SLURM_") or name not in environment:
            environment[name] = value
    environment.update(request["step_variables"])
    values = {
        **dict.fromkeys(("STEP_ID", "STEPID"), request["number"]),
        "NODEID": request["place"],
        "GTIDS": ",".join(str(task["rank"]) for task in request["part"]["tasks"]),
        "TOPOLOGY_ADDR": request["node"],
        "TOPOLOGY_ADDR_PATTERN": "node",
    }
    if request["has_own_cores"]:
        values["CPUS_ON_NODE"] = len(request["part"]["cores"])
    environment.update((f"SLURM_{name}", str(value)) for name, value in values.items())
    environment["SLURMD_NODENAME"] = request["node"]
    environment.update(program["variables"])
    return environment
