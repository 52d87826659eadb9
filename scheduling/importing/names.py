"""Mapping the users, projects and queues in imported records to this site's own.

Missing ones are created disabled or closed, so that they can only carry history.
"""

import re
from functools import cache

from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import User

from scheduling.importing.runs import ImportedRun
from scheduling.models import Membership, Profile, Project, Queue

UNNAMED = "imported"


@cache
def _valid_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]|\A[.-]", "_", text[:64])


class NameMapper:
    """The ids of the site's users, projects and queues by name, and the names that are `new`."""

    def __init__(self, project: str) -> None:
        self.users = dict(User.objects.values_list("username", "id"))
        self.projects = dict(Project.objects.values_list("name", "id"))
        self.queues = dict(Queue.objects.values_list("name", "id"))
        self.new: dict[str, set[str]] = {"users": set(), "projects": set(), "queues": set()}
        self._project = project
        # Where several users share an account, the one who has the account's name is chosen.
        self._user_by_account: dict[str, str] = {}
        for account, user in Profile.objects.values_list("account", "user__username"):
            if account not in self._user_by_account or account == user:
                self._user_by_account[account] = user
        newest_first = Membership.objects.order_by("-id")
        self._default_project_by_user = dict(
            newest_first.values_list("user__username", "project__name")
        )
        chosen = Profile.objects.exclude(default_project=None)
        self._default_project_by_user.update(
            chosen.values_list("user__username", "default_project__name")
        )
        self._spellings = {
            kind: {name.lower(): name for name in known}
            for kind, known in (("projects", self.projects), ("queues", self.queues))
        }

    def resolve(self, run: ImportedRun) -> tuple[str, str, str]:
        """Return the names that a run's user, project and queue have at this site."""
        user = self._user_by_account.get(run.user) or re.sub(r"[^\w.@+-]", "_", run.user[:64])
        if user not in self.users:
            self.new["users"].add(user)
        labelled = self._spellings["projects"].get(run.label.lower())
        project = (
            run.project or labelled or self._project or self._default_project_by_user.get(user, "")
        )
        return (
            user,
            self._match_name("projects", self.projects, project),
            self._match_name("queues", self.queues, run.queue),
        )

    def _match_name(self, kind: str, known: dict[str, int], text: str) -> str:
        """Return the site's spelling of a project or queue, which jobs name in any letter case."""
        name = _valid_name(text) or UNNAMED
        if name not in known:
            name = self._spellings[kind].setdefault(name.lower(), name)
        if name not in known:
            self.new[kind].add(name)
        return name

    def create_missing(self) -> None:
        """Create the new users, projects and queues. The caller must hold the scheduler lock."""
        for name in sorted(self.new["users"] - self.users.keys()):
            cannot_sign_in = {"is_active": False, "password": make_password(None)}
            self.users[name] = User.objects.get_or_create(cannot_sign_in, username=name)[0].pk
        for name in sorted(self.new["projects"] - self.projects.keys()):
            self.projects[name] = Project.objects.get_or_create(name=name)[0].pk
        for name in sorted(self.new["queues"] - self.queues.keys()):
            closed = {"enabled": False, "started": False}
            self.queues[name] = Queue.objects.get_or_create(closed, name=name)[0].pk
