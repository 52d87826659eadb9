"""All of it together, for the page and the API."""

import shlex
from dataclasses import dataclass

from django.conf import settings
from django.contrib.auth.models import User

from nodes.models import Node
from nodes.ssh import keys
from portal.cluster_guide import hardware, queues, scripts
from portal.cluster_guide.queues import Cap, QueueTerms
from portal.config import home
from scheduling.accounting import days, reservation_charges
from scheduling.config.cluster_config import ClusterConfig
from scheduling.lifecycle.admission import projects_of
from scheduling.planner.cluster import UNLIMITED


@dataclass
class LoginHost:
    name: str
    command: str


@dataclass
class Balance:
    """What its allocations have left, after the charges so far. None is no limit."""

    name: str
    description: str
    is_default: bool
    core_seconds_left: int | None
    gpu_seconds_left: int | None


@dataclass
class Guide:
    site: str
    flavour: str
    account: str  # Empty if the user has none, and so can run no jobs.
    url: str
    login_hosts: list[LoginHost]
    path_command: str  # For the portal's own host, at a site that has no login host.
    default_cores: int
    api_requests_a_minute: int
    queues: list[QueueTerms]
    limits: list[Cap]
    projects: list[Balance]
    nodes: list[hardware.NodeKind]
    extras: list[hardware.Extra]
    parallel_environments: list[hardware.Environment]
    examples: list[scripts.Example]


def _login_host(node: Node, account: str) -> LoginHost:
    """The controller's way to a host may lie on a private network, so only a domain is taken."""
    names = (keys.parse_login(node.ssh).host if node.ssh else "", node.facts.get("hostname", ""))
    name = next((n for n in names if n.startswith(f"{node.name}.")), names[1] or node.name)
    return LoginHost(name, shlex.join(["ssh", f"{account}@{name}" if account else name]))


def _balances(user: User, config: ClusterConfig) -> list[Balance]:
    left, found = reservation_charges.balances(days.today()), list[Balance]()
    for project in projects_of(user, config):
        amounts = left.get(project.name, (UNLIMITED, UNLIMITED))
        cores, gpus = (None if amount > UNLIMITED / 2 else amount for amount in amounts)
        found.append(Balance(project.name, project.description, not found, cores, gpus))
    return found


def guide(user: User, config: ClusterConfig, queue: str = "") -> Guide:
    """The examples are for `queue`, or else for the usual one."""
    terms, projects = queues.terms(user, config), _balances(user, config)
    with_nodes = [each.name for each in terms if each.size]
    kinds = hardware.node_kinds(with_nodes, config)
    account = user.profile.account if hasattr(user, "profile") else ""
    hosts = sorted((n for n in config.nodes.values() if n.submit_host), key=lambda n: n.cpus != 0)
    spent = {
        p.name for p in projects if p.core_seconds_left is not None and p.core_seconds_left <= 0
    }
    return Guide(
        site=config.site.name,
        flavour=config.site.flavour,
        account=account,
        url=home.address(),
        login_hosts=[_login_host(node, account) for node in hosts],
        path_command="" if hosts else f'export PATH={shlex.quote(str(home.COMMANDS))}:"$PATH"',
        default_cores=config.site.default_ncpus,
        api_requests_a_minute=settings.API_REQUESTS_A_MINUTE,
        queues=terms,
        limits=queues.caps(user, with_nodes, config),
        projects=projects,
        nodes=kinds,
        extras=hardware.extras(kinds, config),
        parallel_environments=hardware.environments(with_nodes, config),
        examples=scripts.examples(user, queue, spent, config) if account and projects else [],
    )
