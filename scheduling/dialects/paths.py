"""Paths of output files. Each system's placeholders become one kind of template, for str.format.

Fields: job, number (a Slurm task's own), index, name, user, node, server and pbs_id. A leading
`~` is the user's home, which only the node knows.
"""

import posixpath
import re
from collections.abc import Mapping

from scheduling.core.jobspec import Submission
from scheduling.dialects.options import GivenOption


def literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def join(directory: str, path: str) -> str:
    if path == "~" or path.startswith("~/"):
        return path
    if path == ".":
        return directory
    return posixpath.join(directory, re.sub(r"\A(\./+)+(?=.)", "", path))


def without_host(text: str) -> tuple[str, bool]:
    """The path of `[host:]path`, and whether a host was named."""
    match = re.fullmatch(r"([\w.-]*):(.+)", text, re.S)
    return (match[2], bool(match[1])) if match else (text, False)


def local_path(given: GivenOption, submission: Submission) -> tuple[str, bool]:
    """As `without_host`, with a warning if the host is not the submitter's own."""
    path, has_host = without_host(given.value)
    host = given.value.partition(":")[0]
    own = ("localhost", submission.origin.host.partition(".")[0].lower())
    if has_host and host.partition(".")[0].lower() not in own:
        submission.warnings.append(f"{given}: the host has no effect: the job's node uses {path}")
    return path, has_host


def template_from_variables(
    text: str, meanings: Mapping[str, str], given: GivenOption, submission: Submission
) -> str:
    """A template from a path with `$NAME` or `${NAME}` in it. Other variables stay as text."""
    text = re.sub(r"\A\$(HOME|\{HOME\})(?=/|\Z)", "~", text)
    pieces = re.split(r"(\$\{\w+\}|\$[A-Za-z_]\w*)", text, flags=re.A)
    for position, piece in enumerate(pieces):
        name = piece.strip("${}") if position % 2 else ""
        # Grid Engine reads `$JOB_NAME_$JOB_ID` as two names with a mark between them.
        known = max((n for n in meanings if name.startswith(n)), key=len, default="")
        if known and (known == name or "{" not in piece):
            pieces[position] = meanings[known] + name.removeprefix(known)
        else:
            pieces[position] = literal(piece)
            if name:
                warn_of_variable(piece, given, submission)
    return "".join(pieces)


def warn_of_variable(variable: str, given: GivenOption, submission: Submission) -> None:
    if given.line:
        warning = f"line {given.line}: {given}: {variable} is not expanded in a directive"
        submission.warnings.append(warning)
