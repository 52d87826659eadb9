"""A task as Slurm's job record, which squeue, sacct and scontrol all show."""

import pwd
import re
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.contrib.auth.models import User

from portal.commands.common import listing
from portal.commands.common.call import Call
from portal.commands.slurm import formatting
from scheduling import privacy
from scheduling.core.errors import ErrorCode, RequestError, excerpt, printable
from scheduling.core.states import ACTIVE, State
from scheduling.dialects import hostlist
from scheduling.lifecycle import dependencies
from scheduling.models import Attempt, Job, Task
from scheduling.reports.estimates import Priority

MIN_JOB_AGE = timedelta(seconds=300)  # How long squeue still lists a finished job.
STATE_CODES = {
    "PENDING": "PD", "RUNNING": "R", "SUSPENDED": "S", "COMPLETED": "CD", "CANCELLED": "CA",
    "FAILED": "F", "TIMEOUT": "TO", "NODE_FAIL": "NF", "PREEMPTED": "PR", "BOOT_FAIL": "BF",
    "DEADLINE": "DL", "OUT_OF_MEMORY": "OOM", "COMPLETING": "CG", "CONFIGURING": "CF",
    "RESIZING": "RS", "RESV_DEL_HOLD": "RD", "REQUEUED": "RQ", "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH", "REVOKED": "RV", "SIGNALING": "SI", "SPECIAL_EXIT": "SE",
    "STAGE_OUT": "SO", "STOPPED": "ST",
}  # fmt: skip
_STATES: dict[str, str] = {
    State.STARTING: "RUNNING",
    State.RUNNING: "RUNNING",
    State.SUSPENDED: "SUSPENDED",
    State.EXITING: "COMPLETING",
    State.COMPLETED: "COMPLETED",
    State.CANCELLED: "CANCELLED",
}
_FAILURES = {"walltime": "TIMEOUT", "memory": "OUT_OF_MEMORY", "lost": "NODE_FAIL"}
_FAILURES |= {"requeue": "REQUEUED"}
_REASONS = {
    "user_hold": "JobHeldUser", "admin_hold": "JobHeldAdmin", "start_time": "BeginTime",
    "dependency": "Dependency", "dependency_failed": "DependencyNeverSatisfied",
    "array_limit": "JobArrayTaskLimit", "resources": "Resources", "reservation": "Reservation",
    "never": "PartitionConfig", "priority": "Priority", "queue": "PartitionDown",
    "unavailable": "ReqNodeNotAvail", "walltime": "TimeLimit", "memory": "OutOfMemory",
    "launch": "JobLaunchFailure", "lost": "NodeDown", "signal": "RaisedSignal",
    "exit": "NonZeroExitCode", "job_limit": "AssocMaxJobsLimit", "core_limit": "AssocGrpCpuLimit",
    "gpu_limit": "AssocGrpGRES", "allocation": "AssocGrpCPUMinutesLimit",
    "membership": "InvalidAccount",
}  # fmt: skip


def parse_states(words: list[str]) -> set[str]:
    names = {
        **{code: name for name, code in STATE_CODES.items()},
        **{name: name for name in STATE_CODES},
    }
    for word in words:
        if word.upper() not in names and word.lower() != "all":
            message = (
                f"Invalid job state specified: {word}; valid states are {','.join(STATE_CODES)}"
            )
            raise RequestError(ErrorCode.VALUE, message)
    everything = any(word.lower() == "all" for word in words)
    return set(STATE_CODES) if everything else {names[word.upper()] for word in words}


def split_ids(*texts: str) -> list[str]:
    """At the commas that are not inside a list of tasks. A text with no id in it stays, so that it
    is refused as a bad id and not taken for "no job was named"."""
    return [word for text in texts for word in re.findall(r"(?:\[[^\]]*\]|[^,])+", text) or [text]]


def find_account(word: str) -> str | None:
    """The account that a name or a uid stands for, here or in the record of jobs."""
    name = printable(word)
    if User.objects.filter(profile__account=name).exists():
        return name
    try:
        is_uid = re.fullmatch(r"[0-9]{1,9}", name)
        return (pwd.getpwuid(int(name)) if is_uid else pwd.getpwnam(name)).pw_name
    except KeyError:
        return name if Job.objects.filter(account=name).exists() else None


def require_accounts(words: list[str]) -> list[str]:
    found = {word: find_account(word) for word in words}
    if unknown := [word for word, account in found.items() if not account]:
        raise RequestError(ErrorCode.VALUE, f"Invalid user: {excerpt(unknown[0])}")
    return [*filter(None, found.values())]


@dataclass(slots=True)
class JobRecord:
    task: Task
    call: Call
    step: str = ""  # "batch" for the row of the script itself.

    @property
    def job(self) -> Job:
        return self.task.job

    @property
    def attempt(self) -> Attempt | None:
        return self.task.attempt

    @property
    def number(self) -> int:
        return self.task.number or self.job.id

    @property
    def array_tasks(self) -> str:
        """Steps are written out, as Slurm does, since its clients cannot read them."""
        pieces = self.task.indices.pieces
        text = ",".join(
            f"{piece.start}-{piece[-1]}"
            if piece.step == 1 and len(piece) > 1
            else ",".join(map(str, piece))
            for piece in pieces
        )
        limit = self.job.array_limit
        return f"{text}%{limit}" if limit and len(self.task.indices) > 1 else text

    @property
    def id(self) -> str:
        text = str(self.task.job_id)
        if self.task.job.array:
            text += (
                f"_[{self.array_tasks}]" if len(self.task.indices) > 1 else f"_{self.array_tasks}"
            )
        return f"{text}.{self.step}" if self.step else text

    @property
    def state(self) -> str:
        if self.task.state == State.FAILED:
            return _FAILURES.get(self.task.cause, "FAILED")
        return _STATES.get(self.task.state, "PENDING")

    @property
    def reason(self) -> str:
        task = self.task
        if task.state in ACTIVE or task.state == State.COMPLETED:
            return "None"
        if task.is_finished and task.cause == "dependency":
            return _REASONS["dependency_failed"]
        return _REASONS.get(listing.reason(task, self.call.user).code, "None")

    @property
    def nodes(self) -> str:
        return hostlist.fold(share.node for share in self.attempt.shares) if self.attempt else ""

    @property
    def nodes_or_reason(self) -> str:
        shows_reason = self.state in ("PENDING", "FAILED", "TIMEOUT", "OUT_OF_MEMORY")
        return f"({self.reason})" if shows_reason else self.nodes

    @property
    def partition(self) -> str:
        return ",".join(listing.queue_names(self.task, self.call.config))

    @property
    def request(self) -> Job:
        return self.task.request

    @property
    def time_limit(self) -> int | None:
        return (self.attempt or self.job).walltime_seconds

    @property
    def cpus(self) -> int:
        return (self.attempt or self.job).ncpus

    @property
    def node_count(self) -> int:
        return len(self.attempt.placement) if self.attempt else self.job.node_count

    @property
    def elapsed(self) -> float:
        return listing.elapsed(self.task, self.call.origin.now)

    @property
    def time_left(self) -> float | None:
        limit = self.time_limit
        return limit and max(limit - int(self.elapsed), 0)

    @property
    def started_at(self) -> datetime | None:
        return (self.attempt.started_at or self.attempt.dispatched_at) if self.attempt else None

    @property
    def ends_at(self) -> datetime | None:
        if self.task.ended_at or not self.attempt or self.time_left is None:
            return self.task.ended_at
        return self.call.origin.now + timedelta(seconds=self.time_left)

    @property
    def exit_code(self) -> str:
        if not self.attempt or not self.task.is_finished:
            return "0:0"
        special = {"memory": "0:125", "launch": "0:53"}.get(self.task.cause)
        return special or f"{self.attempt.exit_code or 0}:{self.attempt.signal or 0}"

    @property
    def memory(self) -> str:
        """As it was asked for: for each core, or for each node."""
        asked = self.request
        return formatting.size(asked.spec.mem_per_cpu_bytes or asked.mem_bytes // asked.node_count)

    @property
    def tres(self) -> str:
        size = self.attempt or self.job
        text = f"cpu={size.ncpus},mem={formatting.size(size.mem_bytes)},node={self.node_count}"
        return f"{text},billing={size.ncpus}" + f",gres/gpu={size.ngpus}" * bool(size.ngpus)

    @property
    def gres(self) -> str:
        asked = self.request
        return f"gres:gpu:{asked.ngpus // asked.node_count}" if asked.ngpus else "N/A"

    @property
    def features(self) -> str:
        return "|".join("&".join(wanted) for wanted in self.request.spec.features) or "(null)"

    @property
    def dependency(self) -> str:
        """The conditions that are not met."""
        words = {"open": "unfulfilled", "failed": "failed"}
        found = list(self.job.dependencies.order_by("id")) if self.task.blocked else []
        parts = [
            f"{'aftercorr:' + str(d.target_id) if d.task_by_task else d}({words[status]})"
            for d in found
            if (status := dependencies.status(d)) in words
        ]
        return ("?" if any(d.alternative for d in found) else ",").join(parts) or "(null)"

    @property
    def restarts(self) -> int:
        return max(self.task.runs - bool(self.attempt), 0)

    @property
    def points(self) -> Priority:
        return self.call.estimator.priority(self.job, self.call.origin.now)

    @property
    def priority(self) -> int:
        """As in Slurm, 0 means held."""
        return 0 if self.task.holds else max(self.points.total, 1)

    @property
    def starts_at(self) -> datetime | None:
        """When it did, or is expected to."""
        return self.started_at or listing.start_estimate(self.task, self.call.estimator).start

    def label(self, name: str, otherwise: str = "(null)") -> str:
        return self.job.spec.labels.get(name) or otherwise

    def path(self, name: str) -> str:
        return privacy.path_for(self.call.user, self.job, getattr(self.job.spec, name))

    def output(self, stream: int) -> str:
        return listing.output_paths(self.task, self.call.config.site, self.call.user)[stream]
