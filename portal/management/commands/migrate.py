"""Django's `migrate`, which by hand must no more change the tables under an earlier release."""

from typing import Any

from django.core.management import CommandError
from django.core.management.commands import migrate

from portal import migrating


class Command(migrate.Command):
    def handle(self, *args: Any, **options: Any) -> None:
        if not (options["plan"] or options["check_unapplied"]):
            try:
                migrating.refuse_if_in_use()
            except migrating.InUseError as error:
                raise CommandError(f"the database {error}") from None
        super().handle(*args, **options)
