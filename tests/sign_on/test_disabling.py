"""What a user had before they were disabled never works again."""

import pytest
from django.contrib.auth.models import User

from portal.gateway.browsers import Ticket
from scheduling.models import LoginLink, Token
from tests.sign_on.conftest import LOCAL, Visitor, apply, sign_in, user


def by_site_file(boss, active):
    apply(users=[{"name": "carl", "active": active}])


def by_admin(boss, active):
    form = {"username": "carl", "is_active": "on" * active}
    for rows in ("profile", "memberships"):
        form |= {f"{rows}-TOTAL_FORMS": 0, f"{rows}-INITIAL_FORMS": 0}
    boss.send(f"/admin/auth/user/{user('carl').pk}/change/", **form)


def by_no_signal(boss, active):
    """As for someone who was disabled under an earlier release."""
    if active:
        by_site_file(boss, active)
    else:
        User.objects.filter(username="carl").update(is_active=False)


class Holdings:
    def __init__(self, name):
        self.visitor, self.user = sign_in(name, LOCAL), user(name)
        self.token, self.link = Token.issue(self.user), LoginLink.issue(self.user)
        self.cookie = self.visitor.session.session_key

    def work(self):
        api = Visitor().get("/api/v1/jobs/", headers={"Authorization": f"Bearer {self.token}"})
        return {
            Ticket(1, 1, "main", self.user.pk, cookie=self.cookie).is_valid(),
            Ticket(1, 1, "main", self.user.pk, token=self.token).is_valid(),
            bool(self.visitor.who),
            api.status_code == 200,
            bool(Visitor().open(f"/login/{self.link}/").who),
        }


@pytest.mark.parametrize("set_active", [by_site_file, by_admin, by_no_signal])
def test_disabling_ends_everything_for_good(boss, set_active):
    unchanged = Holdings("carl")
    set_active(boss, True)
    assert unchanged.work() == {True}
    tried_at_once, tried_later, anothers = Holdings("carl"), Holdings("carl"), Holdings("boss")
    set_active(boss, False)
    assert tried_at_once.work() == {False} and "disabled" in sign_in("carl", LOCAL).text
    set_active(boss, True)
    assert tried_later.work() == {False}
    assert anothers.work() == Holdings("carl").work() == {True}


def test_a_new_password_ends_terminals_but_no_token(people):
    held = Holdings("carl")
    held.user.set_password("quite another one")
    held.user.save()
    assert not Ticket(1, 1, "main", held.user.pk, cookie=held.cookie).is_valid()
    assert Token.owner_of(held.token) == held.user
