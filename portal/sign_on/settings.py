"""The Django settings for signing in, which portal/settings.py includes."""

import os
from datetime import timedelta
from typing import Any

from portal.sign_on import config

# Every session records this backend, however its user signed in.
SESSION_BACKEND = "django.contrib.auth.backends.ModelBackend"
SOURCES = config.sources(os.environ)
LOCK_OUT = config.LockOut.read(os.environ)

APPS = ["axes", "portal.sign_on"]
MIDDLEWARE = ["axes.middleware.AxesMiddleware"]
SETTINGS: dict[str, Any] = {
    "AUTHENTICATION_BACKENDS": [
        "axes.backends.AxesStandaloneBackend",
        "portal.sign_on.backend.Passwords",
        SESSION_BACKEND,
    ],
    "PASSWORD_RESET_TIMEOUT": 3600,
    "AXES_FAILURE_LIMIT": LOCK_OUT.failures,
    "AXES_COOLOFF_TIME": timedelta(minutes=LOCK_OUT.minutes),
    "AXES_LOCKOUT_PARAMETERS": [["username", "ip_address"]],
    "AXES_HANDLER": "portal.sign_on.lock_out.Handler",
    "AXES_USERNAME_CALLABLE": "portal.sign_on.lock_out.attempted_name",
    "AXES_CLIENT_IP_CALLABLE": "portal.sign_on.lock_out.client_address",
    "AXES_LOCKOUT_CALLABLE": "portal.pages.account.sign_in.locked_out",
    "AXES_RESET_ON_SUCCESS": True,
    "AXES_RESET_COOL_OFF_ON_FAILURE_DURING_LOCKOUT": False,
    "AXES_DISABLE_ACCESS_LOG": True,
    "AXES_ENABLE_ADMIN": False,
    "AXES_VERBOSE": False,
}
