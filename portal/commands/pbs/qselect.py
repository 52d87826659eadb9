"""qselect prints the ids of the jobs that match all of its options."""

import operator
import re
from collections.abc import Callable
from typing import Any

from portal.commands.common import listing
from portal.commands.common.call import Call
from portal.commands.common.pending_rows import ListedJob
from portal.commands.pbs import qstat
from portal.commands.pbs.attributes import Entry
from scheduling.core import units
from scheduling.dialects.options import Option, OptionTable, ParsedOptions, yes_or_no

Test = Callable[[ListedJob], bool]
# For each resource that can be compared: the parser of the bound, and the job's own value. The
# empty name is the priority, for -p.
_RESOURCES: dict[str, tuple[Callable[[str], int], Callable[[ListedJob], int]]] = {
    "ncpus": (units.parse_count, lambda job: job.ncpus),
    "ngpus": (lambda text: units.parse_count(text, 0), lambda job: job.ngpus),
    "nodect": (units.parse_count, lambda job: job.spec.chunk_count),
    "mem": (units.parse_size, lambda job: job.mem_bytes),
    "walltime": (units.parse_duration, lambda job: job.walltime_seconds or units.MAX_SECONDS),
    "": (lambda text: units.parse_count(text, -1024, 1023), lambda job: job.spec.priority),
}


def _comparison(text: str) -> Test:
    """Parse a comparison such as `ncpus.gt.4`."""
    match = re.fullmatch(r"(\w*)(?:\.(eq|ne|ge|gt|le|lt)\.|=)(.+)", text)
    if not match or match[1] not in _RESOURCES:
        raise ValueError("expected ncpus, ngpus, nodect, mem or walltime, as in ncpus.gt.4")
    parse, read = _RESOURCES[match[1]]
    compare = getattr(operator, match[2] or "eq")
    bound = parse(match[3])
    return lambda job: bool(compare(read(job), bound))


def _resource_tests(text: str) -> list[Test]:
    return [_comparison(part) for part in text.split(",")]


def _priority_tests(text: str) -> list[Test]:
    return [_comparison(text if text.startswith(".") else f"={text}")]


def _states(text: str) -> str:
    if not re.fullmatch(r"[BEFHMQRSTUWX]+", text.upper()):
        raise ValueError("expected letters from BEFHQRSWX")
    return text.upper()


OPTIONS = OptionTable(
    "qselect [options]",
    Option("-u", "USER,...", "Of these users."),
    Option("-s", "STATES", "In one of these states, such as QH.", _states),
    Option("-q", "QUEUE", "In this queue."),
    Option("-N", "NAME", "With this name."),
    Option("-P", "PROJECT", "Of this project."),
    Option("-A", "ACCOUNT", "With this account label."),
    Option("-h", "u|o|s|n", "With just these holds."),
    Option("-r", "y|n", "Rerunnable or not.", yes_or_no),
    Option("-l", "RESOURCE.OP.VALUE,...", "Such as ncpus.gt.4.", _resource_tests),
    Option("-p", ".OP.PRIORITY", "Such as .lt.0.", _priority_tests),
    Option("-x", help="Add the jobs that ended in the last 14 days."),
    Option("-H", help="Only those."),
    Option("-J", help="Only arrays."),
    Option("-T", help="Subjobs in place of their arrays."),
    Option("--version", help="Print the version."),
    Option("--help", help="Print this text."),
)


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    options.refuse_empty("u", "q", "N", "P", "A", "h")
    call.check_servers(options.get("q", "").partition("@")[2])
    history = options.has_any("x", "H")
    subjobs = "T" in options
    jobs = qstat.listed_jobs(call, history=history)
    listed = listing.by_job(jobs, finished_too=history, light=True)
    entries = (entry for rows in listed for entry in qstat.to_entries(rows, subjobs=subjobs))
    if subjobs:
        entries = (entry for entry in entries if entry.task)  # Leave out the arrays themselves.
    call.print_each(entry.id(call) for entry in entries if _matches(entry, options, call))
    return 0


def _matches(entry: Entry, options: ParsedOptions, call: Call) -> bool:
    job = entry.job
    holds = "".join(sorted({kind for task in entry.tasks for kind in task.holds})) or "n"
    tests: dict[str, Callable[[Any], object]] = {
        "u": lambda users: job.account in [user.partition("@")[0] for user in users.split(",")],
        "s": lambda letters: entry.letter in letters,
        "q": lambda queue: qstat.is_in_queue(entry, queue.partition("@")[0], call),
        "N": lambda name: job.name == name,
        "P": lambda project: job.spec.project == project,
        "A": lambda account: job.spec.labels.get("account") == account,
        "h": lambda kinds: holds == "".join(sorted(kinds)),
        "r": lambda rerunnable: job.spec.rerunnable == rerunnable,
        "H": lambda _: job.ended_at,
        "J": lambda _: job.array,
        "l": lambda comparisons: all(test(job) for test in comparisons),
        "p": lambda comparisons: all(test(job) for test in comparisons),
    }
    return all(tests[given.option.key](given.value) for given in options.occurrences(*tests))
