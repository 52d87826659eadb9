"""`fairway deploy`: writes a controller's files, and prints scripts for the site's other hosts."""

import os
import pwd
import re
import shlex
import shutil
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

from portal.cli import CommandError, set_up_django
from portal.config import site_url
from portal.deployment import config_files

# Paths go into systemd units, nginx's file and shell scripts, each of which has its own quoting. So
# only characters that need none are allowed.
_PLAIN_PATH = re.compile(r"(/[\w.+-]+)+", re.A)
_MAX_HOME_LENGTH = 95  # For nginx, a socket's path has 107 bytes at most.


def _validate_account(name: str) -> str:
    if not re.fullmatch(r"[a-z_][a-z\d_-]{0,31}", name, re.A) or name == "root":
        raise CommandError(f"--account: {name!r} is not the name of an account other than root")
    return name


def _validate_controller(options: Namespace) -> config_files.Controller:
    try:
        url = site_url.clean(options.url)
    except ValueError as error:
        raise CommandError(f"--url: {error}") from None
    if not url.startswith("https:"):
        raise CommandError("--url must begin with https://, since passwords travel to it")
    if not re.fullmatch(r"(postgres(ql)?|psql|pgsql)://\S+", options.database):
        raise CommandError("--database: expected postgresql://user:password@host/name")
    if not re.fullmatch(r"smtp(s|\+tls|\+ssl)?://\S+", options.email):
        raise CommandError("--email: expected smtp://host:25 or smtp+tls://user:password@host:587")
    home = options.home.rstrip("/")
    for name, path in (("--home", home), ("Fairway's Python", sys.executable)):
        if not _PLAIN_PATH.fullmatch(path):
            raise CommandError(f"{name}, {path!r}, must be a full path of letters, digits and ._+-")
        if not options.into and path.startswith(("/home/", "/root/", "/tmp/", "/var/tmp/")):
            raise CommandError(f"{name}, {path}, is hidden from services: use /opt or /var/lib")
    if len(home) > _MAX_HOME_LENGTH:
        raise CommandError(f"--home may be {_MAX_HOME_LENGTH} characters long at most")
    return config_files.Controller(
        url, options.database, options.email, _validate_account(options.account), home
    )


def controller(options: Namespace) -> None:
    """Write this host's settings file, systemd units, nginx file and helper scripts."""
    site = _validate_controller(options)
    owner = None
    if not options.into:
        if os.getuid() != 0:
            raise CommandError("only root can write these files; to see them, give --into")
        try:
            owner = pwd.getpwnam(site.account)
        except KeyError:
            advice = f"useradd --system --home-dir {site.home} {site.account}"
            raise CommandError(f"there is no account {site.account}: run `{advice}`") from None
    os.umask(0o022)
    try:
        for file in site.files():
            path = Path(options.into or "/", file.path.lstrip("/"))
            # The admin goes on to add to the settings, so they are never replaced.
            print(_write_file(path, file, options.replace and file.path != config_files.SETTINGS))
        if owner:
            os.chown(config_files.SETTINGS, 0, owner.pw_gid)
            os.chmod(config_files.SETTINGS, 0o640)
            os.makedirs(site.home, exist_ok=True)
            os.chown(site.home, owner.pw_uid, owner.pw_gid)
            os.chmod(site.home, 0o755)
    except OSError as error:
        raise CommandError(f"cannot write {error.filename}: {error.strerror}") from None


def _write_file(path: Path, file: config_files.File, replace: bool) -> str:
    """Write a file unless a different one exists and may not be replaced. Return what was done."""
    note = ""
    if path.exists():
        if path.read_bytes() == file.text.encode():
            return f"Unchanged {path}"
        if not replace:
            return f"Kept {path}, which differs from what these options give"
        # The old file may hold the admin's changes. No service reads a file whose name ends in ~.
        old_copy = path.with_name(f"{path.name}.{time.strftime('%Y%m%dT%H%M%S')}~")
        shutil.copy2(path, old_copy)
        note = f", and kept the old one as {old_copy.name}"
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as temporary:
        temporary.write(file.text.encode())
    os.chmod(temporary.name, file.mode)
    os.replace(temporary.name, path)
    return f"Wrote {path}{note}"


def _print_node_script(options: Namespace, extra_commands: str = "", add_options: str = "") -> None:
    set_up_django()
    from django.conf import settings

    from nodes.ssh import interpreter, keys

    key = keys.public_line(keys.site_key(settings.SSH_KEY_FILE))
    account = _validate_account(options.account)
    values = {"account": account, "key": key, "more": extra_commands, "options": add_options}
    print(config_files.render("node.sh", find_python=interpreter.FIND, **values), end="")


def node(options: Namespace) -> None:
    """Print the script that prepares a compute node."""
    _print_node_script(options)


def login_host(options: Namespace) -> None:
    """Print the script that prepares a login host: a node that has the commands on users' PATH."""
    set_up_django()
    from portal.cli import admin
    from scheduling.models import Site

    admin.migrate()
    commands = f"/var/spool/fairway/{Site.objects.get().key}-*/bin"
    profile = shlex.quote(config_files.render("profile.sh", commands=commands))
    extra_commands = f"(umask 022 && printf %s {profile} >/etc/profile.d/fairway.sh)\n"
    _print_node_script(options, extra_commands, "--login-host ")


def second_controller(options: Namespace) -> None:
    """Print the script that makes another host a controller. It holds the site's secrets."""
    set_up_django()
    from django.conf import settings

    from nodes.models import Node
    from nodes.ssh import keys
    from portal.cli import admin

    settings_file = os.environ.get("FAIRWAY_SETTINGS")
    if not (settings.IS_DEPLOYED and settings_file):
        raise CommandError("this host was not set up by `fairway deploy controller`")
    database = settings.DATABASES["default"]
    if re.match(r"$|/|localhost$|127\.|::1$", str(database.get("HOST") or "")):
        raise CommandError(
            f"another host cannot reach this database: in {settings_file}, "
            "give FAIRWAY_DATABASE_URL the name of a PostgreSQL server"
        )
    admin.migrate()
    if local := Node.objects.filter(local=True).first():
        raise CommandError(f"the node {local} is reached without SSH: remove it first")
    keys.site_key(settings.SSH_KEY_FILE)
    texts = {
        "settings_text": Path(settings_file).read_text("utf-8"),
        "secret": settings.SECRET_KEY,
        "ssh_key": settings.SSH_KEY_FILE.read_text(),
        "url": settings.SITE_URL,
        "home": str(settings.FAIRWAY_HOME),
        "account": pwd.getpwuid(os.getuid()).pw_name,
    }
    quoted = {name: shlex.quote(text) for name, text in texts.items()}
    print(config_files.render("second-controller.sh", **quoted), end="")
