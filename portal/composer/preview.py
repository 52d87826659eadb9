"""The preview of a job before it is submitted: its size, its cost and its expected start."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from django.contrib.auth.models import User

from scheduling.accounting import days, reservation_charges
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import charging
from scheduling.core.jobspec import JobSpec, Submission
from scheduling.core.size import Size
from scheduling.lifecycle.admission import Admitted, admit
from scheduling.lifecycle.submit import account_of
from scheduling.planner import billing
from scheduling.planner.bounds import largest_size, longest_run, smallest_size
from scheduling.planner.cluster import UNLIMITED
from scheduling.planner.matching import resolve
from scheduling.planner.resource_request import to_resource_request
from scheduling.reports import dry_run


@dataclass
class Preview:
    """What a job would get and cost.

    The size is the most that one task, or all the components, can be granted. The cost is that of
    all tasks if they use their whole walltime, and is None if it has no bound. A balance of None is
    unlimited.
    """

    queue: str
    project: str
    ncpus: int
    size_may_be_less: bool  # It depends on what is free when the job starts.
    mem_bytes: int
    ngpus: int
    walltime_seconds: int | None
    task_count: int
    core_hours: float | None
    gpu_hours: float | None
    core_hours_left: float | None
    gpu_hours_left: float | None
    expected_start: datetime | None
    never_starts: bool
    not_until: str  # What someone must do before it can start, if anything.
    reason: str  # Empty if it would start now.
    advice: str
    warnings: list[str]


def preview(submission: Submission, user: User, config: ClusterConfig) -> Preview:
    """Preview a submission. It is refused for the same reasons as a real one."""
    account_of(user)
    admitted = admit(submission, user, config, purpose="preview")
    spec = admitted.spec
    project = admitted.project.name
    warnings = list(submission.warnings)
    reason, expected = dry_run.estimate_start(submission, admitted, user, config)
    starts_at_home = spec.workdir == "~" and spec.submit_dir != "~"
    if starts_at_home and "_O_WORKDIR" not in submission.script:
        directive = "#$ -cwd" if spec.dialect == "sge" else "#PBS -d ."
        warnings.append(f"it starts in your home; add {directive} to start in {spec.submit_dir}")
    cluster = config.cluster
    quotes = [_quote(component, config) for component in admitted.components]
    largest = Size(*map(sum, zip(*(quote.largest for quote in quotes), strict=True)))
    seconds = quotes[0].seconds
    is_bounded = all(quote.is_known for quote in quotes)
    hours = len(spec.indices) * seconds / 3600 if seconds and is_bounded else None
    if len(quotes) > 1:
        warnings.append(
            f"it has {len(quotes)} components: the fields show the first, and the size is of all"
        )
    rate = charging.Rate(*map(sum, zip(*(quote.rate for quote in quotes), strict=True)))
    core_hours = hours and hours * rate.cores
    gpu_hours = hours and hours * rate.gpus
    if _may_lose_work(spec, config):
        warnings.append("if it is preempted or moved, and runs again, each run is charged")
    today = days.today()
    balance = reservation_charges.unreserved_balances(today).get(project, (UNLIMITED, UNLIMITED))
    core_hours_left, gpu_hours_left = (
        None if seconds > UNLIMITED / 2 else seconds / 3600 for seconds in balance
    )
    is_prepaid = cluster.is_prepaid(project, spec.reservation)
    for unit, cost, left in (
        ("core", core_hours, core_hours_left),
        ("GPU", gpu_hours, gpu_hours_left),
    ):
        if cost and left is not None and cost > left and not is_prepaid:
            warnings.append(f"it may cost more {unit}-hours than {project} has left")
    return Preview(
        queue=", ".join(dict.fromkeys(each.queue.name for each in admitted.components)),
        project=project,
        ncpus=largest.cores,
        size_may_be_less=any(quote.may_be_less for quote in quotes),
        mem_bytes=largest.mem_bytes,
        ngpus=largest.gpus,
        walltime_seconds=seconds,
        task_count=len(spec.indices),
        core_hours=core_hours,
        gpu_hours=gpu_hours,
        core_hours_left=core_hours_left,
        gpu_hours_left=gpu_hours_left,
        expected_start=expected.start,
        never_starts=expected.is_hopeless,
        not_until=expected.not_until,
        reason=reason,
        advice=expected.advice,
        warnings=warnings,
    )


class _Quote(NamedTuple):
    """The most that one task or component can get, and for how long."""

    largest: Size
    rate: charging.Rate
    seconds: int | None
    may_be_less: bool
    is_known: bool  # False while its nodes have not reported their cores.


def _quote(admitted: Admitted, config: ClusterConfig) -> _Quote:
    spec, cluster = admitted.spec, config.cluster
    resolved = resolve(cluster, to_resource_request(spec, cluster.resources))
    largest = largest_size(cluster, resolved)
    if largest.mem_bytes >= UNLIMITED / 2:  # The size of its nodes is not known yet.
        largest = largest._replace(mem_bytes=spec.total_mem_bytes)
    if not (is_known := largest.cores < UNLIMITED / 2**20):
        largest = largest._replace(cores=spec.total_cpus)
    smallest = [smallest_size(cluster, resolved, candidate) for candidate in resolved.candidates]
    may_be_less = any((s.cores, s.gpus) != (largest.cores, largest.gpus) for s in smallest)
    seconds = longest_run(cluster, resolved, spec.walltime_seconds)
    ranges = [billing.rate_range(cluster, resolved, each) for each in resolved.candidates]
    cores = max((each.most.cores for each in ranges), default=largest.cores)
    rate = charging.Rate(cores, largest.gpus).times(cluster.charge_factor(spec.qos))
    return _Quote(largest, rate, seconds, may_be_less, is_known)


def _may_lose_work(spec: JobSpec, config: ClusterConfig) -> bool:
    """Return whether the job may be requeued by preemption or by a workstation's owner."""
    queues = (config.cluster.queue_rule(name.partition("@")[0], spec.qos) for name in spec.queues)
    is_preemptible = any(queue.preemption == "requeue" for queue in queues)
    return spec.rerunnable and not spec.reservation and (is_preemptible or spec.harvest)
