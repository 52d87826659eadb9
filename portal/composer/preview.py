"""What would become of a job, for showing before it is submitted."""

from dataclasses import dataclass
from datetime import datetime

from django.contrib.auth.models import User

from scheduling import outlook
from scheduling.accounting import ledger
from scheduling.dialects.spec import Submission
from scheduling.lifecycle.admission import admit
from scheduling.lifecycle.submitting import account_of
from scheduling.planner.cluster import BOUNDLESS
from scheduling.site_view import SiteView


@dataclass
class Preview:
    """The size is that of one task of an array. The cost is that of all, if they use their whole
    walltime, and None if there is no end to that. A balance of None has no limit."""

    queue: str
    project: str
    ncpus: int
    mem_bytes: int
    ngpus: int
    walltime_seconds: int | None
    task_count: int
    core_hours: float | None
    gpu_hours: float | None
    core_hours_left: float | None
    gpu_hours_left: float | None
    expected_start: datetime | None
    reason: str  # Empty if it would start now.
    advice: str
    warnings: list[str]


def preview(submission: Submission, user: User, view: SiteView) -> Preview:
    """Refuses as a submission would."""
    account_of(user)
    admitted = admit(submission, user, view)
    spec, project, warnings = admitted.spec, admitted.project.name, list(submission.warnings)
    reason, expected = outlook.try_submission(submission, admitted, user, view)
    if spec.workdir == "~" != spec.submit_dir and "_O_WORKDIR" not in submission.script:
        directive = "#$ -cwd" if spec.dialect == "sge" else "#PBS -d ."
        warnings.append(f"it starts in your home; add {directive} to start in {spec.submit_dir}")
    hours = len(spec.indices) * spec.walltime_seconds / 3600 if spec.walltime_seconds else None
    costs = [hours and hours * count for count in (spec.total_cpus, spec.total_gpus)]
    today = ledger.today()
    balance = ledger.balances(today).get(project, (BOUNDLESS, BOUNDLESS))
    left = [None if seconds > BOUNDLESS / 2 else seconds / 3600 for seconds in balance]
    for unit, cost, rest in zip(("core", "GPU"), costs, left, strict=True):
        if cost and rest is not None and cost > rest:
            warnings.append(f"it may cost more {unit}-hours than {project} has left")
    return Preview(
        queue=admitted.queue.name,
        project=project,
        ncpus=spec.total_cpus,
        mem_bytes=spec.total_mem_bytes,
        ngpus=spec.total_gpus,
        walltime_seconds=spec.walltime_seconds or None,
        task_count=len(spec.indices),
        core_hours=costs[0],
        gpu_hours=costs[1],
        core_hours_left=left[0],
        gpu_hours_left=left[1],
        expected_start=expected.start,
        reason=reason,
        advice=expected.advice,
        warnings=warnings,
    )
