import logging

from django.apps import AppConfig


class SignOnConfig(AppConfig):
    name, verbose_name = "portal.sign_on", "Sign-on"

    def ready(self) -> None:
        from auditlog.registry import auditlog

        from portal.sign_on import revocation
        from portal.sign_on.models import GroupRule, Identity

        revocation.watch()
        auditlog.register(GroupRule, include_fields=["kind", "group", "project", "lead"])
        auditlog.register(Identity, include_fields=["user", "kind", "name", "issuer", "subject"])
        logging.getLogger("axes").setLevel(logging.ERROR)  # lock_out.py logs one line instead.
