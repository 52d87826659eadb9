"""`JobRecord` presents a task in Slurm's terms, for squeue, sacct, sprio and scontrol.

The module also parses the states, ids and users by which those commands select jobs.
"""

import pwd
import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from django.contrib.auth.models import User
from django.db.models import QuerySet

from portal.commands.common import dependency_lists, pending_rows, task_facts
from portal.commands.common.call import Call
from portal.commands.common.pending_rows import ListedJob, ListedTask
from portal.commands.slurm import formatting
from scheduling import privacy
from scheduling.core import gpu_types
from scheduling.core.errors import ErrorCode, RequestError, excerpt, printable
from scheduling.core.size import Size
from scheduling.core.states import ACTIVE, State
from scheduling.core.wait_reasons import WaitReason, limit_code
from scheduling.dialects import hostlist
from scheduling.models import Attempt, Job
from scheduling.planner.billing import requested_rate
from scheduling.planner.priority import Priority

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
_STATES_BY_FAILURE_CAUSE = {
    "walltime": "TIMEOUT",
    "memory": "OUT_OF_MEMORY",
    "lost": "NODE_FAIL",
    "requeue": "REQUEUED",
}
# Slurm's names for a wait at a limit of a QOS: in all, for each user, project and job. The last
# is for a limit on each job that names no QOS.
_LIMIT_NAMES = {
    WaitReason.JOB_LIMIT: "QOSGrpJobsLimit QOSMaxJobsPerUserLimit MaxJobsPerAccount",
    WaitReason.CORE_LIMIT: "QOSGrpCpuLimit QOSMaxCpuPerUserLimit MaxCpuPerAccount "
    "QOSMaxCpuPerJobLimit AssocMaxCpuPerJobLimit",
    WaitReason.MEMORY_LIMIT: "QOSGrpMemLimit QOSMaxMemoryPerUser MaxMemoryPerAccount "
    "QOSMaxMemoryPerJob AssocMaxMemPerJob",
    WaitReason.NODE_LIMIT: "QOSGrpNodeLimit QOSMaxNodePerUserLimit MaxNodePerAccount "
    "QOSMaxNodePerJobLimit AssocMaxNodePerJobLimit",
    **dict.fromkeys(
        (WaitReason.GPU_LIMIT, WaitReason.RESOURCE_LIMIT),
        "QOSGrpGRES QOSMaxGRESPerUser MaxGRESPerAccount QOSMaxGRESPerJob AssocMaxGRESPerJob",
    ),
}
_LIMIT_SCOPES = (("", True), ("user", True), ("project", True), ("job", True), ("job", False))
# Slurm's name for each wait reason, and for the causes of a failure.
REASON_NAMES: dict[str, str] = {
    WaitReason.USER_HOLD: "JobHeldUser",
    WaitReason.ADMIN_HOLD: "JobHeldAdmin",
    WaitReason.DEPENDENCY: "Dependency",
    WaitReason.DEPENDENCY_FAILED: "DependencyNeverSatisfied",
    WaitReason.START_TIME: "BeginTime",
    WaitReason.ARRAY_LIMIT: "JobArrayTaskLimit",
    WaitReason.JOB_LIMIT: "AssocMaxJobsLimit",
    WaitReason.CORE_LIMIT: "AssocGrpCpuLimit",
    WaitReason.GPU_LIMIT: "AssocGrpGRES",
    WaitReason.MEMORY_LIMIT: "AssocGrpMemLimit",
    WaitReason.NODE_LIMIT: "AssocGrpNodeLimit",
    WaitReason.RESOURCE_LIMIT: "AssocGrpGRES",
    **{
        limit_code(reason, per, is_of_qos=is_of_qos): name
        for reason, names in _LIMIT_NAMES.items()
        for (per, is_of_qos), name in zip(_LIMIT_SCOPES, names.split(), strict=False)
    },
    WaitReason.ALLOCATION: "AssocGrpCPUMinutesLimit",
    WaitReason.NOT_A_MEMBER: "InvalidAccount",
    WaitReason.RESOURCES: "Resources",
    WaitReason.PRIORITY: "Priority",
    WaitReason.RESERVATION: "Reservation",
    WaitReason.QUEUE_STOPPED: "PartitionDown",
    WaitReason.NODES_UNAVAILABLE: "ReqNodeNotAvail",
    WaitReason.NEVER_FITS: "PartitionConfig",
    "walltime": "TimeLimit",
    "memory": "OutOfMemory",
    "launch": "JobLaunchFailure",
    "lost": "NodeDown",
    "signal": "RaisedSignal",
    "exit": "NonZeroExitCode",
}


def state_name(state: str) -> str:
    """Return Slurm's name for the state of a task that has not failed."""
    return _STATES.get(state, "PENDING")


def parse_states(words: list[str]) -> set[str]:
    """Return the full names of the states, which may be given as codes, or as `all`."""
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
    """Split lists of job ids at the commas that are not inside brackets.

    A text with no id in it is kept, so that it is refused as a bad id and not taken to mean all
    jobs.
    """
    return [word for text in texts for word in re.findall(r"(?:\[[^\]]*\]|[^,])+", text) or [text]]


def find_account(word: str) -> str | None:
    """Return the account that a name or a uid stands for, or None if it is unknown.

    The account may belong to a portal user, to this machine, or only to past jobs.
    """
    name = printable(word)
    if User.objects.filter(profile__account=name).exists():
        return name
    try:
        is_uid = re.fullmatch(r"[0-9]{1,9}", name)
        return (pwd.getpwuid(int(name)) if is_uid else pwd.getpwnam(name)).pw_name
    except KeyError:
        return name if Job.objects.filter(account=name).exists() else None


def require_accounts(words: list[str]) -> list[str]:
    """Return the account for each name or uid, or raise for an unknown one."""
    accounts = {word: find_account(word) for word in words}
    if unknown := [word for word, account in accounts.items() if not account]:
        raise RequestError(ErrorCode.VALUE, f"Invalid user: {excerpt(unknown[0])}")
    return [*filter(None, accounts.values())]


def filter_jobs(
    jobs: QuerySet[Job],
    accounts: list[str],
    *,
    names: list[str],
    projects: list[str],
    qos: list[str],
) -> QuerySet[Job]:
    """Keep the jobs of these accounts, names, projects and QOS. An empty list does not filter."""
    filters = {
        "account__in": accounts,
        "name__in": names,
        "project__name__in": projects,
        "qos__in": qos,
    }
    return jobs.filter(**{key: [*map(printable, words)] for key, words in filters.items() if words})


class Usage(NamedTuple):
    """What a row has used. A peak of memory is that of one task, or the sum of all tasks' peaks."""

    tasks: int = 1
    cpu_seconds: float = 0
    min_cpu_seconds: float = 0
    max_rss_bytes: int = 0
    max_rss_rank: int = 0
    max_rss_node: str = ""
    total_rss_bytes: int = 0
    max_vmem_bytes: int = 0
    total_vmem_bytes: int = 0


@dataclass(slots=True)
class JobRecord:
    """One row of a Slurm listing: a job, or some tasks of an array. step_rows.py has the steps'."""

    task: ListedTask
    call: Call
    step: str = ""  # A step's number, or "batch" for the row of the script itself.
    _points: Priority | None = None

    @property
    def job(self) -> ListedJob:
        return self.task.job

    @property
    def attempt(self) -> Attempt | None:
        return self.task.attempt

    @property
    def number(self) -> int:
        """The raw job id. An array task has its own once it has started."""
        return self.task.number or self.job.id

    @property
    def array_tasks(self) -> str:
        """The array indices. Stepped ranges are written out, as Slurm's clients expect."""
        pieces = self.task.indices.ranges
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
        """The id as squeue shows it: `12`, `12_3`, `12_[4-9]`, `12+1` or `12.batch`."""
        text = self.job.slurm_id
        if self.task.job.array:
            is_range = len(self.task.indices) > 1
            text += f"_[{self.array_tasks}]" if is_range else f"_{self.array_tasks}"
        return f"{text}.{self.step}" if self.step else text

    @property
    def het_ids(self) -> tuple[object, object, str]:
        """The id of the job's first component, its own offset, and the ids of all components."""
        if not (isinstance(job := self.job, Job) and job.het_size):
            return "N/A", "N/A", "N/A"
        return job.leader_id, job.het_offset, f"{job.leader_id}-{job.component_ids[-1]}"

    @property
    def name(self) -> str:
        return self.job.name

    @property
    def state(self) -> str:
        if self.task.state == State.FAILED:
            return _STATES_BY_FAILURE_CAUSE.get(self.task.cause, "FAILED")
        return state_name(self.task.state)

    @property
    def reason(self) -> str:
        task = self.task
        if task.state in ACTIVE or task.state == State.COMPLETED:
            return "None"
        if task.is_finished and task.cause == "dependency":
            return REASON_NAMES[WaitReason.DEPENDENCY_FAILED]
        return REASON_NAMES.get(task_facts.reason(task, self.call.user).code, "None")

    @property
    def node_names(self) -> list[str]:
        return self.attempt.node_names if self.attempt else []

    @property
    def nodes(self) -> str:
        return hostlist.fold(self.node_names) if self.attempt else ""

    @property
    def nodes_or_reason(self) -> str:
        shows_reason = self.state in ("PENDING", "FAILED", "TIMEOUT", "OUT_OF_MEMORY")
        return f"({self.reason})" if shows_reason else self.nodes

    @property
    def partition(self) -> str:
        return ",".join(task_facts.queue_names(self.task, self.call.config))

    @property
    def request(self) -> ListedJob:
        """The job as it is now or, once the task has started, as it was then."""
        return self.task.request

    @property
    def time_limit(self) -> int | None:
        return (self.attempt or self.job).walltime_seconds

    @property
    def size(self) -> Size:
        holder = self.attempt or self.job
        return Size(holder.ncpus, holder.mem_bytes, holder.ngpus)

    @property
    def cpus(self) -> int:
        return self.size.cores

    @property
    def usage(self) -> Usage:
        return Usage(cpu_seconds=self.attempt.cpu_seconds if self.attempt else 0)

    @property
    def node_count(self) -> int:
        return len(self.node_names) if self.attempt else self.job.node_count

    @property
    def elapsed(self) -> float:
        return task_facts.elapsed(self.task, self.call.origin.now)

    @property
    def time_left(self) -> float | None:
        limit = self.time_limit
        return limit and max(limit - int(self.elapsed), 0)

    @property
    def started_at(self) -> datetime | None:
        return (self.attempt.started_at or self.attempt.dispatched_at) if self.attempt else None

    @property
    def ended_at(self) -> datetime | None:
        return self.task.ended_at

    @property
    def ends_at(self) -> datetime | None:
        if self.ended_at or not self.attempt or self.time_left is None:
            return self.ended_at
        return self.call.origin.now + timedelta(seconds=self.time_left)

    @property
    def exit_code(self) -> str:
        if not self.attempt or not self.task.is_finished:
            return "0:0"
        special = {"memory": "0:125", "launch": "0:53"}.get(self.task.cause)
        return special or f"{self.attempt.exit_code or 0}:{self.attempt.signal or 0}"

    @property
    def memory(self) -> str:
        """The memory as it was requested: for each core, or for each node."""
        request = self.request
        return formatting.size(
            request.spec.mem_per_cpu_bytes or request.mem_bytes // request.node_count
        )

    @property
    def tres(self) -> str:
        cores, mem_bytes, gpus = self.size
        text = f"cpu={cores},mem={formatting.size(mem_bytes)},node={self.node_count}"
        return f"{text},billing={self.billing}{formatting.gpu_tres(gpus, self._gpus_by_type(gpus))}"

    @property
    def billing(self) -> int:
        """The cores that it pays for, rounded down as in Slurm. Until it starts, the least."""
        if self.attempt:
            return int(self.attempt.rate.cores)
        config = self.call.config
        queue = config.queue_names[self.job.queue_id]
        return int(requested_rate(config.cluster, queue, self.size).cores)

    def _gpus_by_type(self, gpus: int) -> dict[str, int]:
        """Return the types of the job's GPUs. Those of a part are known only if all agree."""
        if not gpus:
            return {}
        if not self.attempt:
            return gpu_types.totals(self.request.spec)
        held = self.attempt.gpus_by_type
        if gpus == self.attempt.ngpus:
            return held
        return dict.fromkeys(held, gpus) if [*held.values()] == [self.attempt.ngpus] else {}

    @property
    def gres(self) -> str:
        request = self.request
        if not request.ngpus:
            return "N/A"
        counts = {f"{name}:": count for name, count in gpu_types.totals(request.spec).items()}
        counts[""] = request.ngpus - sum(counts.values())
        nodes = request.node_count
        return ",".join(f"gres:gpu:{name}{n // nodes}" for name, n in counts.items() if n)

    @property
    def features(self) -> str:
        return "|".join("&".join(names) for names in self.request.spec.features) or "(null)"

    @property
    def dependency(self) -> str:
        """The dependencies that are not met, as in `afterok:12(unfulfilled)`."""
        if not self.task.blocked:
            return "(null)"
        return dependency_lists.slurm_unmet(self.job.id, self.call) or "(null)"

    @property
    def restarts(self) -> int:
        return max(self.task.runs - 1, 0) if self.attempt else self.task.runs

    @property
    def points(self) -> Priority:
        """The parts of the job's priority."""
        if self._points is None:  # sprio shows five of them.
            self._points = self.call.estimator.priority(self.job, self.call.origin.now)
        return self._points

    @property
    def priority(self) -> int:
        """The total priority. As in Slurm, 0 means held."""
        return 0 if self.task.holds else max(self.points.total, 1)

    @property
    def starts_at(self) -> datetime | None:
        """When the task started, or is expected to start."""
        return self.started_at or task_facts.start_estimate(self.task, self.call.estimator).start

    def label(self, name: str, otherwise: str = "(null)") -> str:
        return self.job.spec.labels.get(name) or otherwise

    def visible_path(self, path: str) -> str:
        """Return one of the job's paths, or a placeholder if the caller may not see it."""
        return privacy.visible_path(self.call.user, pending_rows.status_model(self.task).job, path)

    @property
    def output_paths(self) -> task_facts.OutputPaths:
        return task_facts.output_paths(self.task, self.call.config.site, self.call.user)
