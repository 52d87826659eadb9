"""scontrol."""

from collections.abc import Callable, Iterable
from functools import partial

from portal.commands.common import reservation_commands
from portal.commands.common.call import Call
from portal.commands.common.job_control import Targets
from portal.commands.slurm import records, reservations, scontrol_show
from scheduling.cluster import draining
from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError, excerpt, printable, suggestion
from scheduling.core.jobspec import Submission
from scheduling.dialects import SLURM, hostlist, values
from scheduling.dialects.options import Option, ParsedOptions, Table, yes_or_no
from scheduling.dialects.slurm import forms
from scheduling.lifecycle import control, lookup, migration
from scheduling.lifecycle.job_actions import BY_VERB
from scheduling.lifecycle.lookup import Selection
from scheduling.models import Job

OPTIONS = Table(
    "scontrol [options] show job|partition|node|reservation|config|hostnames|hostlist [NAME]\n"
    "       scontrol hold|uhold|release|requeue|requeuehold|suspend|resume JOB,...\n"
    "       scontrol checkpoint create JOB,...\n"
    "       scontrol migrate JOB,... [NodeList=NODES]\n"
    "       scontrol update JobId=JOB KEY=VALUE ...\n"
    "       scontrol update NodeName=NODES State=DRAIN|RESUME [Reason=TEXT]\n"
    "       scontrol create reservation StartTime=TIME Duration=TIME Nodes=NODES|CoreCnt=N ...\n"
    "       scontrol delete ReservationName=NAME\n"
    "       scontrol write batch_script JOB -\n"
    "       scontrol ping",
    Option("-o --oneliner", help="A line for each record."),
    Option("-a --all -d --details -Q --quiet -v --verbose", help="Accepted."),
    Option("-M --cluster --clusters", "NAME", "Accepted; there is one cluster."),
    Option("-V --version", help="Print the version."),
    Option("-h --usage --help", help="Print this text."),
)
# What `update` takes, and the option of sbatch that each stands for.
JOB_KEYS = {
    "TimeLimit": "time", "JobName": "job-name", "Name": "job-name", "Partition": "partition",
    "Account": "account", "NumTasks": "ntasks", "NumNodes": "nodes", "NumCPUs": "",
    "CPUsPerTask": "cpus-per-task", "MinMemoryNode": "mem", "MinMemoryCPU": "mem-per-cpu",
    "Gres": "gres", "Features": "constraint", "ReqNodeList": "nodelist", "ExcNodeList": "exclude",
    "Dependency": "dependency", "StartTime": "begin", "EligibleTime": "begin", "Nice": "nice",
    "Comment": "comment", "WCKey": "wckey", "StdOut": "output", "StdErr": "error",
    "WorkDir": "chdir", "MailUser": "mail-user", "MailType": "mail-type", "QOS": "qos",
    "ReservationName": "reservation", "ArrayTaskThrottle": "", "Requeue": "",
}  # fmt: skip
# The subcommands that act on jobs and take no options. Only those that Slurm has are offered.
_ACTIONS: dict[str, Callable[[], control.Action]] = {
    **{verb: BY_VERB[verb].build for verb in ("hold", "release", "requeue", "suspend", "resume")},
    "uhold": BY_VERB["hold"].build,
    "requeuehold": partial(BY_VERB["requeue"].build, held=True),
}


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    verb, *words = options.operands or [""]
    verb = verb.lower()
    if verb in _ACTIONS:
        return _targets(call, ",".join(words)).perform_quietly(_ACTIONS[verb]())
    if verb == "checkpoint":
        words = words[1:] if words[:1] and words[0].lower() == "create" else words
        _only_jobs(words, "checkpoint create JOB,...")
        return _targets(call, ",".join(words)).perform_quietly(migration.checkpoint())
    if verb == "migrate":
        has_nodes = words[1:] and words[-1].lower().startswith("nodelist=")
        nodes = _hosts(words.pop().partition("=")[2]) if has_nodes else []
        _only_jobs(words, "migrate JOB,... [NodeList=NODES]")
        return _targets(call, ",".join(words)).perform_quietly(migration.migrate(nodes))
    if verb in ("show", "sho", "sh") and words:
        return _show(call, options, words)
    if verb == "update":
        return _update(call, words)
    if verb == "create" and words[:1] and words[0].lower().startswith("res"):
        return reservations.create(call, _pairs(words if "=" in words[0] else words[1:]))
    if verb == "delete" and words[:1] and words[0].lower().startswith("res"):
        reservation_commands.delete(call, words[-1].rpartition("=")[2])
        return 0
    if verb == "write" and words[:1] + words[2:] == ["batch_script", "-"]:
        job = Job.objects.get(id=lookup.find(values.job_ref(words[1])).job_id)
        if not job.is_open_to(call.user):
            raise RequestError(ErrorCode.PERMISSION, "Access/permission denied")
        call.send("stdout", job.payload.script)
    elif verb == "write" and words[:1] == ["batch_script"]:
        raise RequestError(ErrorCode.UNSUPPORTED, "use `scontrol write batch_script JOB - > FILE`")
    elif verb == "top":
        raise RequestError(
            ErrorCode.UNSUPPORTED, "there is no top; put your other jobs behind with Nice=N"
        )
    elif verb == "ping":
        call.print(f"Slurmctld(primary) at {call.config.site.name} is UP")
    else:
        raise RequestError(
            ErrorCode.OPTION, f"invalid keyword: {' '.join(options.operands) or '(none)'}"
        )
    return 0


def _report(call: Call, refusal: RequestError) -> int:
    headline = {
        ErrorCode.UNKNOWN_JOB: "Invalid job id specified",
        ErrorCode.BAD_ID: "Invalid job id specified",
        ErrorCode.FINISHED: "Job has already finished",
        ErrorCode.PERMISSION: "Access/permission denied",
    }.get(refusal.error_code)
    call.print_error(*[f"{headline} for job {refusal.subject}"] * bool(headline))
    if refusal.error_code not in (ErrorCode.UNKNOWN_JOB, ErrorCode.BAD_ID, ErrorCode.FINISHED):
        call.print_error(f"scontrol: error: {refusal}")
    return 1


def _only_jobs(words: list[str], usage: str) -> None:
    """To go on past a word such as `disable`, or a node's name, would do what was not meant."""
    for word in words:
        if not (word[:1].isdigit() or word.lower().startswith(("job", "name="))):
            raise RequestError(
                ErrorCode.OPTION, f"{excerpt(word)} is not a job; use `scontrol {usage}`"
            )


def _targets(call: Call, text: str) -> Targets:
    if not text.strip(","):
        raise RequestError(ErrorCode.OPTION, "name a job")
    targets = Targets(call, _report)
    for key, _, value in (word.rpartition("=") for word in records.split_ids(text)):
        if key.lower() in ("name", "jobname"):
            own = lookup.unfinished().filter(owner=call.user, name=printable(value))
            targets.selections += map(Selection, own.values_list("id", flat=True))
        else:
            targets.add_ids([value])
    return targets


def _hosts(text: str) -> list[str]:
    try:
        return hostlist.expand(text)
    except ValueError as error:
        raise RequestError(ErrorCode.VALUE, f"Invalid hostlist {text}: {error}") from None


def _show(call: Call, options: ParsedOptions, words: list[str]) -> int:
    entity, _, name = words[0].partition("=")
    entity, name = entity.lower(), name or "".join(words[1:2])
    blocks: Iterable[scontrol_show.Block] = ()
    try:
        if entity in ("job", "jobs", "jobid"):
            if not (blocks := list(scontrol_show.jobs(call, name))):
                call.print("No jobs in the system")
        elif entity.startswith("part"):
            blocks = list(scontrol_show.partitions(call, name))
        elif entity.startswith("node"):
            blocks = list(scontrol_show.nodes(call, _hosts(name) if name else []))
        elif entity.startswith("conf"):
            call.print(*scontrol_show.config(call))
        elif entity.startswith("hostname"):
            call.print(*_hosts(name or call.environment.get("SLURM_JOB_NODELIST", "")))
        elif entity.startswith("hostlist"):
            call.print(hostlist.fold((sorted if "sorted" in entity else list)(_hosts(name))))
        elif entity.startswith("step"):
            raise RequestError(
                ErrorCode.UNSUPPORTED, "steps are not recorded; use `scontrol show job`"
            )
        elif entity.startswith("res"):
            if not (blocks := list(reservations.show(call, name))):
                call.print("No reservations in the system")
        else:
            raise RequestError(ErrorCode.OPTION, f"invalid entity: {entity} for keyword: show")
    except RequestError as refusal:
        if refusal.error_code in (ErrorCode.UNKNOWN_JOB, ErrorCode.BAD_ID):
            call.print_error("slurm_load_jobs error: Invalid job id specified")
        elif refusal.error_code in (ErrorCode.QUEUE, ErrorCode.HOST):
            call.print(str(refusal))
        else:
            raise
        return 1
    for block in blocks:
        lines = [*map(printable, block)]
        call.print(" ".join(lines) if "oneliner" in options else "\n   ".join(lines) + "\n")
    return 0


def _pairs(words: list[str]) -> dict[str, str]:
    pairs = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            raise RequestError(ErrorCode.VALUE, f"Invalid input: {word}; write KEY=VALUE")
        # TimeLimit+=30 is another spelling of TimeLimit=+30.
        pairs[key.lower().rstrip("+-")] = key[-1:] * key.endswith(("+", "-")) + value
    return pairs


def _update(call: Call, words: list[str]) -> int:
    if words and words[0].lower() in ("job", "jobid", "node", "nodename") and words[1:]:
        words = [f"{words[0]}={words[1]}", *words[2:]]
    pairs = _pairs(words)
    if names := pairs.pop("nodename", None) or pairs.pop("node", None):
        return _update_nodes(call, _hosts(names), pairs)
    targets = _targets(call, pairs.pop("jobid", "") or pairs.pop("job", ""))
    list(targets.alter(lambda change: _edit(change, pairs, call)))
    return targets.status


def _edit(change: Submission, pairs: dict[str, str], call: Call) -> None:
    spec, options = change.spec, []
    known = {key.lower(): option for key, option in JOB_KEYS.items()}
    for key, value in pairs.items():
        try:
            if key not in known:
                raise ValueError(f"it cannot be changed{suggestion(key, JOB_KEYS)}")
            if key == "timelimit" and value[:1] in ("+", "-") and value != "-1":
                step = forms.time_limit(value[1:]) * (1 if value[0] == "+" else -1)
                if not spec.walltime_seconds or spec.walltime_seconds + step <= 0:
                    raise ValueError("the job has no limit, or would have no time left")
                spec.walltime_seconds += step
            elif key == "arraytaskthrottle":
                spec.array_limit = units.parse_count(value, 0) or None
            elif key == "requeue":
                spec.rerunnable = yes_or_no(value)
            elif key == "numcpus":
                each, rest = divmod(units.parse_count(value), spec.chunk_count)
                options.append(f"--cpus-per-task={each + bool(rest)}")
            else:
                options.append(f"--{known[key]}={value}")
        except ValueError as error:
            raise RequestError(ErrorCode.VALUE, f"{key}={value}: {error}") from None
    SLURM.apply(SLURM.options.scan(options), change, call.config.aliases)


def _update_nodes(call: Call, names: list[str], pairs: dict[str, str]) -> int:
    states = {"drain": True, "down": True, "resume": False, "undrain": False, "idle": False}
    state = pairs.get("state", "").lower()
    if pairs.keys() - {"state", "reason"} or state not in states:
        raise RequestError(
            ErrorCode.VALUE, "a node takes State=DRAIN or State=RESUME, and Reason=TEXT"
        )
    by_name = {node.name: pk for pk, node in call.config.nodes.items()}
    if unknown := [name for name in names if name not in by_name]:
        raise RequestError(ErrorCode.HOST, f"Invalid node name specified: {unknown[0]}")
    draining.set_state(
        [by_name[name] for name in names], call.user, states[state], pairs.get("reason")
    )
    return 0
