"""The jobs that users ask for, and how each dialect spells them."""

import math
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

from scheduling.loop.payloads import MAX_SMALL_BYTES

NODE_CORES = 32
GPU_TYPES = ("large", "small", "large", "large")  # On each node.
NODE_GPUS = len(GPU_TYPES)
LICENCES = 4
SINGLETON_NAME = "chain"


class Script(NamedTuple):
    """What a job's script does when a node runs it."""

    seconds: float
    fails_every: int = 0  # Tasks whose index is a multiple of this exit with 1.
    ignores_stop: bool = False
    is_large: bool = False  # Nodes must fetch it.
    generations: int = 0  # It submits a job, which submits another, so many times.

    def result(self, index):
        return {"exit_code": int(bool(self.fails_every) and index % self.fails_every == 0)}


class Dependency(NamedTuple):
    kind: str  # As Slurm names it.
    target_ids: tuple = ()  # It must hold for all of them.

    def __str__(self):
        return ":".join(map(str, (self.kind, *self.target_ids)))


@dataclass(frozen=True)
class JobRequest:
    owner: str
    dialect: str
    project: str
    queue: str
    script: Script
    name: str = "job"
    cores: int = 1  # On each node.
    nodes: int = 1
    gpus: int = 0
    gpu_type: str = ""
    licences: int = 0
    minutes: int = 0  # The walltime, if it has one.
    tasks: int = 0  # If it is an array.
    tasks_at_once: int = 0
    is_rerunnable: bool = True
    hold: bool = False
    immediate: bool = False
    not_before: float = 0
    dependency: Dependency | None = None
    reservation_id: int = 0
    later_components: tuple = ()  # Of a heterogeneous job, as requests.

    @property
    def indices(self):
        return range(1, self.tasks + 1) if self.tasks else range(1)

    @property
    def command(self):
        return "sbatch" if self.dialect == "slurm" else "qsub"

    @property
    def text(self):
        """The job script, with the whole request in its directives."""
        prefix, options = _DIALECTS[self.dialect]
        directives = "".join(f"{prefix} {option}\n" for option in options(self) if option)
        for component in self.later_components:
            directives += f"{prefix} hetjob\n"
            directives += "".join(f"{prefix} {option}\n" for option in options(component) if option)
        data = " " * MAX_SMALL_BYTES if self.script.is_large else ""
        return f"#!/bin/sh\n{directives}./work{data}\n"


def _start_time(request, form):
    return datetime.fromtimestamp(request.not_before, UTC).strftime(form)


def _slurm_options(request):
    yield f"-J {request.name} -A {request.project} -p {request.queue}"
    yield f"-N {request.nodes} --ntasks-per-node=1 -c {request.cores}"
    yield "--requeue" if request.is_rerunnable else "--no-requeue"
    yield request.gpus and f"--gres=gpu:{request.gpu_type}:{request.gpus}".replace("::", ":")
    yield request.licences and f"--licenses=licence:{request.licences}"
    yield request.minutes and f"-t {request.minutes}"
    throttle = f"%{request.tasks_at_once}" if request.tasks_at_once else ""
    yield request.tasks and f"--array=1-{request.tasks}{throttle}"
    yield request.hold and "--hold"
    yield request.immediate and "--immediate"
    yield request.not_before and f"--begin={_start_time(request, '%FT%T')}"
    yield request.reservation_id and f"--reservation={request.reservation_id}"
    yield request.dependency and f"-d {request.dependency}"


def _pbs_options(request):
    queue = f"R{request.reservation_id}" if request.reservation_id else request.queue
    yield f"-N {request.name} -P {request.project} -q {queue}"
    yield f"-l select={request.nodes}:ncpus={request.cores}:ngpus={request.gpus} -l place=scatter"
    yield "-r y" if request.is_rerunnable else "-r n"
    yield request.gpu_type and f"-l gpu_type={request.gpu_type}"
    yield request.licences and f"-l licence={request.licences}"
    yield request.minutes and f"-l walltime={request.minutes * 60}"
    throttle = f"%{request.tasks_at_once}" if request.tasks_at_once else ""
    yield request.tasks and f"-J 1-{request.tasks}{throttle}"
    yield request.hold and "-h"
    yield request.not_before and f"-a {_start_time(request, '%Y%m%d%H%M.%S')}"
    yield request.dependency and f"-W depend={request.dependency}"


def _sge_options(request):
    yield f"-N {request.name} -P {request.project} -q {request.queue}"
    yield f"-pe {'smp' if request.nodes == 1 else 'mpi'} {request.cores * request.nodes}"
    yield "-r y" if request.is_rerunnable else "-r n"
    yield request.minutes and f"-l h_rt={request.minutes * 60}"
    yield request.tasks and f"-t 1-{request.tasks}"
    yield request.tasks_at_once and f"-tc {request.tasks_at_once}"
    yield request.hold and "-h"
    yield request.not_before and f"-a {_start_time(request, '%Y%m%d%H%M.%S')}"
    yield request.reservation_id and f"-ar {request.reservation_id}"
    yield request.dependency and f"-hold_jid {','.join(map(str, request.dependency.target_ids))}"


_DIALECTS = {
    "slurm": ("#SBATCH", _slurm_options),
    "pbs": ("#PBS", _pbs_options),
    "sge": ("#$", _sge_options),
}
DEPENDENCY_KINDS = {
    "slurm": ("after", "afterany", "afterok", "afternotok", "aftercorr"),
    "pbs": ("after", "afterany", "afterok", "afternotok"),
    "sge": ("afterany",),
}
_OTHER_QUEUES = ("urgent", "suspends", "requeues", "cancels")


def random_targets(world):
    jobs = [world.pick_job() for _ in range(world.random.choice((1, 1, 2, 5)))]
    return tuple(sorted({job.id for job in jobs if job}))


def random_request(world, owner, variety):
    """Make up a request. `variety`, from 0 to 1, scales the chance of each special feature."""
    random = world.random

    def sometimes(feature, chance):
        return random.random() < chance * variety * world.emphasis(feature)

    dialect = random.choice(list(_DIALECTS))
    is_instant = random.random() < world.profile.instant_jobs
    is_long = sometimes("long", 0.25)
    script = Script(
        seconds=0 if is_instant else random.choice((0.5, 3, 10, 20, 45)) * (30 if is_long else 1),
        fails_every=random.choice((1, 3)) if sometimes("fails", 0.2) else 0,
        ignores_stop=sometimes("ignores stop", 0.3),
        is_large=sometimes("large", 0.1),
        generations=random.randint(1, 3) if sometimes("submits", 0.05) else 0,
    )
    fields = {
        "cores": random.choice((2, 4, 8, 16, NODE_CORES)) if sometimes("cores", 0.8) else 1,
        "nodes": random.choice((2, 3)) if sometimes("nodes", 0.15) else 1,
        "minutes": 0 if sometimes("no walltime", 0.1) else random.choice((1, 5, 10, 30)),
        "is_rerunnable": random.random() < 0.7,
        "hold": sometimes("hold", 0.08),
        "immediate": dialect == "slurm" and sometimes("immediate", 0.1),
    }
    if dialect != "sge":
        fields["gpus"] = random.randint(1, NODE_GPUS) if sometimes("GPUs", 0.15) else 0
        if fields["gpus"]:
            enough = [name for name in GPU_TYPES[:2] if GPU_TYPES.count(name) >= fields["gpus"]]
            fields["gpu_type"] = random.choice(["", *enough])
        fields["licences"] = random.randint(1, 2) if sometimes("licences", 0.1) else 0
    if sometimes("array", 0.25):
        fields["tasks"] = random.choice((2, 3, 5, 8, 12, 30))
        fields["tasks_at_once"] = random.choice((0, 0, 1, 3))
        fields["is_rerunnable"] |= dialect == "pbs"
    if sometimes("deferred", 0.1):
        fields["not_before"] = int(time.time()) + random.choice((5, 60, 600))
    if world.reservation_ids and sometimes("reservation", 0.15):
        fields["reservation_id"] = random.choice(world.reservation_ids[-3:])
    if dialect == "slurm" and sometimes("singleton", 0.2):
        fields |= {"name": SINGLETON_NAME, "dependency": Dependency("singleton")}
    elif sometimes("dependency", 0.25) and (target_ids := random_targets(world)):
        fields["dependency"] = Dependency(random.choice(DEPENDENCY_KINDS[dialect]), target_ids)
    project = random.choice(world.projects_of(owner))
    queue = random.choice(_OTHER_QUEUES) if sometimes("other queue", 0.4) else "batch"
    request = JobRequest(owner, dialect, project, queue, script, **fields)
    if dialect == "slurm" and not request.tasks and sometimes("heterogeneous", 0.4):
        later = (_random_component(world, request) for _ in range(random.choice((1, 1, 2))))
        return replace(request, later_components=tuple(later))
    return request


def _random_component(world, leader):
    """A later component has a size of its own, and at times another queue or project."""
    random = world.random
    return replace(
        leader,
        script=Script(seconds=math.inf, ignores_stop=leader.script.ignores_stop),
        queue=random.choice((leader.queue, leader.queue, "batch", *_OTHER_QUEUES)),
        project=random.choice(world.projects_of(leader.owner)),
        cores=random.choice((1, 1, 4, 16, NODE_CORES)),
        nodes=random.choice((1, 1, 1, 2)),
        gpus=random.choice((0, 0, 0, 2)),
        gpu_type="",
        licences=random.choice((0, 0, 0, 1)),
        dependency=None,
    )
