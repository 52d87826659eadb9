"""The `fairway` command. Subcommands that it does not define go to Django's management commands."""

import gc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from portal.cli.parser import WITH_DJANGO, build


class CommandError(Exception):
    """A failure that is printed as one message, with exit status 1."""


@contextmanager
def loading_without_gc() -> Iterator[None]:
    """Turn the garbage collector off during the block, and then freeze what was loaded.

    Modules last as long as the process, so the collector need never scan them. That saves a third
    of a small command's time, and keeps memory pages shared with forked processes.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        # At Python's default of 700, a long list of jobs is scanned over and over.
        gc.set_threshold(10_000)
        gc.enable()


def set_up_django() -> None:
    """Set Django up, and turn a bad home directory or variable into a CommandError."""
    import django
    from django.core.exceptions import ImproperlyConfigured

    try:
        django.setup()
    except OSError as error:
        raise CommandError(f"cannot use {error.filename}: {error.strerror}") from None
    except (ImproperlyConfigured, ValueError, KeyError) as error:
        raise CommandError(f"a FAIRWAY_* variable is wrong: {error}") from None


def _watching_lock(module: str) -> AbstractContextManager[None]:
    """Watch a subcommand's holds of the scheduler lock. A service's processes watch their own."""
    if module not in WITH_DJANGO or module in ("up", "serve"):
        return nullcontext()
    from portal.monitoring import lock_monitor

    return lock_monitor.watching_subcommand(sys.argv[1])


def main() -> None:
    """Parse the arguments, then import and run the subcommand's handler."""
    os.environ["DJANGO_SETTINGS_MODULE"] = "portal.settings"
    parser, own_commands = build()
    # `fairway check` reads a job script, but `fairway check --deploy` is Django's.
    is_django_check = sys.argv[1:2] == ["check"] and "--deploy" in sys.argv
    if is_django_check or (
        sys.argv[1:] and sys.argv[1] not in (*own_commands, "-h", "--help", "--version")
    ):
        from django.core.management import execute_from_command_line

        execute_from_command_line()
        return
    options = parser.parse_args()
    module, _, function = options.handler.partition(".")
    try:
        with loading_without_gc():
            if module in WITH_DJANGO:
                set_up_django()
            handler = getattr(importlib.import_module(f"portal.cli.{module}"), function)
        with _watching_lock(module):
            handler(options)
    except CommandError as error:
        sys.exit(f"fairway: {error}")
    except Exception as error:
        if outage := importlib.import_module("portal.server.outages").explain(error):
            sys.exit(f"fairway: {outage}")
        raise
    finally:
        gc.freeze()  # Otherwise the interpreter would scan everything once more as it exits.
