"""Describes a job with PBS's attributes, for `qstat -f`, qstat's tables and qselect."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from portal.commands.common import dependency_lists, task_facts
from portal.commands.common.call import Call
from portal.commands.common.pending_rows import ListedJob, ListedTask, job_model, task_model
from portal.commands.pbs import ids
from scheduling import privacy
from scheduling.core import units
from scheduling.core.jobspec import Chunk, JobSpec
from scheduling.core.states import ACTIVE, State
from scheduling.dialects.pbs import exit_status
from scheduling.indices import IndexSet
from scheduling.mail.compose import resources_used
from scheduling.models import Attempt, Job

Attributes = dict[str, Any]


class Entry(NamedTuple):
    """One entry of qstat: a job with all its tasks, or one subjob of an array."""

    job: ListedJob
    tasks: Sequence[ListedTask]
    is_subjob: bool = False

    @property
    def task(self) -> ListedTask | None:
        """The entry's one task, or None for a whole array."""
        return self.tasks[0] if self.is_subjob or not self.job.array else None

    @property
    def attempt(self) -> Attempt | None:
        return self.task.attempt if self.task else None

    @property
    def letter(self) -> str:
        """The entry's job_state, such as Q or R."""
        return ids.task_letter(self.tasks[0]) if self.is_subjob else ids.job_letter(self.job)

    def id(self, call: Call) -> str:
        return ids.task_id(self.tasks[0], call) if self.is_subjob else ids.job_id(self.job, call)


def size(number: int) -> str:
    """Write a number of bytes as PBS does, such as `4gb`."""
    return units.format_exact_size(number).lower()


def exec_host(attempt: Attempt) -> str:
    """Write an attempt's nodes as `n01/0*4+n02/0`."""
    return "+".join(
        f"{share.node}/0*{share.ncpus}" if share.ncpus > 1 else f"{share.node}/0"
        for share in attempt.shares
    )


def exec_vnode(attempt: Attempt) -> str:
    """Write an attempt's resources as `(n01:ncpus=4:mem=1024kb)+...`."""
    vnodes = []
    for share in attempt.shares:
        gpus = f":ngpus={share.ngpus}" if share.ngpus else ""
        vnodes.append(f"({share.node}:ncpus={share.ncpus}:mem={share.mem_bytes // 1024}kb{gpus})")
    return "+".join(vnodes)


def comment(entry: Entry, call: Call) -> str:
    """Return PBS's comment: where the job ran and how it ended, or why it is not running."""
    if attempt := entry.attempt:
        when = call.local_time(attempt.dispatched_at)
        text = f"Job run at {when:%a %b %d at %H:%M} on {exec_vnode(attempt)}"
        task = attempt.task
        message = privacy.visible_text(call.user, job_model(entry.job), task.message)
        if task.state == State.COMPLETED:
            return f"{text} and finished"
        verb = "was terminated" if task.state == State.CANCELLED else "failed"
        if task.is_finished:
            return f"{text} and {verb}: {message}"
        return f"{text}. {message}" if message else text
    if entry.letter == "B":
        when = call.local_time(entry.job.started_at or call.origin.now)
        return f"Job Array Began at {when:%a %b %d at %H:%M}"
    tasks: Sequence[ListedTask] = [entry.task] if entry.task else entry.job.live_tasks
    if tasks:
        text = task_facts.explanation(tasks[0], call.estimator, call.user)
    else:
        text = privacy.visible_reason(call.user, job_model(entry.job))
    return f"Not Running: {text}" if text and entry.letter not in "FX" else text


def resource_list(job: Job) -> Attributes:
    spec = job.spec
    resources = {
        "mem": size(job.mem_bytes),
        "mpiprocs": sum(chunk.count * (chunk.mpiprocs or 0) for chunk in spec.chunks),
        "ncpus": job.ncpus,
        "ngpus": job.ngpus,
        "nodect": spec.chunk_count,
        "place": (spec.place or "free") + (":excl" if spec.exclusive else ""),
        "select": "+".join(_chunk_text(chunk, spec) for chunk in spec.chunks),
        "requirements": spec.requirements,
        "qos": spec.qos,
        "walltime": job.walltime_seconds and units.format_duration(job.walltime_seconds),
        **spec.job_resources,
    }
    return {name: value for name, value in sorted(resources.items()) if value}


def _chunk_text(chunk: Chunk, spec: JobSpec) -> str:
    memory = chunk.mem_bytes or spec.total_mem_bytes // spec.chunk_count
    parts = {"ncpus": chunk.ncpus, "mem": memory and size(memory), "ngpus": chunk.ngpus}
    parts |= {"mpiprocs": chunk.mpiprocs, "ompthreads": chunk.ompthreads, "host": chunk.host}
    named = (f"{name}={value}" for name, value in (parts | chunk.resources).items() if value)
    return ":".join([str(chunk.count), *named])


def job_attributes(entry: Entry, call: Call) -> Attributes:
    """Return the attributes that `qstat -f` shows, in PBS's order, without empty ones."""
    job = job_model(entry.job)
    task = task_model(entry.task) if entry.task else None
    attempt = entry.attempt
    spec = privacy.visible_spec(call.user, job)

    def date(moment: datetime | None) -> str | None:
        return call.local_time(moment).ctime() if moment else None

    stdout, stderr = task_facts.output_paths(entry.tasks[0], call.config.site, call.user)
    status = None
    if task:
        started = attempt.started_at if attempt else None
        ended = task.ended_at
        if attempt:
            status = exit_status.attempt_status(attempt.cause, attempt.exit_code, attempt.signal)
    else:
        started = job.started_at
        ended = job.ended_at
        status = exit_status.array_status(job.state, job.aborted_count)
        stdout = _with_index_placeholder(stdout, entry.tasks[0].first_index)
        stderr = _with_index_placeholder(stderr, entry.tasks[0].first_index)
    holds = _hold_types(entry)
    mail_points = spec.mail_events + ("j" if spec.mail_each_task and job.array else "")
    starts = (task_facts.start_estimate(t, call.estimator).start for t in entry.tasks)
    expected = next(filter(None, starts), None)
    used = attempt and resources_used(attempt)
    if used and task:
        used["walltime"] = units.format_duration(task_facts.elapsed(task, call.origin.now))
    attributes: Attributes = {
        "Job_Name": job.name,
        "Job_Owner": f"{job.account}@{spec.submit_host}",
        "resources_used": used,
        "job_state": entry.letter,
        "queue": call.config.queue_names[job.queue_id],
        "server": call.config.site.name,
        "Account_Name": spec.labels.get("account"),
        "Checkpoint": _checkpoint(spec),
        "ctime": date(job.submitted_at),
        "depend": dependency_lists.pbs_depend(job.id, call) if job.dependency_count else None,
        "Error_Path": f"{spec.submit_host}:{stderr}",
        "exec_host": attempt and exec_host(attempt),
        "exec_vnode": attempt and exec_vnode(attempt),
        "Execution_Time": date(job.not_before),
        "Hold_Types": holds or "n",
        "Join_Path": {"out": "oe", "error": "eo"}.get(spec.join, "n"),
        "Keep_Files": "oed",
        "Mail_Points": mail_points or "n",
        "Mail_Users": ",".join(spec.mail_to),
        "mtime": date(ended or started or job.submitted_at),
        "Output_Path": f"{spec.submit_host}:{stdout}",
        "Priority": spec.priority,
        "qtime": date(job.submitted_at),
        "Rerunable": str(spec.rerunnable),
        "Resource_List": resource_list(task.request if task else job),
        "stime": date(started),
        "obittime": date(ended),
        "Shell_Path_List": spec.shell,
        "stagein": _staging(spec, "in"),
        "stageout": _staging(spec, "out"),
        "Variable_List": _variables(job) if job.is_open_to(call.user) else None,
        "comment": comment(entry, call),
        "etime": None if holds else date(job.not_before or job.submitted_at),
        "estimated": {"start_time": date(expected)} if expected else None,
        "run_count": task and task.runs,
        "Exit_status": status if ended else None,
        **_array_attributes(entry, call),
        "project": spec.project,
    }
    return {name: value for name, value in attributes.items() if value not in (None, "")}


def _with_index_placeholder(path: str, index: int) -> str:
    """Turn one subjob's output path into that of the whole array."""
    suffix = f".{index}"
    return f"{path.removesuffix(suffix)}.^array_index^" if path.endswith(suffix) else path


def _hold_types(entry: Entry) -> str:
    """Return the letters of the entry's holds. PBS shows an unmet dependency as a system hold."""
    holds: set[str] = set()
    for task in entry.tasks:
        if not task.is_finished:
            holds.update(task.holds)
            if task.blocked:
                holds.add("s")
    return "".join(kind for kind in "uos" if kind in holds)


def _staging(spec: JobSpec, direction: str) -> str:
    files = (file for file in spec.staging if file.direction == direction)
    return ",".join(f"{file.job_path}@{file.host}:{file.storage_path}" for file in files)


def _variables(job: Job) -> dict[str, str]:
    launch = task_facts.launch(job)
    spec = job.spec
    origin = {"PBS_O_WORKDIR": spec.submit_dir, "PBS_O_HOST": spec.submit_host}
    return {**launch["environment"], **origin, **launch["named"]}


def _array_attributes(entry: Entry, call: Call) -> Attributes:
    job = job_model(entry.job)
    if entry.is_subjob:
        return {"array_id": ids.job_id(job, call), "array_index": entry.tasks[0].first_index}
    if not job.array:
        return {}
    counts: Counter[str] = Counter()
    for task in job.live_tasks:
        word = "Exiting" if task.state == State.EXITING else "Running"
        counts[word if task.state in ACTIVE else "Queued"] += len(task.indices)
    counts["Expired"] = job.finished_count
    waiting = IndexSet(p for t in job.live_tasks if t.state not in ACTIVE for p in t.indices.ranges)
    words = ("Queued", "Running", "Exiting", "Expired")
    return {
        "array": "True",
        "array_state_count": " ".join(f"{word}:{counts[word]}" for word in words),
        "array_indices_submitted": job.array,
        "array_indices_remaining": str(waiting) or "-",
        "max_run_subjobs": job.array_limit,
    }


def _checkpoint(spec: JobSpec) -> str:
    """Return the job's checkpoint request as a value of `-c`, whichever options it used."""
    if spec.checkpoint_method == "none":
        return "n"
    if spec.checkpoint_seconds:
        return f"c={-(-spec.checkpoint_seconds // 60)}"
    if spec.checkpoint_seconds is None and spec.dialect == "pbs" and spec.checkpoint:
        return spec.checkpoint
    return "s" if spec.checkpoint or spec.checkpoint_method else "u"
