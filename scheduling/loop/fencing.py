"""Which earlier attempts of a task may still be running, so that a new one must wait for them.

The new attempt's first node stops them through the shared files (nodes/agent/fencing.py). If their
own nodes report their end first, it is told to proceed.
"""

from typing import TYPE_CHECKING

from django.utils import timezone
from django.utils.crypto import salted_hmac

from nodes.agent.protocol import QUIET_SECONDS, Predecessor
from scheduling.models import Attempt
from scheduling.site_view import SiteView

if TYPE_CHECKING:  # It brings Paramiko, which the commands that want only `stop_token` do without.
    from scheduling.loop.fleet import Fleet


def stop_token(attempt: Attempt, view: SiteView) -> str:
    """Other users cannot foresee it, and so stop the job from a directory that they share."""
    return salted_hmac("stop", f"{view.site.key} {attempt.pk} {attempt.epoch}").hexdigest()[:20]


class Fencing:
    def __init__(self, fleet: "Fleet") -> None:
        self.fleet = fleet
        self._waiting: dict[int, tuple[int, list[Attempt]]] = {}  # By attempt, with its first node.

    def predecessors(self, attempt: Attempt, node_id: int, view: SiteView) -> list[Predecessor]:
        """For the order that starts the attempt on that node."""
        if attempt.task.runs < 2 or node_id != attempt.node_ids[0]:
            return []
        earlier = [old for old in _unconfirmed_before(attempt) if self._positions(old, view)]
        if earlier:
            self._waiting[attempt.pk] = node_id, earlier
        return [
            Predecessor(
                token=stop_token(old, view),
                positions=self._positions(old, view),
                quiet_seconds_left=_quiet_seconds_left(old, view),
            )
            for old in earlier
        ]

    def release(self, view: SiteView) -> None:
        """Call when a node has said which attempts it no longer has."""
        for pk, (node_id, earlier) in list(self._waiting.items()):
            if not any(self._positions(old, view) for old in earlier):
                self.fleet.say(node_id, {"type": "proceed", "attempt": pk})
                self.forget(pk)

    def forget(self, attempt_id: int) -> None:
        self._waiting.pop(attempt_id, None)

    def _positions(self, old: Attempt, view: SiteView) -> list[int]:
        """Those of its nodes on which it may still be writing to users' files."""
        found = []
        for position, pk in enumerate(old.node_ids):
            node, contact = view.nodes.get(pk), self.fleet.contacts.get(pk)
            may_run = not contact or not contact.incarnation or old.pk in contact.strays
            if may_run and (not node or node.shared_files):
                found.append(position)
        return found


def _unconfirmed_before(attempt: Attempt) -> list[Attempt]:
    """Back to the last that started, since that one has waited for those before it."""
    found = []
    for old in Attempt.objects.filter(task=attempt.task, pk__lt=attempt.pk).order_by("-pk")[:100]:
        found += [old] * old.unconfirmed
        if old.started_at:
            break
    return found


def _quiet_seconds_left(old: Attempt, view: SiteView) -> float:
    """Until its nodes have been without word for so long that they look for an order to stop."""
    silent = (timezone.now() - (old.ended_at or timezone.now())).total_seconds()
    silent += view.site.node_grace_seconds * (old.cause == "lost")
    return max(QUIET_SECONDS - silent, 0)
