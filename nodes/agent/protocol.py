"""The messages between the controller and the agent, which are one JSON object to a line.

docs/agent-protocol.md lists the message types. Keys and values must keep their spelling, because a
job that runs through an upgrade keeps the shepherd of the old release.

An sbatch or qsub option that acts on the node passes through these files, in this order:

    scheduling/dialects/slurm/options.py      parses the option (or its PBS or SGE counterpart)
    scheduling/core/jobspec.py                stores it in the `JobSpec`
    scheduling/models/jobs.py                 lists the spec fields that scheduling ignores
    scheduling/execution/launch_requests.py   copies it into the `LaunchRequest`
    this file                                 declares the key in `LaunchRequest`
    nodes/agent/launch/job_process.py         applies it between fork and exec

An option about the course of the job, such as a timer or a signal, is applied in
nodes/agent/job/supervisor.py, and a cgroup setting in nodes/agent/confinement/.
"""

from __future__ import annotations

import json
from typing import Any, TypedDict

VERSION = 1
PING_SECONDS = 5
SILENCE_SECONDS = 30  # Either side drops a link on which it has received nothing for this long.
# After this long without a ping, a node counts as cut off and its attempts check for stop files.
CUT_OFF_SECONDS = 15
# Within this further time, each such attempt has found its stop file or has been suspended.
STOP_FILE_SECONDS = 10
FREE_STAGING_SECONDS = 60
MAX_RECORDED_STEPS = 40_000  # Of one attempt. Its later steps run, but have no records.
# A restore raises the epoch by at least this much, whereas a new leader raises it by one.
RESTORE_ID_GAP = 1_000_000
# The end of the drain reason for a full disk. The scheduler recognises such a drain by this text.
DISK_FULL_SUFFIX = "is full; the node resumes by itself once there is room"

# Message types whose spelling on the wire does not show their meaning.
CHECK_DISK_SPACE = "look"  # To the agent: check whether the full disks have free space again.
DISK_SPACE_OK = "room"  # From the agent: they have.
TUNNEL_REQUEST = "ring"  # From the agent: a command on the node is waiting for a tunnel.

# The key that names the operation in a request for a file operation.
OPERATION_KEY = "errand"

Message = dict[str, Any]


class Output(TypedDict):
    """Where stdout or stderr goes. If `path` is a directory, the file is `name_in_directory`."""

    path: str
    name_in_directory: str


class EarlySignal(TypedDict):
    """A signal that is sent some time before the walltime ends, as by `sbatch --signal`."""

    signal: str
    seconds_before: int
    scope: str  # `all`, `script` or `steps`.


class Checkpointing(TypedDict):
    """How an attempt is checkpointed."""

    method: str  # `signal` or `criu`.
    signal: str
    directory: str  # The task's checkpoint directory.
    key: str  # For CRIU only: the task's secret, which signs the images that root will read back.
    interval_seconds: int  # 0 means that checkpoints are taken only on request.
    time_limit_seconds: int
    has_one: bool  # An earlier attempt has reported a checkpoint.


class Paths(TypedDict):
    """The paths of a launch request that determine where the attempt checks for a stop file."""

    workdir: str
    stdout: Output
    stderr: Output | None


class Predecessor(TypedDict):
    """An attempt that may still be running, and must stop before a new attempt starts.

    It belongs to the same task, or to a job that the new attempt depends on. See job/fencing.py.
    """

    account: str
    allow_system_account: bool
    paths: Paths
    token: str  # The `stop_token` of its launch request.
    positions: list[int]  # The positions of the nodes that have not reported its end.
    quiet_seconds_left: float  # The time until those nodes are sure to check for a stop file.


class PayloadFields(TypedDict):
    """The keys of a `LaunchRequest` that come from the job's script, arguments and variables."""

    script: str
    arguments: list[str]
    environment: dict[str, str]  # The scheduler's own variables override these.
    named: dict[str, str]  # The variables that were passed by name, which override all others.
    named_tmpdir: str
    submit_dir: str
    names_submit_dir: bool


class LaunchRequest(TypedDict):
    """Everything a node needs to run one attempt. In paths, a leading `~` is the user's home."""

    # The attempt
    attempt: int
    incarnation: str  # The node's, when it was chosen. Any other ignores the request.
    label: str  # The name of the job's TMPDIR, which is the same on all of its nodes.
    number: int  # The job's number, or the task's if it has one of its own.
    runs_once: bool  # The job is not rerunnable.
    nodes: int
    position: int  # This node's index among the job's nodes. The script runs on node 0.
    interactive: bool  # In place of the script, a session runs the interpreter and arguments.
    in_browser: bool  # The session's client is a web page, which may take minutes to attach.

    # The Unix account
    account: str
    allow_system_account: bool
    group: str  # A name or a number. It is used only if the account is a member.
    group_is_required: bool  # The job does not start unless it can have `group`.
    submit_gid: int | None  # The submitter's group, if not the primary one. `group` overrides it.

    # Resources and limits on this node
    ncpus: int
    mem_bytes: int
    ngpus: int
    max_processes: int | None  # Threads count too. None means the agent's default.
    node_cpus: int  # The scheduler's count. If it is above the node's cores, a CPU is a thread.
    cpus_per_core: int  # Above 1, the job's steps divide each of its cores into so many CPUs.
    one_thread: bool  # The job uses one thread of each core.
    spreads_cpus: bool  # Over the NUMA nodes, where they would otherwise be close together.
    cpus_per_socket: int  # The most to take from one socket, as is the next. 0 is no limit.
    gpus_per_socket: int
    node_gpus: int  # How many GPUs the node has in all.
    # The type of each of the node's GPUs, and of the job's. Both are empty if all are alike.
    node_gpu_types: list[str]
    gpu_types: list[str]
    gpu_devices: list[str]  # Empty means the devices that the agent discovers.
    walltime_seconds: int | None
    stop_signal: str  # Sent first; KILL follows after the delay.
    kill_delay_seconds: int
    early_signals: list[EarlySignal]
    rlimits: dict[str, tuple[int | None, int | None]]  # Name without RLIMIT_: (soft, hard).
    submit_limits: dict[str, int | None]  # The submitter's soft limits. None is unlimited.
    submit_limits_only_raise: bool

    # The command and its environment
    # If not empty, the `PayloadFields` are left out, and the agent fetches them by this key.
    payload_key: str
    scratch: str  # The directory in which the job's TMPDIR is created.
    named_tmpdir: str  # If not empty, the value of TMPDIR in place of the job's own directory.
    script: str
    interpreter: list[str]  # Empty means the account's login shell.
    arguments: list[str]
    environment: dict[str, str]
    # Variables whose value only the node knows: (a key of `Launcher.node_values`, a suffix).
    node_environment: dict[str, tuple[str, str]]
    own_variables: list[str]  # Variables that a remote rank must not inherit from another node.
    login: bool  # Start from a login shell's variables, which the job's variables override.
    commands: str  # The directory of qsub and the other commands. Empty means the agent's copy.
    container: str  # The Apptainer image in which the command runs, if any.
    files: dict[str, str]  # Files to create: "jobdir/NAME" or "tmpdir/NAME", and the content.

    # Directories, input and output
    workdir: str
    # If not empty, the script is likely to change to this directory, so a cautious launch fails
    # without it: always if `names_submit_dir`, otherwise only if a file system seems unmounted.
    submit_dir: str
    names_submit_dir: bool
    umask: int
    stdin: str
    stdout: Output
    stderr: Output | None  # None joins it to stdout.
    append: bool
    sandbox: bool  # The job starts in its TMPDIR.
    private_tmp: bool  # The job has a /tmp and a /dev/shm of its own: see launch/private_tmp.py.
    # With that: further paths that the job names, which it must still reach if they lie in those.
    named_paths: list[str]
    # If ssh needs a job, each node's name and address, to tell which job a connection comes from.
    node_addresses: dict[str, str]
    # The node sees the user's files. If not, the job starts in its TMPDIR, and its output is kept
    # on the node until it is staged out.
    shared_files: bool
    expected_directories: list[str]  # If one is missing, the node does not see the user's files.
    # Fail the launch on any sign of a missing file system, since another node may have it mounted.
    # If false, the agent starts the job here as well as it can.
    cautious: bool

    # Fencing, staging, checkpoints and workstations
    stop_token: str  # Names the stop file by which a later attempt stops this one.
    predecessors: list[Predecessor]
    free_staging_seconds: int  # In each direction. Staging beyond this counts as walltime.
    stages_in: bool
    stages_out: bool
    checkpoint: Checkpointing | None
    # The job runs at the lowest priority, and is suspended while the workstation's owner is active.
    harvested: bool

    # The site's scripts, and the end of the job
    prolog: str
    epilog: str
    script_seconds: int  # The time limit of the prolog, and of the epilog.
    script_environment: dict[str, str]
    # For each cause of an end, a line to add to the job's error file. In that line, {now} becomes
    # the time and {ran} the seconds that the job ran.
    notes: dict[str, str]


def add_payload(request: LaunchRequest, fields: PayloadFields) -> None:
    """Complete a launch request, whose environment has only the scheduler's own variables."""
    request["script"] = fields["script"]
    request["arguments"] = fields["arguments"]
    request["environment"] = {**fields["environment"], **request["environment"], **fields["named"]}
    request["named_tmpdir"] = fields["named_tmpdir"]
    request["submit_dir"] = fields["submit_dir"]
    request["names_submit_dir"] = fields["names_submit_dir"]


_ENCODER = json.JSONEncoder(separators=(",", ":"))


def encode(message: Message) -> bytes:
    """Return a message as one line of JSON."""
    return _ENCODER.encode(message).encode() + b"\n"


class LineReader:
    """Decodes messages from a byte stream that may be cut at any point."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        """Add received bytes, and return the messages that they complete."""
        self._pending += data
        if b"\n" not in data:
            return []
        *lines, self._pending = self._pending.split(b"\n")
        return [json.loads(line) for line in lines if line]
