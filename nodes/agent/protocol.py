"""What the controller and the agent say to each other: one JSON object a line."""

from __future__ import annotations

import json
from typing import Any, TypedDict

VERSION = 1
PING_SECONDS = 5
SILENCE_SECONDS = 30
QUIET_SECONDS = 15  # Without a ping, after which an attempt looks for an order to stop.
NOTICE_SECONDS = 10  # In which such an attempt has found that order, or has been suspended.
FREE_STAGING_SECONDS = 60
RESTORE_ID_GAP = 1_000_000  # A restore raises the epoch by this at least, and a new leader by one.
UNTIL_DISK_SPACE = (
    "is full; the node resumes by itself once there is room"  # Ends a reason to drain.
)

Message = dict[str, Any]


class Output(TypedDict):
    """Where a stream goes. If `path` is a directory, the file is `name_in_directory` there."""

    path: str
    name_in_directory: str


class EarlySignal(TypedDict):
    """A signal sent some time before the walltime ends."""

    signal: str
    seconds_before: int
    scope: str


class Checkpointing(TypedDict):
    method: str  # `signal` or `criu`.
    signal: str
    directory: str  # The task's own.
    key: str  # A secret of the task's, to seal what root will read back. Only for CRIU.
    interval_seconds: int  # 0 for none but those that are asked for.
    time_limit_seconds: int
    has_one: bool  # An earlier attempt has reported one.


class Paths(TypedDict):
    """Those of an attempt's order that say where it looks for an order to stop."""

    workdir: str
    stdout: Output
    stderr: Output | None


class Predecessor(TypedDict):
    """An attempt that may still be running: of the same task, or of a job that this depends on."""

    account: str
    allow_system_account: bool
    paths: Paths
    token: str  # Its `stop_token`.
    positions: list[int]  # Of the nodes that have not reported its end.
    quiet_seconds_left: float  # Until they are sure to be looking for an order to stop.


class LaunchRequest(TypedDict):
    """Everything a node needs to run one attempt. In paths, a leading `~` is the user's home."""

    attempt: int
    label: str  # The name of its TMPDIR, which is the same on all of its nodes.
    number: int  # The job's, or the task's own.
    runs_once: bool  # It is not rerunnable.
    nodes: int
    position: int  # Among those. The script runs on the first.
    interactive: bool  # In place of the script, a session runs the interpreter and arguments.
    in_browser: bool  # That session's client is a page, and its user may be at another for now.
    account: str
    allow_system_account: bool
    group: str  # A name or a number. It is used only if the account is in it.
    group_is_required: bool  # Without it, the job does not start.
    submit_gid: int | None  # The submitter's group, if not their primary one. `group` beats it.
    ncpus: int
    mem_bytes: int
    ngpus: int
    max_processes: int | None  # With threads. None for the agent's default.
    node_gpus: int
    gpu_devices: list[str]  # Empty for those that the agent finds.
    walltime_seconds: int | None
    stop_signal: str  # Sent first; KILL follows after the delay.
    kill_delay_seconds: int
    early_signals: list[EarlySignal]
    rlimits: dict[str, tuple[int | None, int | None]]  # Name without RLIMIT_: (soft, hard).
    submit_limits: dict[str, int | None]  # The submitter's soft limits. None is unlimited.
    submit_limits_only_raise: bool
    scratch: str
    named_tmpdir: str  # If not empty, the value of TMPDIR in place of the job's own directory.
    script: str
    interpreter: list[str]  # Empty for the account's login shell.
    arguments: list[str]
    environment: dict[str, str]
    # Variables whose value only the node knows: (a place, such as `tmpdir`; text to append).
    node_environment: dict[str, tuple[str, str]]
    own_variables: list[str]  # Those that a remote rank must not bring from another node.
    login: bool  # The variables of a login shell lie under the job's.
    commands: str  # The directory of qsub and the rest. Empty for the agent's own copy.
    files: dict[str, str]  # "jobdir/NAME" or "tmpdir/NAME": content.
    workdir: str
    submit_dir: str  # If not empty, the script may well change to it, so its absence is a doubt.
    names_submit_dir: bool  # Without this, that holds only if a file system seems to be missing.
    umask: int
    stdin: str
    stdout: Output
    stderr: Output | None  # None joins it to stdout.
    append: bool
    sandbox: bool  # It starts in its TMPDIR.
    # Without the user's files it also does, and its output is kept to be staged out.
    shared_files: bool
    expected_directories: list[str]  # If one is missing, the node lacks the user's files.
    # It does not start where there are signs of a missing file system, since another node may have
    # that. Without this, it does the best that it can here.
    cautious: bool
    stop_token: str  # Names the file by which a later attempt stops this one.
    predecessors: list[Predecessor]
    free_staging_seconds: int  # In each direction. The rest counts as walltime.
    stages_in: bool
    stages_out: bool
    checkpoint: Checkpointing | None
    harvested: bool  # It runs at the lowest priority, and stands still for the node's owner.
    prolog: str
    epilog: str
    script_seconds: int
    script_environment: dict[str, str]
    notes: dict[str, str]  # For each cause of an end, a line to add to the error file.
    # In a note, {now} becomes the time and {ran} the seconds that the job ran.


_ENCODER = json.JSONEncoder(separators=(",", ":"))


def encode(message: Message) -> bytes:
    return _ENCODER.encode(message).encode() + b"\n"


class LineReader:
    """Turns a byte stream, cut anywhere, into messages."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        self._pending += data
        if b"\n" not in data:
            return []
        *lines, self._pending = self._pending.split(b"\n")
        return [json.loads(line) for line in lines if line]
