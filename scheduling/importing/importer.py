"""The one way in, for the command and the page."""

from collections.abc import Callable, Sequence
from zoneinfo import ZoneInfo

from scheduling.importing.history import READERS, History
from scheduling.importing.people import People
from scheduling.importing.report import Report
from scheduling.importing.sources import Source

KINDS = {
    "users": "Users, as CSV",
    "projects": "Projects, members and allocations, as CSV",
    "sacct": "Slurm: the output of sacct --parsable2",
    "pbs": "PBS or Torque: accounting logs",
    "sge": "Grid Engine: the accounting file",
}


def run(
    kind: str,
    sources: Sequence[Source],
    *,
    apply: bool = False,
    time_zone: str = "",
    project: str = "",
    bind: bool = False,
    author: str = "",
    progress: Callable[[int], None] = lambda records: None,
) -> Report:
    if kind not in READERS:
        return People(kind, bind=bind).run(sources, apply=apply)
    history = History(kind, ZoneInfo(time_zone) if time_zone else None, project, author)
    return history.run(sources, apply=apply, progress=progress)
