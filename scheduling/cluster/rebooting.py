"""Asking for nodes to reboot when they are idle, like `scontrol reboot`. loop/reboots.py does it.

`Node.reboot` is empty unless a node is to reboot. It then has:

    asap     No job starts on the node meanwhile.
    then     "resume" or "drain" for what becomes of it afterwards, or "" to leave it as it is.
    reason   The admin's.
    boot     Once the command has been sent: the id of the boot that is to end.
    sent_at  Likewise: the Unix time.
"""

from collections.abc import Iterable

from django.contrib.auth.models import User

from nodes.models import Node
from scheduling.config import audit, cluster_config
from scheduling.config.settings_log import Part
from scheduling.core.errors import ErrorCode, RequestError, printable
from scheduling.db import slices
from scheduling.db.locking import scheduler_lock

NODES_PER_SLICE = 25


def check_may_reboot(user: User) -> None:
    if not user.is_superuser:
        raise RequestError(ErrorCode.PERMISSION, "only an admin may reboot a node")


def request(
    node_ids: Iterable[int], *, asap: bool = False, then: str = "", reason: str = ""
) -> None:
    """Have nodes reboot once they are idle. One that is rebooting already does so only once."""
    if not cluster_config.current().site.reboot.strip():
        message = "the site has no command that reboots a node; set `reboot` in its settings"
        raise RequestError(ErrorCode.STATE, message)
    wanted = {"asap": asap, "then": then, "reason": printable(reason)[:200]}
    for some_ids in slices.in_slices(list(node_ids), NODES_PER_SLICE):
        with scheduler_lock():
            for node in Node.objects.filter(pk__in=some_ids):
                audit.update(Node.objects.filter(pk=node.pk), reboot=node.reboot | wanted)
            cluster_config.announce_change(Part.NODES, some_ids)


def cancel(node_ids: Iterable[int]) -> list[str]:
    """Withdraw requests, and return the names of the nodes for which that is too late."""
    too_late: list[str] = []
    for some_ids in slices.in_slices(list(node_ids), NODES_PER_SLICE):
        with scheduler_lock():
            nodes = Node.objects.filter(pk__in=some_ids)
            too_late += nodes.filter(reboot__has_key="boot").values_list("name", flat=True)
            audit.update(nodes.exclude(reboot__has_key="boot"), reboot={})
            cluster_config.announce_change(Part.NODES, some_ids)
    return too_late
