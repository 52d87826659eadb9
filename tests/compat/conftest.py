"""The site of support/centre.toml in the test's own process, for what needs no real job.

`cli` and `guest_cli` are the counterparts of the live site's shells, `sh` and `guest`.
"""

import tomllib
from datetime import UTC, datetime
from pathlib import Path

import pytest
from django.core import mail

from tests.support.clock import all_clocks_frozen_at
from tests.support.commands import Commands
from tests.support.loop import Loop
from tests.support.mail import send_due_mail
from tests.support.site_rows import apply_to_empty_site

CENTRE = Path(__file__).parents[1] / "support" / "centre.toml"
SCRIPT = "#!/bin/sh\ntrue\n"


def sent_mail():
    """Send the mail that is due, and return the lines of each message sent so far."""
    send_due_mail()
    return [message.body.splitlines() for message in mail.outbox]


@pytest.fixture
def site_file():
    return CENTRE.read_text().replace("\nNODE\n", "\nlocal = true\n")


@pytest.fixture
def loop(db, settings, site_file):
    settings.TIME_ZONE = "UTC"
    with all_clocks_frozen_at(datetime(2031, 3, 12, 9, tzinfo=UTC)) as clock:
        loop = Loop(clock)
        users = [{"name": "boss", "admin": True}, {"name": "guest"}]
        apply_to_empty_site({"users": users, **tomllib.loads(site_file)})
        loop.run_until_idle()
        yield loop


@pytest.fixture
def cli(loop):
    """The commands of the site's admin."""
    return Commands("boss", loop)


@pytest.fixture
def guest_cli(loop):
    """The commands of an ordinary user."""
    return Commands("guest", loop)
