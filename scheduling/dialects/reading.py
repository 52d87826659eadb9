"""Putting a submission together: a system's defaults, then the directives, then the options."""

import dataclasses
import posixpath
from collections.abc import Sequence

from nodes.agent.launch import rlimits
from scheduling.core.errors import ErrorCode, RequestError, printable
from scheduling.core.jobspec import Origin, Submission
from scheduling.core.units import MAX_COUNT
from scheduling.dialects import DIALECTS, SLURM, values, variables
from scheduling.dialects.base import Aliases, Dialect
from scheduling.dialects.options import ParsedOptions
from scheduling.dialects.sge import request_files

MAX_CONDITIONS = 10_000
MAX_WARNINGS = 20


def dialect_of(text: str, preferred: Dialect) -> Dialect | None:
    """Whose directives a clean script has. If it has several systems', `preferred` comes first."""
    candidates = dict.fromkeys((preferred, *DIALECTS.values()))
    return next((dialect for dialect in candidates if dialect.header.found_in(text)), None)


def read(
    text: str,
    origin: Origin,
    command: Dialect,
    *,
    header: Dialect | None,
    defaults: Sequence[ParsedOptions] = (),
    options: Sequence[ParsedOptions] = (),
    arguments: Sequence[str] = (),
    path: str = "STDIN",
    prefix: str | None = None,
    aliases: Aliases | None = None,
) -> Submission:
    """Read a clean script with `header`'s directives, and `command`'s options, weakest first.

    The `defaults` are `command`'s too, and weaker than the directives.
    """
    main = SLURM if header is SLURM else command
    submission = main.begin(origin)
    spec = submission.spec
    spec.second_dialect = next((d.name for d in (header, command) if d and d is not main), "")
    spec.name = printable(posixpath.basename(path))[: values.MAX_NAME_LENGTH] or "job"
    spec.command, spec.submit_dir, spec.submit_host = path, origin.directory, origin.host
    submission.script = text
    directives = ParsedOptions()
    if header:
        rules = (
            header.header if prefix is None else dataclasses.replace(header.header, prefix=prefix)
        )
        directives = rules.read(text, header.options, submission.warnings)
    readers = [*[command] * len(defaults), header, *[command] * len(options)]
    sources = request_files.after_clear([*defaults, directives, *options])
    for reader, settings in zip(readers, sources, strict=True):
        if reader:
            reader.apply(settings, submission, aliases or {})
    submission.arguments += arguments
    if submission.export_all:
        submission.environment = variables.inherited(origin.environment)
    names = rlimits.FROM_A_LOGIN if submission.limit_names is None else submission.limit_names
    spec.submit_limits = {name: origin.limits[name] for name in names if name in origin.limits}
    spec.submit_gid = origin.gid
    for name in filter(None, (spec.second_dialect, spec.dialect)):
        DIALECTS[name].finish(submission)
    variables.check_size(submission.environment | submission.variables, submission.arguments)
    check(submission)
    return submission


def check(submission: Submission) -> None:
    """What no single option shows. A change to a job passes here too."""
    spec, conditions = submission.spec, submission.conditions or []
    if len(conditions) > MAX_CONDITIONS:
        raise RequestError(
            ErrorCode.TOO_BIG, f"a job may have {MAX_CONDITIONS:,} dependencies at most"
        )
    if max(spec.total_cpus, spec.total_gpus) > MAX_COUNT:
        raise RequestError(
            ErrorCode.NEVER_FITS, f"a job may have {MAX_COUNT:,} cores or GPUs at most"
        )
    if spec.max_nodes and spec.node_count > spec.max_nodes:
        raise RequestError(
            ErrorCode.NEVER_FITS,
            f"the job's tasks need {spec.node_count} nodes, but it allows {spec.max_nodes}",
        )
    if spec.array_in_order and not spec.array:
        raise RequestError(
            ErrorCode.DEPENDENCY, "the dependency `same` orders an array's tasks; add --array"
        )
    if spec.mem_per_gpu_bytes and not spec.total_gpus:
        raise RequestError(ErrorCode.GPUS, "--mem-per-gpu needs GPUs; ask for some, or use --mem")
    submission.warnings = [printable(w) for w in dict.fromkeys(submission.warnings)][:MAX_WARNINGS]
