"""The accounts and users of `sacctmgr dump`, which become projects and their members.

Projects have no parents, so what an account inherits is written out for each project.
"""

from functools import cache
from typing import Any

from scheduling.importing.slurm.dump import Association, Caps, Dump, amounts, caps, limit_tables
from scheduling.importing.slurm.settings import DROPPED, NEEDLESS, PARTLY, Tables, count, words

TOTAL_SHARES = 1_000_000
_AS_PARENT = ("parent", "2147483647")
_FLAT = "projects have no parents"


def translate(dump: Dump, tables: Tables) -> dict[str, Any]:
    """Add the projects, users, limits and the use of QOS, and return the `[site]` table."""
    for account in dump.accounts.values():
        _keep_one_line_for_each_user(account)
    shares = _shares(dump.root, TOTAL_SHARES)
    for name, account in dump.accounts.items():
        if account.users or (account.parent and not account.accounts):
            tables["projects"][name] = _project(account) | {"shares": max(shares[name], 1)}
            _add_limits(account, tables)
        if account.accounts and account.parent:
            reason = f"{_FLAT}, so its share and its defaults are divided among those below it"
            account.record.mark("", PARTLY, reason)
            for key in (key for key in account.record.settings if key.startswith("grp")):
                account.record.mark(key, DROPPED, f"{_FLAT}, so they cannot share a limit")
    whole = caps(dump.root.record, "grptres", "grpjobs", "grpsubmitjobs")
    tables["limits"] |= limit_tables("root", {}, [("", whole)])
    for user in (user for account in dump.accounts.values() for user in account.users):
        _add_user(user, tables)
    _add_use_of_qos(dump, tables)
    return {"default_qos": default} if (default := _default_qos(dump.root)) else {}


def _keep_one_line_for_each_user(account: Association) -> None:
    """Leave out root, and all but one of a user's lines for different partitions."""
    kept: dict[str, Association] = {}
    for user in sorted(account.users, key=lambda user: "partition" in user.record):
        if user.name == "root" or user.name in kept:
            verdict = NEEDLESS if user.name == "root" else DROPPED
            reason = "root is left out" if user.name == "root" else "another line has the user"
            for key in user.record.settings:
                user.record.mark(key, verdict, reason)
        else:
            user.record.mark("partition", DROPPED, "a member may use a project in any queue")
            kept[user.name] = user
    account.users = list(kept.values())


def _own_shares(each: Association) -> int:
    if each.record.peek("fairshare") in _AS_PARENT:
        each.record.mark("fairshare", PARTLY, "it gets one share, and its use is counted apart")
        return 1
    shares = each.record.take("fairshare", count)
    return 1 if shares is None else shares


def _shares(account: Association, total: float) -> dict[str, int]:
    """Divide an account's part of the cluster among its own users and the accounts below it."""
    _own_shares(account)
    of_users = sum(map(_own_shares, account.users))
    weights = {each: _own_shares(each) for each in account.accounts}
    whole = of_users + sum(weights.values())
    shares = {account.name: round(total * of_users / whole) if weights and whole else round(total)}
    for each, weight in weights.items():
        shares |= _shares(each, total * weight / (whole or 1))
    return shares


def _project(account: Association) -> dict[str, Any]:
    project: dict[str, Any] = {"members": [user.name for user in account.users]}
    project["member_shares"] = {user.name: max(_own_shares(user), 1) for user in account.users}
    if description := account.record.take("description", str):
        project["description"] = description[:300]
    if default := _default_qos(account):
        project["default_qos"] = default
    if not account.accounts and (hours := _hours(account)) is not None:
        project["core_hours"] = hours
    of_members = {user.name: _hours(user) for user in account.users}
    return project | {"member_core_hours": {n: h for n, h in of_members.items() if h is not None}}


def _hours(each: Association) -> int | None:
    minutes = each.record.take("grptresmins", amounts) or {}
    known = [minutes[name] for name in ("billing", "cpu") if name in minutes]
    if minutes:
        reason = "only its billing or cpu becomes core-hours, which never decay"
        each.record.mark("grptresmins", PARTLY if known else DROPPED, reason)
    return known[0] // 60 if known else None


def _inherited(each: Association, *keys: str) -> Caps:
    return {k: v for step in each.lineage for k, v in caps(step.record, *keys).items()}


def _add_limits(account: Association, tables: Tables) -> None:
    """Slurm's Max limits are for each user, and the nearest counts. Here every limit applies."""
    name, scope = account.name, {"project": account.name}
    if account.parent and not account.accounts:
        shared = caps(account.record, "grptres", "grpjobs", "grpsubmitjobs")
        tables["limits"] |= limit_tables(name, scope, [("", shared)])
    for per, keys in (("user", ("", "maxjobs", "maxsubmitjobs")), ("job", ("maxtresperjob",))):
        usual = _inherited(account, *keys)
        own = {user.name: _inherited(user, *keys) for user in account.users}
        if all(each == usual for each in own.values()):
            tables["limits"] |= limit_tables(name, scope, [(per, usual)])
        else:
            for user, each in own.items():
                of_user = scope | {"user": user}
                tables["limits"] |= limit_tables(f"{name}--{user}", of_user, [(per, each)])
    for member in account.users:
        shared = caps(member.record, "grptres", "grpjobs", "grpsubmitjobs")
        of_user = scope | {"user": member.name}
        tables["limits"] |= limit_tables(f"{name}--{member.name}", of_user, [("", shared)])


def _add_user(user: Association, tables: Tables) -> None:
    table, record = tables["users"].setdefault(user.name, {}), user.record
    default = record.take("defaultaccount", str.lower)
    if user.parent and default == user.parent.name:
        table["default_project"] = default
    for name in record.take("coordinator", lambda text: words(text.lower())) or ():
        if user.parent and name == user.parent.name:
            tables["projects"][name].setdefault("leads", []).append(user.name)
        else:
            record.mark("coordinator", PARTLY, "a user leads only projects that they belong to")
    if own := record.take("defaultqos", str.lower):
        if table.setdefault("default_qos", own) != own:
            record.mark("defaultqos", DROPPED, "a user has one default for all projects")


def _default_qos(each: Association) -> str:
    """Without a default, Slurm takes an association's only QOS, or else `normal`."""
    named = [step.record.take("defaultqos", str.lower) for step in each.lineage]
    allowed = _allowed_qos(each)
    implied = min(allowed) if len(allowed) == 1 else "normal" if "normal" in allowed else ""
    return next(filter(None, reversed(named)), implied)


@cache
def _allowed_qos(each: Association) -> frozenset[str]:
    """A list replaces the parent's, unless its names have + or - before them."""
    listed = each.record.take("qos", lambda text: words(text.lower())) or []
    inherited = _allowed_qos(each.parent) if each.parent else frozenset()
    allowed = {name for name in listed if name[0] not in "+-"} or set(inherited)
    allowed |= {name[1:] for name in listed if name[0] == "+"}
    return frozenset(allowed - {name[1:] for name in listed if name[0] == "-"})


def _add_use_of_qos(dump: Dump, tables: Tables) -> None:
    """Open each QOS to the projects whose members may all use it, and to its other users."""
    accounts = [dump.accounts[name] for name in tables["projects"]]
    everyone = [dump.root, *accounts, *(user for each in accounts for user in each.users)]
    defaults = {_default_qos(each) for each in everyone} - {""}
    for qos in sorted(defaults.union(*map(_allowed_qos, everyone))):
        whole = [a for a in accounts if all(qos in _allowed_qos(each) for each in (a, *a.users))]
        others = (user for each in set(accounts).difference(whole) for user in each.users)
        users = [user for user in others if qos in _allowed_qos(user)]
        is_for_all = len(whole) == len(accounts) and qos in _allowed_qos(dump.root)
        projects = [] if is_for_all else [each.name for each in whole]
        tables["qos"][qos] = {"projects": projects, "users": sorted({u.name for u in users})}
        for user in users:
            user.record.mark("qos", PARTLY, "the user may use these in any project of theirs")
