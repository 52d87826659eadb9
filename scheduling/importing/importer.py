"""The entry point of all imports, for `fairway import` and the admin's import page."""

from collections.abc import Callable, Sequence
from zoneinfo import ZoneInfo

from scheduling.importing.history import READERS, HistoryImporter
from scheduling.importing.people import PeopleImporter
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
    """Import files of one of the `KINDS` or, without `apply`, report what that would change.

    `time_zone`, `project` (for runs that name none) and `author` are for past accounting. With
    `bind`, a user who has no Unix account gets the one of the same name.
    """
    if kind not in READERS:
        return PeopleImporter(kind, bind=bind).run(sources, apply=apply)
    history = HistoryImporter(kind, ZoneInfo(time_zone) if time_zone else None, project, author)
    return history.run(sources, apply=apply, progress=progress)
