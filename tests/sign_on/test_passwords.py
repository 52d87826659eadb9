"""Local passwords: lock-out, reset and change."""

import re
from datetime import datetime, timedelta

import pytest
from auditlog.models import LogEntry
from axes.models import AccessAttempt
from django.contrib.auth.models import Permission
from django.db.models import F
from django.utils.module_loading import import_string
from django_q.models import OrmQ

from portal.config import home
from portal.sign_on import config, passwords
from portal.sign_on.models import Identity
from scheduling.models import LoginLink, Mail
from tests.sign_on.conftest import LOCAL, Visitor, apply, sign_in, user, variables

pytestmark = pytest.mark.usefixtures("people")
FORGOTTEN, NEW = "/login/password/forgotten/", "quite another one"
TWICE = {"new_password1": NEW, "new_password2": NEW}
OIDC = {"issuer": "https://id.example.org", "client_id": "a", "client_secret": "b"}


def lock(name="carl", address="192.0.2.1"):
    for _ in range(5):
        last = sign_in(name, "a wrong guess", address)
    assert last.page.status_code == 429


@pytest.fixture
def ask(mailoutbox, monkeypatch):
    """Asks for a link, a second after the last time, and does the worker's part."""

    def ask(who):
        clock[0] += timedelta(seconds=1)
        mailoutbox.clear()
        ask.text = Visitor().send(FORGOTTEN, who=who).text
        for task in OrmQ.objects.all():
            import_string(task.func())(*task.args())
            task.delete()
        return [re.search(r"http\S+", mail.body)[0] for mail in mailoutbox]

    ask.clock = clock = [datetime.now()]
    monkeypatch.setattr(passwords.Tokens, "_now", lambda self: clock[0])
    return ask


def choose(link):
    visitor = Visitor().open(link)
    return visitor.send(visitor.page.request["PATH_INFO"], **TWICE)


def test_five_failures_lock_a_name_at_one_address_for_a_time(caplog):
    for name, at in [("carl", "/login/"), ("CARL ", "/admin/login/")] * 2:
        assert "name or the password is wrong" in sign_in(name, "a wrong guess", at=at).text
    assert "Try again in 15 minutes" in sign_in("Carl", "a wrong guess").text
    [row] = AccessAttempt.objects.values()
    assert (
        "guess" not in f"{row}{caplog.text}" and "carl from 192.0.2.1, which is now" in caplog.text
    )
    for at in ("/login/", "/admin/login/"):
        locked = sign_in("carl", LOCAL, at=at)
        assert (locked.who, locked.page.status_code) == ("", 429)
    assert AccessAttempt.objects.get().attempt_time == row["attempt_time"]
    assert sign_in("Carl", LOCAL, "192.0.2.2").who == "carl"
    assert sign_in("boss", LOCAL).who == "boss" and not sign_in("carl", LOCAL).who
    AccessAttempt.objects.update(attempt_time=F("attempt_time") - timedelta(minutes=15))
    assert sign_in("carl", LOCAL).who == "carl"


def test_an_unknown_name_is_locked_alike_and_is_not_logged(caplog):
    lock("my password by mistake")
    assert "mistake" not in caplog.text


def test_one_host_cannot_go_on_with_other_names_or_addresses(settings):
    lock(address="2001:db8::1")
    assert not sign_in("carl", LOCAL, "2001:db8::2").who
    assert sign_in("carl", LOCAL, "2001:db8:0:1::1").who
    settings.LOCK_OUT = config.LockOut(address_failures=3)
    for name in "abc":
        sign_in(name, "a wrong guess")
    assert sign_in("boss", LOCAL, "::ffff:192.0.2.1").page.status_code == 429
    assert Visitor().open(f"/login/{LoginLink.issue(user('boss'))}/").who == "boss"


def test_an_admin_lifts_a_lock_out(boss):
    lock()
    assert "carl192.0.2.15yes" in boss.open("/admin/axes/accessattempt/").text
    chosen = {"action": "lift", "_selected_action": AccessAttempt.objects.get().pk}
    boss.send("/admin/axes/accessattempt/", **chosen)
    assert sign_in("carl", LOCAL).who == "carl"
    assert "of carl from 192.0.2.1" in boss.open("/admin/auditlog/logentry/").text


def test_the_admins_sign_in_page_leads_to_the_admin():
    assert "Run the cluster" in sign_in("boss", LOCAL, at="/admin/login/").text
    assert "carl, who is no admin" in sign_in("carl", LOCAL, at="/admin/login/").text


def test_signing_in_leads_to_no_other_site():
    for wanted, reached in [
        ("/profile/", "/profile/"),
        ("word", "word"),
        ("//192.0.2.9", "/jobs/"),
    ]:
        form = {"username": "carl", "password": LOCAL, "next": wanted}
        assert Visitor().post("/login/", form).url == reached


def test_a_forgotten_password_is_replaced_by_mail(ask, mailoutbox):
    elsewhere = sign_in("carl", LOCAL)
    lock()
    [link] = ask("Carl@Example.org ")
    assert link.startswith(f"{home.address()}/login/") and mailoutbox[0].to == ["carl@example.org"]
    assert not Mail.objects.exists()
    assert "Your password is saved" in choose(link).text
    assert (elsewhere.who, sign_in("carl", LOCAL).who, sign_in("carl", NEW).who) == ("", "", "carl")
    assert "has been used" in choose(link).text
    entry = LogEntry.objects.get_for_object(user("carl")).first()
    assert entry.additional_data == {"who": "carl", "through": "password reset"}

    [link] = ask("imported")
    ask.clock[0] += timedelta(minutes=61)
    assert "more than an hour old" in choose(link).text


def test_a_link_does_not_outlast_the_disabling_of_its_user(ask):
    [link] = ask("carl")
    for active in (False, True):
        apply(users=[{"name": "carl", "active": active}])
        assert "has been used" in choose(link).text


def test_the_answer_is_the_same_for_those_who_get_no_mail(ask, settings):
    users = [{"name": "off", "active": False}, {"name": "chief", "admin": True}, {"name": "linked"}]
    apply(users=[each | {"email": "x@example.org"} for each in users] + [{"name": "unwritten"}])
    Identity.objects.create(user=user("linked"), kind="oidc", name="linked", subject="1")
    settings.SIGN_ON_SOURCES = config.sources(variables("oidc", OIDC, {"adopt": "yes"}))
    assert [len(ask("carl")) for _ in range(4)] == [1, 1, 1, 0]
    usual = ask.text
    for name in ("nobody", "off", "chief", "linked", "imported", "x@example.org", "unwritten"):
        assert (ask(name), ask.text) == ([], usual)
    settings.SIGN_ON_SOURCES = {}
    assert len(ask("linked")) == 1


def test_one_address_cannot_ask_without_end():
    answers = [Visitor().post(FORGOTTEN, {"who": f"user{n}"}).status_code for n in range(22)]
    assert (answers, OrmQ.objects.count()) == ([302] * 20 + [429] * 2, 20)
    assert Visitor("192.0.2.2").post(FORGOTTEN, {"who": "carl"}).status_code == 302


def test_users_set_and_change_their_own_passwords():
    here, elsewhere = sign_in("carl", LOCAL), sign_in("carl", LOCAL)
    assert "incorrectly" in here.send("/profile/password/", old_password="x", **TWICE).text
    weak = dict.fromkeys(TWICE, "password")
    assert "too common" in here.send("/profile/password/", old_password=LOCAL, **weak).text
    here.send("/profile/password/", old_password=LOCAL, **TWICE)
    assert (here.who, elsewhere.who, sign_in("carl", NEW).who) == ("carl", "", "carl")
    by_link = Visitor().open(f"/login/{LoginLink.issue(user('imported'))}/")
    assert "Set a password" in by_link.open("/profile/").text
    by_link.send("/profile/password/", **TWICE)
    assert sign_in("imported", NEW).who == by_link.who == "imported"


def test_lesser_staff_have_no_way_to_become_a_user():
    (clerk := user("carl")).user_permissions.set(Permission.objects.all())
    clerk.is_staff = True
    clerk.save()
    visitor = sign_in("carl", LOCAL)
    for page in ("sign_on/identity/add", "sign_on/grouprule/add", "axes/accessattempt"):
        assert visitor.get(f"/admin/{page}/").status_code == 403
    form = visitor.get(f"/admin/auth/user/{user('imported').pk}/change/").text
    assert 'name="first_name"' in form and 'name="email"' not in form
