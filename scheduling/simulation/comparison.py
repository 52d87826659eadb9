"""One history under two settings, side by side, as plain data."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from scheduling.core import units
from scheduling.simulation import history
from scheduling.simulation.engine import Arrival, Simulation, summary
from scheduling.simulation.history import Past, PastJob, Setting, Verdict

DAYS, MAX_RUNS, MAX_NAMED = 30, 200_000, 100
ASSUMPTIONS = (
    f"Each task that was submitted in the last {DAYS} days and has finished comes again when it "
    "was free to start, and runs once, for as long as its last run did. Users do not adapt.",
    "The cluster starts empty, with all of today's nodes in service and all queues open, and "
    "fair share starts from nothing. So compare the two columns, and not one with the real waits.",
    "A job whose walltime equals its queue's default, or its maximum if there is no default, is "
    "taken to have named none. It gets the new default, and is cut short if it ran for longer.",
    "Allocations, reservations, caps on queued jobs, arrays' own limits and jobs' own priorities "
    "are left out. Leads' caps on core-hours count from nothing. A dependency ends when it really "
    "did. Fair share is worked out once an hour.",
)


def compare(present: Setting, changed: Setting, tell: Callable[[int], None]) -> dict[str, Any]:
    """`tell` hears how many percent are done."""
    past = history.read(DAYS, MAX_RUNS)
    before, after = history.judge(past, present), history.judge(past, changed)
    outcomes = defaultdict[str, list[dict[str, Any]]](list)
    for job in past.jobs:
        if found := _outcome(job, before[job.wish], after[job.wish]):
            wish = past.wishes[job.wish]
            about = {"id": job.id, "name": job.name, "project": wish.project.name}
            outcomes[found[0]].append(about | {"why": found[1]})
    # What today's settings refuse would show as a difference that the changes did not make.
    after = [new if old.request else old for old, new in zip(before, after, strict=True)]
    sides = {
        "present": _play(past, before, present, lambda part: tell(int(50 * part))),
        "changed": _play(past, after, changed, lambda part: tell(int(50 + 50 * part))),
    }
    nothing = summary([], 0)
    return {
        "is_whole": past.is_whole,
        **{side: whole for side, (whole, _) in sides.items()},
        "projects": [
            {"name": name, **{side: own.get(name, nothing) for side, (_, own) in sides.items()}}
            for name in sorted(sides["present"][1])
        ],
        **{
            kind: {"count": len(outcomes[kind]), "jobs": outcomes[kind][::-1][:MAX_NAMED]}
            for kind in ("refused", "rerouted", "cut_short", "left_out")
        },
    }


def _outcome(job: PastJob, old: Verdict, new: Verdict) -> tuple[str, str] | None:
    if not old.request:
        return "left_out", old.refusal
    if not new.request:
        return "refused", new.refusal
    longest = max(seconds for _, seconds in job.runs)
    if new.walltime < min(longest, old.walltime):
        ran, limit = units.clock(longest), units.clock(new.walltime)
        return "cut_short", f"it ran for {ran}, and would be killed after {limit}"
    if new.request.queues != old.request.queues:
        return (
            "rerouted",
            f"from {', '.join(old.request.queues)} to {', '.join(new.request.queues)}",
        )
    return None


def _play(
    past: Past, verdicts: list[Verdict], under: Setting, tell: Callable[[float], None]
) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    def after_pass(simulation: Simulation, _: object) -> None:
        tell(simulation.finished / len(simulation.jobs))

    (simulation := history.simulation(past, verdicts, under)).run(after_pass)
    cores = sum(host.cores for host in simulation.cluster.hosts)
    projects = defaultdict[str, list[Arrival]](list)
    for job in simulation.jobs:
        projects[job.owner.project].append(job)
    return summary(simulation.jobs, cores), {n: summary(own, cores) for n, own in projects.items()}
