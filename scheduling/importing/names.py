"""The users, projects and queues that records name. A new one can do nothing but have a history."""

import re
from functools import cache

from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import User

from scheduling.importing.runs import ImportedRun
from scheduling.models import Membership, Profile, Project, Queue

UNNAMED = "imported"


@cache
def _plain(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]|\A[.-]", "_", text[:64])


class Names:
    def __init__(self, project: str) -> None:
        self.users = dict(User.objects.values_list("username", "id"))
        self.projects = dict(Project.objects.values_list("name", "id"))
        self.queues = dict(Queue.objects.values_list("name", "id"))
        self.new: dict[str, set[str]] = {"users": set(), "projects": set(), "queues": set()}
        self._project = project
        self._bound: dict[str, str] = {}  # Of several users of an account, its namesake.
        for account, user in Profile.objects.values_list("account", "user__username"):
            if account not in self._bound or account == user:
                self._bound[account] = user
        newest_first = Membership.objects.order_by("-id")
        self._usual = dict(newest_first.values_list("user__username", "project__name"))
        self._spellings = {
            kind: {name.lower(): name for name in known}
            for kind, known in (("projects", self.projects), ("queues", self.queues))
        }

    def of(self, run: ImportedRun) -> tuple[str, str, str]:
        """Its user, project and queue, as this site calls them."""
        user = self._bound.get(run.user) or re.sub(r"[^\w.@+-]", "_", run.user[:64])
        if user not in self.users:
            self.new["users"].add(user)
        labelled = self._spellings["projects"].get(run.label.lower())
        project = run.project or labelled or self._project or self._usual.get(user, "")
        return (
            user,
            self._spelt("projects", self.projects, project),
            self._spelt("queues", self.queues, run.queue),
        )

    def _spelt(self, kind: str, known: dict[str, int], text: str) -> str:
        """Jobs name projects and queues in any letter case."""
        if (name := _plain(text) or UNNAMED) not in known:
            name = self._spellings[kind].setdefault(name.lower(), name)
        if name not in known:
            self.new[kind].add(name)
        return name

    def make(self) -> None:
        """Call with the turn."""
        for name in sorted(self.new["users"] - self.users.keys()):
            shut_out = {"is_active": False, "password": make_password(None)}
            self.users[name] = User.objects.get_or_create(shut_out, username=name)[0].pk
        for name in sorted(self.new["projects"] - self.projects.keys()):
            self.projects[name] = Project.objects.get_or_create(name=name)[0].pk
        for name in sorted(self.new["queues"] - self.queues.keys()):
            closed = {"enabled": False, "started": False}
            self.queues[name] = Queue.objects.get_or_create(closed, name=name)[0].pk
