"""`Call` is one run of a command: who ran it and how, and the response so far.

The response is a list of fields, which the client acts on in order (portal/client/main.py). If it
has no exit status, the client sends the same call again. That is how a command fetches a script or
waits for a job without holding a thread of the server.

What a command prints is sent while it runs, once there is enough of it or it has waited for long.
So a command must not print while it reads from a database cursor.
"""

import hashlib
import json
import os
import pwd
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, tzinfo
from functools import cached_property
from typing import NoReturn

from django.contrib.auth.models import User
from django.db import connection
from django.utils import timezone

from nodes.agent.launch import rlimits
from portal import VERSION
from portal.client import wire
from portal.commands.common import time_zones
from portal.commands.common.callers import Caller
from scheduling.config import cluster_config
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError, excerpt, printable
from scheduling.core.jobspec import Origin
from scheduling.core.units import KB, MB, format_size, id_or_none
from scheduling.dialects import paths, script, values
from scheduling.dialects.options import OptionTable, ParsedOptions
from scheduling.dialects.sge import request_files
from scheduling.lifecycle.change_set import Actor
from scheduling.lifecycle.submit import account_of
from scheduling.reports.estimates import StartEstimator

MAX_LIST_BYTES = 2 * MB  # For the arguments, and for the environment.
FLUSH_BYTES = 60 * KB
FLUSH_SECONDS = 1
# Programs test these numbers, so each names the release whose behaviour Fairway follows.
VERSIONS = {
    "pbs": f"pbs_version = 23.06.06 (Fairway {VERSION})",
    "sge": f"SGE 8.1.9 (Fairway {VERSION})",
    "slurm": "slurm 22.05.8",
}


class ResponseComplete(Exception):
    """Raised to end a command early, once its response is complete."""


class Call:
    """The request that a client sent, and the response that the command builds."""

    def __init__(self, fields: wire.Fields, caller: Caller | User) -> None:
        """`caller` is a `User` if the call came from outside the cluster, over HTTPS."""
        self._fields = dict(fields)
        self._caller = caller
        self.name = self._text("name")[:100]
        self.key = self._text("key")  # Keeps a repeated call from submitting a job twice.
        self.resume = self._text("resume")  # Set by the previous response: see `call_again`.
        self.size_problem = ""
        self.arguments = self._list("arguments")
        items = (item.partition("=") for item in self._list("environment"))
        self.environment = {name: value for name, _, value in items}
        self.at_terminal = self._text("terminal") == "1"
        self.system = ""  # Whose version of the command is running: pbs, sge or slurm.
        self.response: wire.Fields = []  # What has not been written yet.
        self.write: Callable[[bytes], None] | None = None  # Sends a part of the response.
        self.has_written = False
        self._unwritten_bytes = 0
        self._written_at = time.monotonic()

    def _text(self, name: str) -> str:
        return script.decode(self._fields.get(name, b""))

    def _list(self, name: str) -> list[str]:
        """Return the items of a field. One that is too large has none, and sets `size_problem`."""
        if len(self._fields.get(name, b"")) > MAX_LIST_BYTES:
            self.size_problem = f"the {name} may be {format_size(MAX_LIST_BYTES)} at most"
            return []
        return self._text(name).split("\0")[:-1]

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
        """Whether the client should wait out an outage: it is waiting for a job, or is in one."""
        return bool(self.resume) or "FAIRWAY_JOB_DIR" in self.environment

    def require_cluster_host(self) -> None:
        """Refuse a call that came over HTTPS, since its client cannot connect to a job."""
        if not isinstance(self._caller, Caller):
            message = "interactive jobs and steps work on the cluster's own hosts; log in to one"
            raise RequestError(ErrorCode.UNSUPPORTED, message)

    @cached_property
    def zone(self) -> tzinfo:
        """The caller's time zone, from TZ, or else the site's."""
        named = time_zones.parse(self.environment["TZ"]) if "TZ" in self.environment else None
        return named or timezone.get_default_timezone()

    def check_zone(self) -> None:
        """Warn if TZ cannot be understood, unless an earlier call of this command has done so."""
        text = self.environment.get("TZ", "")
        if not (time_zones.parse(text) or self.resume or self.has_script):
            self.warn(f"TZ={excerpt(text)} is no known time zone, so times are in {self.zone}")

    @cached_property
    def origin(self) -> Origin:
        """Where and when the command was run, as a submission records it."""
        return Origin(
            now=timezone.localtime(timezone=self.zone),
            directory=paths.join("~", self._text("directory") or "~"),
            host=printable(self._text("host"))[:255],
            environment=self.environment,
            umask=int(self._text("umask") or 0o022) & 0o777,
            gid=None if self._is_in_primary_group() else self.gid,
            limits={name: soft for name, (soft, _) in self.limits.items()},
            read_file=self.file,
        )

    @cached_property
    def gid(self) -> int | None:
        """The group that the client claims. A node uses it only if the account is a member."""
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
    def attempt_id(self) -> int | None:
        """The attempt in which the caller says that it runs."""
        return id_or_none(self.environment.get("FAIRWAY_JOB_ATTEMPT", ""))

    @property
    def actor(self) -> Actor:
        return Actor(self.user, self.origin.host, self.attempt_id)

    @cached_property
    def config(self) -> ClusterConfig:
        return cluster_config.current()

    @cached_property
    def estimator(self) -> StartEstimator:
        return StartEstimator(self.config)

    def local_time(self, moment: datetime) -> datetime:
        return moment.astimezone(self.zone)

    def parse_options(self, table: OptionTable, *, anywhere: bool = True) -> ParsedOptions:
        """Parse the arguments, handle --help and --version, and check that the user is known."""
        options = table.scan(self.arguments, anywhere=anywhere)
        self.handle_help(options, table)
        self.check_options(options)
        return options

    def check_options(self, options: ParsedOptions) -> None:
        """Refuse, or warn of, options that have no effect, and check that the user is known."""
        for given in options.given:
            if given.option.refused:
                raise RequestError(ErrorCode.UNSUPPORTED, f"{given.name}: {given.option.refused}")
            if given.option.ignored:
                self.warn(f"{given.name} has no effect: {given.option.ignored}")
        _ = self.user  # Raises for an unknown or disabled account.

    def options_from(self, variables: Mapping[str, str]) -> list[str]:
        """Return the options that the caller's variables stand for, as words of a command line."""
        values = ((option, self.environment.get(name)) for name, option in variables.items())
        return [f"{option}={value}" for option, value in values if value]

    def handle_help(self, options: ParsedOptions, table: OptionTable) -> None:
        """If --help or --version was given, print it and end the command."""
        if "help" in options:
            if self.system == "sge":
                self.print(VERSIONS["sge"])
            self.print(table.help())
            self.exit(0)
        if "version" in options:
            self.print(VERSIONS[self.system])
            self.exit(0)

    def script(self, path: str = "") -> str:
        """Return the cleaned text of the client's file at `path`, or of its standard input.

        The first time, this ends the command with a request for the file. The client then repeats
        the call with the file attached.
        """
        if problem := self._text("unreadable"):
            raise RequestError(
                ErrorCode.UNREADABLE, f"cannot read {path or 'the script'}: {problem}", path
            )
        if "script" not in self._fields:
            self.send("need", f"{script.MAX_SCRIPT_BYTES + 1} {path}")
            raise ResponseComplete
        return script.clean(self._text("script"))

    def file(self, path: str) -> str:
        """Return the text of a file that the command names. It is fetched as `script` does it."""
        field = f"file{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"
        if field not in self._fields:
            self.send("need_file", f"{field} {script.MAX_SCRIPT_BYTES + 1} {path}")
            raise ResponseComplete
        if len(self._fields[field]) > script.MAX_SCRIPT_BYTES:
            message = f"{excerpt(path)} may be {format_size(script.MAX_SCRIPT_BYTES)} at most"
            raise RequestError(ErrorCode.TOO_BIG, message)
        return self._text(field).removeprefix("\ufeff")

    @property
    def has_old_client(self) -> bool:
        """Whether the client was started before an upgrade, and has waited through it."""
        return self._text("version") != str(wire.CLIENT_VERSION)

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

    # The response

    def send(self, name: str, value: str | bytes) -> None:
        """Add a field to the response."""
        data = value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value
        self.response.append((name, data))
        self._unwritten_bytes += len(data)

    def print(self, *lines: str) -> None:
        self.send("stdout", "\n".join((*lines, "")))
        self._flush_if_due()

    def print_each(self, lines: Iterable[str]) -> None:
        """Print any number of lines, as they are made."""
        batch: list[str] = []
        size = 0
        for line in lines:
            batch.append(line)
            size += len(line) + 1
            if size >= FLUSH_BYTES:
                self.print(*batch)
                batch, size = [], 0
        self.print(*batch)

    def print_error(self, *lines: str) -> None:
        self.send("stderr", "".join(f"{printable(line)}\n" for line in lines))
        self._flush_if_due()

    def report_progress(self, text: str) -> None:
        """Give the client a message that it prints only if the command is interrupted."""
        self.send("progress", text)
        if not self.retries_on_outage:
            self.flush()

    def _flush_if_due(self) -> None:
        # A client that has acted on a part cannot repeat its call, as it must after an outage.
        is_late = time.monotonic() - self._written_at > FLUSH_SECONDS and not self.retries_on_outage
        if self._unwritten_bytes >= FLUSH_BYTES or is_late:
            self.flush()

    def flush(self) -> None:
        """Send the response so far, unless in a transaction, which a slow reader would prolong."""
        if self.write and self._unwritten_bytes and not connection.in_atomic_block:
            part = wire.pack([*self.response, ("flush", b"")])
            self.response = []
            self.has_written = True
            self._unwritten_bytes = 0
            self.write(part)
            self._written_at = time.monotonic()

    def warn(self, *warnings: str) -> None:
        self.print_error(*(f"{self.name}: warning: {warning}" for warning in warnings))

    def check_servers(self, *named: str) -> None:
        """Warn of each server name, as in `queue@server`, that is not this site."""
        self.warn(*values.server_warnings(named, self.config.site.name))

    def run_in_job(self, **plan: object) -> None:
        """Have the client run something in a job: see portal/client/remote_commands.py."""
        self.require_cluster_host()
        self.send("run", json.dumps(plan))

    def exit(self, status: int | None) -> NoReturn:
        """End the command. With None, its status is that of what the client ran in the job."""
        self.send("exit", "" if status is None else str(status))
        raise ResponseComplete

    def call_again(self, resume: str, seconds: float) -> NoReturn:
        """End this call, and have the client repeat it after `seconds`, with `resume` set."""
        self.send("resume", resume)
        self.send("pause", str(seconds))
        raise ResponseComplete
