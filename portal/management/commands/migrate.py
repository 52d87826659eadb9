"""Django's `migrate` command, with the check that Fairway's own migration makes."""

from typing import Any

from django.core.management import CommandError
from django.core.management.commands import migrate

from portal.server import schema_upgrade


class Command(migrate.Command):
    """A `migrate` that refuses to change the tables while an earlier release is running."""

    def handle(self, *args: Any, **options: Any) -> None:
        if not (options["plan"] or options["check_unapplied"]):
            try:
                schema_upgrade.refuse_if_in_use()
            except schema_upgrade.InUseError as error:
                raise CommandError(f"the database {error}") from None
        super().handle(*args, **options)
