"""What one run of a job finds on its node: variables, files, limits and output paths."""

from typing import NamedTuple

from nodes.agent.launch.rlimits import LARGEST, Limits
from scheduling.core.jobspec import JobSpec
from scheduling.core.units import clock, size_text
from scheduling.dialects import DIALECTS, mpi
from scheduling.dialects.base import JobEnvironment, RunContext

# Variables that differ between a job's nodes, beside those that name a place on one.
OF_EACH_NODE = (
    *("HOSTNAME", "ARC", "SGE_ARCH", "PBS_NODENUM", "SLURMD_NODENAME"),
    *("SLURM_CPUS_ON_NODE", "SLURM_GPUS_ON_NODE", "SLURM_MEM_PER_NODE", "SLURM_NODEID"),
    *("SLURM_JOB_GPUS", "SLURM_STEP_GPUS"),
)
OF_SUBMIT_DIR = ("PBS_O_WORKDIR", "SGE_O_WORKDIR", "SLURM_SUBMIT_DIR")


class Target(NamedTuple):
    """A path; if it turns out to be a directory, the file is `name_in_directory` there."""

    path: str
    name_in_directory: str


def fill(template: str, spec: JobSpec, run: RunContext) -> str:
    return template.format(
        job=run.job,
        number=run.number,
        index=DIALECTS[spec.dialect].no_index if run.index is None else run.index,
        name=spec.name,
        user=run.user,
        node=run.shares[0].node if run.shares else "%N",
        server=run.server,
        pbs_id=run.pbs_id,
    )


def outputs(spec: JobSpec, run: RunContext) -> tuple[Target, Target | None]:
    """Where stdout and stderr go. None joins stderr to stdout."""

    def target(stream: str) -> Target:
        path, name = DIALECTS[spec.dialect].default_output(spec, stream)
        return Target(fill(getattr(spec, stream) or path, spec, run), fill(name, spec, run))

    out, error = target("stdout"), target("stderr")
    if spec.join or not error.path:
        return error if spec.join == "error" and error.path else out, None
    return out, error


def setting(spec: JobSpec, run: RunContext) -> JobEnvironment:
    memory = size_text(run.shares[0].mem_bytes)
    found = JobEnvironment(
        variables={"FAIRWAY_JOB_ID": str(run.job), "FAIRWAY_JOB_NODE": run.here.node}
    )
    mpi.add_environment(spec, run, found)
    found.notes["memory"] = (
        f"Cgroup mem limit exceeded: job {run.job} was killed for using more than its {memory}"
    )
    if spec.walltime_seconds:
        found.notes["walltime"] = (
            f"Job {run.job} was killed at the end of its walltime, {clock(spec.walltime_seconds)}"
        )
    for name in filter(None, (spec.second_dialect, spec.dialect)):
        DIALECTS[name].add_environment(spec, run, found)
    return found


def process_limits(spec: JobSpec, run: RunContext) -> Limits:
    slots = sum(run.here.chunks) if spec.limits_per_slot else 1
    limits = dict(spec.process_limits)
    if "AS" in limits:
        limits.setdefault("DATA", limits["AS"])

    def scaled(value: int | None) -> int | None:
        return None if value is None else min(value * slots, LARGEST)

    return {name: (scaled(soft), scaled(hard)) for name, (soft, hard) in limits.items()}
