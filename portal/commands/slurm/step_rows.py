"""The rows of a job's steps, for sacct, squeue, sstat and scontrol: its script's, and srun's."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime

from portal.commands.common import chunks
from portal.commands.slurm.records import JobRecord, Usage
from scheduling.accounting.step_records import StepsOfAttempts, Totals
from scheduling.core.size import Size
from scheduling.models import Step

_STATES = {"out of memory": "OUT_OF_MEMORY", "lost": "NODE_FAIL"}  # The others keep their words.


@dataclass(slots=True, kw_only=True)
class BatchRecord(JobRecord):
    """The row of the job's script. Without steps it has the job's whole size and use."""

    steps: Totals

    @property
    def name(self) -> str:
        return self.step

    @property
    def node_names(self) -> list[str]:
        names = self.attempt.node_names if self.attempt else []
        return names[:1] if self.steps.steps else names

    @property
    def size(self) -> Size:
        assert self.attempt
        share = self.attempt.shares[0]
        on_first_node = Size(share.ncpus, share.mem_bytes, share.ngpus)
        return on_first_node if self.steps.steps else self.attempt.size

    @property
    def usage(self) -> Usage:
        attempt = self.attempt
        assert attempt
        cpu_seconds = max(attempt.cpu_seconds - self.steps.cpu_seconds, 0)
        resident, virtual = attempt.peak_mem_bytes, attempt.peak_vmem_bytes
        if attempt.script_peak_mem_bytes is not None:
            resident = virtual = attempt.script_peak_mem_bytes
        node = attempt.node_name
        return Usage(1, cpu_seconds, cpu_seconds, resident, 0, node, resident, virtual, virtual)


@dataclass(slots=True, kw_only=True)
class StepRecord(JobRecord):
    """The row of a step that srun ran."""

    stored: Step

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def state(self) -> str:
        return _STATES.get(self.stored.state, self.stored.state.upper())

    @property
    def node_names(self) -> list[str]:
        return self.stored.node_names

    @property
    def size(self) -> Size:
        return Size(self.stored.ncpus, self.stored.mem_bytes, self.stored.ngpus)

    @property
    def time_limit(self) -> int | None:
        return self.stored.time_limit_seconds

    @property
    def elapsed(self) -> float:
        return self.stored.elapsed_seconds(self.call.origin.now)

    @property
    def started_at(self) -> datetime | None:
        return self.stored.started_at

    @property
    def ended_at(self) -> datetime | None:
        return self.stored.end

    @property
    def exit_code(self) -> str:
        step = self.stored
        return "0:125" if step.cause == "memory" else f"{step.exit_code}:{step.signal}"

    @property
    def usage(self) -> Usage:
        step = self.stored
        return Usage(
            step.ntasks,
            step.cpu_seconds,
            step.min_cpu_seconds,
            step.max_rss_bytes,
            step.max_rss_rank,
            step.attempt.placement[step.max_rss_node]["name"],
            step.total_rss_bytes,
            step.max_vmem_bytes,
            step.total_vmem_bytes,
        )


def highest_exit_code(job: JobRecord) -> str:
    """Return the job's DerivedExitCode. As in Slurm, an exit code counts for more than a signal."""
    code = number = 0
    if (attempt := job.attempt) and attempt.script_peak_mem_bytes is not None:  # It has had steps.
        worst = attempt.steps.order_by("-exit_code", "-signal").values_list("exit_code", "signal")
        code, number = worst.first() or (0, 0)
    return f"{code}:{number}"


def with_steps(jobs: Iterable[JobRecord], *, only_running: bool = False) -> Iterator[JobRecord]:
    """Yield each job's row, and after it those of its steps."""
    for chunk in chunks.split(jobs, chunks.ROWS):
        attempts = [job.attempt for job in chunk if job.attempt]
        steps = StepsOfAttempts(attempts, only_running=only_running)
        for job in chunk:
            yield job
            if not job.attempt or (only_running and job.attempt.ended_at):
                continue
            totals = steps.totals(job.attempt)
            # The script of a job that srun or salloc made only starts the steps.
            is_srun = totals.steps and job.job.spec.interactive and job.job.spec.dialect == "slurm"
            if not (is_srun or job.attempt.job.het_offset):
                yield BatchRecord(job.task, job.call, "batch", steps=totals)
            for step in steps.of(job.attempt):
                yield StepRecord(job.task, job.call, str(step.number), stored=step)


def running_steps(jobs: Iterable[JobRecord]) -> Iterator[JobRecord]:
    return (row for row in with_steps(jobs, only_running=True) if row.step)
