"""`fairway job`: checkpoints or migrates running jobs, with an admin's rights."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from portal.cli import CommandError, admin
from scheduling.core import units
from scheduling.core.errors import RequestError, excerpt, printable
from scheduling.dialects import hostlist, values
from scheduling.lifecycle import action_runner, lookup, migration
from scheduling.lifecycle.change_set import Actor


def checkpoint(options: Namespace) -> None:
    _perform(migration.checkpoint(), options.jobs, "Asked for a checkpoint of")


def migrate(options: Namespace) -> None:
    try:
        nodes = hostlist.expand(options.to) if options.to is not None else []
    except ValueError as error:
        raise CommandError(printable(f"--to {excerpt(options.to)}: {error}")) from None
    _perform(migration.migrate(nodes, force=options.force), options.jobs, "Moving")


def _perform(action: action_runner.Action, ids: list[str], verb: str) -> None:
    admin.migrate()
    try:
        selections = [lookup.find(values.job_ref(text)) for text in ids]
    except RequestError as error:
        raise CommandError(str(error)) from None
    report(action_runner.perform(action, selections, Actor()), verb)


def report(results: Sequence[action_runner.Result], verb: str) -> None:
    """Print "`verb` job N" or the error for each result, and exit with status 1 if any failed."""
    for result in results:
        if result.refusal:
            print(f"fairway: {result.refusal}", file=sys.stderr)
        elif result.changes:
            tasks = (
                f"{units.format_count(len(result.changes), 'task')} of " if result.job.array else ""
            )
            print(f"{verb} {tasks}job {result.job.id}")
    if any(result.refusal for result in results):
        sys.exit(1)
