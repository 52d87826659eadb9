"""sacctmgr, as far as workflow tools use it: which projects a user may charge."""

from django.contrib.auth.models import User

from portal.commands.common.call import Call
from portal.commands.slurm import sacct
from scheduling.core.errors import ErrorCode, RequestError, printable
from scheduling.dialects.options import Option, Table
from scheduling.lifecycle.admission import projects_of

OPTIONS = Table(
    "sacctmgr [options] list user|association [USER] [format=User,Account,...]",
    *sacct.TABLE_OPTIONS,
    Option("-s --associations", help="A line for each of a user's projects."),
    Option("-i --immediate -Q --quiet", help="Accepted."),
    Option("-V --version", help="Print the version."),
    Option("-h --usage --help", help="Print this text."),
)
_WIDTHS = {
    "User": 10,
    "Account": 10,
    "DefaultAccount": 14,
    "Cluster": 10,
    "Partition": 10,
    "QOS": 10,
}


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    verb, entity, *words = [*options.operands, "", ""]
    if verb not in ("list", "show") or not entity.lower().startswith(("user", "assoc")):
        message = "only `list user` and `list association` work; projects are kept in the portal"
        raise RequestError(ErrorCode.UNSUPPORTED, message)
    pairs = [
        word.rpartition("=") for word in words if word.lower() not in ("", "where", "withassoc")
    ]
    wanted = [n for key, _, text in pairs if key.lower() == "format" for n in text.split(",")]
    names = [
        n for key, _, text in pairs if key.lower() != "format" for n in printable(text).split(",")
    ]
    columns = sacct.read_columns(wanted or ["Cluster", "Account", "User"], _WIDTHS)
    users = User.objects.filter(is_active=True, profile__isnull=False).select_related("profile")
    rows: list[list[object]] = []
    for user in users.filter(profile__account__in=names) if names else users:
        projects = projects_of(user, call.config)
        for project in projects:
            facts = {
                "User": user.profile.account,
                "Account": project,
                "DefaultAccount": projects[0],
            }
            rows.append(
                [{**facts, "Cluster": call.config.site.name}.get(n, "") for n, _ in columns]
            )
    sacct.print_table(call, options, columns, rows)
    return 0
