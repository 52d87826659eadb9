"""The arguments of the `fairway` command.

Each subcommand names its handler as "module.function" of this package, so that only the chosen one
is imported.
"""

import argparse
from pathlib import Path

from portal import VERSION
from portal.client import SHELLS

# The modules that are imported only once Django has been set up.
WITH_DJANGO = (
    "up",
    "serve",
    "admin",
    "node",
    "node_add",
    "job",
    "doctor",
    "importing",
    "backup",
    "people",
)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError("a port is a number from 0 (any free one) to 65535")
    return int(text)


def _count(text: str, maximum: int = 10**9) -> int:
    if not text.isdecimal() or not 0 < int(text) <= maximum:
        raise argparse.ArgumentTypeError(f"expected a number from 1 to {maximum}")
    return int(text)


def _days(text: str) -> int:
    return _count(text, 36500)


def _add_node_commands(node: argparse.ArgumentParser) -> None:
    commands = node.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, handler: str, text: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=text, description=text)
        parser.set_defaults(handler=handler)
        return parser

    option = command(
        "add", "node_add.add", "Check hosts over SSH, and make them nodes."
    ).add_argument
    option("hosts", nargs="+", metavar="HOST", help="[user@]host[:port], such as root@n[01-64]")
    option("-y", "--yes", action="store_true", help="trust new host keys without asking")
    option("--name", help="the node's name, for one host")
    option("--queue", action="append", default=[], help="a queue to join; may be repeated")
    option("--feature", action="append", default=[], help="one that it has; may be repeated")
    option("--scratch", metavar="DIRECTORY", help="where each job's TMPDIR is made; /tmp if unsaid")
    option("--spool", metavar="DIRECTORY", help="the agent's, on the node's own disk")
    option("--submit-host", action="store_true", help="users may run qsub and the rest on it")
    option("--login-host", action="store_true", help="a submit host that takes no jobs")
    command("list", "node.show", "Show the nodes and their states.")
    drain = command("drain", "node.drain", "Let running jobs finish, and start no more.")
    drain.add_argument("--reason", metavar="TEXT", help="shown to users")
    drain.add_argument("--migrate", action="store_true", help="move its rerunnable jobs elsewhere")
    resume = command("resume", "node.resume", "Start jobs again.")
    remove = command("remove", "node.remove", "Remove idle nodes. Their jobs' history stays.")
    reboot = command("reboot", "node.reboot", "Have nodes reboot once they are idle.")
    option = reboot.add_argument
    option("--asap", action="store_true", help="start no jobs on them meanwhile")
    option("--then", choices=("resume", "drain"), default="", help="as they were, if unsaid")
    option("--reason", metavar="TEXT", default="", help="shown to users")
    option("--cancel", action="store_true", help="withdraw the request")
    for parser in (drain, resume, reboot, remove):
        parser.add_argument("nodes", nargs="+", metavar="NODES", help="such as n01,n[05-08]")


def _add_job_commands(job: argparse.ArgumentParser) -> None:
    commands = job.add_subparsers(required=True, metavar="COMMAND")
    for name, text in (
        ("checkpoint", "Have running jobs save their state."),
        ("migrate", "Checkpoint running jobs if possible, and continue them elsewhere."),
    ):
        parser = commands.add_parser(name, help=text, description=text)
        parser.set_defaults(handler=f"job.{name}")
        parser.add_argument("jobs", nargs="+", metavar="JOB", help="such as 12 or 12_3")
    # These two belong to `migrate`, the last parser made above.
    parser.add_argument("--to", metavar="NODES", help="any other node if unsaid")
    parser.add_argument("--force", action="store_true", help="even a job that is not rerunnable")


def _add_import_options(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    kinds = ("users", "projects", "sacct", "pbs", "sge", "slurm-conf", "sacctmgr")
    option("kind", type=str.lower, choices=kinds, metavar="KIND", help=", ".join(kinds))
    option("files", nargs="+", type=Path, metavar="FILE", help="plain, or .gz")
    option("--apply", action="store_true", help="do it; otherwise it is only a preview")
    option(
        "--bind", action="store_true", help="give unbound users the Unix accounts of their names"
    )
    option("--time-zone", default="", metavar="ZONE", help="of sacct's times; the site's if unsaid")
    option("--project", default="", metavar="NAME", help="for past jobs that name none")


def _add_deploy_commands(deploy: argparse.ArgumentParser) -> None:
    commands = deploy.add_subparsers(required=True, metavar="HOST")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=text, description=text)
        parser.set_defaults(handler=f"deploy.{name.replace('-', '_')}")
        return parser

    option = command("controller", "Write the settings, units and nginx's file.").add_argument
    option("--url", required=True, help="the portal's, such as https://cluster.example.org")
    option("--database", default="postgresql:///fairway", metavar="URL", help="PostgreSQL's")
    option("--email", default="smtp://localhost:25", metavar="URL", help="the mail server's")
    option("--account", default="fairway", metavar="NAME", help="the service account")
    option("--home", default="/var/lib/fairway", metavar="DIRECTORY", help="for the site's state")
    option("--into", type=Path, metavar="DIRECTORY", help="write beneath this, and not beneath /")
    option("--replace", action="store_true", help="overwrite the files that differ")
    for name in ("node", "login-host"):
        option = command(name, f"Print the script that prepares a {name}.").add_argument
        option("--account", default="fairway", metavar="NAME", help="for Fairway to log in as")
    command("second-controller", "Print the script, with the site's secrets, that prepares one.")


def build() -> tuple[argparse.ArgumentParser, list[str]]:
    """Return the parser, and the names of its subcommands."""
    parser = argparse.ArgumentParser(
        prog="fairway", epilog="Any other command is Django's: `fairway help` lists them."
    )
    parser.add_argument("--version", action="version", version=f"Fairway {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, handler: str, text: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text)
        command.set_defaults(handler=handler)
        return command

    up = add("up", "up.run", "Run the site in the foreground.")
    up.add_argument("--site", type=Path, metavar="FILE", help="a site file to apply first")
    up.add_argument("--port", type=_port, metavar="N", help="8000 by default; 0 for any")
    up.add_argument("--host", default="127.0.0.1", help="the address to listen on")
    serve = add("serve", "serve.run", "Run one service of a production site, as systemd does.")
    serve.add_argument("service", type=str.lower, choices=("web", "scheduler"))
    serve.add_argument("--port", type=_port, metavar="N", help="besides the socket for nginx")
    serve.add_argument("--host", default="127.0.0.1", help="the address of that port")
    _add_deploy_commands(add("deploy", "", "Write the files of a production site."))
    add("env", "launchers.print_exports", "Print the lines that put qsub and sbatch on PATH.")
    completion = add("completion", "completion.run", "Print a shell's completion for fairway.")
    completion.add_argument("shell", type=str.lower, choices=SHELLS)
    add("ssh-key", "admin.print_ssh_key", "Print the public key that nodes must authorise.")
    add("token", "admin.print_token", "Print a new API token.").add_argument("user")
    add("login-link", "admin.print_link", "Print a one-time sign-in URL.").add_argument("user")
    unlock = add("unlock", "people.unlock", "Lift a lock-out after failed sign-ins.")
    unlock.add_argument("who", metavar="NAME_OR_ADDRESS")
    sync = add("sync-directory", "people.sync_directory", "Compare users with the LDAP directory.")
    sync.add_argument("--force", action="store_true", help="even if most of them have left it")
    site = add("site", "", "Apply or export a site file.").add_subparsers(required=True)
    apply = site.add_parser("apply", help="Add and change what the file lists.")
    apply.add_argument("file", type=Path)
    apply.add_argument(
        "-n", "--dry-run", "--preview", action="store_true", help="only list what would change"
    )
    apply.add_argument("--prune", action="store_true", help="also remove what the file lacks")
    apply.set_defaults(handler="admin.apply_site")
    site.add_parser("export", help="Print the site.").set_defaults(handler="admin.export_site")
    _add_node_commands(add("node", "", "Add, list, drain, resume, reboot or remove nodes."))
    _add_job_commands(add("job", "", "Checkpoint or migrate running jobs."))
    _add_import_options(
        add("import", "importing.run", "Bring in users, projects, past jobs or settings.")
    )
    add("doctor", "doctor.run", "Check the set-up, and compare the database with the nodes.")
    backup = add("backup", "backup.save", "Save the whole site in one file, while it runs.")
    backup.add_argument(
        "path", metavar="PATH", help="a file, a directory, or - for standard output"
    )
    restore = add("restore", "backup.restore", "Bring a saved site back into an empty home.")
    restore.add_argument("path", metavar="PATH", help="a file, or - for standard input")
    option = restore.add_mutually_exclusive_group().add_argument
    option("--check", action="store_true", help="only see whether the file is whole")
    option("--rehearsal", action="store_true", help="make a copy that cannot reach the nodes")
    check = add("check", "check.run", "Read a job script, with no server.")
    check.add_argument("--dialect", type=str.lower, choices=("pbs", "sge", "slurm"))
    check.add_argument("--json", action="store_true", help="print what it asks for as JSON")
    check.add_argument("script", metavar="SCRIPT", help="a file, or - for standard input")
    simulate = add("simulate", "simulate.run", "Replay jobs through the planner, with no server.")
    simulate.add_argument(
        "trace", nargs="?", type=Path, metavar="TRACE", help="an SWF file, or .gz"
    )
    simulate.add_argument("--cpus", type=_count, metavar="N", help="the trace's processors")
    simulate.add_argument(
        "--policy", type=str.lower, choices=("easy", "site"), help="site by default"
    )
    simulate.add_argument(
        "--history", type=_days, metavar="DAYS", help="the site's own recent jobs"
    )
    simulate.add_argument("--site", type=Path, metavar="FILE", help="changes to compare with")
    simulate.add_argument("--json", action="store_true", help="print the figures as JSON")
    return parser, list(commands.choices)
