"""Derives users' project memberships from the groups that they were last seen in."""

from django.contrib.auth.models import User

from portal.sign_on.config import Source, extract_by_pattern
from portal.sign_on.models import Grant, GroupRule, Identity, configured_sources
from scheduling.models import Membership, Project


class Rules:
    """A snapshot of the site's group rules and project names."""

    def __init__(self) -> None:
        self._rules = list(GroupRule.objects.all())
        self._projects = dict(Project.objects.values_list("name", "pk"))
        self._projects = {name.lower(): pk for name, pk in self._projects.items()} | self._projects

    def uses_groups_of(self, source: Source) -> bool:
        """Return whether any membership depends on this source's groups."""
        return bool(source.project_pattern) or any(r.kind == source.kind for r in self._rules)

    def _wanted(self, user: User) -> dict[int, bool]:
        """Return the projects that a user's groups give, each with whether the user leads it."""
        wanted: dict[int, bool] = {}
        for identity in Identity.objects.filter(user=user):
            source = configured_sources().get(identity.kind)
            if source and source.project_pattern:
                for group in identity.groups:
                    name = extract_by_pattern(source.project_pattern, group)
                    if project := self._projects.get(name) or self._projects.get(name.lower()):
                        wanted.setdefault(project, False)
            names = {group.lower() for group in identity.groups}
            for rule in self._rules:
                if rule.kind == identity.kind and rule.group.lower() in names:
                    wanted[rule.project_id] = wanted.get(rule.project_id) or rule.lead
        return wanted

    def apply(self, user: User) -> None:
        """Make a user's memberships follow their groups. The caller holds the scheduler lock.

        Only what groups have granted is ever taken away. What an admin has granted stays.
        """
        wanted = self._wanted(user)
        current = {member.project_id: member for member in user.memberships.select_related("grant")}
        for project in sorted(wanted.keys() - current.keys()):
            member = Membership.objects.create(user=user, project_id=project, lead=wanted[project])
            Grant.objects.create(membership=member, made=True, made_lead=member.lead)
        for project, member in current.items():
            grant = getattr(member, "grant", None) or Grant(membership=member)
            is_to_lead = wanted.get(project, False)
            promotes = is_to_lead and not member.lead
            demotes = not is_to_lead and grant.made_lead
            if grant.made and project not in wanted:
                member.delete()
            elif promotes or demotes:
                member.lead = grant.made_lead = is_to_lead
                member.save()
                grant.save()


def apply_to_members_of(*groups: str) -> None:
    """Apply changed rules to the members of these groups. The caller holds the scheduler lock."""
    rules = Rules()
    changed = {group.lower() for group in groups}
    for identity in Identity.objects.select_related("user"):
        if any(group.lower() in changed for group in identity.groups):
            rules.apply(identity.user)
