import pytest
from django.contrib.auth import get_user
from django.contrib.auth.models import User
from django.core.cache import cache
from django.test import Client
from django.utils.html import strip_tags

from portal.sign_on import config
from scheduling.sitefile import applying, schema
from tests.sign_on.servers import PASSWORD, Branch, Provider, Slapd
from tests.support.site_rows import apply_to_empty_site

LOCAL = "a local password"


def apply(**tables):
    applying.apply(schema.SiteFile.model_validate(tables))


def user(name):
    return User.objects.get(username=name)


def variables(kind, *tables):
    return {f"FAIRWAY_{kind}_{n}".upper(): v for table in tables for n, v in table.items()}


class Visitor(Client):
    def __init__(self, address="192.0.2.1"):
        super().__init__(REMOTE_ADDR=address, HTTP_HOST="127.0.0.1", SERVER_NAME="127.0.0.1")

    @property
    def who(self):
        self.get("/signed-in/")
        return get_user(self).get_username()

    def see(self, page):
        self.page, self.text = page, " ".join(strip_tags(page.text).split())
        return self

    def open(self, address):
        return self.see(self.get(address, follow=True))

    def send(self, address, **form):
        return self.see(self.post(address, form, follow=True))


def sign_in(name, password=PASSWORD, address="192.0.2.1", at="/login/"):
    return Visitor(address).send(at, username=name, password=password)


@pytest.fixture
def people(db, settings):
    """`boss` and `carl` have local passwords, and `imported` has none."""
    cache.clear()
    settings.SIGN_ON_SOURCES = {}
    users = [
        {"name": name, "email": f"{name}@example.org"} for name in ("boss", "carl", "imported")
    ]
    users[0]["admin"] = True
    projects = [{"name": name} for name in ("ocean", "ice", "air")]
    apply_to_empty_site({"users": users, "projects": projects})
    for each in (user("boss"), user("carl")):
        each.set_password(LOCAL)
        each.save()


@pytest.fixture
def boss(people):
    return sign_in("boss", LOCAL, "192.0.2.200")


@pytest.fixture
def slapd(world):
    return world.once("slapd", lambda: Slapd(world.directory()), "stop")


@pytest.fixture
def directory(slapd, people, settings):
    """Its `configure` takes the site's further variables."""

    def configure(**more):
        settings.SIGN_ON_SOURCES |= config.sources(variables("ldap", branch.variables, more))

    branch = Branch(slapd)
    branch.configure = configure
    configure()
    return branch


@pytest.fixture
def provider(world, people, settings, monkeypatch):
    def configure(**more):
        settings.SIGN_ON_SOURCES |= config.sources(variables("oidc", server.variables, more))

    monkeypatch.setenv("no_proxy", "*")
    server = world.once("provider", lambda: Provider(world.directory()), "stop")
    server.configure = configure
    configure()
    return server
