"""sacctmgr, as far as workflow tools use it: it lists the projects that each user may charge."""

from django.contrib.auth.models import User

from portal.commands.common.call import Call
from portal.commands.slurm import accounting_tables
from scheduling.core.errors import ErrorCode, RequestError, printable
from scheduling.dialects.options import Option, OptionTable
from scheduling.lifecycle.admission import chargeable_projects

OPTIONS = OptionTable(
    "sacctmgr [options] list user|association [USER] [format=User,Account,...]",
    *accounting_tables.OPTIONS,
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
    fields = []
    accounts = []
    for word in words:
        key, _, text = word.rpartition("=")
        if key.lower() == "format":
            fields += text.split(",")
        elif word.lower() not in ("", "where", "withassoc"):
            accounts += printable(text).split(",")
    columns = accounting_tables.parse_columns(fields or ["Cluster", "Account", "User"], _WIDTHS)

    users = User.objects.filter(is_active=True, profile__isnull=False).select_related("profile")
    if accounts:
        users = users.filter(profile__account__in=accounts)
    rows = []
    for user in users:
        projects = chargeable_projects(user, call.config)
        for project in projects:
            rows.append(
                {
                    "Cluster": call.config.site.name,
                    "User": user.profile.account,
                    "Account": project,
                    "DefaultAccount": projects[0],
                }
            )
    accounting_tables.print_table(call, options, columns, rows)
    return 0
