"""Admins and Unix accounts: every way of changing users has the same rules."""

import tempfile
from pathlib import Path

import pytest
from django.contrib.auth.models import User

from portal.commands.common.callers import Caller
from scheduling.config import cluster_config, user_rules, validation
from scheduling.core.errors import RequestError
from scheduling.importing import importer
from scheduling.importing.sources import Source
from scheduling.models import Profile, Token
from scheduling.sitefile import schema
from tests.sign_on.conftest import Visitor, apply, user


def api(method, path, body=None):
    headers = {"Authorization": f"Bearer {Token.issue(user('boss'))}"}
    options = {"content_type": "application/json", "headers": headers}
    return getattr(Visitor(), method)(f"/api/v1/{path}", body, **options).text


def by_form(boss, name, **changes):
    row = user(name)
    form = {"username": name, "email": row.email, "profile-0-id": row.profile.pk}
    form |= {"profile-0-user": row.pk, "profile-0-account": changes.get("account", name)}
    form |= {"profile-TOTAL_FORMS": 1, "profile-INITIAL_FORMS": 1}
    form |= {"memberships-TOTAL_FORMS": 0, "memberships-INITIAL_FORMS": 0}
    is_admin = changes.get("admin", row.is_superuser)
    ticks = {"is_active": changes.get("active", True), "is_superuser": is_admin}
    ticks["is_staff"] = changes.get("staff", is_admin)
    form |= {field: "on" for field, is_ticked in ticks.items() if is_ticked}
    return boss.send(f"/admin/auth/user/{row.pk}/change/", **form).text


def by_site_file(boss, name, **changes):
    try:
        apply(users=[{"name": name, **changes}])
    except schema.SiteFileError as error:
        return str(error)
    return ""


def by_api(boss, name, **changes):
    return api("patch", "site/", {"users": [{"name": name, **changes}]})


def by_csv(boss, name, **changes):
    cells = [{True: "yes", False: "no"}.get(value, value) for value in changes.values()]
    text = f"name,{','.join(changes)}\n{name},{','.join(cells)}\n"
    with tempfile.NamedTemporaryFile("w") as file:
        (path := Path(file.name)).write_text(text)
        sources = [Source(path, "users.csv")]
        preview, done = (importer.run("users", sources, apply=on) for on in (False, True))
    assert preview.bad == done.bad
    return " ".join(done.bad)


WAYS = pytest.mark.parametrize("way", [by_form, by_site_file, by_api, by_csv])


@WAYS
def test_the_last_admin_stays(boss, way):
    apply(users=[{"name": "off", "admin": True, "active": False}])
    before = user_rules.snapshot()
    for change in ({"admin": False}, {"active": False}):
        assert "Without boss the site would have no active admin" in way(boss, "boss", **change)
        assert user_rules.snapshot() == before and boss.who == "boss"
    way(boss, "carl", admin=True)
    way(boss, "boss", admin=False)
    assert [each.name for each in user_rules.snapshot().values() if each.is_admin] == ["carl"]


def test_the_last_admin_is_not_deleted(people):
    assert "no active admin" in api("delete", "site/users/boss/") and user("boss")


def test_nobody_is_half_an_admin(boss):
    assert "cannot open the admin" in by_form(boss, "carl", admin=True, staff=False)
    assert "no active admin" in by_form(boss, "boss", staff=False)
    assert not user("carl").is_superuser and user("boss").is_staff


@WAYS
def test_an_account_that_is_anothers_is_not_bound(boss, way):
    apply(
        users=[{"name": "off", "account": "u7", "active": False}, {"name": "bare", "account": ""}]
    )
    for account, why in [
        ("imported", "it is bound to imported"),
        ("U7", "it is bound to off, who is disabled"),
        ("bare", "by default it belongs to the user bare"),
    ]:
        assert why in way(boss, "carl", account=account)
        assert user("carl").profile.account == "carl"
    way(boss, "carl", account="off")
    assert user("carl").profile.account == "off"


def test_a_site_file_is_judged_as_a_whole(people):
    apply(users=[{"name": "carl", "account": "imported"}, {"name": "imported", "account": "u7"}])
    apply(users=[{"name": "boss", "admin": False}, {"name": "carl", "admin": True}])
    with pytest.raises(schema.SiteFileError, match="u7 cannot have the Unix account u7"):
        apply(projects=[{"name": "ocean", "members": ["u7"]}])


def test_a_site_that_already_breaks_the_rules_goes_on_safely(people):
    def caller(account):
        return Caller(account, 5000).user(cluster_config.current()).username

    Profile.objects.filter(user__username="imported").update(account="carl")
    User.objects.filter(username="imported").update(is_superuser=True)
    apply(users=[{"name": "imported", "account": "carl", "email": "new@example.org"}])
    found = " ".join(finding.text for finding in validation.find_contradictions())
    assert "carl is bound to carl and imported" in found and "imported is a superuser" in found
    assert caller("carl") == "carl"
    apply(users=[{"name": "carl", "active": False}])
    for account in ("carl", "u7"):
        Profile.objects.exclude(user__username="boss").update(account=account)
        with pytest.raises(RequestError, match="belongs to carl, who is disabled"):
            caller(account)
