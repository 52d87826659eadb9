"""Who is calling, and how far the host that says so is believed."""

import os
from typing import NamedTuple

from django.contrib.auth.models import User
from django.db.models import QuerySet

from nodes.agent.util.accounts import is_system_uid, name_of
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.db.prepared_queries import prepared
from scheduling.models import Attempt, Profile


@prepared
def _bound_to(account: str) -> QuerySet[User]:
    return User.objects.filter(profile__account=account)


class Caller(NamedTuple):
    account: str
    uid: int
    node: int | None = None  # That names it. None is the kernel of the portal's own host.

    @classmethod
    def here(cls, uid: int) -> "Caller":
        return cls(name_of(uid), uid)

    def user(self, config: ClusterConfig) -> User:
        """The portal user bound to the account.

        A site from before user_rules.py may have several. The caller is then the account's
        namesake or, if it has none, might be any of them: so none of them may be disabled.
        """
        users = sorted(_bound_to(self.account), key=lambda user: user.username != self.account)
        if not users:
            message = f"the account {self.account} is not known to Fairway; ask an admin to add it"
            raise RequestError(ErrorCode.PERMISSION, message)
        for user in users[:1] if users[0].username == self.account else users:
            if not user.is_active:
                message = f"the account {self.account} belongs to {user}, who is disabled"
                raise RequestError(ErrorCode.PERMISSION, f"{message}; ask an admin")
        users = [user for user in users if user.is_active]
        for user in users:
            user.profile = Profile(user=user, account=self.account)  # Which spares reading it.
        if self.node is None:
            return users[0]
        user = self._vouched_for(users, config)
        user.is_superuser = user.is_staff = False  # No node's word makes an admin. Never saved.
        return user

    def _vouched_for(self, users: list[User], config: ClusterConfig) -> User:
        node = config.nodes.get(self.node or 0)
        # The operator's jobs may run as a system account, whatever uid a node claims for it.
        is_privileged = users[0].pk == config.site.operator_id and is_system_uid(os.getuid())
        if node and node.submit_host and not (is_privileged or is_system_uid(self.uid)):
            return users[0]
        running = Attempt.objects.filter(ended_at=None, job__owner__in=users)
        for owner, placement in running.values_list("job__owner", "placement").iterator():
            if any(part["node"] == self.node for part in placement):
                return next(user for user in users if user.pk == owner)
        why = (
            "it speaks for no system account"
            if node and node.submit_host
            else "it is no submit host"
        )
        message = f"{self.account} has no job on {node or 'this node'}, and {why}"
        raise RequestError(ErrorCode.PERMISSION, message)
