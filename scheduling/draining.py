"""Taking nodes out of service, and bringing them back."""

from collections.abc import Iterable

from django.contrib.auth.models import User

from nodes.models import Node
from scheduling import site_view
from scheduling.lifecycle.turn import take_turn
from scheduling.refusals import Fault, Refusal, printable


def set_state(
    node_ids: Iterable[int], user: User, drained: bool | None, comment: str | None = None
) -> None:
    """None leaves that part as it is, except that a node that comes back loses its comment."""
    if not user.is_superuser:
        raise Refusal(Fault.PERMISSION, "only an admin may change a node")
    changes: dict[str, object] = {} if drained is None else {"drained": drained}
    if comment is not None or drained is False:
        changes["comment"] = printable(comment or "")[:300]
    with take_turn():
        Node.objects.filter(pk__in=list(node_ids)).update(**changes)
        site_view.announce_change()
