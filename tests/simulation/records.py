"""What users were told and what the nodes really ran, kept apart from the code under test.

The checks judge the database by these records. A fault that a node sees is raised here, at once.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.simulation.job_requests import GPU_TYPES, NODE_CORES, NODE_GPUS, JobRequest


class Violation(AssertionError):
    """Fairway has broken one of its promises."""


class Launch(NamedTuple):
    attempt_id: int
    node_id: int


@dataclass(eq=False)
class AcceptedJob:
    """A job whose id its owner was given. Sets of tasks hold their indices, where 0 is no array."""

    id: int
    request: JobRequest
    # What has been promised. A command withdraws a promise as soon as it may undo it.
    dependency: tuple | None
    not_before: float
    components: list = field(default_factory=list, repr=False)  # Of a plain job, just itself.
    cancelled: set = field(default_factory=set)
    held: set = field(default_factory=set)
    # What has been asked for, whether or not the command succeeded.
    may_be_cancelled: bool = False
    may_be_requeued: bool = False
    may_be_forced: bool = False  # To run again, though it is not rerunnable.
    # The commands that name it. Those that overlap promise nothing, since either may win.
    commands_begun: int = 0
    commands_running: int = 0
    # What the nodes have done with its script.
    started: set = field(default_factory=set)
    running: dict = field(default_factory=dict)  # The runs, by index.
    last_runs: list = field(default_factory=list, repr=False)  # Those of its latest attempt.
    # What the checks have seen in the database, and found to agree with the above.
    last_attempts: dict = field(default_factory=dict)  # By index.
    finished: dict = field(default_factory=dict)  # By index, the state of each finished task.
    outcomes: set = field(default_factory=set)  # Each index and state in which one has finished.

    @property
    def script(self):
        return self.request.script


class Records:
    def __init__(self):
        self.jobs = {}  # By id.
        self.launches = {}  # Each run that a node has ever been given, by its `Launch`.
        self.unchecked_launches = []
        self.parents = []  # The runs whose scripts are about to submit a job.
        self.owners_cancelling_all = []  # Those for whom such a command is under way.
        self._runs_by_token = defaultdict(list)
        self._stop_files = set()

    # Users

    def accept(self, job_id, request):
        components = []
        for pk, each in enumerate((request, *request.later_components), job_id):
            if pk in self.jobs:
                raise Violation(f"two submissions were given the id {pk}")
            job = self.jobs[pk] = AcceptedJob(
                pk, each, each.dependency, each.not_before, components
            )
            job.held = set(each.indices if each.hold else ())
            components.append(job)

    def job(self, job_id):
        if job_id not in self.jobs:
            raise Violation(f"job {job_id} exists, but nobody was told that it was accepted")
        return self.jobs[job_id]

    def targets_of(self, job):
        return [self.jobs[job_id].components[0] for job_id in job.dependency.target_ids]

    # Nodes

    def on_launched(self, run):
        launch = Launch(run.attempt_id, run.node.id)
        if launch in self.launches:
            raise Violation(f"attempt {run.attempt_id} was launched twice on node {run.node.id}")
        self.launches[launch] = run
        self.unchecked_launches.append(run)
        if all(each.attempt_id <= run.attempt_id for each in run.job.last_runs):
            same = [each for each in run.job.last_runs if each.attempt_id == run.attempt_id]
            run.job.last_runs = [*same, run]
        self._runs_by_token[run.request["stop_token"]].append(run)
        runs = run.node.runs.values()
        cores = sum(each.request["ncpus"] for each in runs if not each.lends_cores)
        gpus = sum(each.request["ngpus"] for each in runs)
        if cores > NODE_CORES or gpus > NODE_GPUS:
            raise Violation(f"node {run.node.id} was given {cores} cores and {gpus} GPUs to run")
        types = [name for each in runs for name in each.request["gpu_types"]]
        if len(types) != gpus or any(types.count(name) > GPU_TYPES.count(name) for name in types):
            raise Violation(f"node {run.node.id} was given GPUs of the types {types} to run")
        if (wanted := run.job.request.gpu_type) and set(run.request["gpu_types"]) != {wanted}:
            raise Violation(f"a job that asked for {wanted} was given {run.request['gpu_types']}")

    def on_started(self, run):
        if not run.is_first:
            return
        job, task = run.job, f"task {run.index} of job {run.job.id}"
        if other := job.running.get(run.index):
            raise Violation(f"{task} runs as attempts {other.attempt_id} and {run.attempt_id}")
        if run.index in job.started and not (job.request.is_rerunnable or job.may_be_forced):
            raise Violation(f"{task} is not rerunnable, and has run twice")
        if job.dependency and job.dependency.kind in ("afterok", "afternotok", "afterany"):
            for target in self.targets_of(job):
                if target.running and not target.may_be_requeued and run.index not in job.started:
                    raise Violation(f"{task} has started while job {target.id} still runs")
        if job.components[1:] and not self._is_launched_whole(job):
            raise Violation(f"{task} has started before all of its components were ready")
        job.started.add(run.index)
        job.running[run.index] = run
        if job.script.generations:
            self.parents.append(run)

    def _is_launched_whole(self, job):
        """Whether the latest attempt of each component is ready wherever it was launched."""
        return all(
            each.last_runs and all(run.is_ready for run in each.last_runs)
            for each in job.components
        )

    def on_ended(self, run):
        if run.job.running.get(run.index) is run:
            del run.job.running[run.index]

    # The shared file system, through which a new attempt stops one that was given up

    def write_stop_file(self, token, positions):
        self._stop_files.update((token, position) for position in positions)
        for run in self._runs_by_token.get(token, ()):
            if not run.result and self.has_stop_file(run):
                run.stop("lost", at_once=True)

    def has_stop_file(self, run):
        return (run.request["stop_token"], run.request["position"]) in self._stop_files
