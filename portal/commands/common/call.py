"""One run of a command: who called it and how, and the answer so far."""

import json
import pwd
import zoneinfo
from contextlib import suppress
from datetime import datetime, tzinfo
from functools import cached_property
from typing import NoReturn

from django.contrib.auth.models import User
from django.utils import timezone

from nodes.agent.launch import rlimits
from portal import VERSION
from portal.client import wire
from portal.commands.common.callers import Caller
from scheduling.config import cluster_config
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError, printable
from scheduling.core.jobspec import Origin
from scheduling.dialects import paths, script, values
from scheduling.dialects.options import ParsedOptions, Table
from scheduling.dialects.sge import request_files
from scheduling.lifecycle.change_set import Actor
from scheduling.lifecycle.submit import account_of
from scheduling.reports.estimates import StartEstimator

# Programs test these numbers, so each names the release whose behaviour Fairway follows.
VERSIONS = {
    "pbs": f"pbs_version = 23.06.06 (Fairway {VERSION})",
    "sge": f"SGE 8.1.9 (Fairway {VERSION})",
    "slurm": "slurm 22.05.8",
}


class ResponseComplete(Exception):
    """The answer is complete."""


class Call:
    def __init__(self, fields: wire.Fields, caller: Caller | User) -> None:
        """A user in place of a caller has come with a token, from outside the cluster."""
        self._fields, self._caller = dict(fields), caller
        self.name, self.key, self.resume = map(self._text, ("name", "key", "resume"))
        self.arguments = self._text("arguments").split("\0")[:-1]
        items = (item.partition("=") for item in self._text("environment").split("\0")[:-1])
        self.environment = {name: value for name, _, value in items}
        self.at_terminal = self._text("terminal") == "1"
        self.system = ""  # Whose version of the command is running: pbs, sge or slurm.
        self.response: wire.Fields = []

    def _text(self, name: str) -> str:
        return script.decode(self._fields.get(name, b""))

    # The caller

    @cached_property
    def account(self) -> str:
        caller = self._caller
        return caller.account if isinstance(caller, Caller) else account_of(caller)

    @cached_property
    def user(self) -> User:
        return self._caller.user(self.config) if isinstance(self._caller, Caller) else self._caller

    @property
    def retries_on_outage(self) -> bool:
        return bool(self.resume) or "FAIRWAY_JOB_DIR" in self.environment

    def require_cluster_host(self) -> None:
        if not isinstance(self._caller, Caller):
            message = "interactive jobs and steps work on the cluster's own hosts; log in to one"
            raise RequestError(ErrorCode.UNSUPPORTED, message)

    @cached_property
    def zone(self) -> tzinfo:
        with suppress(KeyError, ValueError, OSError):
            return zoneinfo.ZoneInfo(self.environment["TZ"].removeprefix(":"))
        return timezone.get_default_timezone()

    @cached_property
    def origin(self) -> Origin:
        return Origin(
            now=timezone.localtime(timezone=self.zone),
            directory=paths.join("~", self._text("directory") or "~"),
            host=printable(self._text("host"))[:255],
            environment=self.environment,
            umask=int(self._text("umask") or 0o022) & 0o777,
            gid=None if self._is_in_primary_group() else self.gid,
            limits={name: soft for name, (soft, _) in self.limits.items()},
        )

    @cached_property
    def gid(self) -> int | None:
        """By the caller's own word. A node gives it to a process only if the account is in it."""
        text = self._text("gid")
        return int(text) if text.isdecimal() and len(text) <= 10 else None

    def _is_in_primary_group(self) -> bool:
        try:
            return self.gid is None or self.gid == pwd.getpwnam(self.account).pw_gid
        except KeyError:
            return False

    @cached_property
    def limits(self) -> rlimits.Limits:
        return rlimits.parse(self._text("limits"))

    @property
    def actor(self) -> Actor:
        return Actor(self.user, self.origin.host)

    @cached_property
    def config(self) -> ClusterConfig:
        return cluster_config.current()

    @cached_property
    def estimator(self) -> StartEstimator:
        return StartEstimator(self.config)

    def local_time(self, moment: datetime) -> datetime:
        return moment.astimezone(self.zone)

    def parse_options(self, table: Table, *, anywhere: bool = True) -> ParsedOptions:
        """Scan the arguments, and answer --help and --version. Only known users get further."""
        options = table.scan(self.arguments, anywhere=anywhere)
        self.handle_help(options, table)
        for given in options.given:
            if given.option.refused:
                raise RequestError(ErrorCode.UNSUPPORTED, f"{given.name}: {given.option.refused}")
            if given.option.ignored:
                self.warn(f"{given.name} has no effect: {given.option.ignored}")
        _ = self.user
        return options

    def handle_help(self, options: ParsedOptions, table: Table) -> None:
        if "help" in options:
            self.print(*[VERSIONS[self.system]] * (self.system == "sge"), table.help())
            self.exit(0)
        if "version" in options:
            self.print(VERSIONS[self.system])
            self.exit(0)

    def script(self, path: str = "") -> str:
        """The file at `path`, or standard input. The call starts again once the client sends it."""
        if problem := self._text("unreadable"):
            raise RequestError(
                ErrorCode.UNREADABLE, f"cannot read {path or 'the script'}: {problem}", path
            )
        if "script" not in self._fields:
            self.send("need", f"{script.MAX_SCRIPT_BYTES + 1} {path}")
            raise ResponseComplete
        return script.clean(self._text("script"))

    @property
    def request_files(self) -> dict[str, str]:
        """The texts of the caller's .sge_request files, by name and weakest first."""
        names = {"home_requests": "~/.sge_request", "local_requests": "./.sge_request"}
        return {name: self._text(key) for key, name in names.items() if key in self._fields}

    @cached_property
    def sge_defaults(self) -> list[ParsedOptions]:
        return [request_files.read(name, text) for name, text in self.request_files.items()]

    @property
    def has_script(self) -> bool:
        return "script" in self._fields or "unreadable" in self._fields

    # The answer

    def send(self, name: str, value: str | bytes) -> None:
        data = value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value
        self.response.append((name, data))

    def print(self, *lines: str) -> None:
        self.send("stdout", "".join(f"{line}\n" for line in lines))

    def print_error(self, *lines: str) -> None:
        self.send("stderr", "".join(f"{printable(line)}\n" for line in lines))

    def warn(self, *warnings: str) -> None:
        self.print_error(*(f"{self.name}: warning: {warning}" for warning in warnings))

    def check_servers(self, *named: str) -> None:
        self.warn(*values.server_warnings(named, self.config.site.name))

    def run_in_job(self, **plan: object) -> None:
        """Have the client run something in a job: see portal/client/remote_commands.py."""
        self.require_cluster_host()
        self.send("run", json.dumps(plan))

    def exit(self, status: int | None) -> NoReturn:
        """None is the status of what the client has run."""
        self.send("exit", "" if status is None else str(status))
        raise ResponseComplete

    def call_again(self, resume: str, seconds: float) -> NoReturn:
        """Have the client call again with `resume`. No thread of the server waits for a job."""
        self.send("resume", resume)
        self.send("pause", str(seconds))
        raise ResponseComplete
