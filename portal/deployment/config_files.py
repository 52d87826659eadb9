"""Renders the configuration files of a production site from the templates in `files/`."""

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


class _Template(string.Template):
    """A template whose placeholders are written %%{name}, since shells and nginx use `$`."""

    delimiter = "%%"


def render(name: str, **values: object) -> str:
    """Return the text of a template in `files/`, with these values filled in."""
    text = (resources.files(__package__) / "files" / name).read_text("utf-8")
    return _Template(text).substitute(values, settings=SETTINGS, python=sys.executable)


class File(NamedTuple):
    """A file to be written."""

    path: str
    text: str
    mode: int = 0o644


def _quoted(value: str) -> str:
    """Quote a value for the settings file, which config/env_file.py reads."""
    return "'{}'".format(value.replace("\\", "\\\\").replace("'", "\\'"))


@dataclass(frozen=True)
class Controller:
    """The options of `fairway deploy controller`, from which a controller's files are made."""

    url: str
    database: str
    email: str
    account: str
    home: str

    def files(self) -> list[File]:
        common = {"account": self.account, "home": self.home}
        variables = {name: _quoted(value) for name, value in vars(self).items()}
        units = [
            File(
                f"/etc/systemd/system/fairway-{service}.service",
                render("fairway.service", service=service, title=title, **common),
            )
            for service, title in SERVICES.items()
        ]
        return [
            File(SETTINGS, render("settings.env", **variables), 0o640),
            *units,
            File("/etc/nginx/conf.d/fairway.conf", self._nginx()),
            File("/usr/local/bin/fairway", render("fairway.sh", **common), 0o755),
            File("/etc/profile.d/fairway.sh", render("profile.sh", commands=f"{self.home}/bin")),
            File("/etc/logrotate.d/fairway", render("logrotate", group=self._group(), **common)),
        ]

    def _group(self) -> str:
        try:
            return grp.getgrgid(pwd.getpwnam(self.account).pw_gid).gr_name
        except KeyError:  # The files are for another host.
            return self.account

    def _nginx(self) -> str:
        port = site_url.port(self.url)
        # nginx fails to start if it is to listen on IPv6 and the host has none.
        has_ipv6 = socket.has_ipv6 and os.path.exists("/proc/net/if_inet6")
        return render(
            "nginx.conf",
            url=self.url,
            host=site_url.host(self.url),
            port=port,
            home=self.home,
            ipv6_80="    listen [::]:80;\n" if has_ipv6 else "",
            ipv6_tls=f"    listen [::]:{port} ssl;\n" if has_ipv6 else "",
        )
