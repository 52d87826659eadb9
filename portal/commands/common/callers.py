"""Identifies the user behind a call, and decides how far a node is trusted to name one."""

import os
from typing import NamedTuple

from django.contrib.auth.models import User
from django.db.models import QuerySet

from nodes.agent.util.accounts import is_system_uid, name_for_uid
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.db.prepared_queries import prepared
from scheduling.models import Attempt, Profile


@prepared
def _users_of_account(account: str) -> QuerySet[User]:
    return User.objects.filter(profile__account=account)


class Caller(NamedTuple):
    """The Unix account that a call comes from."""

    account: str
    uid: int
    node: int | None = None  # The node that relayed the call, or None on the portal's own host.

    @classmethod
    def here(cls, uid: int) -> "Caller":
        """Return the caller with this uid on the portal's own host."""
        return cls(name_for_uid(uid), uid)

    def user(self, config: ClusterConfig) -> User:
        """Return the portal user who is bound to the account.

        A site that predates the rules in user_rules.py may have several such users. The caller is
        then the user with the account's name. If there is none, the caller might be any of them, so
        none of them may be disabled.
        """
        users = sorted(
            _users_of_account(self.account), key=lambda user: user.username != self.account
        )
        if not users:
            message = f"the account {self.account} is not known to Fairway; ask an admin to add it"
            raise RequestError(ErrorCode.PERMISSION, message)
        candidates = users[:1] if users[0].username == self.account else users
        for user in candidates:
            if not user.is_active:
                message = f"the account {self.account} belongs to {user}, who is disabled"
                raise RequestError(ErrorCode.PERMISSION, f"{message}; ask an admin")
        users = [user for user in users if user.is_active]
        for user in users:
            user.profile = Profile(user=user, account=self.account)  # Saves a query.
        if self.node is None:
            return users[0]
        user = self._user_allowed_from_node(users, config)
        # A call from a node never has an admin's rights. This change is not saved.
        user.is_superuser = user.is_staff = False
        return user

    def _user_allowed_from_node(self, users: list[User], config: ClusterConfig) -> User:
        """A submit host may call for any ordinary user; other nodes only for their jobs' owners."""
        node = config.nodes.get(self.node or 0)
        # The operator's jobs may run as a system account, whatever uid a node claims for it.
        is_privileged = users[0].pk == config.site.operator_id and is_system_uid(os.getuid())
        if node and node.submit_host and not (is_privileged or is_system_uid(self.uid)):
            return users[0]
        running = Attempt.objects.filter(ended_at=None, job__owner__in=users)
        for owner, placement in running.values_list("job__owner", "placement").iterator():
            if any(part["node"] == self.node for part in placement):
                return next(user for user in users if user.pk == owner)
        if node and node.submit_host:
            explanation = "it speaks for no system account"
        else:
            explanation = "it is no submit host"
        message = f"{self.account} has no job on {node or 'this node'}, and {explanation}"
        raise RequestError(ErrorCode.PERMISSION, message)
