"""Keeping a form and a script in step: reading its fields from directives, and writing them."""

import dataclasses
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from scheduling.core.errors import ErrorCode, RequestError, excerpt
from scheduling.core.jobspec import JobSpec, Origin
from scheduling.dialects import SGE, SLURM, script
from scheduling.dialects.base import Dialect
from scheduling.dialects.script_editing.base import Writer
from scheduling.dialects.script_editing.fields import EMPTY, Request, Terms, request_of
from scheduling.dialects.script_editing.header import Header
from scheduling.dialects.script_editing.pbs import PbsWriter
from scheduling.dialects.script_editing.sge import GridEngineWriter
from scheduling.dialects.script_editing.slurm import SlurmWriter

MAX_ERRORS = 10
_WRITERS: dict[str, type[Writer]] = {
    "pbs": PbsWriter,
    "sge": GridEngineWriter,
    "slurm": SlurmWriter,
}
_VARIABLES = {
    "pbs": r"PBS_\w+|NCPUS",
    "sge": r"SGE_\w+|NSLOTS|JOB_ID|JOB_NAME|PE_HOSTFILE",
    "slurm": r"SLURM_\w+",
}


class Reading(NamedTuple):
    request: Request
    spec: JobSpec
    errors: list[RequestError]


def _are_too_many(errors: list[RequestError]) -> bool:
    return len(errors) == MAX_ERRORS or any(
        error.error_code == ErrorCode.TOO_BIG for error in errors
    )


def read(text: str, dialect: Dialect, terms: Terms) -> Reading:
    """What a clean script's directives ask for. A wrong line is noted and passed over."""
    origin, errors = Origin(datetime.now(UTC), "/here"), list[RequestError]()
    while True:
        submission = dialect.begin(origin)
        try:
            settings = dialect.header.read(text, dialect.options, [])
            dialect.apply(settings, submission, terms.aliases)
            break
        except RequestError as refusal:
            errors.append(refusal)
            if not refusal.line or _are_too_many(errors):
                text = ""
                break
            lines, position = text.split("\n"), refusal.line - 1
            while position + 1 < len(lines) and lines[position].rstrip().endswith("\\"):
                if not dialect.header.may_continue:
                    break
                lines[position], position = "", position + 1
            lines[position] = ""
            text = "\n".join(lines)
    request = request_of(submission.spec, terms)
    request.hold = bool(submission.hold)
    request.dependencies = _WRITERS[dialect.name].dependencies(Header(text, dialect))
    return Reading(request, submission.spec, sorted(errors, key=lambda error: error.line or 0))


def write(text: str, dialect: Dialect, changes: Mapping[str, Any], terms: Terms) -> str:
    """A clean script with some fields changed. Refuses what the dialect cannot say."""
    before = read(text, dialect, terms)
    if any(not error.line for error in before.errors) or _are_too_many(before.errors):
        raise RequestError(
            before.errors[0].error_code, "the directives have errors; mend those first"
        )
    wanted, header = dataclasses.replace(before.request, **changes), Header(text, dialect)
    _WRITERS[dialect.name](header, before.spec, wanted, terms).write(changes)
    new = str(header)
    if dialect is SLURM and new != text and not script.shebang(new):
        new = f"#!/bin/bash\n{new}"
    known = {error.message for error in before.errors}
    old_lines, lines = set(text.split("\n")), new.split("\n")
    for error in read(new, dialect, terms).errors:
        if error.message not in known and lines[(error.line or 1) - 1] not in old_lines:
            raise RequestError(error.error_code, error.message)
    return new


def convert(text: str, old: Dialect, new: Dialect, terms: Terms) -> tuple[str, list[str]]:
    """The script in another dialect, and a note on each thing that was not carried over."""
    request, spec, errors = read(text, old, terms)
    if errors:
        raise RequestError(errors[0].error_code, f"mend line {errors[0].line} first")
    header, notes = Header(text, old), []
    kept = () if spec.workdir in ("/here", "~") else ("cwd",)
    _WRITERS[old.name](header, spec, Request(), terms).write(EMPTY.keys() - kept)
    if old.name == "pbs":  # These are how it says "nothing".
        header.put("-m", "")
        header.edit(("l",), lambda item: None if item.text == "select=1:ncpus=1" else item)
    for line in header.disable():
        notes.append(f"{excerpt(line)} is now a comment: it was not translated to {new.title}")
    if new is SGE and (request.nodes or (request.tasks and request.cores)):
        slots = (request.tasks or 1) * (request.cores or 1)
        request.tasks, request.cores = (slots, None) if request.tasks else (None, request.cores)
        request.nodes = None
        notes.append(f"Grid Engine counts neither nodes nor threads: the job has {slots} slots")
    text = str(header)
    there = vars(read(text, new, terms).request)
    changes = {name: value for name, value in vars(request).items() if value != there[name]}
    if names := sorted(set(re.findall(rf"\$\{{?({_VARIABLES[old.name]})\b(?!:-)", text))):
        notes.append(f"{new.title} does not set {', '.join(names[:5])}, which the script uses")
    return write(text, new, changes, terms), notes
