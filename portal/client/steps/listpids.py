"""`scontrol listpids`, which finds the processes of jobs on this host by their variables."""

from __future__ import annotations

import contextlib
import os

from ..server_connection import print_error, write

_ROW = "{:<8} {:<8} {:<8} {:<7} {:<8}"


def _variables(pid: str) -> dict[str, str]:
    """Return a process's variables, if the caller may read them and it is not Fairway's own."""
    with contextlib.suppress(OSError):
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            if b"/fairway-keeper\0" in file.read():
                return {}
        with open(f"/proc/{pid}/environ", "rb") as file:
            items = (item.partition("=") for item in os.fsdecode(file.read()).split("\0"))
        return {name: value for name, _, value in items}
    return {}


def list_pids(job: str, step: str) -> int:
    """Print the processes of one job or step, or of all if those are empty."""
    rows = []
    for pid in sorted(filter(str.isdigit, os.listdir("/proc")), key=int):
        variables = _variables(pid)
        own_job = variables.get("SLURM_JOB_ID") or variables.get("FAIRWAY_JOB_ID")
        own_step = variables.get("SLURM_STEP_ID", "batch")
        if "FAIRWAY_JOB_DIR" in variables and job in ("", own_job) and step in ("", own_step):
            is_task = variables.get("SLURM_TASK_PID") == pid
            ids = [variables[f"SLURM_{name}"] if is_task else "-" for name in ("LOCALID", "PROCID")]
            rows.append(_ROW.format(pid, str(own_job), own_step, *ids))
    if not rows:
        what = f"Job{' step' if step else ''} {job}{step and '.'}{step} does not exist"
        print_error(f"{what if job else 'No job steps exist'} on this node.")
        return 1
    heading = _ROW.format("PID", "JOBID", "STEPID", "LOCALID", "GLOBALID")
    write(1, "".join(f"{row}\n" for row in (heading, *rows)).encode())
    return 0
