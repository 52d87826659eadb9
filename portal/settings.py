"""Django's settings. A site changes them by the FAIRWAY_* variables in docs/administration.md."""

import re
import secrets
import socket
import zlib
from pathlib import Path
from typing import Any

import environ
import tzlocal

from nodes.ssh.keys import create_once
from portal.config import home, log_format, site_url
from portal.sign_on import settings as sign_on

env = environ.Env()
home.make()

FAIRWAY_HOME = home.HOME
PRIVATE_DIR = home.PRIVATE
COMMANDS_DIR = home.COMMANDS
CLIENT = Path(__file__).parent / "client"  # The client's source, which nodes get with the agent.
SSH_KEY_FILE = home.PRIVATE / "ssh_key"

_secret = home.PRIVATE / "secret"
if not _secret.exists():
    create_once(_secret, secrets.token_urlsafe(50).encode())
SECRET_KEY = _secret.read_text()

ALLOWED_HOSTS = ["127.0.0.1", "localhost", "[::1]", *env.list("FAIRWAY_ALLOWED_HOSTS", default=[])]
SITE_URL = site_url.clean(home.URL) if home.URL else ""
if SITE_URL:
    ALLOWED_HOSTS.append(site_url.host(SITE_URL))
    CSRF_TRUSTED_ORIGINS = [SITE_URL]
# An HTTPS URL marks a production site. gunicorn takes a request's scheme from a proxy on this host,
# and from no other.
IS_DEPLOYED = SITE_URL.startswith("https:")
SECURE_SSL_REDIRECT = SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = IS_DEPLOYED
SECURE_SSL_HOST = SITE_URL.partition("://")[2] or None
SECURE_HSTS_SECONDS = 365 * 86400 if IS_DEPLOYED else 0
SECURE_HSTS_INCLUDE_SUBDOMAINS = env.bool("FAIRWAY_HSTS_SUBDOMAINS", default=True)
SECURE_HSTS_PRELOAD = SECURE_HSTS_INCLUDE_SUBDOMAINS
if not SECURE_HSTS_INCLUDE_SUBDOMAINS:
    SILENCED_SYSTEM_CHECKS = ["security.W005", "security.W021"]
ROOT_URLCONF = "portal.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TIME_ZONE = env("FAIRWAY_TIME_ZONE", default="") or tzlocal.get_localzone_name() or "UTC"
USE_I18N = False
DATA_UPLOAD_MAX_MEMORY_SIZE = 32 * 1024**2
DATA_UPLOAD_MAX_NUMBER_FIELDS = 50_000  # A queue's page in the admin has one for each of its nodes.

INSTALLED_APPS = [
    "portal",
    "portal.admin_site.apps.FairwayAdminConfig",  # portal/urls.py loads the admin's pages.
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "auditlog",
    "django_q",
    "drf_spectacular_sidecar",
    "nodes",
    "scheduling",
    *sign_on.APPS,
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
    "portal.server.middleware.TurnsMiddleware",
    "portal.pages.middleware.page_middleware",
    "portal.pages.middleware.audit_source_middleware",
    "portal.monitoring.lock_monitor.RouteMiddleware",
    "portal.pages.idempotency.IdempotencyMiddleware",
    *sign_on.MIDDLEWARE,
]
# The audit log keeps names, which stay meaningful after their rows are deleted.
AUDITLOG_USE_FK_STRING_REPRESENTATION = True

_database: dict[str, Any] = {
    "ENGINE": "django.db.backends.sqlite3",
    "NAME": home.PRIVATE / "fairway.sqlite3",
}
if _url := env("FAIRWAY_DATABASE_URL", default=""):
    _database = env.db_url_config(_url)
if "sqlite" in _database.get("ENGINE", ""):
    _database["ENGINE"] = "scheduling.db.sqlite"
    _database["OPTIONS"] = {
        "transaction_mode": "IMMEDIATE",
        "timeout": 60,
        "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA secure_delete=ON",
    }
else:
    # This affects only scheduling/db/prepared_queries.py.
    _database.setdefault("OPTIONS", {}).setdefault("prepare_threshold", 1)
DATABASES = {"default": {**_database, "CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True}}

# One worker hosts the loop and the others send mail: see scheduling/loop/qcluster.py.
Q_CLUSTER = {
    "name": "fairway",
    "orm": "default",
    "workers": 2,
    "timeout": 90,
    "retry": 120,
    "max_attempts": 3,
    "recycle": 10**9,  # Never replace a worker: the exit of one restarts the whole cluster.
    "save_limit": -1,
    "catch_up": False,
    "poll": 0.2,
    "bulk": 1,
    "queue_limit": 2,
    "guard_cycle": 0.2,
    "log_level": "WARNING",
}

MAIL_DOMAIN = env("FAIRWAY_MAIL_DOMAIN", default="") or socket.gethostname()
DEFAULT_FROM_EMAIL = env("FAIRWAY_MAIL_FROM", default="") or f"fairway@{MAIL_DOMAIN}"
EMAIL_BACKEND = "scheduling.mail.files.OneFileEach"
EMAIL_FILE_PATH = home.MAIL
EMAIL_TIMEOUT = 20
if _url := env("FAIRWAY_EMAIL_URL", default=""):
    # django-environ takes smtps for STARTTLS. Everywhere else it means TLS from the start.
    _mail = env.email_url_config(re.sub(r"(?i)\A\s*smtps:", "smtp+ssl:", _url))
    if _mail.get("EMAIL_USE_SSL"):
        EMAIL_PORT = 465
    globals().update({name: value for name, value in _mail.items() if value})
CHOSEN_EMAIL_BACKEND = EMAIL_BACKEND
EMAIL_BACKEND = "portal.mail.backend"  # It uses the chosen one, except on a rehearsal site.

# An installed wheel has the templates and static files inside this package.
_here = Path(__file__).parent
_assets = _here if (_here / "templates").is_dir() else _here.parent
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [_assets / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "portal.pages.announcements.urgent_announcements",
            ],
            "builtins": ["portal.pages.template_filters"],
        },
    }
]
STATIC_URL = "/static/"
STATICFILES_DIRS = [] if _assets == _here else [_assets / "static"]
WHITENOISE_USE_FINDERS = True

# Browsers share cookies among the ports of a host, and two homes must not sign each other out.
SESSION_COOKIE_NAME = f"fairway_session_{zlib.crc32(bytes(home.HOME)):08x}"
LOGIN_URL = LOGOUT_REDIRECT_URL = "/login/"
LOGIN_REDIRECT_URL = "/jobs/"
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": f"django.contrib.auth.password_validation.{name}Validator"}
    for name in ("MinimumLength", "CommonPassword", "UserAttributeSimilarity")
]
SIGN_ON_SOURCES = sign_on.SOURCES
LOCK_OUT = sign_on.LOCK_OUT
globals().update(sign_on.SETTINGS)

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["portal.api.access.BearerTokenAuthentication"],
    "DEFAULT_PERMISSION_CLASSES": ["rest_framework.permissions.IsAuthenticated"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_PARSER_CLASSES": ["portal.api.access.TolerantJSONParser"],
    "EXCEPTION_HANDLER": "portal.api.errors.handle_exception",
    "DEFAULT_FILTER_BACKENDS": ["django_filters.rest_framework.DjangoFilterBackend"],
    "DEFAULT_PAGINATION_CLASS": "portal.api.paging.IdPagination",
    "DEFAULT_THROTTLE_CLASSES": ["portal.api.access.PerMinuteThrottle"],
    "DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema",
}
API_REQUESTS_A_MINUTE = env.int("FAIRWAY_API_RATE", default=12_000)
SPECTACULAR_SETTINGS = {
    "TITLE": "Fairway",
    "DESCRIPTION": "Make a token on [your profile page](/profile/), and give it under Authorize.",
    "VERSION": "1",
    "SCHEMA_PATH_PREFIX": "/api/v1/",
    "SERVE_INCLUDE_SCHEMA": False,
    "COMPONENT_SPLIT_REQUEST": True,
    "POSTPROCESSING_HOOKS": ["portal.api.schema.add_error_responses"],
}

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"line": {"()": log_format.formatter(env("FAIRWAY_LOG_FORMAT", default=""))}},
    "handlers": {
        "file": {
            "class": "portal.config.log_format.LogFile",
            "filename": home.LOGS / "fairway.log",
            "formatter": "line",
            "delay": True,
        }
    },
    "root": {"handlers": ["file"], "level": "INFO"},
    "loggers": {
        "django": {"handlers": [], "level": "ERROR"},
        "django-q": {"handlers": ["file"], "level": "WARNING", "propagate": False},
        "paramiko": {"level": "CRITICAL"},  # The loop logs each link's failure itself, once.
    },
}
