"""The options of PBS's qsub and qalter, including Torque's.

An option with `sets=` needs no other code in the dialect. Others are applied in __init__.py, or in
resources.py (`-l`) and attributes.py (`-W`).
"""

import re

from scheduling.core import units
from scheduling.dialects import checkpointing, containers, values, variables
from scheduling.dialects.options import REQUIREMENTS, Option, OptionTable, one_of, yes_or_no


def _queue(text: str) -> list[str]:
    queue = values.word(text).partition("@")[0]
    return [queue] if queue else []


def _mail(text: str) -> str:
    letters = text.lower().replace(",", "")
    if not re.fullmatch(r"n|[abefj]*[abef][abefj]*", letters[:20]):
        raise ValueError("expected n, or letters from abe; j goes only with one of those")
    return letters


def _join(text: str) -> str:
    return {"oe": "out", "eo": "error", "n": ""}[one_of("oe", "eo", "n")(text)]


def _checkpoint(text: str) -> str:
    if not re.fullmatch(r"[nsu]|[cw](=\d{1,9})?|(none|enabled|shutdown|periodic)[\w=,/]*", text):
        raise ValueError("expected n, s, c, c=MINUTES, w or w=MINUTES")
    return "" if text in ("n", "u", "none") else text


def _keep(text: str) -> str:
    if not re.fullmatch(r"n|[oed]{1,3}", text):
        raise ValueError("expected n, or letters from oed")
    return text


def _priority(text: str) -> int:
    return units.parse_count(text, -1024, 1023)


# The options that qalter accepts as well as qsub.
ALTERABLE = (
    Option(
        "-N", "NAME", "The job's name; by default the script's.", values.file_safe_name, sets="name"
    ),
    Option("-q", "QUEUE[@SERVER]", "The queue; by default the site's.", _queue, sets="queues"),
    Option("-l", "RESOURCE=VALUE,...", "Resources, such as select, walltime and place."),
    Option("-P", "PROJECT", "The project to charge.", values.word, sets="project"),
    Option("-A", "ACCOUNT", "A label; also the project, if one has that name.", values.word),
    Option("-o", "PATH", "The file or directory for standard output.", values.path),
    Option("-e", "PATH", "The file or directory for standard error.", values.path),
    Option("-j", "oe|eo|n", "Send both streams to the output or error file.", _join, sets="join"),
    Option("-k", "oed", "Output is always written straight to its place, as with `d`.", _keep),
    Option("-m", "abej|n", "Mail at abort, begin, end; with j, for each subjob.", _mail),
    Option("-M", "ADDRESS,...", "Who gets the mail.", values.addresses, sets="mail_to"),
    Option("-a", "TIME", "The earliest start: [[[[CC]YY]MM]DD]hhmm[.SS].", values.touch_time),
    Option("-p", "PRIORITY", "From -1024 to 1023, among your jobs.", _priority, sets="priority"),
    Option("-r", "y|n", "Whether the job may be run again (y).", yes_or_no, sets="rerunnable"),
    Option("-S", "SHELL", "The program that runs the script.", values.path),
    Option("-W", "KEY=VALUE,...", "depend, block, group_list, umask, sandbox, stagein, stageout."),
    Option(
        "-c",
        "WHEN",
        "Checkpoints: n, s (when moved), or c=MINUTES.",
        _checkpoint,
        sets="checkpoint",
    ),
    REQUIREMENTS,
    *checkpointing.OPTIONS,
    containers.OPTION,
    Option("-R", "oe", ignored="output files are always kept"),
    Option("-u", "USER", ignored="a job always runs as its owner"),
)

QSUB = OptionTable(
    "qsub [options] [script [arguments] | - | -- program [arguments]]",
    *ALTERABLE,
    Option("-J", "X-Y[:Z][%MAX]", "Run an array, at most MAX subjobs at once.", values.array),
    Option("-t", "LIST[%MAX]", "Torque's array.", values.array),
    Option("-v", "NAME[=VALUE],...", "Pass these variables to the job.", variables.parse_list),
    Option("-V", help="Pass all variables to the job."),
    Option("-h", help="Submit the job held."),
    Option("-d", "DIRECTORY", "Torque's: start the job there.", values.path),
    Option("-w", "DIRECTORY", "Torque's: the same as -d.", values.path),
    Option("-F", "ARGUMENTS", "Torque's: arguments for the script."),
    Option("-n", help="Torque's: share no node with other jobs.", sets="exclusive"),
    Option("-C", "PREFIX", "What directives start with, in place of #PBS."),
    Option("-z", help="Do not print the job's id."),
    Option("-f", help="Stay in the foreground, as qsub always does."),
    Option("-I", help="An interactive job. Of a script, only the directives are read."),
    Option("-X", help="With -I, show its windows on your DISPLAY.", sets="x11"),
    Option("--version", help="Print the version."),
    Option("--help", help="Print this text."),
)
