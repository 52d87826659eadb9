"""Parses the arguments that scontrol's subcommands share: jobs, host lists and KEY=VALUE pairs."""

from portal.commands.common.call import Call
from portal.commands.common.job_control import Targets
from portal.commands.slurm import records
from scheduling.core.errors import ErrorCode, RequestError, printable
from scheduling.dialects import hostlist
from scheduling.lifecycle import lookup, overrides
from scheduling.lifecycle.action_runner import Action
from scheduling.lifecycle.lookup import Selection


def _report(call: Call, error: RequestError) -> int:
    headline = {
        ErrorCode.UNKNOWN_JOB: "Invalid job id specified",
        ErrorCode.BAD_ID: "Invalid job id specified",
        ErrorCode.FINISHED: "Job has already finished",
        ErrorCode.PERMISSION: "Access/permission denied",
    }.get(error.error_code)
    if headline:
        call.print_error(f"{headline} for job {error.subject}")
    if error.error_code not in (ErrorCode.UNKNOWN_JOB, ErrorCode.BAD_ID, ErrorCode.FINISHED):
        call.print_error(f"scontrol: error: {error}")
    return 1


def find_targets(call: Call, text: str) -> Targets:
    """Return the jobs of a comma-separated list. `Name=NAME` is the caller's jobs of that name."""
    if not text.strip(","):
        raise RequestError(ErrorCode.OPTION, "name a job")
    targets = Targets(call, _report)
    ids = []
    names = set()
    for key, _, value in (word.rpartition("=") for word in records.split_ids(text)):
        if key.lower() in ("name", "jobname"):
            names.add(printable(value))
        else:
            ids.append(value)
    targets.add_ids(ids)
    named = lookup.unfinished_jobs().filter(owner=call.user, name__in=names).order_by("id")
    targets.selections += map(Selection, named.values_list("id", flat=True))
    return targets


def set_priority(targets: Targets, action: Action) -> int:
    """Do an action of lifecycle/overrides.py, which is for whole jobs."""
    for job_id, indices in targets.selections:
        overrides.refuse_tasks(job_id, indices)
    return targets.perform_quietly(action)


def parse_hosts(text: str) -> list[str]:
    try:
        return hostlist.expand(text)
    except ValueError as error:
        raise RequestError(ErrorCode.VALUE, f"Invalid hostlist {text}: {error}") from None


def parse_pairs(words: list[str]) -> dict[str, str]:
    """Parse KEY=VALUE words into a dict whose keys are in lower case."""
    pairs = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            raise RequestError(ErrorCode.VALUE, f"Invalid input: {word}; write KEY=VALUE")
        if key.endswith(("+", "-")):  # TimeLimit+=30 is another spelling of TimeLimit=+30.
            value = key[-1] + value
        pairs[key.lower().rstrip("+-")] = value
    return pairs
