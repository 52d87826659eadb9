"""Has idle nodes run the site's reboot command, and puts them back in service after a new boot.

cluster/rebooting.py describes `Node.reboot`, which has all the state that a new leader needs.
"""

import logging
import time
from collections.abc import Collection

from nodes.models import Node
from scheduling.config.cluster_config import ClusterConfig
from scheduling.loop.active_jobs import ActiveJobs
from scheduling.loop.node_manager import NodeConnection, NodeManager

log = logging.getLogger(__name__)
TIME_LIMIT_MINUTES = 30  # From sending the command until the node must be back.
NODES_PER_PASS = 25


class Rebooter:
    """Follows the nodes that are to reboot."""

    def __init__(
        self, active_jobs: ActiveJobs, node_manager: NodeManager, config: ClusterConfig
    ) -> None:
        self.active_jobs = active_jobs
        self.node_manager = node_manager
        self.has_unfinished_work = False
        self._node_ids: set[int] = set()
        # The link on which each command went. It may have been lost with that, so it is repeated.
        self._sent_on: dict[int, NodeConnection] = {}
        self.apply_config(config)

    def apply_config(self, config: ClusterConfig, changed: Collection[int] | None = None) -> None:
        """Note which of the changed nodes, or of all, are to reboot."""
        for node_id in {*config.nodes, *self._node_ids} if changed is None else changed:
            if (node := config.nodes.get(node_id)) and node.reboot:
                self._node_ids.add(node_id)
            else:
                self._node_ids.discard(node_id)
                self._sent_on.pop(node_id, None)

    def poll(self, config: ClusterConfig) -> bool:
        """Take each node a step further, and return whether any changed. Call it before starts."""
        changed = 0
        for node_id in sorted(self._node_ids):
            if changed == NODES_PER_PASS:
                break
            changed += self._advance(config.nodes[node_id], config)
        self.has_unfinished_work = changed == NODES_PER_PASS
        return changed > 0

    def on_failed(self, node: Node, reason: str) -> None:
        """Drain a node whose reboot has failed, unless an admin has given up on it already."""
        if Node.objects.filter(pk=node.pk, reboot__has_key="boot").exists():
            self.node_manager.update_node(node.pk, reboot={})
            self.node_manager.drain(node.pk, reason)
            self._node_ids.discard(node.pk)

    def _advance(self, node: Node, config: ClusterConfig) -> bool:
        connection = self.node_manager.connections[node.pk]
        boot = connection.incarnation.partition("/")[0]
        has_jobs = self.active_jobs.resource_map.on_host.get(node.pk) or connection.strays
        if "boot" not in node.reboot:
            if not config.site.reboot.strip():  # The command has been taken away since.
                self.node_manager.update_node(node.pk, reboot={})
            elif boot and not has_jobs:
                sent = {"boot": boot, "sent_at": int(time.time())}
                self.node_manager.update_node(node.pk, reboot=node.reboot | sent)
                self._send(node, connection, config)
            else:
                return False
        elif boot and boot != node.reboot["boot"]:
            self._finish(node)
        elif time.time() - node.reboot["sent_at"] > TIME_LIMIT_MINUTES * 60:
            self.on_failed(node, f"it did not reboot within {TIME_LIMIT_MINUTES} minutes")
        else:
            if boot and not has_jobs and self._sent_on.get(node.pk) is not connection:
                self._send(node, connection, config)
            return False
        return True

    def _send(self, node: Node, connection: NodeConnection, config: ClusterConfig) -> None:
        log.info("rebooting node %s", node, extra={"node": node})
        self._sent_on[node.pk] = connection
        message = {
            "type": "reboot",
            "command": config.site.reboot,
            "variables": {"FAIRWAY_NODE": node.name},
            "seconds": TIME_LIMIT_MINUTES * 60,
        }
        self.node_manager.send_to_node(node.pk, message)

    def _finish(self, node: Node) -> None:
        log.info("node %s has rebooted", node, extra={"node": node})
        values: dict[str, object] = {"reboot": {}}
        if then := node.reboot["then"]:
            comment = (node.reboot["reason"] or "Rebooted") if then == "drain" else ""
            values |= {"drained": then == "drain", "comment": comment, "failed_check": False}
        self.node_manager.update_node(node.pk, **values)
