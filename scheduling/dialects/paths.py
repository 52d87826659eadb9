"""Templates for the paths of a job's input and output files.

Each system's placeholders, such as `%j` and `$JOB_ID`, are translated into one kind of template for
str.format. Its fields are job, number (a Slurm array task's own id), index, name, user, node,
server and pbs_id. A leading `~` is the user's home, which only the node knows.
"""

import posixpath
import re
from collections.abc import Mapping

from scheduling.core.jobspec import Submission
from scheduling.dialects.options import GivenOption


def literal(text: str) -> str:
    """Escape text so that a template reproduces it unchanged."""
    return text.replace("{", "{{").replace("}", "}}")


def join(directory: str, path: str) -> str:
    """Resolve a path against a directory. A path that starts at `~` counts as absolute."""
    if path == "~" or path.startswith("~/"):
        return path
    if path == ".":
        return directory
    return posixpath.join(directory, re.sub(r"\A(\./+)+(?=.)", "", path))


def without_host(text: str) -> tuple[str, bool]:
    """Return the path of `[host:]path`, and whether a host was named."""
    match = re.fullmatch(r"([\w.-]*):(.+)", text, re.S)
    return (match[2], bool(match[1])) if match else (text, False)


def local_path(given: GivenOption, submission: Submission) -> tuple[str, bool]:
    """Return what `without_host` does, and warn if the host is not the submitting host."""
    path, has_host = without_host(given.value)
    host = given.value.partition(":")[0]
    local_names = ("localhost", submission.origin.host.partition(".")[0].lower())
    if has_host and host.partition(".")[0].lower() not in local_names:
        submission.warnings.append(f"{given}: the host has no effect: the job's node uses {path}")
    return path, has_host


def template_from_variables(
    text: str, replacements: Mapping[str, str], given: GivenOption, submission: Submission
) -> str:
    """Make a template from a path with `$NAME` or `${NAME}` in it.

    `replacements` has the template text for each variable that is known. Others stay as text.
    """
    text = re.sub(r"\A\$(HOME|\{HOME\})(?=/|\Z)", "~", text)
    pieces = re.split(r"(\$\{\w+\}|\$[A-Za-z_]\w*)", text, flags=re.A)
    for position, piece in enumerate(pieces):
        name = piece.strip("${}") if position % 2 else ""
        # Grid Engine reads `$JOB_NAME_$JOB_ID` as two names with an underscore between them.
        known = max((n for n in replacements if name.startswith(n)), key=len, default="")
        if known and (known == name or "{" not in piece):
            pieces[position] = replacements[known] + name.removeprefix(known)
        else:
            pieces[position] = literal(piece)
            if name:
                warn_of_variable(piece, given, submission)
    return "".join(pieces)


def warn_of_variable(variable: str, given: GivenOption, submission: Submission) -> None:
    """Warn that a variable stays unexpanded, if the option comes from a directive."""
    if given.line:
        warning = f"line {given.line}: {given}: {variable} is not expanded in a directive"
        submission.warnings.append(warning)
