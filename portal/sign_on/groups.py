"""From the groups that users were last seen in to their memberships of projects."""

from django.contrib.auth.models import User

from portal.sign_on.config import Source, kept_part
from portal.sign_on.models import Grant, GroupRule, Identity, configured
from scheduling.models import Membership, Project


class Rules:
    def __init__(self) -> None:
        self._rules = list(GroupRule.objects.all())
        self._projects = dict(Project.objects.values_list("name", "pk"))
        self._projects = {name.lower(): pk for name, pk in self._projects.items()} | self._projects

    def use_groups_of(self, source: Source) -> bool:
        return bool(source.project_pattern) or any(r.kind == source.kind for r in self._rules)

    def _wanted(self, user: User) -> dict[int, bool]:
        """Projects, and whether the user is to lead each."""
        wanted: dict[int, bool] = {}
        for identity in Identity.objects.filter(user=user):
            source = configured().get(identity.kind)
            for group in identity.groups if source and source.project_pattern else ():
                name = kept_part(source.project_pattern, group) if source else ""
                if project := self._projects.get(name) or self._projects.get(name.lower()):
                    wanted.setdefault(project, False)
            names = {group.lower() for group in identity.groups}
            for rule in self._rules:
                if rule.kind == identity.kind and rule.group.lower() in names:
                    wanted[rule.project_id] = wanted.get(rule.project_id) or rule.lead
        return wanted

    def apply(self, user: User) -> None:
        """Call with the turn."""
        wanted = self._wanted(user)
        held = {m.project_id: m for m in user.memberships.select_related("grant")}
        for project in sorted(wanted.keys() - held.keys()):
            member = Membership.objects.create(user=user, project_id=project, lead=wanted[project])
            Grant.objects.create(membership=member, made=True, made_lead=member.lead)
        for project, member in held.items():
            grant = getattr(member, "grant", None) or Grant(membership=member)
            is_to_lead = wanted.get(project, False)
            if grant.made and project not in wanted:
                member.delete()
            elif (not member.lead) if is_to_lead else grant.made_lead:
                member.lead = grant.made_lead = is_to_lead
                member.save()
                grant.save()


def apply_to_members_of(*groups: str) -> None:
    """Call with the turn, after a change to the rules about them."""
    rules, changed = Rules(), {group.lower() for group in groups}
    for identity in Identity.objects.select_related("user"):
        if any(group.lower() in changed for group in identity.groups):
            rules.apply(identity.user)
