"""sshare: the arithmetic of Fair Tree."""

from portal.commands.common.call import Call
from portal.commands.slurm import sacct
from scheduling import planner_input
from scheduling.accounting import ledger
from scheduling.dialects.options import Option, Table
from scheduling.lifecycle import lookup
from scheduling.lifecycle.admission import projects_of
from scheduling.planner import fair_tree

OPTIONS = Table(
    "sshare [options]",
    Option("-a --all", help="Every member whose use you may see, not only you."),
    Option("-u --users", "USER,...", "These users."),
    Option("-U --Users", help="Only the lines of users."),
    Option("-A --accounts", "PROJECT,...", "Only these projects."),
    Option("-l --long", help="Add NormUsage and LevelFS, by which siblings are ordered."),
    Option("-o --format", "FIELD[%WIDTH],...", "The columns."),
    *sacct.TABLE_OPTIONS,
    Option("-M --clusters", "NAME", "Accepted; there is one cluster."),
    Option("-V --version", help="Print the version."),
    Option("--usage --help", help="Print this text."),
)
_WIDTHS = {"Account": -20, "User": 10, "RawShares": 10, "NormShares": 11, "RawUsage": 11}
_WIDTHS |= {"NormUsage": 11, "EffectvUsage": 13, "FairShare": 10, "LevelFS": 10}


def run(call: Call) -> int:
    options, config, user = call.parse_options(OPTIONS), call.config, call.user
    usual = [name for name in _WIDTHS if "long" in options or name not in ("NormUsage", "LevelFS")]
    columns = sacct.read_columns(options.get_list("format") or usual, _WIDTHS)
    waiting = lookup.unfinished().values_list("owner", "project").distinct()
    owners = {config.owner(*pair) for pair in waiting}
    shares = ledger.shares(config, planner_input.open_attempts(), owners, call.origin.now)
    factors = fair_tree.factors(shares.standings())
    for project in projects_of(user, config):  # Shown, though it counts only once it is used.
        shares.of_members.setdefault(config.owner(user.pk, project.pk), 1)
    standings = shares.standings()
    factors = fair_tree.factors(standings) | factors
    everything = sum(shares.usage.values())
    led = set(user.memberships.filter(lead=True).values_list("project__name", flat=True))
    names = options.get_list("users") or ([] if "all" in options else [user.username])

    def row(key: object, own: int, among: int, usage: float, of: float) -> dict[str, object]:
        return {
            "RawShares": own,
            "NormShares": f"{own / (among or 1):.6f}",
            "RawUsage": round(usage),
            "NormUsage": f"{usage / (everything or 1):.6f}",
            "EffectvUsage": f"{usage / (of or 1):.6f}",
            "LevelFS": f"{standings[key].level:.6f}",
        }

    rows = []
    for name, count in sorted(shares.of_projects.items()):
        if name not in (options.get_list("accounts") or [name]):
            continue
        members = {o: n for o, n in sorted(shares.of_members.items()) if o.project == name}
        used = sum(shares.usage.get(owner, 0) for owner in members)
        if "Users" not in options:
            rows.append(
                {
                    "Account": name,
                    **row(name, count, sum(shares.of_projects.values()), used, everything),
                }
            )
        for owner, own in members.items():
            may_see = user.is_superuser or name in led or owner.user == user.username
            if may_see and owner.user in (names or [owner.user]):
                facts = row(owner, own, sum(members.values()), shares.usage.get(owner, 0), used)
                facts |= {"Account": " " * ("Users" not in options) + name, "User": owner.user}
                rows.append({**facts, "FairShare": f"{factors[owner]:.6f}"})
    sacct.print_table(
        call, options, columns, [[r.get(name, "") for name, _ in columns] for r in rows]
    )
    return 0
