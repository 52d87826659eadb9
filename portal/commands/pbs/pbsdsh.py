"""pbsdsh runs copies of a program on the nodes of the job that it is called in."""

from portal.commands.common import in_job, inherited_limits
from portal.commands.common.call import Call
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import mpi
from scheduling.dialects.options import Option, OptionTable
from scheduling.execution.launch_requests import run_context

OPTIONS = OptionTable(
    "pbsdsh [options] [--] program [arguments]",
    Option("-c", "COPIES", "So many, not one for each line of $PBS_NODEFILE.", units.parse_count),
    Option("-n", "INDEX", "Only for that line, from 0.", lambda text: units.parse_count(text, 0)),
    Option("-u", help="Torque's: once on each node."),
    Option("-h", "NODE", "Torque's: only on that node."),
    Option("-s", help="One after another."),
    Option("-o -v", help="Accepted; output always comes back to pbsdsh."),
    Option("--version", help="Print the version."),
    Option("--help", help="Print this text."),
)
MAX_COPIES = 10_000


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS, anywhere=False)
    attempt = in_job.enclosing_attempt(call)
    if not options.operands:
        raise RequestError(ErrorCode.OPTION, "give a program to run")

    ranks = mpi.ranks_by_node(attempt.job.spec, run_context(attempt.task, call.config.site))
    if "h" in options:
        hosts = [in_job.node_name(call, attempt, options["h"])]
    elif "u" in options:
        hosts = list(ranks)
    else:  # The lines of $PBS_NODEFILE.
        hosts = [node for node, count in ranks.items() for _ in range(count)] or list(ranks)
    copies = options.get("c", len(hosts))
    if copies > max(MAX_COPIES, len(hosts)):
        raise RequestError(ErrorCode.TOO_BIG, f"it starts {MAX_COPIES:,} copies at most")

    node_numbers = {node: number for number, node in enumerate(ranks)}
    indices = [options["n"]] if "n" in options else range(copies)
    nodes = []
    for index in indices:
        node = hosts[index % len(hosts)]
        variables = {
            "PBS_VNODENUM": str(index),
            "PBS_TASKNUM": str(index + 2),  # The job's script is task 1.
            "PBS_NODENUM": str(node_numbers[node]),
        }
        nodes.append((node, variables))
    call.run_in_job(
        attempt=attempt.pk,
        nodes=nodes,
        command=options.operands,
        stdin=False,
        in_turn="s" in options,
        caller=inherited_limits.from_caller(call, attempt),
    )
    call.exit(None)
