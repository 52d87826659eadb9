"""One description of a job for all three systems. Where they differ, a dialect fills in a field."""

import pickle
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from scheduling.indices import IndexSet

UNLIMITED_WALLTIME = 0  # As a walltime. None means that the job did not say.


@dataclass
class Chunk:
    """`count` equal pieces of a job, each of which lies on one node: a PBS chunk, a Grid Engine
    slot or a Slurm task."""

    count: int = 1
    ncpus: int | None = None
    mem_bytes: int | None = None
    ngpus: int = 0
    mpiprocs: int | None = None
    ompthreads: int | None = None
    host: str = ""
    resources: dict[str, str] = field(default_factory=dict)


@dataclass
class WarningSignal:
    """Sent `seconds` before the walltime ends or, if `from_start`, that long after the start."""

    signal: str
    seconds: int
    scope: Literal["all", "script", "steps"]
    from_start: bool = False


@dataclass
class Staging:
    direction: Literal["in", "out"]
    job_path: str
    host: str
    storage_path: str


@dataclass
class JobSpec:
    """Stored with the job as JSON, without the defaults: never change a field's default."""

    dialect: str
    second_dialect: str = ""  # A script of one system, given to another's command, gets both.
    name: str = ""
    queues: list[str] = field(default_factory=list)  # Any one of them; patterns until admitted.
    project: str = ""
    labels: dict[str, str] = field(default_factory=dict)  # account, comment, wckey: only shown.
    priority: int = 0

    # Size. Of the ways to state memory, one is in use; likewise for GPUs.
    chunks: list[Chunk] = field(default_factory=lambda: [Chunk()])
    count_given: bool = False
    mem_per_cpu_bytes: int | None = None
    mem_per_gpu_bytes: int | None = None
    mem_per_node_bytes: int | None = None  # 0 is all that the node has.
    mem_per_job_bytes: int | None = None
    mem_is_default: bool = False
    gpus_per_node: int = 0
    gpus_per_job: int = 0
    cpus_per_gpu: int = 0
    node_resources: dict[str, str] = field(default_factory=dict)
    job_resources: dict[str, str] = field(default_factory=dict)
    walltime_seconds: int | None = None
    walltime_is_default: bool = False
    process_limits: dict[str, tuple[int | None, int | None]] = field(default_factory=dict)
    limits_per_slot: bool = False

    # Placement.
    place: Literal["", "free", "pack", "scatter"] = ""
    place_group: str = ""  # A resource, of which all its nodes have one value; or `host`.
    exclusive: bool = False
    min_nodes: int = 1
    max_nodes: int | None = None
    chunks_per_node: int | None = None
    parallel_environment: str = ""  # A pattern.
    slots: list[tuple[int, int]] = field(default_factory=list)  # Ranges; the most that fits.
    hosts: list[str] = field(default_factory=list)  # Patterns; only such nodes are used.
    required_hosts: list[str] = field(default_factory=list)
    excluded_hosts: list[str] = field(default_factory=list)
    features: list[list[str]] = field(default_factory=list)  # All of any one of the lists.
    same_features: bool = False  # The same one of those lists, on all its nodes.
    arch: str = ""
    minimums: dict[str, int] = field(default_factory=dict)  # mem_free and its like.
    requirements: str = ""  # See scheduling/core/requirements.py.
    reservation: str = ""  # Its number, once admitted.

    # Order.
    array: str = ""
    array_as_given: str = ""  # Only shown: 1-10:2, where `array` is 1-9:2.
    array_limit: int | None = None
    array_in_order: bool = False
    tasks_have_numbers: bool = False
    not_before: float | None = None
    immediate: bool = False
    cancel_if_dependency_fails: bool = True

    # Running. Output paths are templates: see paths.py.
    submit_dir: str = "~"
    submit_host: str = ""
    command: str = ""
    workdir: str = "~"
    shell: str = ""
    interpreter: list[str] = field(default_factory=list)
    umask: int = 0o022
    group: str = ""  # A Unix group's name or number. It is used if the owner is in it.
    group_is_required: bool = False  # Otherwise the job runs without it, as for a project's name.
    submit_gid: int | None = None  # The submitter's group, if that was not their primary one.
    submit_limits: dict[str, int | None] = field(default_factory=dict)  # Soft; None is unlimited.
    submit_limits_only_raise: bool = True  # The node's own hold where they are higher.
    stdin: str = "/dev/null"
    stdout: str = ""
    stderr: str = ""
    join: Literal["", "out", "error"] = ""  # Both streams go to that file.
    append: bool = False
    interactive: Literal["", "terminal", "pipes", "browser"] = ""  # Its client has its streams.
    x11: bool = False
    login_environment: bool = False
    sandbox: bool = False  # It starts in its TMPDIR.
    staging: list[Staging] = field(default_factory=list)
    checkpoint: str = ""  # As PBS's -c or Grid Engine's -ckpt gave it. Any text asks for them.
    checkpoint_method: str = ""  # See checkpointing.py. Empty for the queue's.
    checkpoint_seconds: int | None = None  # None for the queue's; 0 for no periodic ones.
    harvest: bool = False  # It may run on workstations.

    # Ending.
    rerunnable: bool = True
    warning_signals: list[WarningSignal] = field(default_factory=list)
    stop_signal: str = "TERM"
    requeue_exit_code: int | None = None
    error_exit_code: int | None = None
    launch_failure_is_error: bool = False

    # a aborted, b begun, e ended, f failed in any way, r requeued, s suspended, t timed out.
    mail_events: str = ""
    mail_each_task: bool = False
    mail_to: list[str] = field(default_factory=list)

    imported: str = ""  # Such as "Slurm job 12", for one that another system ran.

    # What it was before each change that came after a start, with the time of the change.
    earlier: list[tuple[float, "JobSpec"]] = field(default_factory=list)

    @property
    def indices(self) -> IndexSet:
        """A job that is not an array has the one task 0."""
        return IndexSet.parse(self.array or "0")

    @property
    def chunk_count(self) -> int:
        return sum(chunk.count for chunk in self.chunks)

    @property
    def node_count(self) -> int:
        """The fewest nodes that the request itself allows."""
        most_on_one = 1 if self.place == "scatter" else self.chunks_per_node or self.chunk_count
        named = {chunk.host for chunk in self.chunks if chunk.host} | set(self.required_hosts)
        return max(self.min_nodes, -(-self.chunk_count // most_on_one), len(named))

    @property
    def total_cpus(self) -> int:
        return sum(chunk.count * (chunk.ncpus or 1) for chunk in self.chunks)

    @property
    def total_gpus(self) -> int:
        in_chunks = sum(chunk.count * chunk.ngpus for chunk in self.chunks)
        return in_chunks + self.gpus_per_node * self.node_count + self.gpus_per_job

    @property
    def total_mem_bytes(self) -> int:
        """On the fewest nodes and slots; 0 if the job does not say."""
        return (
            sum(chunk.count * (chunk.mem_bytes or 0) for chunk in self.chunks)
            + (self.mem_per_cpu_bytes or 0) * self.total_cpus
            + (self.mem_per_gpu_bytes or 0) * self.total_gpus
            + (self.mem_per_node_bytes or 0) * self.node_count
            + (self.mem_per_job_bytes or 0)
        )

    def copy(self) -> "JobSpec":
        """One that shares nothing with this. `deepcopy` takes ten times as long."""
        made: JobSpec = pickle.loads(pickle.dumps(self))
        return made

    def clear_memory(self) -> None:
        self.mem_per_cpu_bytes = self.mem_per_gpu_bytes = None
        self.mem_per_node_bytes = self.mem_per_job_bytes = None
        self.mem_is_default = False
        for chunk in self.chunks:
            chunk.mem_bytes = None

    def clear_gpus(self) -> None:
        self.gpus_per_node = self.gpus_per_job = 0
        for chunk in self.chunks:
            chunk.ngpus = 0


@dataclass(frozen=True)
class JobRef:
    """A job, or some tasks of one, as a user names it."""

    number: int
    indices: IndexSet | None = None
    text: str = field(default="", compare=False)
    server: str = field(default="", compare=False)


@dataclass(frozen=True)
class Condition:
    """A dependency as it was asked for."""

    kind: str  # after, afterok, afternotok, afterany, singleton or on.
    job: JobRef | None = None
    name: str = ""  # A pattern, for all of the owner's unfinished jobs with such a name.
    task_by_task: bool = False
    mirrored: bool = False  # The named job waits for this one.
    needs_run: bool = False  # A job that ended without ever starting does not meet it.
    count: int = 0  # For `on`, how many mirrored conditions; for `after`, seconds of delay.
    alternative: bool = False  # Any one of the job's alternatives is enough.


@dataclass(frozen=True)
class Origin:
    """Where and when a request was made. A directory may start with `~`, the user's home."""

    now: datetime
    directory: str = "~"
    host: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    umask: int = 0o022
    gid: int | None = None  # The caller's group, if that is not their primary one.
    limits: dict[str, int | None] = field(default_factory=dict)  # Soft; None is unlimited.


@dataclass
class Submission:
    """A job on its way in, or a change to one."""

    spec: JobSpec
    origin: Origin
    script: str = ""
    arguments: list[str] = field(default_factory=list)
    export_all: bool = False
    environment: dict[str, str] = field(default_factory=dict)  # Taken over from the submitter.
    variables: dict[str, str] = field(default_factory=dict)  # Passed by name.
    conditions: list[Condition] | None = None  # None leaves a job's own as they are.
    server: str = ""  # From PBS's `-q queue@server`.
    project_before_group: str | None = None  # It stands if PBS's `group_list` names no project.
    limit_names: tuple[str, ...] | None = None  # The submitter's to pass on; None for the usual.
    hold: bool | None = None
    rerun_is_given: bool = False
    wait: bool = False
    quiet: bool = False
    terse: bool = False
    test_only: bool = False
    warnings: list[str] = field(default_factory=list)
    lines: dict[str, int] = field(default_factory=dict)  # For a value, the line that gave it.

    @property
    def servers(self) -> list[str]:
        """Those that its queue and its dependencies name."""
        return [self.server, *(c.job.server for c in self.conditions or () if c.job)]
