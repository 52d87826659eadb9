"""What `fairway doctor` finds amiss in a set-up. test_guide.py has the checks of a whole one."""

import ssl
import subprocess
import threading
import time
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from nodes.control import preflight
from nodes.models import Node
from nodes.ssh import keys, transport
from portal.deployment import checks
from tests.support.servers import Smtp, Sshd
from tests.support.waiting import free_port


def test_a_node_is_named_for_its_clock_its_account_and_its_cgroups():
    sound = {"root": True, "confinement": "cgroup2"}
    answers = {
        Node(pk=1, name="good", ssh="fairway@a", facts=sound): {"ahead": 3},
        Node(pk=2, name="late", ssh="fairway@b", facts=sound): {"ahead": -300},
        Node(pk=3, name="weak", ssh="me@c", facts={"root": False, "confinement": "none"}): {},
        Node(pk=4, name="login", ssh="me@d", cpus=0, facts={**sound, "confinement": "none"}): {},
    }
    late, not_root, no_cgroups = checks.check_nodes(answers)
    assert late.startswith("late: its clock is 300 seconds behind")
    assert not_root.startswith("weak: me is neither root")
    assert no_cgroups.startswith("weak: the agent can make no cgroups")


def test_a_slow_answer_is_not_taken_for_a_wrong_clock():
    now = time.time()
    assert preflight.clock_offset_seconds(now - 50, asked_at=now - 100) == 0
    assert preflight.clock_offset_seconds(now - 150, asked_at=now - 100) == pytest.approx(-50)


@pytest.mark.needs("sshd")
def test_a_login_shell_that_hangs_is_named(world, monkeypatch, request):
    key_file = world.directory() / "key"
    public = keys.public_line(keys.site_key(key_file))
    sshd = Sshd(world.path(), public, "ForceCommand cat >/dev/null")
    request.addfinalizer(sshd.stop)
    monkeypatch.setattr(transport, "SILENCE_SECONDS", 0.5)
    with pytest.raises(transport.NodeError, match="start-up file of the login shell"):
        transport.connect(transport.Target("site", sshd.login, sshd.host_key, "", key_file))


def test_the_mail_server_is_tried(settings):
    settings.EMAIL_BACKEND = "django.core.mail.backends.smtp.EmailBackend"
    server = Smtp()
    settings.EMAIL_HOST, settings.EMAIL_PORT = "127.0.0.1", server.port
    (finding,) = checks._check_mail()
    assert finding.startswith(f"The mail server 127.0.0.1:{server.port} cannot be used")
    server.start()
    try:
        assert list(checks._check_mail()) == []
    finally:
        server.stop()


@pytest.mark.needs("nginx")
def test_the_portal_is_tried_with_its_certificate(tmp_path, monkeypatch):
    (absent,) = checks._check_portal(f"https://127.0.0.1:{free_port()}")
    assert "does not answer" in absent
    command = "openssl req -x509 -newkey ed25519 -noenc -days 3 -subj /CN=hub"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out hub.pem"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "hub.pem", tmp_path / "key.pem")
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"https://127.0.0.1:{server.server_port}"
            (untrusted,) = checks._check_portal(url)
            monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "hub.pem"))
            ending, status = checks._check_portal(url)
        finally:
            server.shutdown()
    assert "is not trusted here (self-signed certificate)" in untrusted
    assert ending.endswith("renew it") and "status 404" in status


@pytest.mark.needs("sshd")
def test_a_question_to_a_node_is_answered_through_a_talkative_login(world, request):
    directory = world.directory()
    public = keys.public_line(keys.site_key(directory / "key"))
    greeting = 'ForceCommand [ -z "${SSH_ORIGINAL_COMMAND##*sftp*}" ] && exec /usr/lib/sftp-server;'
    sshd = Sshd(world.path(), public, f'{greeting} echo Welcome; eval "$SSH_ORIGINAL_COMMAND"')
    request.addfinalizer(sshd.stop)
    spool = str(directory / "spool")
    target = transport.Target("site", sshd.login, sshd.host_key, spool, directory / "key")
    assert transport.query_agent(target, "inventory")["attempts"] == {}
    assert transport.query_agent(target, "history", "0")["started"] == []
    sshd.stop()
    assert transport.query_agent(target, "inventory") == {"error": "Connection refused"}
