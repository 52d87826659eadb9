"""`fairway node add`: trusting hosts, looking them over, and making nodes of them."""

import ipaddress
import re
import sys
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from dataclasses import dataclass, field

from django.conf import settings
from django.core.exceptions import ValidationError
from rich.console import Console
from rich.progress import track

from nodes.agent.protocol import Message
from nodes.control import preflight
from nodes.models import Node
from nodes.ssh import keys, transport
from nodes.ssh.transport import NodeError, Target
from portal.cli import CommandError, admin
from portal.cli.node import confinement, print_table
from scheduling.cluster import draining
from scheduling.core import units
from scheduling.core.errors import excerpt, printable, suggestion
from scheduling.db.locking import scheduler_lock
from scheduling.dialects import hostlist
from scheduling.models import Profile, Queue, Site

CONCURRENCY = 32


@dataclass
class Candidate:
    """A host on its way to being a node."""

    login: keys.Login
    name: str  # Empty for a new host given by its address, until it has told its name.
    host_key: str
    spool: str
    scratch: str
    problem: str = ""
    facts: Message = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return self.ssh.removeprefix("root@")

    @property
    def ssh(self) -> str:
        user, host, port = self.login
        address = f"[{host}]" if ":" in host else host
        return f"{user}@{address}" + (f":{port}" if port != 22 else "")

    @property
    def target(self) -> Target:
        return Target("", self.ssh, self.host_key, self.spool, settings.SSH_KEY_FILE)


def add(options: Namespace) -> None:
    logins = list(dict.fromkeys(login for text in options.hosts for login in _logins(text)))
    _check_options(options, len(logins))
    admin.migrate()
    queues = _queues(options.queue)
    keys.site_key(settings.SSH_KEY_FILE)  # Made once, before the threads want it.
    known = list(Node.objects.all())
    by_name, by_address = {n.name: n for n in known}, {_address(n): n for n in known}
    hosts = [_candidate(login, options, by_name, by_address) for login in logins]
    accounts = Profile.objects.filter(user__is_active=True).values_list("account", flat=True)
    names = sorted(set(accounts))

    def fetch_key(host: Candidate) -> None:
        host.host_key = preflight.offered_key(host.target)

    def look_over(host: Candidate) -> None:
        host.facts, host.warnings = preflight.survey(host.target, host.scratch, names)

    strangers = [host for host in hosts if not host.host_key]
    _in_parallel("Fetching host keys", fetch_key, strangers)
    if not _trusted([host for host in strangers if not host.problem], options.yes):
        _print_problems(hosts)
        advice = "" if sys.stdin.isatty() else ": check the fingerprints, then repeat with --yes"
        raise CommandError(f"no key was trusted, and nothing was changed{advice}")
    _in_parallel("Looking over the hosts", look_over, hosts)
    for host in hosts:
        if not host.problem:
            _enrol(host, options, queues)
    if failed := _print_problems(hosts):
        raise CommandError(f"{failed} of {units.counted(len(hosts), 'host')} could not be added")


def _logins(text: str) -> list[keys.Login]:
    match = re.fullmatch(r"([^@]*@)?(.*?)(:\d+)?", text, re.S)
    user, hosts, port = match.groups("") if match else ("", "", "")
    try:
        names = [hosts] if re.fullmatch(r"\[.*:.*\]", hosts) else hostlist.expand(hosts)
        return [keys.parse_login(f"{user}{name}{port}") for name in names]
    except ValueError:
        raise CommandError(
            f"{excerpt(text)!r} is not a host: expected [user@]host[:port], such as root@n[01-64]"
        ) from None


def _check_options(options: Namespace, count: int) -> None:
    if options.name is not None and count > 1:
        raise CommandError(f"--name is for one host, and {count} were given")
    if options.login_host and options.queue:
        raise CommandError("a login host takes no jobs, so it cannot be in a --queue")
    for name in ("name", "spool", "scratch"):
        if (value := getattr(options, name)) is not None:
            if not value or not value.isprintable():
                raise CommandError(f"--{name} cannot be {excerpt(value)!r}")
            try:
                Node._meta.get_field(name).run_validators(value)  # type: ignore[union-attr]
            except ValidationError as error:
                raise CommandError(f"--{name}: {error.messages[0]}") from None
    for feature in options.feature:
        if not re.fullmatch(r"[\w.+=:-]+", feature):
            raise CommandError(f"--feature: {excerpt(feature)!r} is not a word such as avx512")


def _queues(names: list[str]) -> list[Queue]:
    queues = {queue.name: queue for queue in Queue.objects.all()}
    for name in names:
        if name not in queues:
            hint = suggestion(name, queues) or "; make it in the site file or the admin first"
            raise CommandError(f"there is no queue {printable(excerpt(name))}{hint}")
        if queues[name].routes.exists():
            raise CommandError(f"the queue {name} only routes jobs: name one that it routes to")
    return [queues[name] for name in names]


def _address(node: Node) -> tuple[str, int] | None:
    return keys.parse_login(node.ssh.lower())[1:] if node.ssh else None


def _default_name(host: str) -> str:
    with suppress(ValueError):
        ipaddress.ip_address(host)
        return ""
    return host.partition(".")[0]


def _candidate(
    login: keys.Login,
    options: Namespace,
    by_name: dict[str, Node],
    by_address: dict[tuple[str, int] | None, Node],
) -> Candidate:
    """A host that is a node already keeps its name, its key, and what the options leave unsaid."""
    address = (login.host.lower(), login.port)
    named = by_name.get(options.name or _default_name(login.host))
    node = named if named and _address(named) == address else by_address.get(address)
    node = node or Node(name=options.name or _default_name(login.host))
    spool, scratch = options.spool or node.spool, options.scratch or node.scratch
    host = Candidate(login, node.name, node.host_key, spool, scratch)
    if options.name not in (None, node.name):
        host.problem = f"it is the node {node} already: rename that in the admin, or remove it"
    return host


def _in_parallel(title: str, step: Callable[[Candidate], None], hosts: list[Candidate]) -> None:
    def attempt(host: Candidate) -> None:
        try:
            step(host)
        except NodeError as error:
            host.problem = str(error)

    pool = ThreadPoolExecutor(CONCURRENCY)
    try:
        futures = [pool.submit(attempt, host) for host in hosts if not host.problem]
        for future in track(
            as_completed(futures),
            title,
            len(futures),
            console=Console(stderr=True),
            transient=True,
            disable=not (futures and sys.stderr.isatty()),
        ):
            future.result()
    except KeyboardInterrupt:
        raise CommandError("interrupted; nothing was changed") from None
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _trusted(hosts: list[Candidate], without_asking: bool) -> bool:
    offers = ((host, keys.parse_host_key(host.host_key)) for host in hosts)
    print_table([str(host), key.get_name(), key.fingerprint] for host, key in offers)
    if without_asking or not hosts:
        return True
    print("On a host, `ssh-keygen -lf /etc/ssh/ssh_host_ed25519_key.pub` prints its fingerprint.")
    if not sys.stdin.isatty():
        return False
    try:
        answer = input(f"Trust {units.counted(len(hosts), 'host key')}? [y/N] ")
    except (EOFError, KeyboardInterrupt):
        print()
        return False
    return answer.strip().lower() in ("y", "yes")


def _enrol(host: Candidate, options: Namespace, queues: list[Queue]) -> None:
    try:
        with scheduler_lock():
            node, is_new = _save(host, options)
            for queue in queues:
                if queue.nodes.exists():  # One that lists none has them all, and must keep them.
                    queue.nodes.add(node)
    except ValidationError as error:
        host.problem = " ".join(error.messages)
        return
    print(printable(f"{node}: {'added' if is_new else 'already a node'}, with {_hardware(node)}"))
    runners = Queue.objects.filter(routes=None)
    if node.cpus == 0:
        print(printable(f"{node}: takes no jobs; users put {_commands(node)} on their PATH there"))
    elif runners and not (runners.filter(nodes=None) | runners.filter(nodes=node)):
        host.warnings.append("it is in no queue, so it gets no jobs: repeat with --queue")
    for warning in host.warnings:
        print(printable(f"{node}: warning: {warning}"), file=sys.stderr)


def _save(host: Candidate, options: Namespace) -> tuple[Node, bool]:
    name = host.name or str(host.facts["hostname"]).partition(".")[0]
    node = Node.objects.filter(name=name).first() or Node(name=name, host_key=host.host_key)
    if not (is_new := node.pk is None):
        if _address(node) != (host.login.host.lower(), host.login.port):
            raise ValidationError(
                f"there is a node {node} already, at {node.ssh or 'this machine'}: "
                "if this is another host, give it a --name"
            )
        if node.host_key not in ("", host.host_key):
            raise ValidationError("another host key has just been pinned for it: try again")
        moves = node.spool != host.spool or keys.parse_login(node.ssh).user != host.login.user
        if moves and draining.running_jobs([node]):
            raise ValidationError(
                "its running jobs would be lost with another login or spool: "
                f"`fairway node drain {node}`, and wait for them"
            )
    if is_new or keys.parse_login(node.ssh).user != host.login.user:
        node.ssh = host.ssh  # Even a new spelling would have the link made anew.
    node.host_key, node.spool, node.scratch = host.host_key, host.spool, host.scratch
    node.features = list(dict.fromkeys([*node.features, *options.feature]))
    node.submit_host |= options.submit_host or options.login_host
    node.cpus = 0 if options.login_host else node.cpus
    node.facts = node.facts if node.connected else {**node.facts, **host.facts}
    try:
        node.full_clean()
    except ValidationError as error:
        if "name" in error.message_dict:
            raise ValidationError(f"{name!r} cannot be a node's name: give it a --name") from None
        raise
    node.save()
    return node, is_new


def _hardware(node: Node) -> str:
    parts = [units.counted(node.facts.get("cpus", 0), "core")]
    parts.append(f"{units.size_text(node.facts.get('mem_total', 0))} of memory")
    if gpus := node.facts.get("gpus"):
        parts.append(units.counted(gpus, "GPU"))
    return f"{', '.join(parts)} and {confinement(node)}"


def _commands(node: Node) -> str:
    """The node chooses its default spool as the agent is installed."""
    if node.spool:
        return f"{node.spool}/bin"
    try:
        with closing(transport.connect(node.target(Site.objects.get().key))) as connection:
            return f"{connection.spool}/bin"
    except transport.FAILURES:
        return "the bin directory of its spool"


def _print_problems(hosts: list[Candidate]) -> int:
    failed = [host for host in hosts if host.problem]
    sys.stdout.flush()
    for host in failed:
        print(printable(f"{host}: {host.problem}"), file=sys.stderr)
    return len(failed)
