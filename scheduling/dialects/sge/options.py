"""The options of Grid Engine's qsub and qalter.

An option with `sets=` needs no other code in the dialect. Others are applied in __init__.py, or in
resources.py (`-l`).
"""

import re

from scheduling.core import units
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import checkpointing, containers, values, variables
from scheduling.dialects.options import (
    PLAIN_DASHES,
    REQUIREMENTS,
    Option,
    OptionTable,
    one_of,
    yes_or_no,
)
from scheduling.indices import IndexSet


def _name(text: str) -> str:
    if text[:1].isdigit():
        raise ValueError("a name cannot start with a digit, since it could be taken for an id")
    return values.file_safe_name(text)


def _mail(text: str) -> str:
    if not re.fullmatch(r"[abesn,]+", text, re.I | re.A):
        raise ValueError("expected n, or letters from abes")
    return text.lower().replace(",", "")


def _parallel_environment(text: str) -> tuple[str, list[tuple[int, int]]]:
    """Parse `-pe NAME SLOTS` into the name and the acceptable ranges of slots."""
    name, _, slots = text.rpartition(" ")
    ranges = []
    for part in slots.translate(PLAIN_DASHES).split(",", 100):
        low, dash, high = part.partition("-")
        try:
            min_slots = units.parse_count(low or ("1" if high else ""))
            max_slots = (
                units.parse_count(high or str(units.MAX_COUNT), min_slots) if dash else min_slots
            )
        except ValueError:
            raise ValueError("expected a number of slots such as 8, 2-4 or 1,2-4") from None
        ranges.append((min_slots, max_slots))
    return values.word(name), sorted(ranges)


def task_range(text: str) -> IndexSet:
    """Parse the value of `-t`, such as `1-9:2`."""
    indices, limit = values.array(re.sub(r"\A(\d+):(?=\d)", r"\1-", text))
    if limit or indices.first == 0:
        problem = "limit the running tasks with -tc" if limit else "tasks are numbered from 1"
        raise RequestError(ErrorCode.ARRAY, problem)
    return indices


def _priority(text: str) -> int:
    return units.parse_count(text, -1023, 1024)


def _running_limit(text: str) -> int | None:
    return units.parse_count(text, 0) or None


def _checkpoint_occasions(text: str) -> str | int:
    if re.fullmatch(r"n|[smxr]+", text, re.I | re.A):
        return text.lower()
    if not text[:1].isdigit():
        raise ValueError("expected n, letters from smxr, or an interval such as 1:00:00")
    return units.parse_duration(text)


def _join(text: str) -> str:
    return "out" if yes_or_no(text) else ""


# The options that qalter accepts as well as qsub.
ALTERABLE = (
    Option("-N", "NAME", "The job's name; by default the script's.", _name, sets="name"),
    Option("-q", "QUEUE[@NODE],...", "Queues, of which any will do.", values.words),
    Option("-l", "RESOURCE=VALUE,...", "Resources, such as h_rt and h_vmem."),
    Option(
        "-pe", "NAME SLOTS", "A parallel environment, and slots: 8, 2-4.", _parallel_environment
    ),
    Option("-P", "PROJECT", "The project to charge.", values.word, sets="project"),
    Option("-A", "ACCOUNT", "A label; also the project, if one has that name.", values.word),
    Option("-cwd", help="Start in this directory, not in the home directory."),
    Option("-wd", "DIRECTORY", "Start in that directory.", values.path),
    Option("-o", "PATH", "The file or directory for standard output.", values.path),
    Option("-e", "PATH", "The file or directory for standard error.", values.path),
    Option("-i", "PATH", "The file for standard input.", values.path),
    Option("-j", "y|n", "Send standard error to the output file.", _join, sets="join"),
    Option("-m", "abes|n", "Mail at abort, begin, end, suspension.", _mail),
    Option("-M", "ADDRESS,...", "Who gets the mail.", values.addresses, sets="mail_to"),
    Option("-a", "TIME", "The earliest start: [[CC]YY]MMDDhhmm[.SS].", values.touch_time),
    Option("-hold_jid", "JOB,...", "Wait until these jobs (ids or names) end.", values.words),
    Option("-hold_jid_ad", "JOB,...", "Each task waits for the same task of these.", values.words),
    Option("-tc", "MAX", "The most tasks that run at once.", _running_limit, sets="array_limit"),
    Option("-p", "PRIORITY", "From -1023 to 1024, among your jobs.", _priority, sets="priority"),
    Option("-r", "y|n", "Whether the job may be run again (n).", yes_or_no, sets="rerunnable"),
    Option("-S", "SHELL", "The program that runs the script.", values.path),
    Option("-notify", help="Send USR2 some seconds before the job is killed."),
    Option("-hard", help="The -l and -q that follow must be met (the default)."),
    Option("-soft", help="The -l and -q that follow are wishes; they are dropped with a warning."),
    Option("-ar", "ID", "The reservation to run in.", values.word, sets="reservation"),
    REQUIREMENTS,
    *checkpointing.OPTIONS,
    containers.OPTION,
    Option(
        "-ckpt",
        "NAME",
        "Take checkpoints; by CRIU if the name is criu.",
        values.word,
        sets="checkpoint",
    ),
    Option(
        "-c", "WHEN", "Checkpoints: n, letters from smxr, or an interval.", _checkpoint_occasions
    ),
    Option("-ac", "NAME=VALUE,...", "A label for the job.", values.word),
    Option("-sc", "NAME=VALUE,...", "The same as -ac.", values.word),
    Option("-w", "e|w|n|p|v", "With p or v, only check the job.", one_of(*"ewnpv")),
    Option(
        "-R", "y|n", parse=yes_or_no, ignored="the first blocked jobs always get a protected start"
    ),
    Option("-dc", "NAME,...", ignored="labels cannot be removed"),
    Option("-js", "SHARE", ignored="shares belong to projects and their members"),
    Option("-dl", "TIME", ignored="there are no deadlines"),
    Option("-binding", "STRATEGY", ignored="every job is bound to its cores"),
    Option("-masterq", "QUEUE,...", ignored="a job's first node is chosen as the others are"),
)

QSUB = OptionTable(
    "qsub [options] [script [arguments] | -]",
    *ALTERABLE,
    Option("-t", "FIRST[-LAST[:STEP]]", "Run an array.", task_range),
    Option("-v", "NAME[=VALUE],...", "Pass these variables to the job.", variables.parse_list),
    Option("-V", help="Pass all variables to the job."),
    Option("-h", help="Submit the job held."),
    Option("-b", "y|n", "Run a command, not a script.", yes_or_no),
    Option("-shell", "y|n", "With -b y: whether a shell reads the command (y).", yes_or_no),
    Option("-sync", "y|n", "Wait for the job, and exit with its status.", yes_or_no),
    Option("-now", "y|n", "Start at once or not at all.", yes_or_no, sets="immediate"),
    Option("-terse", help="Print only the job's id."),
    Option("-verify", help="Only check the job."),
    Option("-C", "PREFIX", "What directives start with, in place of #$."),
    Option("-jsv", "SCRIPT", ignored="there are no submission verifiers"),
    Option("-pty", "y|n", ignored="batch jobs have no terminal"),
    Option("-clear", help="Forget the options so far, such as those of .sge_request."),
    Option("-@", "FILE", refused="put the options in the script, after #$"),
    Option("--help -help", help="Print this text."),
    whole_words=True,
)
