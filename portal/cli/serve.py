"""`fairway serve`: one service of a production site. It makes no admin, and no node."""

import os
import socket
from argparse import Namespace

from portal.cli import CommandError, services
from portal.cli.services import gunicorn_app
from portal.config import home
from scheduling.db.locking import scheduler_lock
from scheduling.models import Site
from scheduling.sitefile import trial


def run(options: Namespace) -> None:
    is_web, has_port = options.service == "web", options.port is not None
    if has_port and not is_web:
        raise CommandError("the scheduler listens on no port")
    services.refuse_if_running(options.service)
    web = [gunicorn_app.listen(options.host, options.port)] if has_port else []
    services.migrate_and_claim(options.service)
    with scheduler_lock():
        trial.make_defaults()
        if (site := Site.objects.get()).operator:  # Whose jobs, in a trial, may run as root.
            site.operator = None
            site.save()
    if has_port:
        gunicorn_app.record_address(web[0])
    if is_web:
        web.append(gunicorn_app.listen_for_commands(home.WEB))
    notices = os.environ.pop("NOTIFY_SOCKET", "")  # Or gunicorn would write to it too.
    services.run(lambda: _announce(options.service, notices), scheduler=not is_web, web=web)


def _announce(service: str, address: str) -> None:
    where = f", for {home.address()}/" if service == "web" else ""
    print(f"Fairway is ready: {service}{where}", flush=True)
    if address:  # As sd_notify(3) describes.
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.sendto(b"READY=1", f"\0{address[1:]}" if address[0] == "@" else address)
