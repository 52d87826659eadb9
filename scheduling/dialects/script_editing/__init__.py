"""Editing a script's directives, so that the New job form and the script always agree.

`read` gives the form's fields from the directives, `write` puts changed fields back, and `convert`
translates the directives to another dialect. The rest of the script is left as it is.
"""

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
from scheduling.dialects.script_editing.fields import EMPTY, ScriptFields, SiteNames, fields_of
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
_SUBMIT_DIR = "/here"  # Stands in for the real one, which does not affect the fields.
# The environment variables that only one system sets.
_VARIABLES = {
    "pbs": r"PBS_\w+|NCPUS",
    "sge": r"SGE_\w+|NSLOTS|JOB_ID|JOB_NAME|PE_HOSTFILE",
    "slurm": r"SLURM_\w+",
}


class ParsedScript(NamedTuple):
    """What a script's directives ask for, and the errors in them."""

    fields: ScriptFields
    spec: JobSpec
    errors: list[RequestError]


def _refuse_heterogeneous(text: str, dialect: Dialect) -> None:
    directives = dialect.header.directives(text, []) if dialect.header.separators else ()
    words = (each.partition("#")[0].strip().lower() for _, each in directives)
    if any(word in dialect.header.separators for word in words):
        message = "the job has several components; change its directives in the script"
        raise RequestError(ErrorCode.UNSUPPORTED, message)


def _has_too_many(errors: list[RequestError]) -> bool:
    return len(errors) == MAX_ERRORS or any(
        error.error_code == ErrorCode.TOO_BIG for error in errors
    )


def read(text: str, dialect: Dialect, site_names: SiteNames) -> ParsedScript:
    """Parse the directives of a script that has been through `script.clean`.

    A wrong directive is added to the errors and skipped, so that the others still count. Of a
    heterogeneous job, the fields are those of the first component.
    """
    origin = Origin(datetime.now(UTC), _SUBMIT_DIR)
    errors: list[RequestError] = []
    while True:
        submission = dialect.new_submission(origin)
        try:
            settings, *_ = dialect.header.read(text, dialect.options, [])
            dialect.apply(settings, submission, site_names.aliases)
            break
        except RequestError as refusal:
            errors.append(refusal)
            if not refusal.line or _has_too_many(errors):
                text = ""
                break
            text = _blank_directive(text, refusal.line, dialect)
    fields = fields_of(submission.spec, site_names)
    fields.hold = bool(submission.hold)
    fields.dependencies = _WRITERS[dialect.name].dependencies(Header(text, dialect))
    return ParsedScript(fields, submission.spec, sorted(errors, key=lambda error: error.line or 0))


def _blank_directive(text: str, line_number: int, dialect: Dialect) -> str:
    """Empty a directive's line and its continuation lines, keeping the line numbers."""
    lines = text.split("\n")
    position = line_number - 1
    if dialect.header.may_continue:
        while position + 1 < len(lines) and lines[position].rstrip().endswith("\\"):
            lines[position] = ""
            position += 1
    lines[position] = ""
    return "\n".join(lines)


def write(text: str, dialect: Dialect, changes: Mapping[str, Any], site_names: SiteNames) -> str:
    """Return the script with the changed fields written as directives.

    A change that the dialect cannot express is refused.
    """
    before = read(text, dialect, site_names)
    if any(not error.line for error in before.errors) or _has_too_many(before.errors):
        raise RequestError(
            before.errors[0].error_code, "the directives have errors; mend those first"
        )
    _refuse_heterogeneous(text, dialect)
    wanted = dataclasses.replace(before.fields, **changes)
    header = Header(text, dialect)
    _WRITERS[dialect.name](header, before.spec, wanted, site_names).write(changes)
    new = str(header)
    if dialect is SLURM and new != text and not script.shebang(new):
        new = f"#!/bin/bash\n{new}"
    known = {error.message for error in before.errors}
    for error in read(new, dialect, site_names).errors:
        number = error.line or 1
        line = new.split("\n", number)[number - 1]
        if error.message not in known and f"\n{line}\n" not in f"\n{text}\n":
            raise RequestError(error.error_code, error.message)
    return new


def convert(text: str, old: Dialect, new: Dialect, site_names: SiteNames) -> tuple[str, list[str]]:
    """Return the script in another dialect, and a note on each thing that was not carried over."""
    fields, spec, errors = read(text, old, site_names)
    if errors:
        raise RequestError(errors[0].error_code, f"mend line {errors[0].line} first")
    _refuse_heterogeneous(text, old)
    header = Header(text, old)
    notes = []
    kept = () if spec.workdir in (_SUBMIT_DIR, "~") else ("cwd",)
    # Remove every directive that has a field. Those that remain cannot be translated.
    _WRITERS[old.name](header, spec, ScriptFields(), site_names).write(EMPTY.keys() - kept)
    if old.name == "pbs":  # The PBS writer leaves these directives for empty fields.
        header.put("-m", "")
        header.edit(("l",), lambda item: None if item.text == "select=1:ncpus=1" else item)
    for line in header.disable():
        notes.append(f"{excerpt(line)} is now a comment: it was not translated to {new.title}")
    if new is SGE and (fields.nodes or (fields.tasks and fields.cores)):
        slots = (fields.tasks or 1) * (fields.cores or 1)
        if fields.tasks:
            fields.tasks = slots
            fields.cores = None
        fields.nodes = None
        notes.append(f"Grid Engine counts neither nodes nor threads: the job has {slots} slots")
    text = str(header)
    present = vars(read(text, new, site_names).fields)
    changes = {name: value for name, value in vars(fields).items() if value != present[name]}
    # A variable with a default, as in ${NAME:-1}, works in any dialect.
    names = sorted(set(re.findall(rf"\$\{{?({_VARIABLES[old.name]})\b(?!:-)", text)))
    if names:
        notes.append(f"{new.title} does not set {', '.join(names[:5])}, which the script uses")
    return write(text, new, changes, site_names), notes
