"""Users and projects from CSV. The rows become a site file, which is applied whole."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db import models

from scheduling.config import user_rules
from scheduling.core.errors import excerpt, printable, suggestion
from scheduling.db.locking import scheduler_lock
from scheduling.importing import sheets
from scheduling.importing.report import Report
from scheduling.importing.sources import FileError, Source
from scheduling.models import Allocation, Membership, Profile, Project
from scheduling.sitefile import applying, schema

Values = dict[str, Any]
Parser = Callable[[str], Any]


def _as(model: type[models.Model], name: str, parse: Parser = sheets.word) -> Parser:
    column: Any = model._meta.get_field(name)
    return lambda text: column.clean(parse(text), None)


_user, _project = _as(User, "username"), _as(Project, "name")
_shares = _as(Project, "shares", sheets.count)


def _members(text: str) -> dict[str, int | None]:
    """Such as `ann bo=3`."""
    if text.lower() in ("yes", "no", "true", "false", "y", "n", "x", "0", "1"):
        raise ValueError("this column takes users' names")
    parts = (re.split("[=:]", word, maxsplit=1) for word in sheets.words(text))
    return {_user(name): _shares(rest[0]) if rest else None for name, *rest in parts}


def _projects(text: str) -> list[str]:
    return [*map(_project, sheets.words(text))]


# For each key, how its cell is read and the other headings that it goes by.
COLUMNS: dict[str, dict[str, tuple[Parser, str]]] = {
    "users": {
        "name": (_user, "user username user_name login"),
        "email": (_as(User, "email"), "e_mail mail email_address e_mail_address"),
        "account": (_as(Profile, "account"), "unix_account"),
        "admin": (sheets.flag, ""),
        "active": (sheets.flag, ""),
        "projects": (_projects, "project"),
        "leads": (_projects, "lead_of"),
    },
    "projects": {
        "name": (_project, "project project_name"),
        "description": (_as(Project, "description", lambda t: printable(" ".join(t.split()))), ""),
        "shares": (_shares, "share"),
        "open": (sheets.flag, ""),
        "leads": (_members, "lead pi"),
        "members": (_members, "member users user"),
        "core_hours": (sheets.count, "cpu_hours"),
        "gpu_hours": (sheets.count, ""),
        "starts_on": (sheets.day, "start starts start_date"),
        "ends_on": (sheets.day, "end ends end_date"),
    },
}


@dataclass
class Wanted:
    """What the rows say of one project."""

    own: Values = field(default_factory=dict)
    members: dict[str, Values] = field(default_factory=dict)
    allocations: dict[tuple[date | None, date | None], Values] = field(default_factory=dict)


def _merge(known: Values, new: Values) -> None:
    for key, value in new.items():
        if known.setdefault(key, value) != value:
            raise ValueError(f"{key} is {_shown(value)} here, and {_shown(known[key])} earlier")


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value in (None, "") else excerpt(str(value))


def _differences(old: Values, new: Values) -> Iterator[str]:
    for key, value in new.items():
        if key not in old:
            yield f"{key.replace('_', ' ')} {_shown(value)}"
        elif old[key] != value:
            yield f"{key.replace('_', ' ')} from {_shown(old[key])} to {_shown(value)}"


def _violations(changes: Sequence[schema.UserTable]) -> Iterator[str]:
    """Found before anything is applied, so that a preview shows them."""
    before = user_rules.snapshot()
    after, keys = dict(before), {user.name: key for key, user in before.items()}
    for change in changes:
        key = keys.get(change.name, change.name)
        user = before.get(key, user_rules.Rights(change.name))
        user = user._replace(account=change.account or user.account)
        if change.active is not None:
            user = user._replace(is_active=change.active)
        if change.admin is not None:
            user = user._replace(is_staff=change.admin, is_superuser=change.admin)
        after[key] = user
    return user_rules.violations(before, after)


class People:
    def __init__(self, kind: str, *, bind: bool) -> None:
        self.kind, self.bind, self.report = kind, bind, Report(is_whole=True)
        self.users: dict[str, Values] = {}
        self.projects: dict[str, Wanted] = {}
        self.spellings = {
            "user": {name: name for name in User.objects.values_list("username", flat=True)},
            "project": {name: name for name in Project.objects.values_list("name", flat=True)},
        }
        for known in self.spellings.values():
            known |= {name.lower(): name for name in known} | known

    def run(self, sources: Sequence[Source], *, apply: bool) -> Report:
        report, count = self.report, sum(self._read(source) for source in sources)
        report.totals["Rows"] = f"{count:,}"
        with scheduler_lock() if apply else nullcontext():
            file = schema.SiteFile.model_validate(
                {"users": [*self._changed_users()], "projects": [*self._changed_projects()]}
            )
            report.has_news = bool(file.users or file.projects)
            names = ", ".join(source.name for source in sources)
            for why in _violations(file.users):
                report.blame(names, None, why)
            if apply and report.may_apply:
                try:
                    applying.apply(file, keep_grants=False)  # The report names each change.
                    report.is_applied = True
                except schema.SiteFileError as error:
                    report.blame(names, None, error)
        return report

    def _read(self, source: Source) -> int:
        columns, count = COLUMNS[self.kind], 0
        headings = {
            word: key for key, (_, more) in columns.items() for word in (key, *more.split())
        }
        try:
            for line, cells in sheets.rows(source, headings, self.report):
                count += 1
                try:
                    self._take({key: self._cell(key, text) for key, text in cells.items()})
                except ValueError as error:
                    self.report.blame(source.name, line, error)
        except FileError as error:
            self.report.blame(source.name, error.line, error)
        return count

    def _cell(self, key: str, text: str) -> Any:
        try:
            return COLUMNS[self.kind][key][0](text)
        except (ValueError, ValidationError) as error:
            why = error.messages[0] if isinstance(error, ValidationError) else error
            raise ValueError(f'{key} is "{excerpt(text)}": {why}') from None

    def _spelt(self, noun: str, name: str) -> str:
        known = self.spellings[noun]
        if (other := known.get(name) or known.setdefault(name.lower(), name)) != name:
            raise ValueError(f"the {noun} {name} differs from {other} only in letter case")
        return name

    def _take(self, row: Values) -> None:
        if not (name := row.pop("name", "")):
            raise ValueError("it has no name")
        if name.lower() in ("total", "totals", "sum"):
            raise ValueError("it looks like a row of totals; remove it")
        if self.kind == "users":
            member_of, leads = row.pop("projects", []), row.pop("leads", [])
            _merge(self.users.setdefault(self._spelt("user", name), {}), row)
            for project in (*member_of, *leads):
                if project.lower() not in (known := self.spellings["project"]):
                    hint = suggestion(project, known.values()) or "; import the projects first"
                    raise ValueError(f"there is no project {project}{hint}")
                self._join(known.get(project) or known[project.lower()], name, project in leads)
            return
        wanted = self.projects.setdefault(self._spelt("project", name), Wanted())
        for key in ("leads", "members"):
            for user, shares in row.pop(key, {}).items():
                self._join(name, self._spelt("user", user), key == "leads", shares)
        first, last = dates = row.pop("starts_on", None), row.pop("ends_on", None)
        hours: Values = {key: row.pop(key) for key in ("core_hours", "gpu_hours") if key in row}
        if (hours or first or last) and "core_hours" not in hours:
            raise ValueError("an allocation needs core_hours")
        if first and last and last < first:
            raise ValueError("the allocation ends before it starts")
        if hours:
            _merge(wanted.allocations.setdefault(dates, {}), hours)
        _merge(wanted.own, row)

    def _join(self, project: str, user: str, lead: bool, shares: int | None = None) -> None:
        self.users.setdefault(user, {})
        member = self.projects.setdefault(project, Wanted()).members.setdefault(user, {})
        _merge(
            member,
            ({"lead": True} if lead else {}) | ({} if shares is None else {"shares": shares}),
        )

    def _changed_users(self) -> Iterator[Values]:
        rows = User.objects.select_related("profile")
        known, unbound = {user.username: user for user in rows}, []
        for name, values in self.users.items():
            user, old = known.get(name), {}
            account = user.profile.account if user and hasattr(user, "profile") else ""
            if self.bind and not account:
                values.setdefault("account", name)
            if user:
                old = {"email": user.email, "account": account, "admin": user.is_superuser}
                old["active"] = user.is_active
                # One that an import of history made is let in together with its account.
                if "account" in values and not (account or user.last_login):
                    values.setdefault("active", True)
            if not (account or "account" in values):
                unbound.append(name)
            if (changes := ", ".join(_differences(old, values))) or not user:
                title = "Changed users" if user else "New users"
                self.report.add(title, f"{name}: {changes}" if changes else name)
                yield {"name": name, "account": "", **values}
        if unbound:
            self.report.add("With no Unix account, and so unable to run jobs", ", ".join(unbound))

    def _changed_projects(self) -> Iterator[Values]:
        known = {row["name"]: row for row in Project.objects.values()}
        members = Membership.objects.values("project__name", "user__username", "lead", "shares")
        joined = {(row["project__name"], row["user__username"]): row for row in members}
        granted = {
            (row.project.name, row.starts_on, row.ends_on): vars(row)
            for row in Allocation.objects.select_related("project").order_by("-id")
        }
        for name, wanted in self.projects.items():
            changes, changed = [*_differences(dict(known.get(name, {})), wanted.own)], {}
            for user, values in wanted.members.items():
                old = joined.get((name, user))
                if (text := ", ".join(_differences(dict(old or {}), values))) or not old:
                    changes.append(
                        f"{'' if old else 'new '}member {user}" + f" ({text})" * bool(text)
                    )
                    changed[user] = values
            allocations = []
            for (first, last), hours in wanted.allocations.items():
                if text := ", ".join(_differences(granted.get((name, first, last), {}), hours)):
                    period = f" from {first}" * bool(first) + f" until {last}" * bool(last)
                    changes.append(f"allocation{period} ({text})")
                    allocations.append({"starts_on": first, "ends_on": last, **hours})
            if changes or name not in known:
                title = "Changed projects" if name in known else "New projects"
                self.report.add(title, f"{name}: {'; '.join(changes)}" if changes else name)
                yield wanted.own | {
                    "name": name,
                    "allocations": allocations,
                    "members": [*changed],
                    "leads": [user for user, values in changed.items() if "lead" in values],
                    "member_shares": {u: v["shares"] for u, v in changed.items() if "shares" in v},
                }
