"""Each scheme of FAIRWAY_EMAIL_URL against a real server, and a rehearsal, which reaches none."""

import ssl
import subprocess
import sys

import pytest
from aiosmtpd.smtp import AuthResult
from django.utils import timezone

from portal.models import Rehearsal
from scheduling.mail import outbox
from scheduling.models import Mail
from tests.backup.support import execute, migrated
from tests.support.mail import send_due_mail
from tests.support.servers import Smtp

pytestmark = [
    pytest.mark.needs("openssl"),
    pytest.mark.filterwarnings("ignore:.*(AUTH|login_data)"),
]
SEND = """
import django
django.setup()
from django.core.mail import send_mail
send_mail("Hello", "there", None, ["someone@example.org"])
"""


@pytest.fixture
def certificate(tmp_path):
    """Its file, and a server's context. It is for 127.0.0.1, and nobody trusts it."""
    command = "openssl req -x509 -newkey ed25519 -noenc -days 3 -subj /CN=mail"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key -out certificate"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    return str(tmp_path / "certificate"), context


@pytest.fixture
def serve(request):
    def start(**options):
        request.addfinalizer((server := Smtp(**options).start()).stop)
        return server

    return start


def send(site, url, **variables):
    variables |= {"FAIRWAY_EMAIL_URL": url, "DJANGO_SETTINGS_MODULE": "portal.settings"}
    command, environment = [sys.executable, "-c", SEND], site.environment | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True).stderr


@pytest.mark.parametrize("scheme", ["smtps", "smtp+ssl", "smtp+tls"])
def test_mail_and_its_password_travel_over_tls(new_site, serve, certificate, scheme):
    (file, context), logins = certificate, []

    def sign_in(server, session, envelope, mechanism, given):
        logins.append((given.password, bool(server.transport.get_extra_info("ssl_object"))))
        return AuthResult(success=True)

    tls = {"tls_context" if scheme == "smtp+tls" else "ssl_context": context}
    server = serve(authenticator=sign_in, auth_require_tls=False, **tls)
    url = f"{scheme}://fairway:p%40ss+word@127.0.0.1:{server.port}"
    assert send(migrated(new_site()), url, SSL_CERT_FILE=file) == ""
    assert (len(server.messages), logins) == (1, [(b"p@ss+word", True)])


@pytest.mark.django_db
@pytest.mark.parametrize("way", ["SSL", "TLS"])
def test_mail_waits_while_the_certificate_is_not_trusted(
    settings, monkeypatch, serve, certificate, way
):
    file, context = certificate
    server = serve(**{f"{way.lower()}_context": context})
    settings.EMAIL_BACKEND = "django.core.mail.backends.smtp.EmailBackend"
    settings.EMAIL_HOST, settings.EMAIL_PORT = "127.0.0.1", server.port
    setattr(settings, f"EMAIL_USE_{way}", True)
    outbox.enqueue([Mail(subject="Hello", body="there", recipients=["someone@example.org"])])
    send_due_mail()
    mail = Mail.objects.get()
    assert mail.due_at and "CERTIFICATE_VERIFY_FAILED" in mail.error and not server.messages
    monkeypatch.setenv("SSL_CERT_FILE", file)
    Mail.objects.update(due_at=timezone.now())
    send_due_mail()
    assert len(server.messages) == 1


def test_a_rehearsal_writes_its_mail_to_files_whatever_the_server(world, new_site, serve):
    site, server = migrated(new_site()), serve()
    migrated(new_site()).fairway("backup", backup := world.path())
    site.fairway("restore", "--rehearsal", backup)
    assert send(site, server.url) == ""
    assert (server.messages, len(list(site.home.glob("mail/*")))) == ([], 1)
    execute(site, f"DELETE FROM {Rehearsal._meta.db_table}")
    assert (send(site, server.url), len(server.messages)) == ("", 1)
