"""Assembling the whole guide, which the page and the API both show."""

import shlex
from dataclasses import dataclass

from django.conf import settings
from django.contrib.auth.models import User

from nodes.models import Node
from nodes.ssh import keys
from portal.cluster_guide import hardware, queues, scripts
from portal.cluster_guide.queues import QueueTerms, UserLimit
from portal.config import home
from scheduling.accounting import days, reservation_charges
from scheduling.config.cluster_config import ClusterConfig
from scheduling.lifecycle.admission import chargeable_projects
from scheduling.planner.billing import billing_in
from scheduling.planner.cluster import UNLIMITED


@dataclass
class LoginHost:
    """A host that users log in to, with the `ssh` command for it."""

    name: str
    command: str


@dataclass
class Balance:
    """What a project's allocations have left after the charges so far. None means no limit."""

    name: str
    description: str
    is_default: bool
    core_seconds_left: int | None
    gpu_seconds_left: int | None


@dataclass
class Guide:
    """Everything in one user's guide. The field names are those of the API."""

    site: str
    flavour: str
    account: str  # Empty if the user has none, and so can run no jobs.
    url: str
    login_hosts: list[LoginHost]
    path_command: str  # For the portal's own host, at a site that has no login host.
    default_cores: int
    api_requests_a_minute: int
    queues: list[QueueTerms]
    limits: list[UserLimit]
    projects: list[Balance]
    billing: list[str]
    nodes: list[hardware.NodeGroup]
    extras: list[hardware.RequestableResource]
    parallel_environments: list[hardware.Environment]
    examples: list[scripts.Example]


def _login_host(node: Node, account: str) -> LoginHost:
    """Name a login host for users.

    The controller's SSH address for it may lie on a private network, so that address is used only
    if it is the node's name with a domain.
    """
    ssh_host = keys.parse_login(node.ssh).host if node.ssh else ""
    hostname = node.facts.get("hostname", "")
    qualified = [name for name in (ssh_host, hostname) if name.startswith(f"{node.name}.")]
    name = qualified[0] if qualified else hostname or node.name
    return LoginHost(name, shlex.join(["ssh", f"{account}@{name}" if account else name]))


def _balances(user: User, config: ClusterConfig) -> list[Balance]:
    """Return the balances of the user's projects, of which the first is the default."""
    left = reservation_charges.unreserved_balances(days.today())
    balances: list[Balance] = []
    for project in chargeable_projects(user, config):
        amounts = left.get(project.name, (UNLIMITED, UNLIMITED))
        cores, gpus = (None if amount > UNLIMITED / 2 else amount for amount in amounts)
        balances.append(Balance(project.name, project.description, not balances, cores, gpus))
    return balances


def _billing(names: list[str], config: ClusterConfig) -> list[str]:
    """Return a sentence for each way in which these queues charge."""
    by_rule: dict[str, list[str]] = {}
    for name in names:
        by_rule.setdefault(billing_in(config.cluster, name).describe(), []).append(name)
    if len(by_rule) == 1:
        return [f"A job pays for {rule}." for rule in by_rule]
    return [f"In {', '.join(each)}, a job pays for {rule}." for rule, each in by_rule.items()]


def build_guide(user: User, config: ClusterConfig, queue: str = "") -> Guide:
    """Return the user's guide. The example scripts are for `queue`, or else for the default one."""
    terms = queues.queue_terms(user, config)
    projects = _balances(user, config)
    queues_with_nodes = [each.name for each in terms if each.size]
    node_groups = hardware.node_groups(queues_with_nodes, config)
    account = user.profile.account if hasattr(user, "profile") else ""
    # Hosts that run no jobs come first.
    hosts = sorted((n for n in config.nodes.values() if n.submit_host), key=lambda n: n.cpus != 0)
    exhausted_projects = {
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
        limits=queues.limits_for(user, queues_with_nodes, config),
        projects=projects,
        billing=_billing(queues_with_nodes, config),
        nodes=node_groups,
        extras=hardware.requestable_resources(node_groups, config),
        parallel_environments=hardware.environments(queues_with_nodes, config),
        examples=scripts.examples(user, queue, exhausted_projects, config)
        if account and projects
        else [],
    )
