"""Builds a submission from a system's defaults, the script's directives and the options given.

Later sources override earlier ones. Every way to submit a job comes through `parse_submission`.
"""

import dataclasses
import posixpath
from collections.abc import Sequence

from nodes.agent.launch import rlimits
from scheduling.core.errors import ErrorCode, RequestError, printable
from scheduling.core.jobspec import Origin, Submission
from scheduling.core.units import MAX_COUNT
from scheduling.dialects import DIALECTS, SLURM, checkpointing, values, variables
from scheduling.dialects.base import Aliases, Dialect
from scheduling.dialects.options import ParsedOptions
from scheduling.dialects.sge import request_files

MAX_CONDITIONS = 10_000
MAX_WARNINGS = 20


def detect_dialect(text: str, preferred: Dialect) -> Dialect | None:
    """Return the dialect of a cleaned script's directives, or None if it has no directives.

    If the script has directives of several systems, `preferred` wins.
    """
    candidates = dict.fromkeys((preferred, *DIALECTS.values()))
    return next((dialect for dialect in candidates if dialect.header.found_in(text)), None)


def parse_submission(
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
    """Parse a cleaned script and its options into a submission.

    `command` is the dialect of the submitting command, and so of `defaults` and `options`. `header`
    is the dialect whose directives are read, if any, and `prefix` replaces its usual one. From
    weakest to strongest, the sources are `defaults`, the directives and `options`.
    """
    main = SLURM if header is SLURM else command
    submission = main.new_submission(origin)
    spec = submission.spec
    spec.second_dialect = next((d.name for d in (header, command) if d and d is not main), "")
    spec.name = printable(posixpath.basename(path))[: values.MAX_NAME_LENGTH] or "job"
    spec.command = path
    spec.submit_dir = origin.directory
    spec.submit_host = origin.host
    submission.script = text
    directives = ParsedOptions()
    if header:
        rules = header.header
        if prefix is not None:
            rules = dataclasses.replace(rules, prefix=prefix)
        directives = rules.read(text, header.options, submission.warnings)
    dialects = [*[command] * len(defaults), header, *[command] * len(options)]
    sources = request_files.after_clear([*defaults, directives, *options])
    for dialect, source in zip(dialects, sources, strict=True):
        if dialect:
            dialect.apply(source, submission, aliases or {})
    submission.arguments += arguments
    if submission.export_all:
        submission.environment = variables.inherited(origin.environment)
    names = (
        rlimits.INHERITED_FROM_LOGIN if submission.limit_names is None else submission.limit_names
    )
    spec.submit_limits = {name: origin.limits[name] for name in names if name in origin.limits}
    spec.submit_gid = origin.gid
    for name in filter(None, (spec.second_dialect, spec.dialect)):
        DIALECTS[name].finish(submission)
    variables.check_size(submission.environment | submission.variables, submission.arguments)
    check_submission(submission)
    return submission


def check_submission(submission: Submission) -> None:
    """Check the rules that involve several options. Changes to a job are checked here too."""
    spec = submission.spec
    if len(submission.conditions or []) > MAX_CONDITIONS:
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
    if spec.container and (plan := checkpointing.choose(spec, "", None)) and plan.method == "criu":
        raise RequestError(
            ErrorCode.UNSUPPORTED, "CRIU cannot save a container; use --checkpoint signal"
        )
    if spec.gpus_per_socket and not spec.sockets_per_node:
        raise RequestError(ErrorCode.GPUS, "--gpus-per-socket needs --sockets-per-node")
    if spec.mem_per_gpu_bytes and not spec.total_gpus:
        raise RequestError(ErrorCode.GPUS, "--mem-per-gpu needs GPUs; ask for some, or use --mem")
    submission.warnings = [printable(w) for w in dict.fromkeys(submission.warnings)][:MAX_WARNINGS]
