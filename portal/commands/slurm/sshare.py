"""sshare shows the shares, usage and fair-share factors that Fair Tree works with."""

from portal.commands.common.call import Call
from portal.commands.slurm import accounting_tables
from scheduling.accounting import fair_share, open_attempts
from scheduling.dialects.options import Option, OptionTable, ParsedOptions
from scheduling.lifecycle import lookup
from scheduling.lifecycle.admission import chargeable_projects
from scheduling.planner import fair_tree

OPTIONS = OptionTable(
    "sshare [options]",
    Option("-a --all", help="Every member whose use you may see, not only you."),
    Option("-u --users", "USER,...", "These users."),
    Option("-U --Users", help="Only the lines of users."),
    Option("-A --accounts", "PROJECT,...", "Only these projects."),
    Option("-l --long", help="Add NormUsage and LevelFS, by which siblings are ordered."),
    Option("-o --format", "FIELD[%WIDTH],...", "The columns."),
    *accounting_tables.OPTIONS,
    Option("-M --clusters", "NAME", "Accepted; there is one cluster."),
    Option("-V --version", help="Print the version."),
    Option("--usage --help", help="Print this text."),
)
_WIDTHS = {
    "Account": -20,
    "User": 10,
    "RawShares": 10,
    "NormShares": 11,
    "RawUsage": 11,
    "NormUsage": 11,
    "EffectvUsage": 13,
    "FairShare": 10,
    "LevelFS": 10,
}
_ONLY_IN_LONG = ("NormUsage", "LevelFS")


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    default_fields = [name for name in _WIDTHS if "long" in options or name not in _ONLY_IN_LONG]
    columns = accounting_tables.parse_columns(options.get_list("format") or default_fields, _WIDTHS)
    accounting_tables.print_table(call, options, columns, _rows(call, options))
    return 0


def _rows(call: Call, options: ParsedOptions) -> list[dict[str, object]]:
    """Return a row for each project, followed by one for each member that the caller may see."""
    config = call.config
    user = call.user
    waiting = lookup.unfinished_jobs().values_list("owner", "project").distinct()
    owners = {config.owner(*pair) for pair in waiting}
    shares = fair_share.load(config, open_attempts.read(), owners, call.origin.now)
    factors = fair_tree.factors(shares.ranks())
    # The caller's unused projects are shown too, but must not change anyone else's factor.
    for project in chargeable_projects(user, config):
        shares.of_members.setdefault(config.owner(user.pk, project.pk), 1)
    ranks = shares.ranks()
    factors = fair_tree.factors(ranks) | factors
    total_usage = sum(shares.usage.values())
    total_shares = sum(shares.of_projects.values())
    led_projects = set(user.memberships.filter(lead=True).values_list("project__name", flat=True))
    usernames = options.get_list("users") or ([] if "all" in options else [user.username])
    projects = options.get_list("accounts")

    def figures(
        key: object, raw_shares: int, sibling_shares: int, usage: float, sibling_usage: float
    ) -> dict[str, object]:
        return {
            "RawShares": raw_shares,
            "NormShares": f"{raw_shares / (sibling_shares or 1):.6f}",
            "RawUsage": round(usage),
            "NormUsage": f"{usage / (total_usage or 1):.6f}",
            "EffectvUsage": f"{usage / (sibling_usage or 1):.6f}",
            "LevelFS": f"{ranks[key].level:.6f}",
        }

    rows = []
    for name, project_shares in sorted(shares.of_projects.items()):
        if projects and name not in projects:
            continue
        members = {o: n for o, n in sorted(shares.of_members.items()) if o.project == name}
        project_usage = sum(shares.usage.get(owner, 0) for owner in members)
        if "Users" not in options:
            row = figures(name, project_shares, total_shares, project_usage, total_usage)
            row["Account"] = name
            rows.append(row)
        for owner, member_shares in members.items():
            may_see = user.is_superuser or name in led_projects or owner.user == user.username
            if may_see and (not usernames or owner.user in usernames):
                usage = shares.usage.get(owner, 0)
                row = figures(owner, member_shares, sum(members.values()), usage, project_usage)
                row["Account"] = name if "Users" in options else f" {name}"
                row["User"] = owner.user
                row["FairShare"] = f"{factors[owner]:.6f}"
                rows.append(row)
    return rows
