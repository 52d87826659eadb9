"""`fairway import`: brings in users, projects, past jobs or Slurm's settings from files."""

import getpass
import sys
from argparse import Namespace

from django.core.exceptions import ValidationError

from nodes.models import plain_name
from portal.cli import CommandError
from portal.cli.admin import migrate
from scheduling.admin import site_changes
from scheduling.config.change_checks import Contradiction
from scheduling.importing import importer, slurm
from scheduling.importing.history import READERS
from scheduling.importing.report import Report
from scheduling.importing.sources import Source
from scheduling.models.people import check_time_zone
from scheduling.sitefile import schema


def _validate_options(options: Namespace) -> None:
    is_history = options.kind in READERS
    for flag, value, applies, check in (
        ("--time-zone", options.time_zone, options.kind == "sacct", check_time_zone),
        ("--project", options.project, is_history, plain_name),
        ("--bind", options.bind, options.kind in ("users", "projects"), bool),
    ):
        if value and not applies:
            raise CommandError(f"{flag} has no meaning for {options.kind}")
        try:
            if value:
                check(value)
        except ValidationError as error:
            raise CommandError(f"{flag}: {error.messages[0]}") from None


def _print_report(report: Report) -> None:
    for title, figure in report.totals.items():
        print(f"{title}: {figure}")
    bad_lines = list(report.bad)
    if report.unnamed:
        bad_lines.append(f"and {report.unnamed:,} more")
    sections = dict(report.sections)
    if bad_lines:
        sections["Bad lines"] = bad_lines
    for title, lines in sections.items():
        print(f"\n{title}:", *lines, sep="\n  ")
    hint = " Add --apply to import it." if report.may_apply and not report.is_applied else ""
    print(f"\n{report.verdict}{hint}")


def run(options: Namespace) -> None:
    _validate_options(options)
    migrate()
    is_settings = options.kind in slurm.TRANSLATORS
    report = _import_settings(options) if is_settings else _import_records(options)
    _print_report(report)
    if report.bad_count:
        sys.exit(1)


def _import_settings(options: Namespace) -> Report:
    path, *others = options.files
    if others:
        raise CommandError("name one file; gres.conf and topology.conf are read beside slurm.conf")
    report = Report(all_or_nothing=True)
    tables = slurm.TRANSLATORS[options.kind](path, report)
    if not report.bad_count:
        try:
            file = schema.parse(tables)
            changes, warnings = site_changes.apply(file, prune=False, dry_run=not options.apply)
        except (schema.SiteFileError, Contradiction) as error:
            report.add_bad_line(str(path), None, error)
        else:
            for title, lines in (("Changes", changes), ("Warnings", warnings)):
                for line in lines:
                    report.add(title, line)
            report.has_news, report.is_applied = bool(changes), options.apply
    return report


def _import_records(options: Namespace) -> Report:
    done = 0

    def show_progress(records: int) -> None:
        nonlocal done
        done = records
        if sys.stderr.isatty():
            print(f"{records:,} records done", end="\r", file=sys.stderr)

    try:
        report = importer.run(
            options.kind,
            [Source(path, str(path)) for path in options.files],
            apply=options.apply,
            time_zone=options.time_zone,
            project=options.project,
            bind=options.bind,
            author=getpass.getuser(),
            progress=show_progress,
        )
    except KeyboardInterrupt:
        advice = "repeat the command to go on, and nothing is doubled"
        raise CommandError(f"stopped after {done:,} records; {advice}") from None
    if sys.stderr.isatty():
        print(end="\x1b[K", file=sys.stderr, flush=True)  # Erase the progress line.
    return report
