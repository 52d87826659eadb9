"""`fairway backup` and `fairway restore`."""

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

_IN_A_DIRECTORY = "fairway-{}.backup"
_OPEN_TO_ALL = "the file is readable by anyone, and has the site's SSH key: `chmod 600` it"


@contextmanager
def _working(failure: str) -> Iterator[saving.Progress]:
    """Whatever ends the block, its drafts are removed and its transaction is undone."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with admin.opening_database(), ExitStack() as stack:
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
    hint = "; for a file that this account cannot reach, give - and let the shell open it"
    return f"{error.strerror or error}{hint * isinstance(error, PermissionError)}"


def _contents(counts: dict[str, int]) -> str:
    jobs, charges = (counts.get(model._meta.db_table, 0) for model in (Job, Charge))
    return f"{units.counted(jobs, 'job')} and {units.counted(charges, 'charge')}"


def save(options: Namespace) -> None:
    path, is_piped = Path(options.path), options.path == "-"
    if not is_piped and os.path.isdir(path):
        path /= _IN_A_DIRECTORY.format(f"{timezone.now():%Y%m%dT%H%M%SZ}")
    name = "standard output" if is_piped else path
    output = _stream(sys.stdout.fileno()) if is_piped else _new_file(path)
    with _working(f"nothing was saved to {name}") as progress, output as to:
        counts = saving.save(to, progress)
    print(printable(f"Saved {_contents(counts)} to {name}"), file=sys.stderr)


@contextmanager
def _stream(target: int | Path) -> Iterator[IO[bytes]]:
    with open(target, "wb", closefd=isinstance(target, Path)) as to:
        if to.isatty():
            raise BackupError("it is a terminal")
        if is_file := stat.S_ISREG(mode := os.fstat(to.fileno()).st_mode):
            try:
                os.fchmod(to.fileno(), 0o600)
            except PermissionError:  # Another account's shell has opened it.
                if mode & 0o007:
                    print(f"fairway: warning: {_OPEN_TO_ALL}", file=sys.stderr)
        yield to
        to.flush()
        if is_file:
            os.fsync(to.fileno())


@contextmanager
def _new_file(path: Path) -> Iterator[IO[bytes]]:
    """An earlier backup stays until the new one is whole."""
    if path.exists() and not path.is_file():
        with _stream(path) as to:
            yield to
        return
    path = path.resolve()
    with suppress(FileNotFoundError), path.open("rb") as old:
        if path.stat().st_size and not file.is_backup(old):
            raise BackupError("it exists, and is not a backup")
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".fairway-")
    try:
        with open(descriptor, "wb") as to:
            yield to
            to.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    with suppress(OSError):  # Not every file system can sync a directory.
        os.fsync(os.open(path.parent, os.O_RDONLY))


def _open(text: str) -> IO[bytes]:
    if text == "-":
        if sys.stdin.isatty():
            raise BackupError("it is a terminal")
        return sys.stdin.buffer
    if (path := Path(text)).is_dir():
        if len(found := sorted(path.glob(_IN_A_DIRECTORY.format("*")))) != 1:
            raise BackupError(f"it is a directory with {len(found)} backups: name one")
        [path] = found
    return path.open("rb")


def _origin(header: file.Header) -> str:
    return f"as of {timezone.localtime(header.made_at):%Y-%m-%d %H:%M:%S %Z}"


def restore(options: Namespace) -> None:
    name = "standard input" if options.path == "-" else options.path
    if options.check:
        with (
            _working(f"{name} cannot be restored"),
            _open(options.path) as source,
            file.reading(source) as backup,
        ):
            counts = restoring.check(backup)
        print(f"The backup is whole: {_contents(counts)}, {_origin(backup.header)}")
        return
    from portal.cli import services

    with _working(f"nothing was restored from {name}") as progress, _open(options.path) as source:
        services.claim("scheduler")
        services.claim("web")
        with schema_upgrade.lock():
            restoring.refuse_unless_empty()
            with file.reading(source) as backup:
                notes = restoring.restore(backup, progress, is_rehearsal=options.rehearsal)
    counts = {model._meta.db_table: model.objects.count() for model in (Job, Charge)}
    print(f"Restored {_contents(counts)}, {_origin(backup.header)}.")
    print(f"The next job will be number {SchedulerState.objects.get().next_number}.")
    for note in notes:
        print(printable(note))
