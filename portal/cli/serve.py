"""`fairway serve`: runs one service of a production site.

Unlike `fairway up`, it creates no admin user and no node.
"""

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
    is_web = options.service == "web"
    has_port = options.port is not None
    if has_port and not is_web:
        raise CommandError("the scheduler listens on no port")
    services.refuse_if_running(options.service)
    web_listeners = [gunicorn_app.listen(options.host, options.port)] if has_port else []
    services.migrate_and_lock(options.service)
    with scheduler_lock():
        trial.ensure_queue_and_project()
        site = Site.objects.get()
        if site.operator:  # The user who ran `fairway up`, whose jobs may run as root.
            site.operator = None
            site.save()
    if has_port:
        gunicorn_app.record_address(web_listeners[0])
    if is_web:
        web_listeners.append(gunicorn_app.listen_on_unix_socket(home.NGINX_SOCKET))
    # The variable is removed, or gunicorn would report to systemd too.
    notify_socket = os.environ.pop("NOTIFY_SOCKET", "")
    services.run(
        lambda: _announce(options.service, notify_socket), scheduler=not is_web, web=web_listeners
    )


def _announce(service: str, address: str) -> None:
    """Print that the service is ready, and notify systemd at `address` if there is one."""
    where = f", for {home.address()}/" if service == "web" else ""
    print(f"Fairway is ready: {service}{where}", flush=True)
    if address:  # As sd_notify(3) describes.
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.sendto(b"READY=1", f"\0{address[1:]}" if address[0] == "@" else address)
