"""The small commands of a site's admin. Each imports the slow libraries that only it needs."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.conf import settings
from django.contrib.auth.models import User
from django.db import DatabaseError, OperationalError
from django.urls import reverse

from nodes.ssh import keys
from portal.cli import CommandError
from portal.config import home
from portal.server import outages, schema_upgrade
from scheduling.core.errors import printable, suggestion
from scheduling.models import LoginLink, Token


@contextmanager
def opening_database() -> Iterator[None]:
    try:
        yield
    except OperationalError as error:
        why = outages.explain(error)
        why = why if why == outages.DATABASE_FULL else printable(str(error))
        raise CommandError(f"cannot open the database: {why}") from None
    except DatabaseError as error:
        raise CommandError(f"cannot use the database: {printable(str(error))}") from None
    except (schema_upgrade.NewerError, schema_upgrade.InUseError) as error:
        raise CommandError(f"the database {error}") from None


def migrate() -> None:
    with opening_database():
        schema_upgrade.migrate()


@contextmanager
def reading(site_file: Path | None) -> Iterator[None]:
    from scheduling.sitefile import schema

    try:
        yield
    except schema.SiteFileError as error:
        raise CommandError(f"{site_file}: {error}") from None


def apply_site(options: Namespace) -> None:
    from scheduling.sitefile import applying, schema

    with reading(options.file):
        file = schema.read(options.file)
        migrate()
        warnings = applying.apply_file(file)
    print(f"Applied {options.file}")
    warn_of_contradictions(*warnings)


def warn_of_contradictions(*more: str) -> None:
    """All that stand. Few refuse a site file: see scheduling/config/change_checks.py."""
    from scheduling.config import validation

    for text in (*more, *(finding.text for finding in validation.find())):
        print(f"fairway: warning: {printable(text)}", file=sys.stderr)


def export_site(options: Namespace) -> None:
    from scheduling.sitefile import exporting

    migrate()
    print(exporting.export(), end="")


def print_ssh_key(options: Namespace) -> None:
    print(keys.public_line(keys.site_key(settings.SSH_KEY_FILE)), "fairway")


def _user(name: str) -> User:
    migrate()
    users = User.objects.filter(is_active=True)
    if user := users.filter(username=printable(name)).first():
        return user
    hint = suggestion(name, users.values_list("username", flat=True))
    raise CommandError(f"there is no active user {printable(name)}{hint}")


def print_token(options: Namespace) -> None:
    print(Token.issue(_user(options.user)))


def login_link(user: User) -> str:
    return home.address() + reverse("login-link", args=[LoginLink.issue(user)])


def print_link(options: Namespace) -> None:
    print(login_link(_user(options.user)))
