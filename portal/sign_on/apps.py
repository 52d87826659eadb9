"""The Django app configuration of sign-on."""

import logging

from django.apps import AppConfig


class SignOnConfig(AppConfig):
    """Connects revocation to changes of users, and puts identities and rules in the audit log."""

    name = "portal.sign_on"
    verbose_name = "Sign-on"

    def ready(self) -> None:
        from auditlog.registry import auditlog

        from portal.sign_on import revocation
        from portal.sign_on.models import GroupRule, Identity

        revocation.connect_signals()
        auditlog.register(GroupRule, include_fields=["kind", "group", "project", "lead"])
        auditlog.register(Identity, include_fields=["user", "kind", "name", "issuer", "subject"])
        logging.getLogger("axes").setLevel(logging.ERROR)  # lock_out.py logs one line instead.
