"""The `fairway` command. What it does not know, it hands to Django's manage.py."""

import gc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from portal.cli.parser import WITH_DJANGO, build


class CommandError(Exception):
    """Printed as one message, with exit status 1."""


@contextmanager
def loading() -> Iterator[None]:
    """What is loaded lasts as long as the process, so the collector need never search it.

    That saves a third of a small command's time, and keeps pages shared with forked processes.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(10_000)  # At Python's 700, a list of jobs is searched over and over.
        gc.enable()


def set_up_django() -> None:
    import django
    from django.core.exceptions import ImproperlyConfigured

    try:
        django.setup()
    except OSError as error:
        raise CommandError(f"cannot use {error.filename}: {error.strerror}") from None
    except (ImproperlyConfigured, ValueError, KeyError) as error:
        raise CommandError(f"a FAIRWAY_* variable is wrong: {error}") from None


def main() -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "portal.settings"
    parser, own = build()
    is_django_check = sys.argv[1:2] == ["check"] and "--deploy" in sys.argv  # Ours reads a script.
    if is_django_check or (sys.argv[1:] and sys.argv[1] not in (*own, "-h", "--help", "--version")):
        from django.core.management import execute_from_command_line

        execute_from_command_line()
        return
    options = parser.parse_args()
    module, _, function = options.handler.partition(".")
    try:
        with loading():
            if module in WITH_DJANGO:
                set_up_django()
            handler = getattr(importlib.import_module(f"portal.cli.{module}"), function)
        handler(options)
    except CommandError as error:
        sys.exit(f"fairway: {error}")
    except Exception as error:
        if why := importlib.import_module("portal.server.outages").explain(error):
            sys.exit(f"fairway: {why}")
        raise
    finally:
        gc.freeze()  # Or the interpreter would search everything once more as it ends.
