"""Importing users and projects from CSV.

The whole input is checked first, and one bad line stops it. What differs from the site is then
stored in slices, each as a small site file. So an import that was cut short is finished by
running it again.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from itertools import accumulate, chain
from typing import Any

from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db import models

from scheduling.config import user_rules
from scheduling.core.errors import did_you_mean, excerpt, printable
from scheduling.db import slices
from scheduling.importing import sheets
from scheduling.importing.report import Report
from scheduling.importing.sources import FileError, Source
from scheduling.models import Allocation, Membership, Profile, Project
from scheduling.sitefile import applying, schema

Values = dict[str, Any]
Parser = Callable[[str], Any]
SLICE_SIZE = 10  # Users, or members of one project, for each hold of the scheduler lock.


def _field_parser(
    model: type[models.Model], name: str, parse: Parser = sheets.parse_word
) -> Parser:
    """Return a parser for cells that also runs the validators of the model's field."""
    column: Any = model._meta.get_field(name)
    return lambda text: column.clean(parse(text), None)


_parse_user, _parse_project = _field_parser(User, "username"), _field_parser(Project, "name")
_parse_shares = _field_parser(Project, "shares", sheets.parse_count)


def _parse_members(text: str) -> dict[str, int | None]:
    """Parse users with optional shares, such as `ann bo=3`."""
    if text.lower() in ("yes", "no", "true", "false", "y", "n", "x", "0", "1"):
        raise ValueError("this column takes users' names")
    parts = (re.split("[=:]", word, maxsplit=1) for word in sheets.parse_words(text))
    return {_parse_user(name): _parse_shares(rest[0]) if rest else None for name, *rest in parts}


def _parse_projects(text: str) -> list[str]:
    return [*map(_parse_project, sheets.parse_words(text))]


# For each kind of file and each key: the parser of its cells, and its other accepted headings.
COLUMNS: dict[str, dict[str, tuple[Parser, str]]] = {
    "users": {
        "name": (_parse_user, "user username user_name login"),
        "email": (_field_parser(User, "email"), "e_mail mail email_address e_mail_address"),
        "account": (_field_parser(Profile, "account"), "unix_account"),
        "admin": (sheets.parse_flag, ""),
        "active": (sheets.parse_flag, ""),
        "projects": (_parse_projects, "project"),
        "leads": (_parse_projects, "lead_of"),
    },
    "projects": {
        "name": (_parse_project, "project project_name"),
        "description": (
            _field_parser(Project, "description", lambda t: printable(" ".join(t.split()))),
            "",
        ),
        "shares": (_parse_shares, "share"),
        "open": (sheets.parse_flag, ""),
        "leads": (_parse_members, "lead pi"),
        "members": (_parse_members, "member users user"),
        "core_hours": (sheets.parse_count, "cpu_hours"),
        "gpu_hours": (sheets.parse_count, ""),
        "starts_on": (sheets.parse_date, "start starts start_date"),
        "ends_on": (sheets.parse_date, "end ends end_date"),
    },
}


@dataclass
class _ImportedProject:
    """What the rows give for one project: its own fields, members and allocations."""

    own: Values = field(default_factory=dict)
    members: dict[str, Values] = field(default_factory=dict)
    allocations: dict[tuple[date | None, date | None], Values] = field(default_factory=dict)


def _merge(known: Values, new: Values) -> None:
    """Add `new` to `known`, and refuse a value that contradicts an earlier row."""
    for key, value in new.items():
        if known.setdefault(key, value) != value:
            raise ValueError(
                f"{key} is {_format_value(value)} here, and {_format_value(known[key])} earlier"
            )


def _format_value(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value in (None, "") else excerpt(str(value))


def _describe_changes(old: Values, new: Values) -> Iterator[str]:
    for key, value in new.items():
        label = key.replace("_", " ")
        if key not in old:
            yield f"{label} {_format_value(value)}"
        elif old[key] != value:
            yield f"{label} from {_format_value(old[key])} to {_format_value(value)}"


def _violations(changes: Sequence[schema.UserTable]) -> Iterator[str]:
    """Yield the user rules that these changes would break, so that a preview shows them."""
    before = user_rules.snapshot()
    after = dict(before)
    keys = {user.name: key for key, user in before.items()}
    for change in changes:
        key = keys.get(change.name, change.name)
        user = before.get(key, user_rules.UserRights(change.name))
        user = user._replace(account=change.account or user.account)
        if change.active is not None:
            user = user._replace(is_active=change.active)
        if change.admin is not None:
            user = user._replace(is_staff=change.admin, is_superuser=change.admin)
        after[key] = user
    return user_rules.violations(before, after)


def _store(section: str, tables: list[Values]) -> None:
    file = schema.SiteFile.model_validate({section: tables})
    applying.apply(file, keep_grants=False)  # The report names each change.


def _store_users(users: list[Values]) -> Iterator[int]:
    """Store the users in slices, and yield the size of each.

    A slice may break a rule that the whole file keeps, as when two users exchange accounts. Such
    slices are stored together at the end.
    """
    postponed = []
    for tables in slices.in_slices(users, SLICE_SIZE):
        try:
            _store("users", tables)
        except schema.SiteFileError:
            postponed += tables
        else:
            yield len(tables)
    if postponed:
        _store("users", postponed)
        yield len(postponed)


def _store_projects(projects: list[Values]) -> Iterator[int]:
    """Store the projects and their members in slices, and yield the size of each."""
    for project in projects:
        own: Values = project | {"members": [], "leads": [], "member_shares": {}}
        _store("projects", [own])
        yield 1
        leads, shares = set(project["leads"]), project["member_shares"]
        for names in slices.in_slices(project["members"], SLICE_SIZE):
            table = {
                "name": project["name"],
                "members": names,
                "leads": [name for name in names if name in leads],
                "member_shares": {name: shares[name] for name in names if name in shares},
            }
            _store("projects", [table])
            yield len(names)
        slices.check_client()


class PeopleImporter:
    """One import of CSV files, whose `kind` is "users" or "projects"."""

    def __init__(self, kind: str, *, bind: bool) -> None:
        self.kind = kind
        self.bind = bind
        self.report = Report(all_or_nothing=True)
        self.users: dict[str, Values] = {}
        self.projects: dict[str, _ImportedProject] = {}
        self.spellings = {
            "user": {name: name for name in User.objects.values_list("username", flat=True)},
            "project": {name: name for name in Project.objects.values_list("name", flat=True)},
        }
        for known in self.spellings.values():  # Add lower-case keys, but let exact names win.
            known |= {name.lower(): name for name in known} | known

    def run(
        self, sources: Sequence[Source], *, apply: bool, progress: Callable[[int], None]
    ) -> Report:
        """Read the files, and apply them if `apply` is set and no line is bad.

        `progress` gets the number of users, projects and members that have been stored.
        """
        report = self.report
        count = sum(self._read(source) for source in sources)
        report.totals["Rows"] = f"{count:,}"
        users, projects = [*self._changed_users()], [*self._changed_projects()]
        file = schema.SiteFile.model_validate({"users": users, "projects": projects})
        report.has_news = bool(users or projects)
        names = ", ".join(source.name for source in sources)
        for violation in _violations(file.users):
            report.add_bad_line(names, None, violation)
        if apply and report.may_apply:
            try:
                for stored in accumulate(chain(_store_users(users), _store_projects(projects))):
                    report.is_applied = True
                    progress(stored)
            except schema.SiteFileError as error:
                report.add_bad_line(names, None, error)
        return report

    def _read(self, source: Source) -> int:
        """Take in a file's rows, report its bad lines, and return the number of rows."""
        count = 0
        headings: dict[str, str] = {}
        for key, (_, aliases) in COLUMNS[self.kind].items():
            headings |= dict.fromkeys((key, *aliases.split()), key)
        try:
            for line, cells in sheets.read_rows(source, headings, self.report):
                count += 1
                try:
                    self._add_row({key: self._parse_cell(key, text) for key, text in cells.items()})
                except ValueError as error:
                    self.report.add_bad_line(source.name, line, error)
        except FileError as error:
            self.report.add_bad_line(source.name, error.line, error)
        return count

    def _parse_cell(self, key: str, text: str) -> Any:
        parse, _ = COLUMNS[self.kind][key]
        try:
            return parse(text)
        except (ValueError, ValidationError) as error:
            reason = error.messages[0] if isinstance(error, ValidationError) else error
            raise ValueError(f'{key} is "{excerpt(text)}": {reason}') from None

    def _check_letter_case(self, noun: str, name: str) -> str:
        """Return the name, unless it differs from a known user or project only in letter case."""
        known = self.spellings[noun]
        spelling = known.get(name) or known.setdefault(name.lower(), name)
        if spelling != name:
            raise ValueError(f"the {noun} {name} differs from {spelling} only in letter case")
        return name

    def _add_row(self, row: Values) -> None:
        if not (name := row.pop("name", "")):
            raise ValueError("it has no name")
        if name.lower() in ("total", "totals", "sum"):
            raise ValueError("it looks like a row of totals; remove it")
        if self.kind == "users":
            self._add_user_row(name, row)
        else:
            self._add_project_row(name, row)

    def _add_user_row(self, name: str, row: Values) -> None:
        member_of = row.pop("projects", [])
        lead_of = row.pop("leads", [])
        _merge(self.users.setdefault(self._check_letter_case("user", name), {}), row)
        known = self.spellings["project"]
        for project in (*member_of, *lead_of):
            if project.lower() not in known:
                hint = did_you_mean(project, known.values()) or "; import the projects first"
                raise ValueError(f"there is no project {project}{hint}")
            self._add_member(known.get(project) or known[project.lower()], name, project in lead_of)

    def _add_project_row(self, name: str, row: Values) -> None:
        self._check_letter_case("project", name)
        project = self.projects.setdefault(name, _ImportedProject())
        for key in ("leads", "members"):
            for user, shares in row.pop(key, {}).items():
                self._add_member(
                    name, self._check_letter_case("user", user), key == "leads", shares
                )
        starts_on = row.pop("starts_on", None)
        ends_on = row.pop("ends_on", None)
        hours: Values = {key: row.pop(key) for key in ("core_hours", "gpu_hours") if key in row}
        if (hours or starts_on or ends_on) and "core_hours" not in hours:
            raise ValueError("an allocation needs core_hours")
        if starts_on and ends_on and ends_on < starts_on:
            raise ValueError("the allocation ends before it starts")
        if hours:
            _merge(project.allocations.setdefault((starts_on, ends_on), {}), hours)
        _merge(project.own, row)

    def _add_member(self, project: str, user: str, lead: bool, shares: int | None = None) -> None:
        self.users.setdefault(user, {})
        members = self.projects.setdefault(project, _ImportedProject()).members
        values: Values = {"lead": True} if lead else {}
        if shares is not None:
            values["shares"] = shares
        _merge(members.setdefault(user, {}), values)

    def _changed_users(self) -> Iterator[Values]:
        """Yield a site-file table for each new or changed user, and report the change."""
        rows = User.objects.select_related("profile")
        known = {user.username: user for user in rows}
        unbound = []
        for name, values in self.users.items():
            user = known.get(name)
            old = {}
            account = user.profile.account if user and hasattr(user, "profile") else ""
            if self.bind and not account:
                values.setdefault("account", name)
            if user:
                old = {"email": user.email, "account": account, "admin": user.is_superuser}
                old["active"] = user.is_active
                # A user who was created by an import of history is enabled on getting an account.
                if "account" in values and not (account or user.last_login):
                    values.setdefault("active", True)
            if not (account or "account" in values):
                unbound.append(name)
            changes = ", ".join(_describe_changes(old, values))
            if changes or not user:
                title = "Changed users" if user else "New users"
                self.report.add(title, f"{name}: {changes}" if changes else name)
                yield {"name": name, "account": "", **values}
        if unbound:
            self.report.add("With no Unix account, and so unable to run jobs", ", ".join(unbound))

    def _changed_projects(self) -> Iterator[Values]:
        """Yield a site-file table for each new or changed project, and report the change."""
        known = {row["name"]: row for row in Project.objects.values()}
        members = Membership.objects.values("project__name", "user__username", "lead", "shares")
        memberships = {(row["project__name"], row["user__username"]): row for row in members}
        granted = {
            (row.project.name, row.starts_on, row.ends_on): vars(row)
            for row in Allocation.objects.select_related("project").order_by("-id")
        }
        for name, project in self.projects.items():
            changes = list(_describe_changes(dict(known.get(name, {})), project.own))
            changed_members = {}
            for user, values in project.members.items():
                old = memberships.get((name, user))
                text = ", ".join(_describe_changes(dict(old or {}), values))
                if text or not old:
                    member = f"member {user}" if old else f"new member {user}"
                    changes.append(f"{member} ({text})" if text else member)
                    changed_members[user] = values
            allocations = []
            for (starts_on, ends_on), hours in project.allocations.items():
                old_hours = granted.get((name, starts_on, ends_on), {})
                if text := ", ".join(_describe_changes(old_hours, hours)):
                    period = f" from {starts_on}" if starts_on else ""
                    period += f" until {ends_on}" if ends_on else ""
                    changes.append(f"allocation{period} ({text})")
                    allocations.append({"starts_on": starts_on, "ends_on": ends_on, **hours})
            if changes or name not in known:
                title = "Changed projects" if name in known else "New projects"
                self.report.add(title, f"{name}: {'; '.join(changes)}" if changes else name)
                yield project.own | {
                    "name": name,
                    "allocations": allocations,
                    "members": [*changed_members],
                    "leads": [user for user, values in changed_members.items() if "lead" in values],
                    "member_shares": {
                        u: v["shares"] for u, v in changed_members.items() if "shares" in v
                    },
                }
