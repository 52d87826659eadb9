"""`fairway simulate`: a trace, or the site's own history, through the real planner."""

import json
from argparse import Namespace

from rich.console import Console
from rich.progress import Progress

from portal.cli import CommandError, set_up_django
from scheduling.core import units
from scheduling.core.errors import printable
from scheduling.simulation import swf
from scheduling.simulation.engine import Simulation, summary

_LABELS = {
    "jobs": "jobs",
    "unfinished": "jobs that never ended",
    "left_out": "jobs left out",
    "mean_wait_s": "mean wait",
    "max_wait_s": "longest wait",
    "mean_bounded_slowdown": "mean bounded slowdown",
    "utilisation": "utilisation",
}


def run(options: Namespace) -> None:
    if options.trace and options.cpus and not (options.history or options.site):
        _replay_trace(options)
    elif options.history and not (options.trace or options.cpus or options.policy):
        _replay_history(options)
    else:
        raise CommandError("give TRACE --cpus N [--policy NAME], or --history DAYS [--site FILE]")


def _play(simulation: Simulation, title: str) -> dict[str, float]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task(title, total=len(simulation.jobs))

        def show(simulation: Simulation, _: object) -> None:
            if simulation.finished % 64 == 0:
                progress.update(bar, completed=simulation.finished)

        simulation.run(show)
    return summary(simulation.jobs, _cores(simulation))


def _cores(simulation: Simulation) -> int:
    return sum(host.cores for host in simulation.cluster.hosts)


def _text(key: str, value: float) -> str:
    return (
        units.clock(value)
        if key.endswith("_s")
        else f"{value:.1%}"
        if key == "utilisation"
        else f"{value:,}"
    )


def _replay_trace(options: Namespace) -> None:
    try:
        jobs, left_out = swf.read(options.trace, options.cpus)
    except swf.TraceError as error:
        raise CommandError(printable(f"{options.trace}: {error}")) from None
    cluster = swf.cluster_of(options.cpus, options.policy or "site")
    found = _play(Simulation(cluster, jobs), "Replaying") | {"left_out": left_out}
    lines = (f"{label:<22} {_text(key, found[key]):>12}" for key, label in _LABELS.items())
    print(json.dumps(found) if options.json else "\n".join(lines))


def _replay_history(options: Namespace) -> None:
    set_up_django()
    from portal.cli import admin
    from scheduling.simulation import history
    from scheduling.sitefile import schema

    with admin.reading(options.site):
        changes = {
            "present": None,
            **({"changed": schema.read(options.site)} if options.site else {}),
        }
        admin.migrate()
        settings = {name: history.setting(file) for name, file in changes.items()}
    totals, projects, past = {}, {}, history.read(options.history)
    if not past.jobs:
        raise CommandError(
            f"no job was submitted and ran in the last {units.counted(options.history, 'day')}"
        )
    for name, setting in settings.items():
        simulation = history.simulation(past, history.judge(past, setting), setting)
        refused = sum(len(job.runs) for job in past.jobs) - len(simulation.jobs)
        totals[name] = _play(simulation, f"Replaying under the {name} settings")
        totals[name]["refused"] = refused
        projects[name] = {
            project: summary(
                [j for j in simulation.jobs if j.owner.project == project], _cores(simulation)
            )
            for project in sorted({wish.project.name for wish in past.wishes})
        }
    if options.json:
        results = {name: {**totals[name], "projects": projects[name]} for name in totals}
        print(json.dumps(results.pop("changed", results["present"]) | results))
        return
    rows = {
        label: [_text(key, t[key]) for t in totals.values()]
        for key, label in (_LABELS | {"refused": "jobs refused"}).items()
        if key != "left_out"
    }
    for project in projects["present"]:
        rows[f"mean wait in {project}"] = [
            units.clock(p[project]["mean_wait_s"]) for p in projects.values()
        ]
    width = max(map(len, rows))
    for label, cells in {"": list(totals), **rows}.items():
        print(f"{label:<{width}}", *(f"{cell:>12}" for cell in cells))
