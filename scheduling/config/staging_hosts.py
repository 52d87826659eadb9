"""The hosts that a job may name when it asks for files to be staged."""

import socket

from nodes.models import Node
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError, excerpt, suggestion


def node_called(host: str, config: ClusterConfig) -> Node | None:
    """The node that a host's name stands for. The portal's own machine may not be the site's."""
    short, nodes = host.lower().partition(".")[0], config.nodes.values()
    if named := [node for node in nodes if node.name.lower() in (host.lower(), short)]:
        return named[0]
    if short in ("localhost", socket.gethostname().lower().partition(".")[0]):
        return next((node for node in nodes if node.local), Node(name="localhost", local=True))
    known = (n for n in nodes if n.facts.get("hostname", "").lower().partition(".")[0] == short)
    return next(known, None)


def check_host(host: str, config: ClusterConfig) -> None:
    if not node_called(host, config):
        hint = suggestion(host, (node.name for node in config.nodes.values()))
        message = f"cannot stage files at {excerpt(host)}: it is no node or login host here{hint}"
        raise RequestError(ErrorCode.HOST, message, host)
