"""The entry point of all imports, for `fairway import` and the admin's import page."""

import logging
from collections.abc import Callable, Sequence
from zoneinfo import ZoneInfo

from scheduling.accounting import daily_rollups
from scheduling.db import slices
from scheduling.importing.history import READERS, HistoryImporter
from scheduling.importing.people import PeopleImporter
from scheduling.importing.report import Report
from scheduling.importing.sources import Source

log = logging.getLogger(__name__)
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

    `progress` gets the number of records that are done. An import that stops logs that number.
    """
    done = 0

    def after_slice(records: int) -> None:
        nonlocal done
        done = records
        progress(records)
        if apply and kind in READERS:  # Or the admins' overview would be behind for minutes.
            daily_rollups.catch_up(daily_rollups.BATCH_SIZE)
        slices.check_client()

    importer: PeopleImporter | HistoryImporter
    if kind in READERS:
        zone = ZoneInfo(time_zone) if time_zone else None
        importer = HistoryImporter(kind, zone, project, author)
    else:
        importer = PeopleImporter(kind, bind=bind)
    try:
        return importer.run(sources, apply=apply, progress=after_slice)
    except BaseException:
        if apply:
            log.warning("an import of %s stopped after %d records; repeat it to go on", kind, done)
        raise
