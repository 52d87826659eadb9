"""Explaining to a user what went wrong with a job, and what to do about it."""

import signal
from dataclasses import dataclass, replace

from django.db.models import Count, Min

from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.states import State
from scheduling.core.units import format_count, format_duration, format_size
from scheduling.models import Attempt, Job, Task
from scheduling.reports import resource_advice

_SEE_OUTPUT = "The end of its output usually says why."
_CRASH = "That is a fault in the program, or in a library that it loads."
_ADVICE_BY_EXIT_STATUS = {
    126: (
        "A command could not be run",
        "A file in the script is not executable, or is a directory. Try chmod +x on it.",
    ),
    127: (
        "A command was not found",
        "Its output names the command. Check the spelling, load its module or activate its "
        "environment in the script, and write ./program for one in the working directory.",
    ),
}
_ADVICE_BY_SIGNAL = {
    "SIGSEGV": f"It touched memory that is not its own, or overflowed its stack. {_CRASH}",
    "SIGBUS": "A file that it had mapped was cut short, or a disk or /dev/shm was full.",
    "SIGABRT": "It stopped itself, as on a failed assertion or an uncaught exception. "
    + _SEE_OUTPUT,
    "SIGFPE": f"It divided by zero, or trapped an invalid number. {_CRASH}",
    "SIGILL": "It was probably built for a newer processor than this node's. Build it again "
    "without -march=native, or ask for nodes of the right kind.",
    "SIGKILL": "A person or a program killed it, or the node as a whole ran short of memory.",
    "SIGTERM": "A person or a program told it to stop. The history shows if that was done here.",
    "SIGPIPE": "It wrote to a pipe whose reader had ended, as when output is piped to head.",
    "SIGXCPU": "It passed its limit of CPU time. Raise that limit in the script's directives.",
    "SIGXFSZ": "It wrote a file larger than its limit. Raise that limit, or write less.",
    **dict.fromkeys(
        ("SIGUSR1", "SIGUSR2"), "That is usually a warning, which the script must catch with trap."
    ),
}
_ADVICE_BY_CAUSE = {
    "lost": (
        "Its node was lost",
        "That is seldom the job's fault, so run it again. If it happens every time, tell an admin.",
    ),
    "node": ("Its node was not fit to start it", "That is not the job's fault. Run it again."),
    "launch": (
        "It could not be started",
        "Check that the working directory, the output paths and the interpreter on the script's "
        "first line exist on the node, and that you may use them.",
    ),
    "stagein": (
        "Its input could not be staged in",
        "Check that the files exist on the host that you named, and that you may read them.",
    ),
    "stageout": (
        "Its results could not be staged out",
        "The work is done. Fetch the files from where they are kept, and do not run it again.",
    ),
    "failed": (
        "Another component of its job failed",
        "The components of a heterogeneous job end together. That component's page says more.",
    ),
    "dependency": (
        "A job that it depends on did not end as required",
        "Put that job right and submit it again, then submit a copy of this one to follow it.",
    ),
}


@dataclass(frozen=True)
class Diagnosis:
    """What happened to a job and what to do, with a suggested size if that would help."""

    cause: str  # A task's cause, or `oversized` for a job that succeeded.
    title: str
    detail: str
    advice: str
    mem_bytes: int | None = None  # This and the walltime are set only where they should change.
    walltime_seconds: int | None = None
    task: int | None = None  # In an array, the index of the task described.


def diagnose(job: Job, config: ClusterConfig, task: Task | None = None) -> Diagnosis | None:
    """Diagnose a job or one of its tasks, or return None if there is nothing to explain.

    For an array with no task given, the diagnosis is of the commonest cause of failure.
    """
    if job.spec.imported:  # Advice would be about another system, and a script that is not here.
        return None
    if job.state == "completed":
        return None if job.spec.interactive or job.het_size else _oversized(job, config)
    if task or not job.array:
        found = _diagnose_failure(task or job.tasks.get(), config)
        if found and job.het_size:  # One component cannot be resubmitted with another size.
            return replace(found, mem_bytes=None, walltime_seconds=None)
        return found
    if not (job.failed_count or job.cancelled_count or job.state == "held"):
        return None
    failed = job.tasks.exclude(cause__in=("", "cancelled")).exclude(state=State.COMPLETED)
    causes = failed.values("cause").annotate(rows=Count("*"), first=Min("first_index"))
    if not (commonest := causes.order_by("-rows", "first").first()):
        return None
    if not (example := job.tasks.filter(first_index=commonest["first"]).first()):
        return None
    diagnosis = _diagnose_failure(example, config)
    if not diagnosis or not example.runs:
        return diagnosis
    others = commonest["rows"] - 1
    alike = f" {format_count(others, 'other task')} failed in a like way." if others else ""
    detail = f"Task {example.first_index}: {diagnosis.detail}{alike}"
    return replace(diagnosis, detail=detail, task=example.first_index)


def _diagnose_failure(task: Task, config: ClusterConfig) -> Diagnosis | None:
    cause = task.cause
    detail = f"{task.message.rstrip('.')}."
    if cause in _ADVICE_BY_CAUSE:
        title, advice = _ADVICE_BY_CAUSE[cause]
        return Diagnosis(cause, title, detail, advice)
    attempt = task.attempts.order_by("id").last()
    if task.state not in (State.FAILED, State.ERROR) or not attempt:
        return None
    attempt.job = task.job
    if cause == "memory":
        return _out_of_memory(attempt, detail, config)
    if cause == "walltime":
        return _out_of_time(attempt, detail, bool(task.checkpoint), config)
    status = attempt.exit_status or 0
    name = next((known.name for known in signal.Signals if known == status - 128), "")
    # A shell exits with 128 plus the number of the signal that killed its child.
    if attempt.signal or name in _ADVICE_BY_SIGNAL:
        victim = "It" if attempt.signal else "A program in it"
        title = f"{victim} was killed by {name or 'a signal'}"
        return Diagnosis(cause, title, detail, _ADVICE_BY_SIGNAL.get(name, _SEE_OUTPUT))
    title, advice = _ADVICE_BY_EXIT_STATUS.get(
        status, ("The script reported an error", _SEE_OUTPUT)
    )
    return Diagnosis(cause, title, detail, advice)


def _out_of_memory(attempt: Attempt, detail: str, config: ClusterConfig) -> Diagnosis:
    if size := resource_advice.more_memory(attempt, config):
        advice = f"It was stopped before it showed how much it needs, so try {format_size(size)}."
    else:
        advice = (
            f"No node of the queue {attempt.queue} has more. Choose another queue, spread the "
            "job over more nodes, or give it less to do at once."
        )
    return Diagnosis("memory", "It ran out of memory", detail, advice, mem_bytes=size)


def _out_of_time(
    attempt: Attempt, detail: str, has_checkpoint: bool, config: ClusterConfig
) -> Diagnosis:
    seconds = None
    if attempt.job.spec.reservation and attempt.walltime_seconds != attempt.job.walltime_seconds:
        advice = "Its reservation ended. Run it in a longer one, or outside any."
    elif seconds := resource_advice.more_walltime(attempt, config):
        suggested = format_duration(seconds)
        advice = f"If its output shows that it was still making progress, try {suggested}."
        if has_checkpoint:
            advice += " A resubmitted job starts from the beginning."
    else:
        advice = (
            f"The queue {attempt.queue} allows no longer. Choose another queue, split the work, "
            "or have the job take checkpoints."
        )
    return Diagnosis("walltime", "It ran out of time", detail, advice, walltime_seconds=seconds)


def _oversized(job: Job, config: ClusterConfig) -> Diagnosis | None:
    """Diagnose a completed job that asked for far more memory or time than it used."""
    if not (attempt := job.attempts.order_by("id").last()):
        return None
    advice = resource_advice.ResourceAdvice(job, attempt, config)
    used = []
    if advice.mem_bytes:
        peak = format_size(advice.peak_mem_bytes)
        used.append(f"{peak} of its {format_size(attempt.mem_bytes)} of memory")
    if advice.walltime_seconds:
        asked = format_duration(job.walltime_seconds or 0)
        used.append(f"{format_duration(advice.running_seconds)} of its walltime of {asked}")
    if not used:
        return None
    return Diagnosis(
        "oversized",
        "It asked for far more than it used",
        f"{'No task used more than' if job.array else 'It used'} {', and '.join(used)}.",
        "A smaller job fits into more gaps, so it starts sooner.",
        advice.mem_bytes,
        advice.walltime_seconds,
    )
