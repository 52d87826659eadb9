"""The hosts that a job may name when it asks for files to be staged."""

import socket

from nodes.models import Node
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError, did_you_mean, excerpt


def find_node(host: str, config: ClusterConfig) -> Node | None:
    """Return the node with this name or host name, if there is one.

    The portal's own machine is accepted even if it is no node. It then gets an unsaved `Node`.
    """
    short_name = _short_name(host)
    nodes = config.nodes.values()
    if named := [node for node in nodes if node.name.lower() in (host.lower(), short_name)]:
        return named[0]
    if short_name in ("localhost", _short_name(socket.gethostname())):
        return next((node for node in nodes if node.local), Node(name="localhost", local=True))
    matching = (node for node in nodes if _short_name(node.facts.get("hostname", "")) == short_name)
    return next(matching, None)


def _short_name(host: str) -> str:
    return host.lower().partition(".")[0]


def check_host(host: str, config: ClusterConfig) -> None:
    """Refuse a staging host that `find_node` does not know."""
    if not find_node(host, config):
        hint = did_you_mean(host, (node.name for node in config.nodes.values()))
        message = f"cannot stage files at {excerpt(host)}: it is no node or login host here{hint}"
        raise RequestError(ErrorCode.HOST, message, host)
