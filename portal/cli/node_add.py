"""`fairway node add`: pins hosts' SSH keys, runs preflight checks, and saves the hosts as nodes."""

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
from scheduling.core.errors import did_you_mean, excerpt, printable
from scheduling.db.locking import scheduler_lock
from scheduling.dialects import hostlist
from scheduling.models import Profile, Queue, Site

CONCURRENCY = 32


@dataclass
class Candidate:
    """A host that is being added as a node. Once it has a `problem`, later steps skip it."""

    login: keys.Login
    name: str  # For a new host given by its IP address, this is empty and its hostname is used.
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
        """The login as `Node.ssh` stores it."""
        user, host, port = self.login
        address = f"[{host}]" if ":" in host else host
        return f"{user}@{address}" + (f":{port}" if port != 22 else "")

    @property
    def target(self) -> Target:
        return Target("", self.ssh, self.host_key, self.spool, settings.SSH_KEY_FILE)


def add(options: Namespace) -> None:
    logins = list(dict.fromkeys(login for text in options.hosts for login in _parse_logins(text)))
    _check_options(options, len(logins))
    admin.migrate()
    queues = _find_queues(options.queue)
    keys.site_key(settings.SSH_KEY_FILE)  # Create the key now, so that the threads do not race to.
    known = list(Node.objects.all())
    by_name = {node.name: node for node in known}
    by_address = {_address(node): node for node in known}
    hosts = [_make_candidate(login, options, by_name, by_address) for login in logins]
    accounts = Profile.objects.filter(user__is_active=True).values_list("account", flat=True)
    account_names = sorted(set(accounts))

    def fetch_key(host: Candidate) -> None:
        host.host_key = preflight.fetch_host_key(host.target)

    def run_preflight(host: Candidate) -> None:
        host.facts, host.warnings = preflight.check_host(host.target, host.scratch, account_names)

    unknown_hosts = [host for host in hosts if not host.host_key]
    _in_parallel("Fetching host keys", fetch_key, unknown_hosts)
    if not _confirm_host_keys([host for host in unknown_hosts if not host.problem], options.yes):
        _print_problems(hosts)
        advice = "" if sys.stdin.isatty() else ": check the fingerprints, then repeat with --yes"
        raise CommandError(f"no key was trusted, and nothing was changed{advice}")
    _in_parallel("Looking over the hosts", run_preflight, hosts)
    for host in hosts:
        if not host.problem:
            _enrol(host, options, queues)
    if failed := _print_problems(hosts):
        raise CommandError(
            f"{failed} of {units.format_count(len(hosts), 'host')} could not be added"
        )


def _parse_logins(text: str) -> list[keys.Login]:
    """Expand "[user@]hostlist[:port]" into one login for each host."""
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
        value = getattr(options, name)
        if value is not None:
            if not value or not value.isprintable():
                raise CommandError(f"--{name} cannot be {excerpt(value)!r}")
            try:
                Node._meta.get_field(name).run_validators(value)  # type: ignore[union-attr]
            except ValidationError as error:
                raise CommandError(f"--{name}: {error.messages[0]}") from None
    for feature in options.feature:
        if not re.fullmatch(r"[\w.+=:-]+", feature):
            raise CommandError(f"--feature: {excerpt(feature)!r} is not a word such as avx512")


def _find_queues(names: list[str]) -> list[Queue]:
    queues = {queue.name: queue for queue in Queue.objects.all()}
    for name in names:
        if name not in queues:
            hint = did_you_mean(name, queues) or "; make it in the site file or the admin first"
            raise CommandError(f"there is no queue {printable(excerpt(name))}{hint}")
        if queues[name].routes.exists():
            raise CommandError(f"the queue {name} only routes jobs: name one that it routes to")
    return [queues[name] for name in names]


def _address(node: Node) -> tuple[str, int] | None:
    """Return a node's host and port, or None if it is reached without SSH."""
    if not node.ssh:
        return None
    login = keys.parse_login(node.ssh.lower())
    return login.host, login.port


def _default_name(host: str) -> str:
    """Return the first label of a host's name, or "" for an IP address."""
    with suppress(ValueError):
        ipaddress.ip_address(host)
        return ""
    return host.partition(".")[0]


def _make_candidate(
    login: keys.Login,
    options: Namespace,
    by_name: dict[str, Node],
    by_address: dict[tuple[str, int] | None, Node],
) -> Candidate:
    """Return the candidate for a login.

    A host that is a node already keeps its name, its key, and whatever the options leave unsaid.
    """
    address = (login.host.lower(), login.port)
    named = by_name.get(options.name or _default_name(login.host))
    is_named = named and (_address(named) == address or not named.has_login)
    node = named if is_named else by_address.get(address)
    node = node or Node(name=options.name or _default_name(login.host))
    spool = options.spool or node.spool
    scratch = options.scratch or node.scratch
    host = Candidate(login, node.name, node.host_key, spool, scratch)
    if options.name not in (None, node.name):
        host.problem = f"it is the node {node} already: rename that in the admin, or remove it"
    return host


def _in_parallel(title: str, step: Callable[[Candidate], None], hosts: list[Candidate]) -> None:
    """Run a step for each host that has no problem yet, and record a failure as its problem."""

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


def _confirm_host_keys(hosts: list[Candidate], without_asking: bool) -> bool:
    """Print the hosts' fingerprints, and return whether the admin trusts them."""
    offers = ((host, keys.parse_host_key(host.host_key)) for host in hosts)
    print_table([str(host), key.get_name(), key.fingerprint] for host, key in offers)
    if without_asking or not hosts:
        return True
    print("On a host, `ssh-keygen -lf /etc/ssh/ssh_host_ed25519_key.pub` prints its fingerprint.")
    if not sys.stdin.isatty():
        return False
    try:
        answer = input(f"Trust {units.format_count(len(hosts), 'host key')}? [y/N] ")
    except (EOFError, KeyboardInterrupt):
        print()
        return False
    return answer.strip().lower() in ("y", "yes")


def _enrol(host: Candidate, options: Namespace, queues: list[Queue]) -> None:
    """Save a host as a node, add it to the queues, and print the result."""
    try:
        with scheduler_lock():
            node, is_new = _save(host, options)
            for queue in queues:
                # A queue that lists no nodes has them all, and listing one would take the others
                # away.
                if queue.nodes.exists():
                    queue.nodes.add(node)
    except ValidationError as error:
        host.problem = " ".join(error.messages)
        return
    print(
        printable(
            f"{node}: {'added' if is_new else 'already a node'}, with {_describe_hardware(node)}"
        )
    )
    execution_queues = Queue.objects.filter(routes=None)
    if node.cpus == 0:  # It is a login host, which runs no jobs.
        print(
            printable(
                f"{node}: takes no jobs; users put {_commands_directory(node)} on their PATH there"
            )
        )
    elif execution_queues and not (
        execution_queues.filter(nodes=None) | execution_queues.filter(nodes=node)
    ):
        host.warnings.append("it is in no queue, so it gets no jobs: repeat with --queue")
    for warning in host.warnings:
        print(printable(f"{node}: warning: {warning}"), file=sys.stderr)


def _save(host: Candidate, options: Namespace) -> tuple[Node, bool]:
    """Create or update the node, and return it with whether it is new. Raises ValidationError."""
    name = host.name or str(host.facts["hostname"]).partition(".")[0]
    node = Node.objects.filter(name=name).first() or Node(name=name, host_key=host.host_key)
    is_new = node.pk is None
    if node.has_login:
        if _address(node) != (host.login.host.lower(), host.login.port):
            raise ValidationError(
                f"there is a node {node} already, at {node.ssh or 'this machine'}: "
                "if this is another host, give it a --name"
            )
        if node.host_key not in ("", host.host_key):
            raise ValidationError("another host key has just been pinned for it: try again")
        changes_spool = (
            node.spool != host.spool or keys.parse_login(node.ssh).user != host.login.user
        )
        if changes_spool and draining.running_jobs_by_node([node]):
            raise ValidationError(
                "its running jobs would be lost with another login or spool: "
                f"`fairway node drain {node}`, and wait for them"
            )
    if not node.ssh or keys.parse_login(node.ssh).user != host.login.user:
        # Any change of this field, even of its spelling, makes the scheduler reconnect.
        node.ssh = host.ssh
    node.host_key = host.host_key
    node.spool = host.spool
    node.scratch = host.scratch
    node.features = list(dict.fromkeys([*node.features, *options.feature]))
    node.submit_host |= options.submit_host or options.login_host
    if options.login_host:
        node.cpus = 0
    if not node.connected:  # Otherwise the scheduler keeps the facts up to date.
        node.facts = {**node.facts, **host.facts}
    try:
        node.full_clean()
    except ValidationError as error:
        if "name" in error.message_dict:
            raise ValidationError(f"{name!r} cannot be a node's name: give it a --name") from None
        raise
    node.save()
    return node, is_new


def _describe_hardware(node: Node) -> str:
    parts = [units.format_count(node.facts.get("cores", node.facts.get("cpus", 0)), "core")]
    parts.append(f"{units.format_size(node.facts.get('mem_total', 0))} of memory")
    if gpus := node.facts.get("gpus"):
        parts.append(units.format_count(gpus, "GPU"))
    return f"{', '.join(parts)} and {confinement(node)}"


def _commands_directory(node: Node) -> str:
    """Return where the user commands are on a node.

    Without a configured spool this takes a connection, since the node chooses its spool when the
    agent is installed.
    """
    if node.spool:
        return f"{node.spool}/bin"
    try:
        with closing(transport.connect(node.target(Site.objects.get().key))) as connection:
            return f"{connection.spool}/bin"
    except transport.FAILURES:
        return "the bin directory of its spool"


def _print_problems(hosts: list[Candidate]) -> int:
    """Print each host's problem, and return how many hosts have one."""
    failed = [host for host in hosts if host.problem]
    sys.stdout.flush()
    for host in failed:
        print(printable(f"{host}: {host.problem}"), file=sys.stderr)
    return len(failed)
