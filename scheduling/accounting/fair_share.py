"""Reading the inputs to fair share: shares from the settings, and decayed usage from the ledger.

planner/fair_tree.py ranks projects and members by them, and ledger.py gives each entry its weight.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db.models import F, Q

from scheduling.accounting.ledger import uncharged_seconds, weight_at, weight_time
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core import charging
from scheduling.models import Attempt, Membership, Project, Usage
from scheduling.planner import fair_tree
from scheduling.planner.cluster import Owner

_MAX_AGE = timedelta(days=730)  # Far enough back for the start of the longest job.
_RECENT = timedelta(weeks=12)  # Older usage has decayed to less than a thousandth.


class Shares(NamedTuple):
    """The inputs to fair share: everyone's shares, and what each member has recently used."""

    of_projects: dict[str, int]
    of_members: dict[Owner, int]
    usage: dict[Owner, float]  # Core-seconds, decayed to now.

    def ranks(self) -> dict[Hashable, fair_tree.FairShareRank]:
        """Return the rank of each project, by its name, and of each member."""
        return fair_tree.rank_projects(self.of_projects, self.of_members, self.usage)


def load(
    config: ClusterConfig, running: Iterable[Attempt], waiting: Iterable[Owner], now: datetime
) -> Shares:
    """Read the shares and the usage, including what the `running` attempts are not yet charged.

    `waiting` has the owners of waiting jobs. An owner who is not a member of the job's project, as
    in an open project, has one share in it.
    """
    timestamp = now.timestamp()
    usage = _charged_usage(config, now)
    for attempt in running:
        owner = config.owner(attempt.job.owner_id, attempt.job.project_id)
        seconds = uncharged_seconds(attempt, now)
        cost = charging.cost(attempt.size, seconds)
        usage[owner] = usage.get(owner, 0.0) + weight_at(timestamp, cost, seconds, timestamp)
    member_shares = dict.fromkeys((*usage, *waiting), 1)
    for user_id, project_id, count in Membership.objects.values_list("user", "project", "shares"):
        member_shares[config.owner(user_id, project_id)] = count
    return Shares(dict(Project.objects.values_list("name", "shares")), member_shares, usage)


def _charged_usage(config: ClusterConfig, now: datetime) -> dict[Owner, float]:
    """Return the weight of each owner's ledger entries, decayed to now."""
    # An older day is read only if its weight shows that it holds a run that went on for weeks.
    is_significant = Q(day__gt=now.date() - _RECENT) | Q(weight__gt=4 * F("core_seconds") + 1)
    rows = Usage.objects.filter(is_significant, day__gt=now.date() - _MAX_AGE)
    usage = defaultdict[Owner, float](float)
    for user_id, project_id, day, weight in rows.values_list("user", "project", "day", "weight"):
        age_seconds = now.timestamp() - weight_time(day)
        usage[config.owner(user_id, project_id)] += weight * fair_tree.decay(age_seconds)
    # Corrections may have taken back more than was charged.
    return {owner: max(weight, 0) for owner, weight in usage.items()}
