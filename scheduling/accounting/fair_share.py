"""Reading the inputs to fair share: shares from the settings, and decayed usage from the ledger.

planner/fair_tree.py ranks projects and members by them, and ledger.py gives each entry its weight.
"""

from collections import defaultdict
from collections.abc import Generator, Hashable, Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db.models import F, Q

from scheduling.accounting.ledger import uncharged_seconds, weight_time
from scheduling.config.cluster_config import ClusterConfig
from scheduling.core.generators import run_all
from scheduling.models import Attempt, Membership, Project, Usage
from scheduling.planner import fair_tree
from scheduling.planner.cluster import WEEK, Owner

ATTEMPTS_PER_STEP = 2000
ROWS_PER_STEP = 3000
_MAX_AGE = timedelta(days=730)  # Far enough back for the start of the longest job.
_HALF_LIVES_READ = 12  # Older usage has decayed to less than a thousandth.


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
    return run_all(load_in_steps(config, running, waiting, now))


def load_in_steps(
    config: ClusterConfig, running: Iterable[Attempt], waiting: Iterable[Owner], now: datetime
) -> Generator[None, None, Shares]:
    """Do what `load` does, and yield after each part of a long ledger or of many attempts."""
    timestamp, half_life = now.timestamp(), config.cluster.policy.half_life_seconds
    usage = yield from _charged_usage(config, now)
    for count, attempt in enumerate(running, 1):
        owner = config.owner(attempt.job.owner_id, attempt.job.project_id)
        seconds = uncharged_seconds(attempt, now)
        weight = fair_tree.weight(timestamp - seconds, timestamp, timestamp, half_life)
        usage[owner] = usage.get(owner, 0.0) + attempt.rate.cores * weight
        if count % ATTEMPTS_PER_STEP == 0:
            yield
    member_shares = dict.fromkeys((*usage, *waiting), 1)
    for user_id, project_id, count in Membership.objects.values_list("user", "project", "shares"):
        member_shares[config.owner(user_id, project_id)] = count
    return Shares(dict(Project.objects.values_list("name", "shares")), member_shares, usage)


def _charged_usage(
    config: ClusterConfig, now: datetime
) -> Generator[None, None, dict[Owner, float]]:
    """Return the weight of each owner's ledger entries, decayed to now."""
    half_life = config.cluster.policy.half_life_seconds
    rows = Usage.objects.order_by("pk")
    if half_life:
        recent = timedelta(seconds=_HALF_LIVES_READ * max(half_life, WEEK))
        # An older day is read only if its weight shows that it holds a run that went on for weeks.
        is_significant = Q(day__gt=now.date() - recent) | Q(weight__gt=4 * F("core_seconds") + 1)
        rows = rows.filter(is_significant, day__gt=now.date() - max(_MAX_AGE, recent))
    usage = defaultdict[Owner, float](float)
    last_pk = 0
    while True:
        later = rows.filter(pk__gt=last_pk).values_list(
            "pk", "user", "project", "day", "weight", "core_seconds"
        )
        batch = list(later[:ROWS_PER_STEP])
        for _, user_id, project_id, day, weight, core_seconds in batch:
            age_seconds = now.timestamp() - weight_time(day)
            usage[config.owner(user_id, project_id)] += fair_tree.reweighted(
                weight, core_seconds, age_seconds, half_life
            )
        if len(batch) < ROWS_PER_STEP:
            # Corrections may have taken back more than was charged.
            return {owner: max(weight, 0) for owner, weight in usage.items()}
        last_pk = batch[-1][0]
        yield
