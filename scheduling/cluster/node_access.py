"""Who may log in to a node by ssh: the rules that its agent is sent, and whether they are in force.

nodes/agent/ssh_access/ applies the rules.
"""

from nodes.agent.protocol import Message
from nodes.models import Node
from nodes.ssh import keys
from scheduling.models import Site


def _needs_job(node: Node, site: Site) -> bool:
    """A login host runs no jobs, and a workstation has an owner."""
    return site.ssh_needs_job and node.cpus != 0 and not node.harvest


def ssh_rules(node: Node, site: Site) -> Message | None:
    """Return the rules for the agent's `ssh_rules` message, or None if anyone may log in."""
    if not _needs_job(node, site):
        return None
    logins = [keys.parse_login(node.ssh).user] if node.ssh else []
    return {"always_allowed": [*logins, *site.ssh_always_allowed]}


def have_same_rules(old: Site, new: Site) -> bool:
    return (
        old.ssh_needs_job == new.ssh_needs_job and old.ssh_always_allowed == new.ssh_always_allowed
    )


def ssh_problem(node: Node, site: Site) -> str:
    """Return why the site's rule for ssh is not in force on a node to which it applies, or ""."""
    if not _needs_job(node, site):
        return ""
    return str(node.facts.get("ssh_problem", "its agent has not reported on it yet"))


def describe_ssh(node: Node, site: Site) -> str:
    if problem := ssh_problem(node, site):
        return f"not in force: {problem}"
    return "needs a job" if _needs_job(node, site) else "open"


def warnings(node: Node, site: Site) -> list[str]:
    """Return a warning for each of the site's rules of access that a node does not apply."""
    found = []
    if problem := ssh_problem(node, site):
        found.append(f"site.ssh_needs_job is not in force: {problem}")
    if site.private_tmp and node.cpus != 0 and node.facts.get("root") is False:
        found.append("its jobs get no private /tmp, since its agent is not root")
    return found
