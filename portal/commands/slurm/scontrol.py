"""scontrol, which passes each of its subcommands on.

`show` is in scontrol_show.py, `update` in scontrol_update.py, and reservations in reservations.py.
"""

from collections.abc import Callable
from functools import partial

from portal.commands.common import reservation_commands
from portal.commands.common.call import Call
from portal.commands.slurm import (
    reservations,
    scontrol_reboot,
    scontrol_show,
    scontrol_update,
    step_ids,
)
from portal.commands.slurm.scontrol_arguments import (
    find_targets,
    parse_hosts,
    parse_pairs,
    set_priority,
)
from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.dialects import values
from scheduling.dialects.options import Option, OptionTable
from scheduling.lifecycle import action_runner, lookup, migration
from scheduling.lifecycle.job_actions import BY_VERB
from scheduling.models import Job

OPTIONS = OptionTable(
    "scontrol [options] show job|step|partition|node|reservation|config|hostnames|hostlist [NAME]\n"
    "       scontrol hold|uhold|release|requeue|requeuehold|suspend|resume|top JOB,...\n"
    "       scontrol checkpoint create JOB,...\n"
    "       scontrol migrate JOB,... [NodeList=NODES]\n"
    "       scontrol update JobId=JOB KEY=VALUE ...\n"
    "       scontrol update NodeName=NODES State=DRAIN|RESUME [Reason=TEXT]\n"
    "       scontrol reboot [ASAP] [NextState=RESUME|DOWN] [Reason=TEXT] NODES|ALL\n"
    "       scontrol cancel_reboot NODES|ALL\n"
    "       scontrol create reservation StartTime=TIME Duration=TIME Nodes=NODES|CoreCnt=N ...\n"
    "       scontrol update ReservationName=NAME KEY=VALUE ...\n"
    "       scontrol delete ReservationName=NAME\n"
    "       scontrol write batch_script JOB -\n"
    "       scontrol listpids [JOB[.STEP]]\n"
    "       scontrol ping",
    Option("-o --oneliner", help="A line for each record."),
    Option("-a --all -d --details -Q --quiet -v --verbose", help="Accepted."),
    Option("-M --cluster --clusters", "NAME", "Accepted; there is one cluster."),
    Option("-V --version", help="Print the version."),
    Option("-h --usage --help", help="Print this text."),
)
# The subcommands that act on jobs and take no options. Only those that Slurm has are offered.
_ACTIONS: dict[str, Callable[[], action_runner.Action]] = {
    **{verb: BY_VERB[verb].build for verb in ("hold", "release", "requeue", "suspend", "resume")},
    "uhold": BY_VERB["hold"].build,
    "requeuehold": partial(BY_VERB["requeue"].build, held=True),
}


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    verb, *words = options.operands or [""]
    verb = verb.lower()
    noun = words[0].lower() if words else ""
    if verb in _ACTIONS:
        return _perform(call, words, _ACTIONS[verb]())
    if verb == "checkpoint":
        jobs = words[1:] if noun == "create" else words
        _require_jobs(jobs, "checkpoint create JOB,...")
        return _perform(call, jobs, migration.checkpoint())
    if verb == "migrate":
        has_nodes = len(words) > 1 and words[-1].lower().startswith("nodelist=")
        nodes = parse_hosts(words.pop().partition("=")[2]) if has_nodes else []
        _require_jobs(words, "migrate JOB,... [NodeList=NODES]")
        return _perform(call, words, migration.migrate(nodes))
    if verb in ("show", "sho", "sh") and words:
        return scontrol_show.run(call, words, one_line="oneliner" in options)
    if verb == "update":
        if noun in ("reservation", "res"):  # Its name may follow as a word of its own.
            has_name = len(words) > 1 and "=" not in words[1]
            words = [f"reservation={words[1]}", *words[2:]] if has_name else words[1:]
        keys = {word.partition("=")[0].lower() for word in words}
        if keys & {"reservationname", "reservation", "res"} and not keys & {"job", "jobid"}:
            return reservations.update(call, parse_pairs(words))
        return scontrol_update.run(call, words)
    if verb == "create" and noun.startswith("res"):
        return reservations.create(call, parse_pairs(words if "=" in noun else words[1:]))
    if verb == "delete" and noun.startswith("res"):
        reservation_commands.delete(call, words[-1].rpartition("=")[2])
        return 0
    if verb == "write" and words[:1] == ["batch_script"]:
        return _write_script(call, words[1:])
    if verb == "listpids":
        job, step = step_ids.split("".join(words[:1]).removesuffix(".*").replace("*", ""))
        call.run_in_job(pids_of=[job, step])
        call.exit(None)
    if verb == "cancel_reboot":
        return scontrol_reboot.cancel(call, words)
    if verb in ("reboot", "reboot_nodes"):
        return scontrol_reboot.reboot(call, words)
    if verb == "cancel_reboot":
        return scontrol_reboot.cancel(call, words)
    if verb == "top":
        return set_priority(find_targets(call, ",".join(words)), BY_VERB["top"].build())
    if verb == "ping":
        call.print(f"Slurmctld(primary) at {call.config.site.name} is UP")
        return 0
    raise RequestError(
        ErrorCode.OPTION, f"invalid keyword: {' '.join(options.operands) or '(none)'}"
    )


def _perform(call: Call, jobs: list[str], action: action_runner.Action) -> int:
    return find_targets(call, ",".join(jobs)).perform_quietly(action)


def _write_script(call: Call, words: list[str]) -> int:
    if words[1:] != ["-"]:
        raise RequestError(ErrorCode.UNSUPPORTED, "use `scontrol write batch_script JOB - > FILE`")
    job = Job.objects.get(id=lookup.find(values.job_ref(words[0])).job_id)
    if not job.is_open_to(call.user):
        raise RequestError(ErrorCode.PERMISSION, "Access/permission denied")
    call.send("stdout", job.payload.script)
    return 0


def _require_jobs(words: list[str], usage: str) -> None:
    """Raise unless every word names a job.

    To skip a word such as `disable`, or a node's name, would do something that was not meant.
    """
    for word in words:
        if not (word[:1].isdigit() or word.lower().startswith(("job", "name="))):
            raise RequestError(
                ErrorCode.OPTION, f"{excerpt(word)} is not a job; use `scontrol {usage}`"
            )
