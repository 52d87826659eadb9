"""The text of a production site's files, from the patterns in `files/`."""

import grp
import os
import pwd
import socket
import string
import sys
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

from portal.config import site_url

SETTINGS = "/etc/fairway/settings.env"
SERVICES = {"web": "web server", "scheduler": "scheduler (the django-q2 cluster)"}


class _Pattern(string.Template):
    delimiter = "%%"  # Shells and nginx have `$`.


def filled(name: str, **values: object) -> str:
    text = (resources.files(__package__) / "files" / name).read_text("utf-8")
    return _Pattern(text).substitute(values, settings=SETTINGS, python=sys.executable)


class File(NamedTuple):
    path: str
    text: str
    mode: int = 0o644


def _quoted(value: str) -> str:
    """As the settings file is read."""
    return "'{}'".format(value.replace("\\", "\\\\").replace("'", "\\'"))


@dataclass(frozen=True)
class Controller:
    url: str
    database: str
    email: str
    account: str
    home: str

    def files(self) -> list[File]:
        own = {"account": self.account, "home": self.home}
        variables = {name: _quoted(value) for name, value in vars(self).items()}
        units = [
            File(
                f"/etc/systemd/system/fairway-{service}.service",
                filled("fairway.service", service=service, title=title, **own),
            )
            for service, title in SERVICES.items()
        ]
        return [
            File(SETTINGS, filled("settings.env", **variables), 0o640),
            *units,
            File("/etc/nginx/conf.d/fairway.conf", self._nginx()),
            File("/usr/local/bin/fairway", filled("fairway.sh", **own), 0o755),
            File("/etc/profile.d/fairway.sh", filled("profile.sh", commands=f"{self.home}/bin")),
            File("/etc/logrotate.d/fairway", filled("logrotate", group=self._group(), **own)),
        ]

    def _group(self) -> str:
        try:
            return grp.getgrgid(pwd.getpwnam(self.account).pw_gid).gr_name
        except KeyError:  # The files are for another host.
            return self.account

    def _nginx(self) -> str:
        port = site_url.port(self.url)
        has_ipv6 = socket.has_ipv6 and os.path.exists("/proc/net/if_inet6")  # Or nginx would fail.
        return filled(
            "nginx.conf",
            url=self.url,
            host=site_url.host(self.url),
            port=port,
            home=self.home,
            ipv6_80="    listen [::]:80;\n" * has_ipv6,
            ipv6_tls=f"    listen [::]:{port} ssl;\n" * has_ipv6,
        )
