"""Signing in against a real OpenID Connect provider."""

import time

import pytest
from django.contrib.auth.models import User

from portal.sign_on import checks
from portal.sign_on.models import GroupRule, Identity
from scheduling.models import Project
from tests.sign_on.conftest import Visitor, apply, sign_in, user
from tests.support.waiting import free_port

pytestmark = pytest.mark.needs("openssl")
START, UNUSABLE = "/login/oidc/start/", "The identity provider cannot be used now"


def come(provider, name, start=START, **claims):
    visitor = Visitor()
    claims = {"sub": f"id of {name}", "preferred_username": name} | claims
    visitor.callback = provider.visit(visitor.get(start).url, **claims)
    return visitor.open(visitor.callback)


def test_a_person_signs_in_and_reaches_the_page_that_they_wanted(provider):
    provider.configure(label="Campus ID", project_pattern="/hpc/(.+)")
    GroupRule.objects.create(kind="ldap", group="x", project=Project.objects.get(name="ice"))
    page = Visitor().open("/profile/")
    assert "Sign in with Campus ID" in page.text and f"{START}?next=%2Fprofile%2F" in page.page.text
    mail = {"email": "ann@example.org", "email_verified": True}
    visitor = come(
        provider,
        "Ann",
        f"{START}?next=/profile/",
        token={"groups": ["/hpc/ocean", "x"]},
        details=mail,
    )
    assert visitor.who == "ann" and "You sign in through the identity provider" in visitor.text
    assert "takes no Unix accounts from the identity provider" in visitor.text
    assert visitor.session.get_expiry_age() > 86400
    ann = user("ann")
    assert (ann.email, ann.memberships.get().project.name) == ("ann@example.org", "ocean")
    assert (ann.identities.get().issuer, hasattr(ann, "profile")) == (provider.issuer, False)

    visitor = come(
        provider, "renamed", f"{START}?next=//192.0.2.9/", sub="id of Ann", email="a@b.c", groups=[]
    )
    assert (visitor.who, visitor.page.redirect_chain[0][0]) == ("ann", "/jobs/")
    assert (user("ann").email, ann.memberships.count()) == ("ann@example.org", 0)
    apply(users=[{"name": "ann", "active": False}])
    assert "has been disabled" in come(provider, "Ann").text


def test_unknown_groups_change_nothing_and_let_nobody_past_a_required_group(provider):
    provider.configure(project_pattern="(.+)")
    come(provider, "ann", token={"groups": ["ocean"]}, details={"groups": None})
    for claims, why in [
        ({"_claim_names": {"groups": "src1"}}, "if there are too many"),
        ({"_claim_names": {"groups": "src1"}, "groups": []}, "if there are too many"),
        ({"hasgroups": True}, "if there are too many"),
        ({"groups": [{"id": 7}]}, "is not a list of names"),
        ({}, "sent no claim called groups"),
    ]:
        provider.configure(project_pattern="(.+)")
        assert come(provider, "ann", token=claims).who == "ann"
        provider.configure(project_pattern="(.+)", require_group="ocean")
        visitor = come(provider, "ann", token=claims)
        assert not visitor.who and why in visitor.text
        assert user("ann").memberships.count() == 1 and Identity.objects.get().groups == ["ocean"]
    provider.configure(project_pattern="(.+)", omits_empty_groups="yes")
    come(provider, "ann", hasgroups=True)
    assert user("ann").memberships.exists()
    come(provider, "ann")
    assert not user("ann").memberships.exists()


def test_no_name_or_address_takes_over_a_user(provider):
    assert "already a user called imported" in come(provider, "imported").text
    assert come(provider, "ann", email="boss@example.org", email_verified=True).who == "ann"
    provider.configure(adopt="yes", name_pattern=r"(.+)@example\.org")
    for name in ("Boss", "carl", "ann"):
        assert "already a user called" in come(provider, f"{name}@example.org").text
    for name in ("\N{FULLWIDTH LATIN SMALL LETTER I}mported@example.org", "imported@example.com"):
        assert "cannot be used here" in come(provider, name).text
    assert "no preferred_username for you" in come(provider, None).text
    assert come(provider, "imported@example.org").who == "imported"
    Identity.objects.update(issuer="https://earlier.example.org")
    assert "already a user called" in come(provider, "imported@example.org").text


@pytest.mark.needs("root")
def test_a_claim_becomes_a_unix_account_only_by_rule(provider, world):
    account = world.guest().name
    provider.configure(account="email", account_pattern=r"(.+)@example\.org")
    for given, is_verified, why in [
        (account, False, "gives no email"),
        ("root", True, "root is a system account"),
        ("stranger", True, "knows no account called stranger"),
    ]:
        assert (
            why
            in come(provider, "ann", email=f"{given}@example.org", email_verified=is_verified).text
        )
    come(provider, "ann", email=f"{account.upper()}@example.org", email_verified=True)
    assert user("ann").profile.account == account


@pytest.mark.needs("slapd")
def test_one_user_may_come_both_ways(provider, directory):
    directory.configure(project_pattern="(.+)")
    provider.configure(project_pattern="(.+)", adopt="yes")
    directory.group("ocean", member=directory.person("ann"))
    assert sign_in("ann").who == come(provider, "ann", groups="ice").who == sign_in("ann").who
    assert {member.project.name for member in user("ann").memberships.all()} == {"ocean", "ice"}


def test_a_token_that_is_not_for_this_sign_in_is_refused(provider):
    for wrong in (
        {"token": {"aud": "another client"}},
        {"token": {"aud": ["fairway", "another"], "azp": "another"}},
        {"token": {"iss": "https://elsewhere.example.org"}},
        {"token": {"nonce": "of another sign-in"}},
        {"token": {"exp": int(time.time()) - 600}},
        {"details": {"sub": "somebody else"}},
    ):
        visitor = come(provider, "ann", **wrong)
        assert UNUSABLE in visitor.text and not visitor.who, wrong
    assert not User.objects.filter(username="ann").exists()


def test_a_callback_works_once_and_in_the_browser_that_began(provider):
    visitor = Visitor()
    callback = provider.visit(visitor.get(START).url, sub="1", preferred_username="ann")
    stranger = Visitor().open(callback)
    assert "not begun in this browser" in stranger.text and not stranger.who
    assert visitor.open(callback).who == "ann"
    assert "not begun in this browser" in visitor.open(callback).text

    state = stranger.get(START).url.partition("state=")[2].partition("&")[0]
    stranger.open(f"/login/oidc/callback/?error=access_denied&state={state}")
    assert "did not sign you in" in stranger.text


def test_wrong_settings_are_explained(provider, caplog):
    assert list(checks.findings()) == []
    for mistake, advice in [
        ({"ca_file": ""}, "set FAIRWAY_OIDC_CA_FILE"),
        ({"issuer": f"{provider.issuer}/x"}, "check FAIRWAY_OIDC_ISSUER"),
        ({"issuer": f"http://127.0.0.1:{free_port()}"}, "no answer"),
    ]:
        provider.configure(**mistake)
        assert UNUSABLE in Visitor().open(START).text and advice in next(checks.findings())
    provider.configure(client_secret="wrong")
    assert UNUSABLE in come(provider, "ann").text and "invalid_client" in caplog.text
