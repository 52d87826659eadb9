"""`fairway simulate`: replays a trace, or the site's own history, through the real planner."""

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


def _run_with_progress(simulation: Simulation, title: str) -> dict[str, float]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task(title, total=len(simulation.jobs))

        def show(simulation: Simulation, _: object) -> None:
            if simulation.finished % 64 == 0:
                progress.update(bar, completed=simulation.finished)

        simulation.run(show)
    return summary(simulation.jobs, _total_cores(simulation))


def _total_cores(simulation: Simulation) -> int:
    return sum(host.cores for host in simulation.cluster.hosts)


def _format_figure(key: str, value: float) -> str:
    if key.endswith("_s"):
        return units.format_duration(value)
    if key == "utilisation":
        return f"{value:.1%}"
    return f"{value:,}"


def _replay_trace(options: Namespace) -> None:
    try:
        jobs, left_out = swf.read(options.trace, options.cpus)
    except swf.TraceError as error:
        raise CommandError(printable(f"{options.trace}: {error}")) from None
    cluster = swf.single_node_cluster(options.cpus, options.policy or "site")
    figures = _run_with_progress(Simulation(cluster, jobs), "Replaying") | {"left_out": left_out}
    lines = (
        f"{label:<22} {_format_figure(key, figures[key]):>12}" for key, label in _LABELS.items()
    )
    print(json.dumps(figures) if options.json else "\n".join(lines))


def _replay_history(options: Namespace) -> None:
    """Replay recent jobs under the present settings and, with --site, under changed ones too."""
    set_up_django()
    from portal.cli import admin
    from scheduling.simulation import history
    from scheduling.sitefile import schema

    with admin.reporting_site_file_errors(options.site):
        changes: dict[str, schema.SiteFile | None] = {"present": None}
        if options.site:
            changes["changed"] = schema.read(options.site)
        admin.migrate()
        settings = {name: history.settings_with(file) for name, file in changes.items()}
    past = history.read(options.history)
    if not past.jobs:
        raise CommandError(
            f"no job was submitted and ran in the last {units.format_count(options.history, 'day')}"
        )
    totals = {}
    projects: dict[str, dict[str, dict[str, float]]] = {}
    for name, setting in settings.items():
        simulation = history.build_simulation(past, history.admit(past, setting), setting)
        refused = sum(len(job.runs) for job in past.jobs) - len(simulation.jobs)
        totals[name] = _run_with_progress(simulation, f"Replaying under the {name} settings")
        totals[name]["refused"] = refused
        projects[name] = {}
        for project in sorted({request.project.name for request in past.requests}):
            jobs = [job for job in simulation.jobs if job.owner.project == project]
            projects[name][project] = summary(jobs, _total_cores(simulation))
    if options.json:
        # The top level has the figures of the changed settings, or else of the present ones.
        results = {name: {**totals[name], "projects": projects[name]} for name in totals}
        print(json.dumps(results.pop("changed", results["present"]) | results))
    else:
        _print_comparison(totals, projects)


def _print_comparison(
    totals: dict[str, dict[str, float]], projects: dict[str, dict[str, dict[str, float]]]
) -> None:
    """Print a table with a column for each set of settings."""
    rows = {}
    for key, label in (_LABELS | {"refused": "jobs refused"}).items():
        if key != "left_out":
            rows[label] = [_format_figure(key, figures[key]) for figures in totals.values()]
    for project in projects["present"]:
        waits = (by_project[project]["mean_wait_s"] for by_project in projects.values())
        rows[f"mean wait in {project}"] = [units.format_duration(wait) for wait in waits]
    width = max(map(len, rows))
    for label, cells in {"": list(totals), **rows}.items():
        print(f"{label:<{width}}", *(f"{cell:>12}" for cell in cells))
