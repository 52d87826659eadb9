"""One run of a command: who called it and how, and the answer so far."""

import pwd
import zoneinfo
from contextlib import suppress
from datetime import datetime, tzinfo
from functools import cached_property
from typing import NoReturn

from django.contrib.auth.models import User
from django.utils import timezone

from portal import VERSION
from portal.client import wire
from scheduling import site_view
from scheduling.dialects import script, values
from scheduling.dialects.options import Settings, Table
from scheduling.dialects.spec import Origin
from scheduling.lifecycle.batch import Actor
from scheduling.outlook import Reader
from scheduling.refusals import Fault, Refusal, printable
from scheduling.site_view import SiteView

# Programs test these numbers, so each names the release whose behaviour Fairway follows.
VERSIONS = {
    "pbs": f"pbs_version = 23.06.06 (Fairway {VERSION})",
    "sge": f"SGE 8.1.9 (Fairway {VERSION})",
    "slurm": "slurm 22.05.8",
}


class Answered(Exception):
    """The answer is complete."""


class Call:
    def __init__(self, fields: wire.Fields, uid: int) -> None:
        self._fields, self.uid = dict(fields), uid
        self.name, self.key, self.resume = map(self._text, ("name", "key", "resume"))
        self.arguments = self._text("arguments").split("\0")[:-1]
        items = (item.partition("=") for item in self._text("environment").split("\0")[:-1])
        self.environment = {name: value for name, _, value in items}
        self.at_terminal = self._text("terminal") == "1"
        self.system = ""  # Whose version of the command is running: pbs, sge or slurm.
        self.answer: wire.Fields = []

    def _text(self, name: str) -> str:
        return script.decode(self._fields.get(name, b""))

    # The caller

    @cached_property
    def account(self) -> str:
        try:
            return pwd.getpwuid(self.uid).pw_name
        except KeyError:
            return str(self.uid)

    @cached_property
    def user(self) -> User:
        """The portal user bound to the caller's Unix account; of several, its namesake."""
        bound = User.objects.filter(is_active=True, profile__account=self.account)
        users = sorted(bound.select_related("profile"), key=lambda u: u.username != self.account)
        if not users:
            message = f"the account {self.account} is not known to Fairway; ask an admin to add it"
            raise Refusal(Fault.PERMISSION, message)
        return users[0]

    @cached_property
    def zone(self) -> tzinfo:
        with suppress(KeyError, ValueError, OSError):
            return zoneinfo.ZoneInfo(self.environment["TZ"].removeprefix(":"))
        return timezone.get_default_timezone()

    @cached_property
    def origin(self) -> Origin:
        return Origin(
            now=datetime.now(self.zone),
            directory=self._text("directory") or "~",
            host=printable(self._text("host"))[:255],
            environment=self.environment,
            umask=int(self._text("umask") or 0o022) & 0o777,
        )

    @property
    def actor(self) -> Actor:
        return Actor(self.user, self.origin.host)

    @cached_property
    def view(self) -> SiteView:
        return site_view.current()

    @cached_property
    def outlook(self) -> Reader:
        return Reader(self.view)

    def local(self, moment: datetime) -> datetime:
        return moment.astimezone(self.zone)

    def read(self, table: Table, *, anywhere: bool = True) -> Settings:
        """Scan the arguments, and answer --help and --version. Only known users get further."""
        settings = table.scan(self.arguments, anywhere=anywhere)
        self.answer_help(settings, table)
        for given in settings.given:
            if given.option.refused:
                raise Refusal(Fault.UNSUPPORTED, f"{given.name}: {given.option.refused}")
            if given.option.ignored:
                self.warn(f"{given.name} has no effect: {given.option.ignored}")
        _ = self.user
        return settings

    def answer_help(self, settings: Settings, table: Table) -> None:
        if "help" in settings:
            self.print(*[VERSIONS[self.system]] * (self.system == "sge"), table.help())
            self.exit(0)
        if "version" in settings:
            self.print(VERSIONS[self.system])
            self.exit(0)

    def script(self, path: str = "") -> str:
        """The file at `path`, or standard input. The call starts again once the client sends it."""
        if problem := self._text("unreadable"):
            raise Refusal(Fault.UNREADABLE, f"cannot read {path or 'the script'}: {problem}", path)
        if "script" not in self._fields:
            self.add("need", f"{script.MAX_SCRIPT_BYTES + 1} {path}")
            raise Answered
        return script.clean(self._text("script"))

    @property
    def has_script(self) -> bool:
        return "script" in self._fields or "unreadable" in self._fields

    # The answer

    def add(self, name: str, value: str | bytes) -> None:
        data = value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value
        self.answer.append((name, data))

    def print(self, *lines: str) -> None:
        self.add("stdout", "".join(f"{line}\n" for line in lines))

    def complain(self, *lines: str) -> None:
        self.add("stderr", "".join(f"{printable(line)}\n" for line in lines))

    def warn(self, *warnings: str) -> None:
        self.complain(*(f"{self.name}: warning: {warning}" for warning in warnings))

    def check_servers(self, *named: str) -> None:
        self.warn(*values.server_warnings(named, self.view.site.name))

    def exit(self, status: int) -> NoReturn:
        self.add("exit", str(status))
        raise Answered

    def again(self, resume: str, seconds: float) -> NoReturn:
        """Have the client call again with `resume`. No thread of the server waits for a job."""
        self.add("resume", resume)
        self.add("pause", str(seconds))
        raise Answered
