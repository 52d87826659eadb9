"""Fair share, by Slurm's Fair Tree algorithm.

Every member of a project that has had less than its share outranks every member of a project that
has had more, and likewise among the members of each project.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from scheduling.planner.cluster import WEEK, Owner

# The ledger stores its weights for this half-life, whichever the site has: see `reweighted`.
STORED_HALF_LIFE = WEEK


class Account(NamedTuple):
    """A node of the tree: a project, or a user in a project."""

    key: Hashable
    shares: int | None  # With None, its children count as its parent's own.
    usage: float
    children: Sequence["Account"] | None = None  # None for a user.


class FairShareRank(NamedTuple):
    level: float  # Slurm's LevelFS: its part of its siblings' shares, over its part of their usage.
    rank: int = 0  # For users only. The best has the number of users, and the worst has 1.


def weight(start: float, end: float, at: float, half_life: int = STORED_HALF_LIFE) -> float:
    """Return the decayed seconds that use from `start` to `end` counts for at the time `at`."""
    if not half_life:
        return end - start
    rate = math.log(2) / half_life
    return math.exp((end - at) * rate) * -math.expm1((start - end) * rate) / rate


def decay(age_seconds: float, half_life: int = STORED_HALF_LIFE) -> float:
    """Return the fraction of a weight that is left after that long. A half-life of 0 keeps all."""
    return math.pow(0.5, age_seconds / half_life) if half_life else 1


def reweighted(stored: float, core_seconds: float, age_seconds: float, half_life: int) -> float:
    """Return what a day's charges count for, given their stored weight and the age of the day.

    The weight of each core-second says when they were used, on average. So a new half-life applies
    to all past use at once, and no entry is rewritten.
    """
    if half_life == STORED_HALF_LIFE:
        return stored * decay(age_seconds)
    if stored * core_seconds > 0:
        age_seconds -= STORED_HALF_LIFE * math.log2(stored / core_seconds)
    return core_seconds * decay(max(age_seconds, 0), half_life)


def _levels(accounts: Sequence[Account]) -> list[tuple[float, Account]]:
    """Pair each of some siblings with its level."""
    siblings = []
    unvisited = list(accounts)
    while unvisited:
        account = unvisited.pop()
        if account.shares is None and account.children is not None:
            unvisited += account.children
        else:
            siblings.append(account)
    shares = sum(account.shares or 0 for account in siblings)
    usage = sum(account.usage for account in siblings)

    def level(account: Account) -> float:
        if account.shares == 0:
            return 0
        if account.shares is None or not account.usage:
            return math.inf
        # With a single division, equal fractions of whole numbers give exactly equal levels.
        return account.shares * usage / (account.usage * shares)

    return [(level(account), account) for account in siblings]


def rank_accounts(top: Sequence[Account]) -> dict[Hashable, FairShareRank]:
    """Rank all users by a depth-first walk that visits the highest level first."""
    levels: dict[Hashable, float] = {}
    users_ahead: dict[Hashable, int] = {}  # For each user, how many are strictly ahead.

    def visit(siblings: list[tuple[float, Account]], tied_at: int | None) -> None:
        siblings.sort(key=itemgetter(0), reverse=True)
        for level, tied in groupby(siblings, itemgetter(0)):
            ranked_before = len(users_ahead)
            place = ranked_before if tied_at is None else tied_at
            children = []
            for _, account in tied:
                levels[account.key] = level
                if account.children is None:
                    users_ahead[account.key] = place
                else:
                    children += _levels(account.children)
            if children:  # The best user below shares the rank of the users who are tied here.
                visit(children, place)
            if len(users_ahead) > ranked_before:
                tied_at = None

    visit(_levels(top), None)
    ranks = {key: len(users_ahead) - place for key, place in users_ahead.items()}
    return {key: FairShareRank(level, ranks.get(key, 0)) for key, level in levels.items()}


def rank_projects(
    project_shares: Mapping[str, int], shares: Mapping[Owner, int], usage: Mapping[Owner, float]
) -> dict[Hashable, FairShareRank]:
    """Rank each project, by its name, and each owner who has shares or usage."""
    members: dict[str, list[Account]] = {name: [] for name in project_shares}
    for owner in {**usage, **shares}:
        account = Account(owner, shares.get(owner, 1), usage.get(owner, 0))
        members.setdefault(owner.project, []).append(account)
    projects = [
        Account(name, project_shares.get(name, 1), sum(user.usage for user in users), users)
        for name, users in members.items()
    ]
    return rank_accounts(projects)


def factors(ranked: Mapping[Hashable, FairShareRank]) -> dict[Owner, float]:
    """Return each owner's fair-share factor, which is 1 for the best and above 0 for all."""
    ranks = {key: each.rank for key, each in ranked.items() if isinstance(key, Owner)}
    return {owner: rank / len(ranks) for owner, rank in ranks.items()}
