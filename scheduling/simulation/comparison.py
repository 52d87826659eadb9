"""Simulates the site's history under its present and under changed settings, and compares them.

The result is plain data, which `Replay.result` stores and the what-if page shows.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from scheduling.core import units
from scheduling.simulation import history
from scheduling.simulation.engine import Arrival, Simulation, summary
from scheduling.simulation.history import AdmissionResult, JobHistory, PastJob, SiteSettings

HISTORY_DAYS = 30
MAX_RUNS = 200_000
MAX_JOBS_LISTED = 100  # For each effect on jobs.
_EFFECTS = ("refused", "rerouted", "cut_short", "left_out")
ASSUMPTIONS = (
    f"Each task that was submitted in the last {HISTORY_DAYS} days and has finished comes again "
    "when it was free to start, and runs once, for as long as its last run did. Users do not "
    "adapt.",
    "The cluster starts empty, with all of today's nodes in service and all queues open, and "
    "fair share starts from nothing. So compare the two columns, and not one with the real waits.",
    "A job whose walltime equals its queue's default, or its maximum if there is no default, is "
    "taken to have named none. It gets the new default, and is cut short if it ran for longer.",
    "Allocations, reservations, caps on queued jobs, arrays' own limits and jobs' own priorities "
    "are left out. Leads' caps on core-hours count from nothing. A dependency ends when it really "
    "did. Fair share is worked out once an hour.",
)


class _Effect(NamedTuple):
    """What the changed settings do to one job, apart from changing its wait."""

    kind: str  # One of `_EFFECTS`.
    explanation: str


class _Figures(NamedTuple):
    """The summaries of one simulation."""

    total: dict[str, float]
    by_project: dict[str, dict[str, float]]


def compare(
    present: SiteSettings, changed: SiteSettings, on_progress: Callable[[int], None]
) -> dict[str, Any]:
    """Return the comparison. `on_progress` is called with the percentage that is done."""
    past = history.read(HISTORY_DAYS, MAX_RUNS)
    admitted_before = history.admit(past, present)
    admitted_after = history.admit(past, changed)
    affected_jobs = _affected_jobs(past, admitted_before, admitted_after)
    # A job that the present settings refuse is left out of both simulations. It would otherwise
    # show as a difference that the changes did not make.
    admitted_after = [
        new if old.request else old
        for old, new in zip(admitted_before, admitted_after, strict=True)
    ]
    before = _simulate(past, admitted_before, present, lambda done: on_progress(int(50 * done)))
    after = _simulate(past, admitted_after, changed, lambda done: on_progress(int(50 + 50 * done)))
    no_jobs = summary([], 0)
    projects = [
        {"name": name, "present": figures, "changed": after.by_project.get(name, no_jobs)}
        for name, figures in sorted(before.by_project.items())
    ]
    return {
        "is_whole": past.is_complete,
        "present": before.total,
        "changed": after.total,
        "projects": projects,
        **affected_jobs,
    }


def _affected_jobs(
    past: JobHistory, before: list[AdmissionResult], after: list[AdmissionResult]
) -> dict[str, dict[str, Any]]:
    """Return, for each effect, how many jobs it applies to, and the newest of those jobs."""
    by_effect: dict[str, list[dict[str, Any]]] = {kind: [] for kind in _EFFECTS}
    for job in reversed(past.jobs):
        if effect := _effect_on(job, before[job.request_index], after[job.request_index]):
            project = past.requests[job.request_index].project.name
            entry = {"id": job.id, "name": job.name, "project": project, "why": effect.explanation}
            by_effect[effect.kind].append(entry)
    return {
        kind: {"count": len(jobs), "jobs": jobs[:MAX_JOBS_LISTED]}
        for kind, jobs in by_effect.items()
    }


def _effect_on(job: PastJob, old: AdmissionResult, new: AdmissionResult) -> _Effect | None:
    if not old.request:
        return _Effect("left_out", old.refusal)
    if not new.request:
        return _Effect("refused", new.refusal)
    longest = max(run.seconds for run in job.runs)
    if new.walltime < min(longest, old.walltime):
        ran = units.format_duration(longest)
        limit = units.format_duration(new.walltime)
        return _Effect("cut_short", f"it ran for {ran}, and would be killed after {limit}")
    if new.request.queues != old.request.queues:
        old_queues = ", ".join(old.request.queues)
        new_queues = ", ".join(new.request.queues)
        return _Effect("rerouted", f"from {old_queues} to {new_queues}")
    return None


def _simulate(
    past: JobHistory,
    admitted: list[AdmissionResult],
    settings: SiteSettings,
    on_progress: Callable[[float], None],
) -> _Figures:
    """Run one simulation. `on_progress` is called with the fraction of its jobs that have ended."""

    def after_pass(simulation: Simulation, _: object) -> None:
        on_progress(simulation.finished / len(simulation.jobs))

    simulation = history.build_simulation(past, admitted, settings)
    simulation.run(after_pass)
    cores = sum(host.cores for host in simulation.cluster.hosts)
    jobs_by_project: defaultdict[str, list[Arrival]] = defaultdict(list)
    for job in simulation.jobs:
        jobs_by_project[job.owner.project].append(job)
    by_project = {name: summary(jobs, cores) for name, jobs in jobs_by_project.items()}
    return _Figures(summary(simulation.jobs, cores), by_project)
