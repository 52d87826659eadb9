"""Slurm's Fair Tree: every member of a project that has had less than its share outranks every
member of one that has had more, and likewise within each project."""

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from scheduling.planner.cluster import WEEK, Owner

HALF_LIFE = WEEK


class Account(NamedTuple):
    key: Hashable
    shares: int | None  # None takes the parent's: its children count as the parent's own.
    usage: float
    children: Sequence["Account"] | None = None  # None for a user.


class FairShareRank(NamedTuple):
    level: float  # Its part of its siblings' shares, over its part of their usage.
    rank: int = 0  # Users only. The best has the number of users.


def weight(start: float, end: float, at: float) -> float:
    """What one core's use from `start` to `end` counts for at the time `at`, in seconds."""
    rate = math.log(2) / HALF_LIFE
    return math.exp((start - at) * rate) * math.expm1((end - start) * rate) / rate


def _levels(accounts: Sequence[Account]) -> list[tuple[float, Account]]:
    siblings, pending = [], list(accounts)
    while pending:
        if (account := pending.pop()).shares is None and account.children is not None:
            pending += account.children
        else:
            siblings.append(account)
    shares = sum(account.shares or 0 for account in siblings)
    usage = sum(account.usage for account in siblings)

    def level(account: Account) -> float:
        if account.shares == 0:
            return 0
        if account.shares is None or not account.usage:
            return math.inf
        # One division, so that equal fractions of whole numbers give equal levels.
        return account.shares * usage / (account.usage * shares)

    return [(level(account), account) for account in siblings]


def rank_accounts(top: Sequence[Account]) -> dict[Hashable, FairShareRank]:
    levels: dict[Hashable, float] = {}
    places: dict[Hashable, int] = {}  # For each user, how many are strictly ahead.

    def visit(siblings: list[tuple[float, Account]], tied_at: int | None) -> None:
        siblings.sort(key=itemgetter(0), reverse=True)
        for level, group in groupby(siblings, itemgetter(0)):
            before, pooled = len(places), []
            place = before if tied_at is None else tied_at
            for _, account in group:
                levels[account.key] = level
                if account.children is None:
                    places[account.key] = place
                else:
                    pooled += _levels(account.children)
            if pooled:  # The best user below shares the rank of the users tied up here.
                visit(pooled, place)
            if len(places) > before:
                tied_at = None

    visit(_levels(top), None)
    ranks = {key: len(places) - place for key, place in places.items()}
    return {key: FairShareRank(level, ranks.get(key, 0)) for key, level in levels.items()}


def of_projects(
    project_shares: Mapping[str, int], shares: Mapping[Owner, int], usage: Mapping[Owner, float]
) -> dict[Hashable, FairShareRank]:
    """Keyed by each project's name, and by each owner that has shares or usage."""
    members: dict[str, list[Account]] = {name: [] for name in project_shares}
    for owner in {**usage, **shares}:
        account = Account(owner, shares.get(owner, 1), usage.get(owner, 0))
        members.setdefault(owner.project, []).append(account)
    return rank_accounts(
        [
            Account(name, project_shares.get(name, 1), sum(user.usage for user in users), users)
            for name, users in members.items()
        ]
    )


def factors(found: Mapping[Hashable, FairShareRank]) -> dict[Owner, float]:
    ranks = {key: standing.rank for key, standing in found.items() if isinstance(key, Owner)}
    return {owner: rank / len(ranks) for owner, rank in ranks.items()}
