"""Signing in against a real slapd."""

import signal

import pytest
from auditlog.models import LogEntry
from django.contrib.auth.models import User
from django_q.models import Schedule

from portal.sign_on import checks, directory_sync
from portal.sign_on.models import GroupRule, Identity, configured_sources
from portal.sign_on.person import SourceError
from scheduling.models import Membership, Profile, Project, Token
from tests.sign_on.conftest import LOCAL, apply, sign_in, user
from tests.sign_on.servers import PASSWORD, certificate, ldif
from tests.support.waiting import free_port

pytestmark = pytest.mark.needs("slapd")
WRONG, AWAY = "The name or the password is wrong", "The directory cannot be asked"


def projects_of(name):
    return dict(user(name).memberships.values_list("project__name", "lead"))


def account_of(name):
    return Profile.objects.filter(user__username=name).values_list("account", flat=True).first()


def test_a_person_signs_in_however_they_spell_their_name(directory):
    directory.person("Ann", givenName="Änn", mail="ann@example.org", uid=["a.berg", "Ann"])
    for name in ("ann", "ANN", " Ann ", "\N{FULLWIDTH LATIN SMALL LETTER A}nn", "a.berg"):
        assert sign_in(name).who == "ann"
    ann = Identity.objects.get().user
    assert (ann.email, ann.get_full_name()) == ("ann@example.org", "Änn Berg")
    assert not (ann.has_usable_password() or ann.is_staff)
    entries = LogEntry.objects.filter(additional_data__through="LDAP")
    assert {entry.content_type.model for entry in entries} == {"user", "identity"}
    count = entries.count()
    sign_in("ann")
    assert entries.count() == count


def test_nothing_but_the_name_and_its_password_will_do(directory):
    directory.person("ann")
    directory.person("bare", userPassword=[])
    for name in (
        "a*",
        "*",
        "ann)(uid=*",
        "ann)",
        "\\61nn",
        "%s",
        "ann\N{SOFT HYPHEN}",
        "bare",
        "x",
    ):
        assert WRONG in sign_in(name).text, name
    for password in ("", " ", PASSWORD.upper(), PASSWORD + "\0x"):
        assert not sign_in("ann", password).who
    assert WRONG in sign_in("a" * 300_000, address="192.0.2.2").text
    from portal.sign_on.directory import open_client

    with open_client(configured_sources()["ldap"]) as asking:
        assert asking.sign_in("ann", "") is None
    directory.person("twin", uid=["twin", "ann"])
    assert WRONG in sign_in("ann").text
    assert not Identity.objects.exists()


def test_the_admin_says_who_may_come_in(directory):
    directory.person("ann", employeeType="staff")
    directory.group("HPC", member=directory.person("bo"))
    directory.configure(user_filter="employeeType=staff")
    assert (sign_in("ann").who, sign_in("bo").who) == ("ann", "")
    directory.configure(require_group="other, hpc", new_users="No")
    assert "no group that may use this cluster" in sign_in("ann").text
    assert "no user called bo on this cluster yet" in sign_in("bo").text
    directory.configure(require_group="other, hpc")
    assert sign_in("bo").who == "bo"
    apply(users=[{"name": "bo", "active": False}])
    assert "has been disabled" in sign_in("bo").text


@pytest.mark.parametrize(
    ("adopt", "taken"), [("", []), ("yes", ["imported"]), ("ALL", ["carl", "imported"])]
)
def test_a_namesake_becomes_an_existing_user_only_if_the_admin_says_so(directory, adopt, taken):
    directory.configure(adopt=adopt)
    before = sign_in("carl", LOCAL)
    for name in ("boss", "carl", "imported"):
        directory.person(name)
        visitor = sign_in(name)
        assert visitor.who == name * (name in taken)
        assert ("already a user called" in visitor.text) == (name not in taken)
    assert before.session.exists(before.session.session_key) == ("carl" not in taken)
    assert before.who == sign_in("carl", LOCAL).who == "carl" * ("carl" not in taken)
    assert sign_in("boss", LOCAL).who == "boss"
    directory.person("other", mail="boss@example.org")
    assert sign_in("other").who == "other"


def test_an_admin_links_one_user_who_then_has_no_password_here(directory, boss):
    directory.person("cberg")
    carl = user("carl")
    boss.send("/admin/sign_on/identity/add/", user=carl.pk, kind="ldap", name="CBerg")
    assert sign_in("carl", LOCAL).who == "carl"
    visitor = sign_in("cberg")
    assert visitor.who == "carl" and not sign_in("carl", LOCAL).who
    new = {"new_password1": LOCAL, "new_password2": LOCAL, "password1": LOCAL, "password2": LOCAL}
    assert "kept by the directory" in visitor.send("/profile/password/", **new).text
    assert "kept by the directory" in boss.send(f"/admin/auth/user/{carl.pk}/password/", **new).text
    assert "LDAP, as cberg" in boss.text and "Set password" not in boss.text
    assert not user("carl").has_usable_password()
    carl.set_password(LOCAL)  # As `fairway changepassword` would.
    carl.save()
    assert not sign_in("carl", LOCAL).who
    visitor = sign_in("cberg")
    boss.send(f"/admin/sign_on/identity/{Identity.objects.get().pk}/delete/", post="yes")
    assert not visitor.who


def test_a_user_follows_their_entry_and_not_its_name(directory, boss):
    directory.configure(adopt="all")
    directory.person("ann")
    sign_in("ann")
    directory.rename("ann", "anna")
    assert sign_in("anna").who == "ann"
    directory.person("ann")
    assert "already a user called ann" in sign_in("ann").text

    directory.remove(directory.dn("anna"))
    directory.person("anna")  # As when the directory is rebuilt.
    chosen = {"_selected_action": Identity.objects.get().pk, "action": "match_by_name"}
    boss.send("/admin/sign_on/identity/", **chosen)
    assert sign_in("anna").who == "ann"


def test_a_unix_account_comes_only_by_the_admins_rule(directory):
    directory.person("ann")
    visitor = sign_in("ann")
    assert "cannot run jobs: this site takes no Unix accounts from the directory" in visitor.text
    assert "takes no Unix accounts" in visitor.open("/profile/").text and not account_of("ann")
    directory.configure(account="uid")
    assert "no Unix account" not in sign_in("ann").text and account_of("ann") == "ann"
    apply(users=[{"name": "ann", "account": "chosen"}])
    sign_in("ann")
    assert account_of("ann") == "chosen"
    user("ann").profile.delete()
    assert "an admin has taken it away" in sign_in("ann").text


def test_the_rule_gives_away_no_system_account_and_nobody_elses(directory):
    apply(nodes=[{"name": "n1", "ssh": "keeper@127.0.0.1"}])
    directory.configure(account="description", account_pattern=r"(.*)@example\.org")
    for number, (account, uid, why) in enumerate(
        [
            ("root@example.org", 0, "root is a system account"),
            ("ROOT@example.org", 52001, "ROOT has another uid"),
            ("nobody@example.org", 65534, "nobody is a system account"),
            ("on-nodes@example.org", 999, "on-nodes is a system account"),
            ("keeper@example.org", 52001, "keeper is a system account"),
            ("Carl@example.org", 52001, "Carl is bound to another user"),
            ("a b@example.org", 52001, "does not fit"),
            ("ann@example.org.test", 52001, "does not fit"),
            ([], 52001, "the directory gives no description"),
        ]
    ):
        directory.person(name := f"p{number}", description=account, uidNumber=uid)
        visitor = sign_in(name)
        assert (visitor.who, account_of(name)) == (name, None) and why in visitor.text
    directory.person("ann", description="aberg@Example.org")
    sign_in("ann")
    assert account_of("ann") == "aberg"


def test_groups_of_every_kind_give_projects(directory):
    apply(projects=[{"name": name} for name in ("Soil", "sun", "fire")])
    ann = directory.person("ann", gidNumber=7000, cn="hpc-fire")
    directory.group("hpc-ocean", "posixGroup", gidNumber=7000)
    directory.group("HPC-Ice", "posixGroup", gidNumber=7001, memberUid="ann")
    inner = directory.group("50% (lab)", member=[ann, f"cn=hpc-air,{directory.base}"])
    directory.group("hpc-air", member=inner)
    directory.group("hpc-soil", "groupOfUniqueNames", uniqueMember=ann)
    directory.group("hpc-unknown", member=ann)
    directory.group("sun", member=ann)
    sign_in("ann")
    assert projects_of("ann") == {}
    directory.configure(project_pattern="hpc-(.+)")
    sign_in("ann")
    assert projects_of("ann").keys() == {"ocean", "ice", "air", "Soil"}
    assert Project.objects.count() == 6


def test_groups_undo_only_what_they_did(directory, boss):
    ann = directory.person("ann")
    directory.configure(project_pattern="hpc-(.+)")
    sign_in("ann")
    apply(projects=[{"name": "ice", "members": ["ann"]}, {"name": "air", "leads": ["ann"]}])
    by_hand = projects_of("ann")
    made = [directory.group(n, member=ann) for n in ("hpc-ocean", "hpc-ice", "hpc-air", "chiefs")]
    sign_in("ann")
    assert projects_of("ann") == {"ocean": False, "ice": False, "air": True}
    for project in Project.objects.all():
        rule = {"kind": "ldap", "group": "Chiefs", "project": project.pk, "lead": "on"}
        boss.send("/admin/sign_on/grouprule/add/", **rule)
    assert projects_of("ann") == {"ocean": True, "ice": True, "air": True}
    rule = GroupRule.objects.get(project__name="ocean")
    boss.send(f"/admin/sign_on/grouprule/{rule.pk}/delete/", post="yes")
    assert projects_of("ann") == {"ocean": False, "ice": True, "air": True}

    directory.configure(project_pattern="hpc-(.+)", group_base="ou=missing,dc=test")
    assert AWAY in sign_in("ann").text and len(projects_of("ann")) == 3
    directory.configure(project_pattern="hpc-(.+)")
    directory.remove(*made)
    sign_in("ann")
    assert projects_of("ann") == by_hand
    removed = LogEntry.objects.get_for_model(Membership).get(action=LogEntry.Action.DELETE)
    assert (removed.object_repr, removed.additional_data["through"]) == ("ann in ocean", "LDAP")


def test_those_who_never_sign_in_again_are_kept_up_with(directory):
    directory.configure(project_pattern="(.+)")
    names = ("ann", "bo", "cy", "di")
    dns = [directory.person(name) for name in names]
    visitors = [sign_in(name) for name in names]
    Token.issue(user("bo"))
    assert Schedule.objects.get().func == "portal.sign_on.directory_sync.in_background"

    directory.rename("ann", "anna")
    directory.group("ocean", member=directory.dn("anna"))
    directory.remove(dns[1])
    directory_sync.in_background()
    assert projects_of("ann") == {"ocean": False} and user("ann").identities.get().name == "anna"
    assert [visitor.who for visitor in visitors] == ["ann", "", "cy", "di"]
    assert not Token.objects.exists()

    for mistake in ({"user_filter": "(uid=anna)"}, {"require_group": "ocean"}):
        directory.configure(**mistake)
        with pytest.raises(SourceError, match="2 of 3 users seem to have left"):
            directory_sync.sync(configured_sources()["ldap"])
    assert User.objects.filter(is_active=False).count() == 1
    assert directory_sync.sync(configured_sources()["ldap"], force=True) == (3, ["cy", "di"])


def test_a_list_of_groups_that_is_cut_short_changes_nothing_and_stops_nobody_else(directory):
    directory.configure(project_pattern="(.+)", require_group="ocean")
    dns = [directory.person(name) for name in ("ann", "bo", "cy")]
    directory.group("ocean", member=dns)
    assert all(sign_in(name).who for name in ("ann", "bo", "cy"))
    group = {"objectClass": "groupOfNames", "member": dns[0]}
    entries = [ldif(f"cn=g{number},{directory.base}", **group) for number in range(130)]
    directory.slapd.tool("ldapadd", text="\n".join(entries))
    directory.remove(dns[1])
    assert directory_sync.sync(configured_sources()["ldap"]).disabled == ["bo"]
    assert "yours are unknown: the directory cut the list of groups short" in sign_in("ann").text
    directory.configure(project_pattern="(.+)")
    assert sign_in("ann").who == "ann" and projects_of("ann") == {"ocean": False}


def test_the_last_admin_is_signed_out_but_not_disabled_when_they_leave(directory):
    dn = directory.person("ann")
    visitor = sign_in("ann")
    apply(users=[{"name": "ann", "admin": True}, {"name": "boss", "admin": False}])
    Token.issue(user("ann"))
    directory.remove(dn)
    assert directory_sync.sync(configured_sources()["ldap"], force=True).disabled == []
    assert user("ann").is_active and not visitor.who and not Token.objects.exists()
    apply(users=[{"name": "boss", "admin": True}])
    assert directory_sync.sync(configured_sources()["ldap"]).disabled == ["ann"]


def test_more_users_than_the_server_gives_at_once(directory):
    from portal.sign_on.directory import open_client

    entry = {"objectClass": "inetOrgPerson", "cn": "-", "sn": "-"}
    entries = [ldif(directory.dn(f"p{number}"), **entry) for number in range(130)]
    directory.slapd.tool("ldapadd", text="\n".join(entries))
    with open_client(configured_sources()["ldap"]) as asking:
        assert len(asking.entries([f"(uid=p{number})" for number in range(131)])) == 130
    assert list(checks.findings()) == []


def test_tls_is_checked(directory, slapd, tmp_path, monkeypatch):
    directory.person("ann")
    trusted, other = str(slapd.certificate), str(certificate(tmp_path, "other")[0])
    for way in ({"url": f"ldaps://127.0.0.1:{slapd.tls_port}"}, {"start_tls": "yes"}):
        directory.configure(**way, ca_file=trusted)
        assert sign_in("ann").who == "ann" and not list(checks.findings())
        for ca_file in ("", other):
            directory.configure(**way, ca_file=ca_file)
            assert AWAY in sign_in("ann").text
            assert "its certificate is trusted" in next(checks.findings())
    directory.configure(url=f"ldaps://127.0.0.2:{slapd.tls_port}", ca_file=trusted)
    assert AWAY in sign_in("ann").text
    directory.configure(start_tls="yes", ca_file=str(tmp_path / "missing"))
    assert AWAY in sign_in("ann").text and "cannot read" in next(checks.findings())
    monkeypatch.setenv("SSL_CERT_FILE", trusted)  # The system's authorities.
    directory.configure(start_tls="yes")
    assert sign_in("ann").who == "ann"


def test_an_outage_is_explained_and_keeps_no_local_admin_out(directory, slapd):
    directory.person("ann")
    directory.configure(url=(nowhere := f"ldap://127.0.0.1:{free_port()}"))
    for _ in range(6):
        assert AWAY in sign_in("ann").text
        guess = sign_in("carl", "a guess")
    assert guess.page.status_code == 429
    assert sign_in("boss", LOCAL).who == "boss"
    directory.configure(url=f"{nowhere} {slapd.url}")
    assert sign_in("ann").who == "ann"
    [finding] = checks.findings()
    assert f"{nowhere} cannot be used" in finding


def test_a_server_that_hangs_is_given_up(directory, slapd, monkeypatch):
    monkeypatch.setattr("portal.sign_on.directory.TIMEOUT_SECONDS", 0.2)
    slapd.process.send_signal(signal.SIGSTOP)
    try:
        for way in ({}, {"start_tls": "yes"}, {"url": f"ldaps://127.0.0.1:{slapd.tls_port}"}):
            directory.configure(**way)
            assert AWAY in sign_in("ann").text
    finally:
        slapd.process.send_signal(signal.SIGCONT)


def test_the_doctor_names_the_setting_to_change(directory, slapd):
    directory.person("ann")
    for mistake, advice in [
        ({"bind_password": "wrong"}, "check FAIRWAY_LDAP_BIND_DN and its password"),
        ({"base": "dc=elsewhere"}, "check FAIRWAY_LDAP_BASE"),
        ({"group_base": "dc=elsewhere"}, "FAIRWAY_LDAP_GROUP_BASE"),
        ({"user_filter": "(uid=a"}, "FAIRWAY_LDAP_USER_FILTER"),
        ({"name": "sAMAccountName"}, "nobody with a sAMAccountName"),
        ({"url": f"ldap://127.0.0.2:{slapd.tls_port}", "start_tls": "no"}, "in the clear"),
    ]:
        directory.configure(**mistake)
        assert advice in next(checks.findings())
