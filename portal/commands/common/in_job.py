"""Commands that are run inside a job, to reach its other nodes."""

import json

from django.db.models import Q

from portal.commands.common.call import Call
from portal.commands.common.inherited_limits import from_caller
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, excerpt, printable
from scheduling.dialects import mpi
from scheduling.dialects.options import Option, Table
from scheduling.execution import file_staging
from scheduling.execution.launch_requests import run_context
from scheduling.models import Attempt

PBSDSH = Table(
    "pbsdsh [options] [--] program [arguments]",
    Option("-c", "COPIES", "So many, not one for each line of $PBS_NODEFILE.", units.parse_count),
    Option("-n", "INDEX", "Only for that line, from 0.", lambda text: units.parse_count(text, 0)),
    Option("-u", help="Torque's: once on each node."),
    Option("-h", "NODE", "Torque's: only on that node."),
    Option("-s", help="One after another."),
    Option("-o -v", help="Accepted; output always comes back to pbsdsh."),
    Option("--version", help="Print the version."),
    Option("--help", help="Print this text."),
)  # fmt: skip
MAX_COPIES = 10_000


def _parse_id(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 19 else 0


def own_attempt(call: Call, number: str = "") -> Attempt | None:
    """The open attempt of the caller's job of that number; by default, of the job that it is in."""
    own = Attempt.objects.filter(ended_at=None, job__owner=call.user).select_related("job", "task")
    if number:
        named = own.filter(Q(task__number=_parse_id(number)) | Q(job=_parse_id(number)))
        found = min(named, key=lambda a: a.task.number != _parse_id(number), default=None)
    else:
        found = own.filter(pk=_parse_id(call.environment.get("FAIRWAY_JOB_ATTEMPT", ""))).first()
    if found:
        found.task.job, found.task.attempt = found.job, found
    return found


def _enclosing_attempt(call: Call) -> Attempt:
    """The job that the caller is in, or whose salloc it runs under."""
    is_inside = "FAIRWAY_JOB_ATTEMPT" in call.environment
    if attempt := own_attempt(call, "" if is_inside else call.environment.get("SLURM_JOB_ID", "")):
        return attempt
    raise RequestError(ErrorCode.UNSUPPORTED, f"{call.name} works only inside a running job")


def _node_name(call: Call, attempt: Attempt, host: str) -> str:
    """MPI may give a node's name, or the one that the node has for itself."""
    names = {part["node"]: str(part["name"]) for part in attempt.placement}
    for name in (host, host.removeprefix(mpi.ALIAS_PREFIX)):
        if name in names.values():
            return name
    for known in call.config.cluster.hosts:
        if known.id in names and known.is_called(host):
            return names[known.id]
    message = f"{excerpt(host)} is not one of the nodes of job {attempt.job_id}"
    raise RequestError(ErrorCode.UNSUPPORTED, message)


def remote_shell(call: Call, host: str, words: list[str], *, stdin: bool) -> int:
    """As rsh does, hand the words to a shell on that node."""
    attempt = _enclosing_attempt(call)
    command = ["/bin/sh", "-c", " ".join(words)]
    how = {"stdin": stdin, "caller": from_caller(call, attempt)}
    call.run_in_job(
        attempt=attempt.pk, nodes=[(_node_name(call, attempt, host), {})], command=command, **how
    )
    call.exit(None)


def is_attempt_open(attempt: str) -> bool:
    return Attempt.objects.filter(pk=_parse_id(attempt), ended_at=None).exists()


def pbsdsh(call: Call) -> int:
    options, attempt = call.parse_options(PBSDSH, anywhere=False), _enclosing_attempt(call)
    if not options.operands:
        raise RequestError(ErrorCode.OPTION, "give a program to run")
    ranks = mpi.ranks_by_node(attempt.job.spec, run_context(attempt.task, call.config.site))
    lines = [node for node, count in ranks.items() for _ in range(count)] or list(ranks)
    if "h" in options or "u" in options:
        lines = [_node_name(call, attempt, options["h"])] if "h" in options else list(ranks)
    if (copies := options.get("c", len(lines))) > max(MAX_COPIES, len(lines)):
        raise RequestError(ErrorCode.TOO_BIG, f"it starts {MAX_COPIES:,} copies at most")
    numbers, nodes = {node: str(n) for n, node in enumerate(ranks)}, []
    for index in [options["n"]] if "n" in options else range(copies):
        node = lines[index % len(lines)]
        own = {"PBS_VNODENUM": str(index), "PBS_TASKNUM": str(index + 2)}
        nodes.append((node, {**own, "PBS_NODENUM": numbers[node]}))
    how = {"stdin": False, "in_turn": "s" in options, "caller": from_caller(call, attempt)}
    call.run_in_job(attempt=attempt.pk, nodes=nodes, command=options.operands, **how)
    call.exit(None)


def stage(call: Call) -> int:
    """A shepherd calls it, with the direction, the job's directory, and any that has its output."""
    direction, workdir, jobdir = [*call.arguments, "", "", ""][:3]
    problems, output = file_staging.stage(
        _enclosing_attempt(call), call.config, direction, workdir, jobdir
    )
    call.print(json.dumps(output))
    more = f"; and {len(problems) - 3} more" * (len(problems) > 3)
    call.print_error(*[printable("; ".join(problems[:3]) + more)] * bool(problems))
    return int(bool(problems))
