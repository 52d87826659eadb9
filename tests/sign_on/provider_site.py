"""Runs django-oauth-toolkit's provider. Its one user has whatever claims are in claims.json."""

import json
import ssl
import sys
from pathlib import Path
from wsgiref.simple_server import make_server

import django
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from django.conf import settings

PORT = int(sys.argv[1])
KEY = rsa.generate_private_key(65537, 2048).private_bytes(
    serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
)
PAGES = {"registration/login.html": "<form method=post>{{ form }}<button>Go</button></form>"}
settings.configure(
    SECRET_KEY="of the provider",
    ALLOWED_HOSTS=["127.0.0.1"],
    ROOT_URLCONF=__name__,
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "oauth2_provider"],
    MIGRATION_MODULES=dict.fromkeys(("auth", "contenttypes", "oauth2_provider")),
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
    ],
    SESSION_ENGINE="django.contrib.sessions.backends.signed_cookies",
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
    TEMPLATES=[
        {
            "BACKEND": "django.template.backends.django.DjangoTemplates",
            "OPTIONS": {"loaders": [("django.template.loaders.locmem.Loader", PAGES)]},
        }
    ],
    LOGIN_URL="/login/",
    LOGGING={"version": 1, "root": {"handlers": ["all"]}}
    | {"handlers": {"all": {"class": "logging.StreamHandler"}}},
    OAUTH2_PROVIDER={
        "OIDC_ENABLED": True,
        "OIDC_RSA_PRIVATE_KEY": KEY.decode(),
        "OIDC_ISS_ENDPOINT": f"https://127.0.0.1:{PORT}/o",
        "OAUTH2_VALIDATOR_CLASS": f"{__name__}.Claims",
        "SCOPES": {name: name for name in ("openid", "profile", "email")},
    },
)
django.setup()

from django.contrib.auth.models import User  # noqa: E402
from django.contrib.auth.views import LoginView  # noqa: E402
from django.core.management import call_command  # noqa: E402
from django.core.wsgi import get_wsgi_application  # noqa: E402
from django.urls import include, path  # noqa: E402
from oauth2_provider.models import Application  # noqa: E402
from oauth2_provider.oauth2_validators import OAuth2Validator  # noqa: E402


class Claims(OAuth2Validator):
    """Those under `token` and `details` are for that place alone, and win over the usual ones."""

    def _for(self, place):
        claims = json.loads(Path("claims.json").read_text())
        return {n: v for n, v in claims.items() if not isinstance(v, dict)} | claims.get(place, {})

    def get_id_token_dictionary(self, *arguments):
        claims, ends = super().get_id_token_dictionary(*arguments)
        return claims | self._for("token"), ends

    def get_userinfo_claims(self, request):
        return self._for("details")


class SignIn(LoginView):
    def dispatch(self, request):
        request._dont_enforce_csrf_checks = True
        return super().dispatch(request)


urlpatterns = [path("o/", include("oauth2_provider.urls")), path("login/", SignIn.as_view())]
call_command("migrate", run_syncdb=True, verbosity=0)
User.objects.create_user("someone", password="secret")
Application.objects.create(
    client_id="fairway",
    client_secret="a+secret/of 100%41",
    client_type="confidential",
    authorization_grant_type="authorization-code",
    algorithm="RS256",
    skip_authorization=True,
    redirect_uris="http://127.0.0.1/login/oidc/callback/",  # On loopback, at any port.
)
server = make_server("127.0.0.1", PORT, get_wsgi_application())
server.base_environ["HTTPS"] = "on"
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("certificate.pem", "certificate.key")
server.socket = tls.wrap_socket(server.socket, server_side=True)
server.serve_forever()
