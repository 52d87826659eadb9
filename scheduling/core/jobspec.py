"""`JobSpec`, the one description of a job for Slurm, PBS and Grid Engine, and related types.

Where the three systems differ, the dialect fills in a field. A new option of `sbatch` or `qsub`
passes through these files, under scheduling/ unless a path says otherwise:

- dialects/slurm/options.py (or pbs/options.py, or sge/options.py) declares the option and the field
  that it sets. Start there.
- This file gets the field, with a default that keeps stored jobs as they are.
- models/jobs.py lists the field in `_FIELDS_IGNORED_BY_PLANNER` if its value differs from job to
  job and has no effect on placement.
- If the option acts on the node, execution/launch_requests.py copies it into the `LaunchRequest` of
  nodes/agent/protocol.py, and nodes/agent/launch/ applies it.
- If it affects placement, planner/resource_request.py reads it.
- lifecycle/modify.py decides whether it may be changed after submission.
- To offer it in the New job form and the API too, start at dialects/job_fields.py.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from scheduling.indices import IndexSet

UNLIMITED_WALLTIME = 0  # A walltime of None means that the job gave none.
MAX_COMPONENTS = 32  # Of a heterogeneous job.


@dataclass
class Chunk:
    """A group of `count` equal parts of a job, each of which lies on one node.

    A part is a PBS chunk, a Grid Engine slot or a Slurm task.
    """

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
    """A signal sent `seconds` before the walltime ends or, with `from_start`, after the start."""

    signal: str
    seconds: int
    scope: Literal["all", "script", "steps"]
    from_start: bool = False


@dataclass
class Staging:
    """A file to copy from another host before the job runs, or to that host afterwards."""

    direction: Literal["in", "out"]
    job_path: str
    host: str
    storage_path: str


@dataclass
class JobSpec:
    """Everything that a job asked for, apart from its script and environment.

    It is stored with the job as JSON, without the default values. So never rename a field or change
    its default.
    """

    dialect: str
    second_dialect: str = ""  # Set when one system's script is given to another system's command.
    name: str = ""
    queues: list[str] = field(default_factory=list)  # Alternatives; patterns until admission.
    project: str = ""
    qos: str = ""  # After admission, the QOS that the job has, if any.
    labels: dict[str, str] = field(default_factory=dict)  # account, comment, wckey: for display.
    priority: int = 0
    # Only an admin sets these two: see lifecycle/overrides.py.
    admin_points: int = 0  # Added to its priority.
    walltime_is_granted: bool = False  # The walltime may be over any limit.

    # Size. Only one of the ways to state memory is in use, and likewise for GPUs.
    chunks: list[Chunk] = field(default_factory=lambda: [Chunk()])
    count_given: bool = False
    mem_per_cpu_bytes: int | None = None
    mem_per_gpu_bytes: int | None = None
    mem_per_node_bytes: int | None = None  # 0 is all that the node has.
    mem_per_job_bytes: int | None = None
    mem_is_default: bool = False
    gpus_per_node: int = 0
    gpus_per_job: int = 0
    gpus_per_socket: int = 0  # It is counted in `gpus_per_node`.
    gpu_type: str = ""  # Of all its GPUs. See gpu_types.py for the other ways to give one.
    gpu_mix: dict[str, int] = field(default_factory=dict)  # Its count of GPUs, if of several types.
    cpus_per_gpu: int = 0
    node_resources: dict[str, str] = field(default_factory=dict)
    job_resources: dict[str, str] = field(default_factory=dict)
    walltime_seconds: int | None = None
    walltime_is_default: bool = False
    process_limits: dict[str, tuple[int | None, int | None]] = field(default_factory=dict)
    limits_per_slot: bool = False

    # Placement.
    place: Literal["", "free", "pack", "scatter"] = ""
    place_group: str = ""  # `host`, or a resource that must have one value on all the nodes.
    exclusive: bool = False
    exclusive_by_queue: bool = False  # It did not ask for that, and loses it with the queue.
    min_nodes: int = 1
    max_nodes: int | None = None
    chunks_per_node: int | None = None
    # Sockets and threads, where 0 is no rule. A node must have at least the first three.
    sockets_per_node: int = 0
    cores_per_socket: int = 0
    threads_per_core: int = 0  # Its tasks also use no more than this.
    tasks_per_socket: int = 0
    tasks_per_core: int = 0
    hint: str = ""  # The value of Slurm's --hint.
    # Admission sets this above 1 if the `ncpus` of its one chunk are threads, so many to a core.
    cpus_per_core: int = 1
    parallel_environment: str = ""  # A pattern.
    # Ranges of slot counts. The job gets the largest count that fits.
    slots: list[tuple[int, int]] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)  # Patterns; only such nodes are used.
    required_hosts: list[str] = field(default_factory=list)
    excluded_hosts: list[str] = field(default_factory=list)
    # A node must have all the features in one of these lists.
    features: list[list[str]] = field(default_factory=list)
    same_features: bool = False  # All the job's nodes must match the same list.
    arch: str = ""
    minimums: dict[str, int] = field(default_factory=dict)  # Such as mem_free.
    requirements: str = ""  # See scheduling/core/requirements.py.
    reservation: str = ""  # After admission, the reservation's number.

    # Arrays and timing.
    array: str = ""
    array_as_given: str = ""  # For display: 1-10:2, where `array` is 1-9:2.
    array_limit: int | None = None
    array_in_order: bool = False
    tasks_have_numbers: bool = False
    not_before: float | None = None
    immediate: bool = False
    cancel_if_dependency_fails: bool = True

    # Running. Output paths are templates: see dialects/paths.py.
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
    submit_limits_only_raise: bool = True  # The node's limits apply where they are higher.
    stdin: str = "/dev/null"
    stdout: str = ""
    stderr: str = ""
    join: Literal["", "out", "error"] = ""  # Both streams go to that file.
    append: bool = False
    # How the user's client is attached to the job's standard streams.
    interactive: Literal["", "terminal", "pipes", "browser"] = ""
    x11: bool = False
    # Options of the job that its steps inherit, as srun's variables such as SLURM_DISTRIBUTION.
    step_defaults: dict[str, str] = field(default_factory=dict)
    login_environment: bool = False
    sandbox: bool = False  # The job starts in its TMPDIR.
    container: str = ""  # An Apptainer image, as it was given: see dialects/containers.py.
    container_is_for_steps: bool = False  # The job's own command only holds nodes, or is srun.
    staging: list[Staging] = field(default_factory=list)
    # The value of PBS's -c or Grid Engine's -ckpt. Any text enables checkpoints.
    checkpoint: str = ""
    checkpoint_method: str = ""  # See dialects/checkpointing.py. Empty for the queue's default.
    # None for the queue's interval; 0 for no periodic checkpoints.
    checkpoint_seconds: int | None = None
    harvest: bool = False  # The job may run on idle workstations.

    # Ending.
    rerunnable: bool = True
    warning_signals: list[WarningSignal] = field(default_factory=list)
    stop_signal: str = "TERM"
    requeue_exit_code: int | None = None
    error_exit_code: int | None = None
    launch_failure_is_error: bool = False

    # The letters of the `MailEvent`s that the owner asked for.
    mail_events: str = ""
    mail_each_task: bool = False
    mail_to: list[str] = field(default_factory=list)

    imported: str = ""  # For a job that another system ran, its name there: "Slurm job 12".

    # For each change made after a start: the id of the last attempt before it, and the old spec.
    earlier: list[tuple[int, "JobSpec"]] = field(default_factory=list)

    @property
    def indices(self) -> IndexSet:
        """The indices of the job's tasks. A job that is not an array has the one task 0."""
        return IndexSet.parse(self.array or "0")

    @property
    def chunk_count(self) -> int:
        return sum(chunk.count for chunk in self.chunks)

    @property
    def node_count(self) -> int:
        """The smallest number of nodes that the request itself allows."""
        max_per_node = 1 if self.place == "scatter" else self.chunks_per_node or self.chunk_count
        needed_for_chunks = -(-self.chunk_count // max_per_node)  # Rounded up.
        named = {chunk.host for chunk in self.chunks if chunk.host} | set(self.required_hosts)
        return max(self.min_nodes, needed_for_chunks, len(named))

    @property
    def total_cpus(self) -> int:
        return sum(chunk.count * (chunk.ncpus or 1) for chunk in self.chunks) // self.cpus_per_core

    @property
    def tasks_placed_together(self) -> int:
        """How many of its tasks share a core, and so are one chunk to the planner."""
        return 1 if (self.chunks[0].ncpus or 1) > 1 else self.cpus_per_core

    @property
    def uses_one_thread(self) -> bool:
        """Whether it asks to use only one thread of each core."""
        return self.threads_per_core == 1 or self.hint not in ("", "multithread")

    @property
    def total_gpus(self) -> int:
        in_chunks = sum(chunk.count * chunk.ngpus for chunk in self.chunks)
        return in_chunks + self.gpus_per_node * self.node_count + self.gpus_per_job

    @property
    def total_mem_bytes(self) -> int:
        """The job's memory on the fewest nodes and slots, or 0 if it asks for no amount."""
        return (
            sum(chunk.count * (chunk.mem_bytes or 0) for chunk in self.chunks)
            + (self.mem_per_cpu_bytes or 0) * self.total_cpus * self.cpus_per_core
            + (self.mem_per_gpu_bytes or 0) * self.total_gpus
            + (self.mem_per_node_bytes or 0) * self.node_count
            + (self.mem_per_job_bytes or 0)
        )

    def copy(self) -> "JobSpec":
        """Return a deep copy. `copy.deepcopy` takes ten times as long."""
        duplicate: JobSpec = pickle.loads(pickle.dumps(self))
        return duplicate

    def clear_memory(self) -> None:
        """Remove the memory request, in whichever way it was stated."""
        self.mem_per_cpu_bytes = self.mem_per_gpu_bytes = None
        self.mem_per_node_bytes = self.mem_per_job_bytes = None
        self.mem_is_default = False
        for chunk in self.chunks:
            chunk.mem_bytes = None

    def clear_gpus(self) -> None:
        """Remove the GPU counts of the job, its nodes and its chunks."""
        self.gpus_per_node = self.gpus_per_job = self.gpus_per_socket = 0
        self.gpu_mix = {}
        for chunk in self.chunks:
            chunk.ngpus = 0


@dataclass(frozen=True)
class JobRef:
    """A job, or some tasks of one, as a user names it."""

    number: int
    indices: IndexSet | None = None
    text: str = field(default="", compare=False)
    server: str = field(default="", compare=False)
    het_offset: int | None = None  # The component of a heterogeneous job, as in `12+1`.


@dataclass(frozen=True)
class Condition:
    """A dependency as the user asked for it, before the jobs that it names are looked up."""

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
    read_file: Callable[[str], str] | None = None  # Gets the text of one of the caller's files.


@dataclass
class Submission:
    """A parsed request to submit or change a job, with the parts that are not in the spec."""

    spec: JobSpec
    origin: Origin
    script: str = ""
    arguments: list[str] = field(default_factory=list)
    export_all: bool = False
    environment: dict[str, str] = field(default_factory=dict)  # Inherited from the submitter.
    variables: dict[str, str] = field(default_factory=dict)  # Passed by name.
    node_of_task: list[str] = field(default_factory=list)  # Slurm's --nodelist, with its repeats.
    conditions: list[Condition] | None = None  # None keeps an existing job's dependencies.
    server: str = ""  # From PBS's `-q queue@server`.
    project_before_group: str | None = None  # The project to use if PBS's `group_list` names none.
    # Which of the submitter's resource limits to pass on. None means the usual set.
    limit_names: tuple[str, ...] | None = None
    hold: bool | None = None
    rerun_is_given: bool = False
    wait: bool = False
    quiet: bool = False
    terse: bool = False
    test_only: bool = False
    warnings: list[str] = field(default_factory=list)
    lines: dict[str, int] = field(default_factory=dict)  # The script line that gave each value.
    # If the job is heterogeneous, this submission is its first component, and these are the rest.
    later_components: list["Submission"] = field(default_factory=list)

    @property
    def components(self) -> list["Submission"]:
        return [self, *self.later_components]

    @property
    def servers(self) -> list[str]:
        """The server names that appear in the queue and in the dependencies."""
        return [self.server, *(c.job.server for c in self.conditions or () if c.job)]
