"""The small admin subcommands (site, ssh-key, token, login-link), and helpers that others share.

Each function imports the slow libraries that only it needs.
"""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from django.conf import settings
from django.contrib.auth.models import User
from django.db import DatabaseError, OperationalError
from django.urls import reverse

from nodes.ssh import keys
from portal.cli import CommandError
from portal.config import home
from portal.server import outages, schema_upgrade
from scheduling.core.errors import did_you_mean, printable
from scheduling.models import LoginLink, Token

if TYPE_CHECKING:
    from scheduling.sitefile.schema import SiteFile


@contextmanager
def reporting_database_errors() -> Iterator[None]:
    """Turn the block's database errors into a CommandError."""
    try:
        yield
    except OperationalError as error:
        is_full = outages.explain(error) == outages.DATABASE_FULL
        reason = outages.DATABASE_FULL if is_full else printable(str(error))
        raise CommandError(f"cannot open the database: {reason}") from None
    except DatabaseError as error:
        raise CommandError(f"cannot use the database: {printable(str(error))}") from None
    except (schema_upgrade.NewerSchemaError, schema_upgrade.InUseError) as error:
        raise CommandError(f"the database {error}") from None


def migrate() -> None:
    """Bring the database up to date. Every subcommand that uses the database calls this first."""
    with reporting_database_errors():
        schema_upgrade.migrate()


@contextmanager
def reporting_site_file_errors(site_file: Path | None) -> Iterator[None]:
    """Turn the block's site file errors into a CommandError that names the file."""
    from scheduling.sitefile import schema

    try:
        yield
    except schema.SiteFileError as error:
        raise CommandError(f"{site_file}: {error}") from None


def apply_site(options: Namespace) -> None:
    from scheduling.sitefile import applying, schema

    with reporting_site_file_errors(options.file):
        file = schema.read(options.file)
        migrate()
        if options.prune or options.dry_run:
            _apply_and_list_changes(file, options)
            return
        warnings = applying.apply_file(file)
    print(f"Applied {options.file}")
    print_config_warnings(*warnings)


def _apply_and_list_changes(file: "SiteFile", options: Namespace) -> None:
    from scheduling.admin import site_changes
    from scheduling.config.change_checks import Contradiction

    try:
        changes, warnings = site_changes.apply(file, prune=options.prune, dry_run=options.dry_run)
    except Contradiction as contradiction:
        raise CommandError(f"{options.file}: {contradiction}") from None
    for line in changes:
        print(printable(line))
    if not options.dry_run:
        print(f"Applied {options.file}")
    else:
        print("This was a preview: nothing was changed." if changes else "Nothing would change.")
    for text in warnings:
        print(f"fairway: warning: {printable(text)}", file=sys.stderr)


def print_config_warnings(*other_warnings: str) -> None:
    """Print these warnings, and every problem that the site's configuration now has.

    Only a few problems make a site file be refused: see scheduling/config/change_checks.py.
    """
    from scheduling.config import validation

    for text in (*other_warnings, *(finding.text for finding in validation.find_contradictions())):
        print(f"fairway: warning: {printable(text)}", file=sys.stderr)


def export_site(options: Namespace) -> None:
    from scheduling.sitefile import exporting

    migrate()
    print(exporting.export(), end="")


def print_ssh_key(options: Namespace) -> None:
    print(keys.public_line(keys.site_key(settings.SSH_KEY_FILE)), "fairway")


def _active_user(name: str) -> User:
    migrate()
    users = User.objects.filter(is_active=True)
    if user := users.filter(username=printable(name)).first():
        return user
    hint = did_you_mean(name, users.values_list("username", flat=True))
    raise CommandError(f"there is no active user {printable(name)}{hint}")


def print_token(options: Namespace) -> None:
    print(Token.issue(_active_user(options.user)))


def login_link(user: User) -> str:
    """Return a new URL that signs the user in once."""
    return home.address() + reverse("login-link", args=[LoginLink.issue(user)])


def print_link(options: Namespace) -> None:
    print(login_link(_active_user(options.user)))
