import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from portal.sign_on import checks, config
from tests.sign_on.conftest import variables

LDAP = {"url": "ldap://ldap.example.org", "base": "dc=example,dc=org"}
OIDC = {"issuer": "https://id.example.org", "client_id": "fairway", "client_secret": " s3cret "}


@pytest.mark.needs("slapd")
@pytest.mark.parametrize(
    ("kind", "mistake", "message"),
    [
        ("ldap", {"base": " "}, "FAIRWAY_LDAP_BASE must be set too"),
        ("ldap", {"url": "ldap.example.org"}, "such as ldaps://"),
        ("ldap", {"bind_dn": "cn=x"}, "go together"),
        ("ldap", {"name": "uid)(x"}, "an attribute's name"),
        ("ldap", {"require_groups": "hpc"}, "did you mean FAIRWAY_LDAP_REQUIRE_GROUP?"),
        ("ldap", {"adopt": "some"}, "is yes or no or all, not some"),
        ("oidc", {"project_pattern": "hpc-*"}, "needs one pair of brackets"),
        ("oidc", {"account_pattern": "(.+"}, "no regular expression"),
        ("oidc", {"issuer": "http://id.example.org"}, "such as https://"),
    ],
)
def test_a_wrong_variable_is_named(kind, mistake, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        config.sources(variables(kind, {"ldap": LDAP, "oidc": OIDC}[kind], mistake))


@pytest.mark.needs("slapd")
def test_the_defaults_are_the_safe_ones():
    found = config.sources(variables("ldap", LDAP) | variables("oidc", OIDC))
    assert found["ldap"].starts_tls(LDAP["url"]) and found["ldap"].starts_tls("LDAP://other")
    assert {(source.account, source.adopt) for source in found.values()} == {("", "no")}
    assert found["oidc"].client_secret == " s3cret " and "s3cret" not in repr(found)


def test_half_a_set_up_is_explained(people, monkeypatch):
    monkeypatch.setitem(sys.modules, "django_auth_ldap", None)
    with pytest.raises(ValueError, match="needs Fairway's extra `ldap`"):
        config.sources(variables("ldap", LDAP))
    monkeypatch.setenv("FAIRWAY_LDAP_URI", LDAP["url"])
    assert list(checks.findings()) == ["FAIRWAY_LDAP_* do nothing without FAIRWAY_LDAP_URL: set it"]


def test_a_site_with_neither_loads_neither():
    code = "import portal.wsgi, portal.urls, sys; print(*sys.modules)"
    environment = os.environ | {"DJANGO_SETTINGS_MODULE": "portal.settings"}
    loaded = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert not {"ldap", "jwt", "mozilla_django_oidc"} & set(loaded.split())


def test_the_manual_has_every_variable():
    text = (Path(__file__).parents[2] / "docs/sign-on.md").read_text()
    for section in (config.Directory, config.Provider, config.LockOut):
        for each in fields(section):
            assert re.search(rf"`({section.variable('')})?{each.name.upper()}`", text), each.name
