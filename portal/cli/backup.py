"""The subcommands `fairway backup` and `fairway restore`."""

import os
import signal
import stat
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from django.utils import timezone
from rich.console import Console

from portal.backup import BackupError, file, restoring, saving
from portal.cli import CommandError, admin
from portal.server import schema_upgrade
from scheduling.core import units
from scheduling.core.errors import printable
from scheduling.models import Charge, Job, SchedulerState

_FILE_NAME = "fairway-{}.backup"  # Used when the path is a directory.
_READABLE_WARNING = "the file is readable by anyone, and has the site's SSH key: `chmod 600` it"


@contextmanager
def _with_progress(failure: str) -> Iterator[saving.Progress]:
    """Yield a function that shows progress, and turn errors into "`failure`: cause".

    SIGTERM is treated like Ctrl-C, so that temporary files are removed and the transaction is
    undone.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with admin.reporting_database_errors(), ExitStack() as stack:
            status = Console(stderr=True, markup=False).status("Reading")
            if sys.stderr.isatty():
                stack.enter_context(status)
            yield status.update
    except BackupError as error:
        raise CommandError(printable(f"{failure}: {error}")) from None
    except OSError as error:
        raise CommandError(printable(f"{failure}: {_explain(error)}")) from None
    except KeyboardInterrupt:
        raise CommandError(printable(f"{failure}: it was interrupted")) from None


def _explain(error: OSError) -> str:
    text = str(error.strerror or error)
    if isinstance(error, PermissionError):
        text += "; for a file that this account cannot reach, give - and let the shell open it"
    return text


def _contents(counts: dict[str, int]) -> str:
    """Describe a backup by its jobs and charges, given the row count of each table."""
    jobs, charges = (counts.get(model._meta.db_table, 0) for model in (Job, Charge))
    return f"{units.format_count(jobs, 'job')} and {units.format_count(charges, 'charge')}"


def save(options: Namespace) -> None:
    path = Path(options.path)
    is_piped = options.path == "-"
    if not is_piped and os.path.isdir(path):
        path /= _FILE_NAME.format(f"{timezone.now():%Y%m%dT%H%M%SZ}")
    name = "standard output" if is_piped else path
    output = _stream(sys.stdout.fileno()) if is_piped else _new_file(path)
    with _with_progress(f"nothing was saved to {name}") as progress, output as out:
        counts = saving.save(out, progress)
    print(printable(f"Saved {_contents(counts)} to {name}"), file=sys.stderr)


@contextmanager
def _stream(target: int | Path) -> Iterator[IO[bytes]]:
    """Write directly to a descriptor, pipe or device. A regular file is made private and synced."""
    with open(target, "wb", closefd=isinstance(target, Path)) as out:
        if out.isatty():
            raise BackupError("it is a terminal")
        mode = os.fstat(out.fileno()).st_mode
        is_file = stat.S_ISREG(mode)
        if is_file:
            try:
                os.fchmod(out.fileno(), 0o600)
            except PermissionError:  # Another account's shell has opened it.
                if mode & 0o007:
                    print(f"fairway: warning: {_READABLE_WARNING}", file=sys.stderr)
        yield out
        out.flush()
        if is_file:
            os.fsync(out.fileno())


@contextmanager
def _new_file(path: Path) -> Iterator[IO[bytes]]:
    """Write a backup atomically, so that an earlier one stays until the new one is whole."""
    if path.exists() and not path.is_file():
        with _stream(path) as out:
            yield out
        return
    path = path.resolve()
    with suppress(FileNotFoundError), path.open("rb") as old:
        if path.stat().st_size and not file.is_backup(old):
            raise BackupError("it exists, and is not a backup")
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".fairway-")
    try:
        with open(descriptor, "wb") as out:
            yield out
            out.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
    with suppress(OSError):  # Not every file system can sync a directory.
        os.fsync(os.open(path.parent, os.O_RDONLY))


def _open(text: str) -> IO[bytes]:
    """Open the backup to restore: "-", a file, or a directory that holds exactly one backup."""
    if text == "-":
        if sys.stdin.isatty():
            raise BackupError("it is a terminal")
        return sys.stdin.buffer
    path = Path(text)
    if path.is_dir():
        backups = sorted(path.glob(_FILE_NAME.format("*")))
        if len(backups) != 1:
            raise BackupError(f"it is a directory with {len(backups)} backups: name one")
        [path] = backups
    return path.open("rb")


def _as_of(header: file.Header) -> str:
    return f"as of {timezone.localtime(header.made_at):%Y-%m-%d %H:%M:%S %Z}"


def restore(options: Namespace) -> None:
    name = "standard input" if options.path == "-" else options.path
    if options.check:
        with (
            _with_progress(f"{name} cannot be restored"),
            _open(options.path) as source,
            file.open_reader(source) as backup,
        ):
            counts = restoring.check(backup)
        print(f"The backup is whole: {_contents(counts)}, {_as_of(backup.header)}")
        return
    from portal.cli import services

    with (
        _with_progress(f"nothing was restored from {name}") as progress,
        _open(options.path) as source,
    ):
        services.lock_service("scheduler")
        services.lock_service("web")
        with schema_upgrade.lock():
            restoring.refuse_unless_empty()
            with file.open_reader(source) as backup:
                notes = restoring.restore(backup, progress, is_rehearsal=options.rehearsal)
    counts = {model._meta.db_table: model.objects.count() for model in (Job, Charge)}
    print(f"Restored {_contents(counts)}, {_as_of(backup.header)}.")
    print(f"The next job will be number {SchedulerState.objects.get().next_number}.")
    for note in notes:
        print(printable(note))
