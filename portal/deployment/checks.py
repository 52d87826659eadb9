"""The checks of a site's set-up that `fairway doctor` runs. Each finding says what to do."""

import http.client
import os
import smtplib
import ssl
import stat
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import cast

from django.conf import settings
from django.core import checks
from django.core.mail import get_connection
from django.core.mail.backends import smtp
from django.db import connection

from nodes.agent.protocol import Message
from nodes.control import preflight
from nodes.models import Node
from nodes.ssh import keys
from portal.config import home, site_url
from portal.models import Rehearsal
from portal.sign_on import checks as sign_on
from scheduling.cluster import node_access
from scheduling.models import Site

TIMEOUT_SECONDS = 10
CERTIFICATE_DAYS = 14
_POSTGRESQL_STATUS = """
    SELECT extract(epoch FROM clock_timestamp())::float, current_setting('fsync'),
        current_setting('synchronous_commit'), current_setting('server_encoding'),
        current_setting('max_connections')::int, (SELECT sum(numbackends) FROM pg_stat_database)"""


def check_controller() -> Iterator[str]:
    """Yield the problems of this controller: database, mail, file modes, sign-on and HTTPS."""
    yield from _check_database()
    yield from _check_mail()
    yield from _check_file_modes()
    yield from sign_on.findings()
    if settings.IS_DEPLOYED:
        if os.getuid() == 0:
            yield "Fairway runs as root: give it an account, as `fairway deploy controller` does"
        yield from _check_portal(settings.SITE_URL)
        messages = checks.run_checks(include_deployment_checks=True, tags=[checks.Tags.security])
        yield from (
            f"{message.id}: {message.msg}" for message in messages if not message.is_silenced()
        )


def check_nodes(inventories: Mapping[Node, Message]) -> Iterator[str]:
    """Yield the problems of nodes' clocks and confinement, given each node's inventory."""
    for node, inventory in inventories.items():
        warnings = [*preflight.clock_warnings(inventory.get("ahead", 0))]
        if node.cpus != 0 and node.facts.keys() >= {"root", "confinement"}:
            user = keys.parse_login(node.ssh).user if node.ssh else "Fairway's account"
            warnings += preflight.confinement_warnings(node.facts, user)
        yield from (f"{node}: {text}" for text in warnings)


def check_node_access() -> Iterator[str]:
    """Yield the nodes on which the site's rules for ssh or a private /tmp are not in force."""
    site = Site.objects.get()
    for node in Node.objects.filter(connected=True):
        yield from (f"{node}: {text}" for text in node_access.warnings(node, site))


def _check_database() -> Iterator[str]:
    if connection.vendor != "postgresql":
        if settings.IS_DEPLOYED:
            yield "The database is SQLite, which is for trials: move it to PostgreSQL"
        return
    asked_at = time.time()
    with connection.cursor() as cursor:
        cursor.execute(_POSTGRESQL_STATUS)
        now, fsync, synchronous_commit, encoding, limit, connections = cursor.fetchone()
    for text in preflight.clock_warnings(preflight.clock_offset_seconds(now, asked_at)):
        yield f"PostgreSQL: {text}"
    for name, value in (("fsync", fsync), ("synchronous_commit", synchronous_commit)):
        if value == "off":
            yield f"PostgreSQL: {name} is off, so a power cut could lose accepted jobs: turn it on"
    if encoding != "UTF8":
        yield f"PostgreSQL: the database is in {encoding}: restore a backup into one in UTF8"
    if connections > 0.9 * limit:
        yield f"PostgreSQL: {connections} of {limit} connections are in use: raise max_connections"


def _check_mail() -> Iterator[str]:
    backend = get_connection(timeout=TIMEOUT_SECONDS)
    if not isinstance(backend, smtp.EmailBackend):
        if settings.IS_DEPLOYED and not Rehearsal.objects.exists():
            yield "No mail is sent: set FAIRWAY_EMAIL_URL"
        return
    try:
        with backend:
            pass
    except (OSError, smtplib.SMTPException) as error:
        server = f"{settings.EMAIL_HOST}:{settings.EMAIL_PORT}"
        yield f"The mail server {server} cannot be used ({error}): check FAIRWAY_EMAIL_URL"


def _check_file_modes() -> Iterator[str]:
    secrets = (home.PRIVATE / "secret", settings.SSH_KEY_FILE)
    forbidden = dict.fromkeys((home.PRIVATE, home.LOGS, home.MAIL, *secrets), 0o077)
    public = (home.HOME, home.COMMANDS, home.SOCKET.parent)
    forbidden |= dict.fromkeys(public, 0o022)
    for path, bits in forbidden.items():
        if path.exists():
            status = path.stat()
            if status.st_mode & bits:
                yield f"{path} is open to other accounts: chmod {_mode(status) & ~bits:o} {path}"
            if status.st_uid != os.getuid():
                yield f"{path} belongs to another account than Fairway's: chown it"
    if name := os.environ.get("FAIRWAY_SETTINGS"):
        status = os.stat(name)
        if status.st_mode & 0o027:
            yield f"{name} is open to other accounts: chmod {_mode(status) & ~0o027:o} {name}"
    if settings.IS_DEPLOYED:
        for path in filter(Path.exists, {*public, *home.HOME.parents}):
            if not path.stat().st_mode & stat.S_IXOTH:
                yield f"Neither nginx nor users' commands can enter {path}: chmod o+x {path}"


def _mode(status: os.stat_result) -> int:
    return stat.S_IMODE(status.st_mode)


def _check_portal(url: str) -> Iterator[str]:
    """Request the sign-in page as a user would, and check the answer and the certificate."""
    host, port = site_url.host(url).strip("[]"), site_url.port(url)
    try:
        with closing(http.client.HTTPSConnection(host, port, timeout=TIMEOUT_SECONDS)) as https:
            https.request("GET", "/login/")
            expiry = str((cast(ssl.SSLSocket, https.sock).getpeercert() or {})["notAfter"])
            status = https.getresponse().status
    except ssl.SSLCertVerificationError as error:
        yield f"The certificate of {url} is not trusted here ({error.verify_message}): replace it"
    except (OSError, http.client.HTTPException) as error:
        yield f"{url} does not answer ({error}): check nginx, and the name in DNS"
    else:
        if ssl.cert_time_to_seconds(expiry) < time.time() + CERTIFICATE_DAYS * 86400:
            yield f"The certificate of {url} ends on {expiry}: renew it"
        if status >= 400:
            yield f"{url} answers with status {status}: see `systemctl status fairway-web`"
