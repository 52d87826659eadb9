"""What `fairway up` creates so that a trial site takes jobs with nothing configured."""

import os
import pwd
import re
import socket

from django.contrib.auth.models import User

from nodes.models import Node
from scheduling.models import Membership, ParallelEnvironment, Profile, Project, Queue, Site


def _local_node_name() -> str:
    short = socket.gethostname().partition(".")[0][:60]
    return short if re.fullmatch(r"[A-Za-z][\w-]*", short, re.A) else "local"


def ensure_operator() -> User:
    """Make whoever runs the portal an admin, whose jobs run under their own Unix account."""
    account = pwd.getpwuid(os.getuid()).pw_name
    if not (user := User.objects.filter(username=account).first()):
        user = User.objects.create_user(account)
    user.is_active = user.is_staff = user.is_superuser = True
    user.save()
    Profile.objects.get_or_create(user=user, defaults={"account": account})
    site = Site.objects.get()
    site.operator = user
    site.save()
    return user


def ensure_queue_and_project() -> None:
    """Create a queue and an open project if the site has none."""
    if not Queue.objects.exists():
        Queue.objects.create(name="batch")
    if not Project.objects.exists():
        Project.objects.create(name="default", open=True)


def ensure_usable_site(operator: User, *, has_site_file: bool) -> None:
    """Add what the operator still needs to run a job: a node, a queue and a project."""
    if not has_site_file and not Node.objects.exists():
        Node.objects.create(name=_local_node_name(), local=True)
        if not ParallelEnvironment.objects.exists():
            for name, rule in (("smp", "single"), ("mpi", "fill"), ("mpisingle", "single")):
                ParallelEnvironment.objects.create(name=name, rule=rule)
    ensure_queue_and_project()
    if not operator.memberships.exists() and not Project.objects.filter(open=True).exists():
        project, _ = Project.objects.get_or_create(name="admins")
        Membership.objects.create(project=project, user=operator, lead=True)
