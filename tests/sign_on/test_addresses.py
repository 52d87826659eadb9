"""The address that gets password resets, and the links that a new password ends."""

import re
from datetime import timedelta

import pytest
from django.contrib.auth.hashers import make_password
from django.db.models import F
from django.utils.module_loading import import_string
from django_q.models import OrmQ

from portal.sign_on import config, passwords
from portal.sign_on.models import AddressLink, Identity
from scheduling.models import LoginLink, Mail
from tests.sign_on.conftest import LOCAL, Visitor, apply, sign_in, user, variables
from tests.sign_on.test_passwords import NEW, OIDC, TWICE, choose

pytestmark = pytest.mark.usefixtures("people")
CHANGE = "/profile/address/"


def link_in(mail):
    return re.search(r"http\S+", mail.body)[0]


@pytest.fixture
def ask(mailoutbox):
    """Asks for a new address, does the worker's part, and returns the links that were mailed."""

    def ask(visitor, address="new@example.org", password=LOCAL):
        mailoutbox.clear()
        visitor.see(visitor.post(CHANGE, {"address": address, "password": password}, follow=True))
        for task in OrmQ.objects.all():
            if task.func().endswith("mail_link"):
                import_string(task.func())(*task.args())
            task.delete()
        assert all(mail.to == [address] for mail in mailoutbox)
        return [link_in(mail) for mail in mailoutbox]

    return ask


def test_a_user_changes_the_address_for_resets_by_confirming(ask, mailoutbox):
    carl = sign_in("carl", LOCAL).send("/profile/", mail_to="jobs@example.org")
    assert "Password resets go to carl@example.org" in carl.text
    [link] = ask(carl)
    assert "A change to new@example.org waits" in carl.text
    for stranger in (Visitor(), sign_in("boss", LOCAL)):
        stranger.send(link)
    assert "Make new@example.org your address?" in carl.open(link).text
    assert (user("carl").email, user("boss").email) == ("carl@example.org", "boss@example.org")
    assert "Password resets go to new@example.org" in carl.send(link).text
    assert Mail.objects.get().recipients == ["carl@example.org"]
    assert "has been used" in carl.send(link).text
    passwords.mail_reset_links("carl")
    assert mailoutbox[-1].to == ["new@example.org"]


def test_a_session_alone_changes_no_address(ask):
    carl = sign_in("carl", LOCAL)
    assert ask(carl, password="a guess") == [] and "That is not your password" in carl.text
    assert ask(carl, address="a@example.org\nBcc: b@example.org") == []


def test_only_the_latest_request_counts_and_not_for_long(ask):
    carl = sign_in("carl", LOCAL)
    first, _, last, refused = (ask(carl, f"{name}@example.org") for name in "abcd")
    assert refused == [] and "3 times within an hour" in carl.text
    assert "has been used or replaced" in carl.send(*first).text
    AddressLink.objects.update(created_at=F("created_at") - timedelta(minutes=61))
    assert "more than an hour old" in carl.send(*last).text
    [link] = ask(carl)
    apply(users=[{"name": "carl", "email": "by-the-admin@example.org"}])
    carl.send(link)
    assert user("carl").email == "by-the-admin@example.org"


def test_the_profile_says_who_gets_no_resets(ask, settings):
    def profile(name):
        return Visitor().open(f"/login/{LoginLink.issue(user(name))}/").open("/profile/")

    apply(users=[{"name": "bare"}, {"name": "chief", "admin": True, "email": "c@example.org"}])
    assert "It gets no password resets" in profile("chief").text
    bare = profile("bare")
    assert "You have no address for password resets" in bare.text
    [link] = ask(bare, password="")
    Identity.objects.create(user=user("bare"), kind="oidc", name="bare", subject="1")
    settings.SIGN_ON_SOURCES = config.sources(variables("oidc", OIDC))
    assert "It follows the identity provider" in bare.send(link).text and not user("bare").email
    assert ask(bare) == [] and "comes from the identity provider" in bare.text


def by_the_user(reset_link):
    sign_in("carl", LOCAL).send("/profile/password/", old_password=LOCAL, **TWICE)


def by_an_admin(reset_link):
    form = {"password1": NEW, "password2": NEW, "usable_password": "true"}
    sign_in("boss", LOCAL).send(f"/admin/auth/user/{user('carl').pk}/password/", **form)


def by_a_program(reset_link):
    (carl := user("carl")).set_password(NEW)
    carl.save(update_fields=["password"])


@pytest.mark.parametrize("change", [by_the_user, by_an_admin, by_a_program, choose])
def test_a_new_password_ends_every_link(ask, mailoutbox, change):
    [for_address] = ask(sign_in("carl", LOCAL))
    passwords.mail_reset_links("carl")
    for_reset = link_in(mailoutbox[-1])
    own, anothers = (f"/login/{LoginLink.issue(user(name))}/" for name in ("carl", "boss"))
    change(for_reset)
    assert (Visitor().open(own).who, Visitor().open(anothers).who) == ("", "boss")
    assert "has been used" in choose(for_reset).text
    assert "has been used" in sign_in("carl", NEW).send(for_address).text


def test_a_stronger_hash_of_the_same_password_ends_no_link(settings):
    (carl := user("carl")).password = weak = make_password(LOCAL, salt="short")
    carl.save()
    link = LoginLink.issue(carl)
    assert sign_in("carl", LOCAL).who == "carl" and user("carl").password != weak
    assert LoginLink.redeem(link) == carl
