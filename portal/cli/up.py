"""`fairway up`: prepares a trial site, and then runs all of its services in the foreground."""

import shlex
from argparse import Namespace

from django.contrib.auth.models import User

from nodes.models import Node
from portal.cli import admin, services
from portal.cli.services import gunicorn_app
from portal.config import home
from scheduling.db.locking import scheduler_lock
from scheduling.sitefile import applying, schema, trial


def run(options: Namespace) -> None:
    # Every check that can fail comes before anything is changed.
    with admin.reporting_site_file_errors(options.site):
        site_file = schema.read(options.site) if options.site else None
        services.refuse_if_running("scheduler", "web")
        web = gunicorn_app.listen(options.host, options.port)
        services.migrate_and_lock("scheduler", "web")
        with scheduler_lock():
            warnings = applying.apply_file(site_file) if site_file else []
            operator = trial.ensure_operator()
            trial.ensure_usable_site(operator, has_site_file=site_file is not None)
    if site_file:
        admin.print_config_warnings(*warnings)
    gunicorn_app.record_address(web)
    services.run(lambda: _announce(operator), scheduler=True, web=[web])


def _announce(operator: User) -> None:
    lines = [
        f"The node {node} takes no jobs: {node.problem}"
        for node in Node.objects.all()
        if node.problem
    ]
    lines += [
        f"Fairway is ready at {home.address()}/",
        f"Sign in as {operator.username}, once, with {admin.login_link(operator)}",
        f'For qsub, sbatch and the rest: export PATH={shlex.quote(str(home.COMMANDS))}:"$PATH"',
    ]
    print("\n".join(lines), flush=True)
