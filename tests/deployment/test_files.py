"""What `fairway deploy` writes, and how settings and logs are read and written."""

import json
import logging
import os
import socket
import sys
from argparse import Namespace
from unittest import mock

import pytest

from portal.cli import CommandError, deploy
from portal.cli.parser import build
from portal.config import env_file, log_format, site_url
from portal.server import proxy


def write(into, *more):
    words = ["deploy", "controller", "--url", "https://Cluster.example.org/", "--into", str(into)]
    deploy.controller(build()[0].parse_args([*words, *more]))


def read_settings(path, **variables):
    with mock.patch.dict(os.environ, {"FAIRWAY_SETTINGS": str(path), **variables}, clear=True):
        env_file.load()
        return {name: value for name, value in os.environ.items() if name != "FAIRWAY_SETTINGS"}


def test_any_password_reaches_the_settings_whole_and_no_other_file(tmp_path):
    database = "postgresql://fairway:a'b\\c#${HOME}\"@db/fairway"
    write(tmp_path, "--database", database)
    settings = tmp_path / "etc/fairway/settings.env"
    assert read_settings(settings) == {
        "FAIRWAY_SITE_URL": "https://cluster.example.org",
        "FAIRWAY_DATABASE_URL": database,
        "FAIRWAY_EMAIL_URL": "smtp://localhost:25",
        "FAIRWAY_HOME": "/var/lib/fairway",
    }
    assert settings.stat().st_mode & 0o777 == 0o640
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if "@db" in path.read_text()] == [settings]


def test_a_changed_file_is_replaced_only_when_asked_and_the_settings_never(tmp_path, capsys):
    write(tmp_path)
    settings = tmp_path / "etc/fairway/settings.env"
    nginx = tmp_path / "etc/nginx/conf.d/fairway.conf"
    written = nginx.read_text()
    for path in (settings, nginx):
        path.write_text("mine")
    write(tmp_path)
    assert nginx.read_text() == "mine" and f"Kept {nginx}" in capsys.readouterr().out
    write(tmp_path, "--replace")
    assert (nginx.read_text(), settings.read_text()) == (written, "mine")


@pytest.mark.parametrize(
    ("option", "value", "complaint"),
    [
        ("--url", "http://cluster.example.org", "must begin with https://"),
        ("--url", "https://example.org/cluster", "with no path"),
        ("--url", "https://example.org; return 200", "is not a URL"),
        ("--url", "https://example.org:70000", "is not a URL"),
        ("--account", "root", "other than root"),
        ("--account", "a\nUser=root", "other than root"),
        ("--home", "/srv/my site", "full path"),
        ("--home", "/" + "x" * 100, "95 characters"),
        ("--database", "sqlite:///fairway", "expected postgresql://"),
        ("--email", "mail.example.org", "expected smtp://"),
    ],
)
def test_nothing_is_written_for_a_bad_option(tmp_path, option, value, complaint):
    with pytest.raises(CommandError, match=complaint):
        write(tmp_path, option, value)
    assert list(tmp_path.iterdir()) == []


def test_a_trial_cannot_have_a_second_controller_made():
    with pytest.raises(CommandError, match="was not set up by"):
        deploy.second_controller(Namespace())


def test_the_url_is_written_as_a_browser_writes_its_origin():
    assert site_url.clean(" HTTPS://Hub.Example.org:443/ ") == "https://hub.example.org"
    url = site_url.clean("https://[::1]:8443")
    assert (site_url.host(url), site_url.port(url)) == ("[::1]", 8443)


def test_settings_are_read_as_people_save_them(tmp_path):
    path = tmp_path / "settings.env"
    text = (
        '\ufeff# Ours\r\n\r\nfairway_site_url = "https://a"  \r\nexport FAIRWAY_HOME=/a #\r\nTZ=UTC'
    )
    path.write_bytes(text.encode())
    wanted = {"FAIRWAY_SITE_URL": "https://a", "FAIRWAY_HOME": "/b", "TZ": "UTC"}
    assert read_settings(path, FAIRWAY_HOME="/b") == wanted
    for content, complaint in [
        (b"A=1\n\n\nFAIRWAY_SITE_URL https://a\n", "line 4: expected NAME=value"),
        (b"A=1\nFAIRWAY_SITE_URL\n", "line 2: expected NAME=value"),
        (b"A='open\n", "line 1: expected NAME=value"),
        ("A=1".encode("utf-16"), "is not UTF-8"),
        ("A=1".encode("utf-16-le"), "line 1: expected NAME=value"),
    ]:
        path.write_bytes(content)
        with pytest.raises(SystemExit, match=complaint):
            read_settings(path)
    with pytest.raises(SystemExit, match=r"cannot read .*: No such file"):
        read_settings(tmp_path / "absent")


@pytest.mark.parametrize("form", ["json", "text"])
def test_no_secret_is_logged(form, settings, monkeypatch, request):
    monkeypatch.setenv("FAIRWAY_LDAP_BIND_PASSWORD", "bound (twice)")
    monkeypatch.setenv("FAIRWAY_DATABASE_URL", "postgresql://me:sea%2Fsalt@db/site")
    log_format._secrets.cache_clear()
    request.addfinalizer(log_format._secrets.cache_clear)
    logged = {
        "cannot bind with bound (twice) today": "cannot bind with [hidden] today",
        "the database refuses sea/salt": "the database refuses [hidden]",
        "smtp://me:pepper@mail:587 is away": "smtp://me:[hidden]@mail:587 is away",
        "failed: /login/0b51b9db/ twice": "failed: /login/[hidden] twice",
        "Authorization: Bearer abc.def": "Authorization: Bearer [hidden]",
        "GET /back?state=1&code=xyz&a=b": "GET /back?state=1&code=[hidden]&a=b",
        f"KeyError({settings.SECRET_KEY})": "KeyError([hidden])",
        "node n01 is connected": "node n01 is connected",
    }
    for message, shown in logged.items():
        try:
            raise ValueError(message)
        except ValueError:
            record = logging.LogRecord(
                "loop", logging.ERROR, "", 1, "%s", (message,), sys.exc_info()
            )
        record.node, record.request = "n01", "a cookie"
        line = log_format.formatter(form)().format(record)
        assert line.count(shown) == 2 and "a cookie" not in line
        if form == "json":
            entry = json.loads(line)
            assert "\n" not in line and entry["exception"].endswith(shown)
            assert (entry["level"], entry["message"], entry["node"]) == ("ERROR", shown, "n01")


def test_only_a_proxy_on_this_host_names_the_client(monkeypatch):
    def client(address, forwarded):
        with socket.socket() as peer:
            request = {"REMOTE_ADDR": address, "HTTP_X_FORWARDED_FOR": forwarded}
            return proxy.client_address(peer, request)

    assert client("127.0.0.1", "192.0.2.1") == "127.0.0.1"  # A trial has no proxy.
    monkeypatch.setattr("portal.config.home.URL", "https://cluster.example.org")
    assert client("127.0.0.1", "192.0.2.66, 192.0.2.1") == "192.0.2.1"
    assert client("192.0.2.1", "192.0.2.66") == "192.0.2.1"
    near, far = socket.socketpair()
    with near, far:
        for uid, wanted in ((33, "192.0.2.1"), (5000, "127.0.0.1")):
            monkeypatch.setattr(proxy, "peer_uid", lambda peer, uid=uid: uid)
            assert proxy.client_address(near, {"HTTP_X_FORWARDED_FOR": "192.0.2.1"}) == wanted
