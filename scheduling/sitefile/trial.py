"""What `fairway up` adds so that a site takes jobs with nothing configured."""

import os
import pwd
import re
import socket

from django.contrib.auth.models import User

from nodes.models import Node
from scheduling.models import Membership, ParallelEnvironment, Profile, Project, Queue, Site


def _this_machine() -> str:
    short = socket.gethostname().partition(".")[0][:60]
    return short if re.fullmatch(r"[A-Za-z][\w-]*", short, re.A) else "local"


def make_operator() -> User:
    """Whoever runs the portal is its admin, and their jobs run under their own account."""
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


def make_defaults() -> None:
    if not Queue.objects.exists():
        Queue.objects.create(name="batch")
    if not Project.objects.exists():
        Project.objects.create(name="default", open=True)


def fill_gaps(operator: User, *, has_site_file: bool) -> None:
    if not has_site_file and not Node.objects.exists():
        Node.objects.create(name=_this_machine(), local=True)
        if not ParallelEnvironment.objects.exists():
            for name, rule in (("smp", "single"), ("mpi", "fill"), ("mpisingle", "single")):
                ParallelEnvironment.objects.create(name=name, rule=rule)
    make_defaults()
    if not operator.memberships.exists() and not Project.objects.filter(open=True).exists():
        project, _ = Project.objects.get_or_create(name="admins")
        Membership.objects.create(project=project, user=operator, lead=True)
