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
from scheduling.dialects.slurm import components

MAX_CONDITIONS = 10_000
MAX_WARNINGS = 20
_Source = tuple[Dialect | None, ParsedOptions]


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
    later_options: Sequence[ParsedOptions] = (),
    arguments: Sequence[str] = (),
    path: str = "STDIN",
    prefix: str | None = None,
    aliases: Aliases | None = None,
) -> Submission:
    """Parse a cleaned script and its options into a submission.

    `command` is the dialect of the submitting command, and so of `defaults` and `options`. `header`
    is the dialect whose directives are read, if any, and `prefix` replaces its usual one. From
    weakest to strongest, the sources are `defaults`, the directives and `options`.

    The script or the command line may have several components. `later_options` then replace the
    last of `options` in turn, and as in Slurm the final ones also serve any further components.
    """
    warnings: list[str] = []
    directives = [ParsedOptions()]
    if header:
        rules = header.header
        if prefix is not None:
            rules = dataclasses.replace(rules, prefix=prefix)
        directives = rules.read(text, header.options, warnings)
    count = max(len(directives), len(later_options) + 1)
    submissions = []
    inherited: list[_Source] = []
    for offset in range(count):
        own = directives[offset] if offset < len(directives) else ParsedOptions()
        if 0 < offset <= len(later_options):
            options = [*options[:-1], later_options[offset - 1]]
        dialects = [*[command] * len(defaults), header, *[command] * len(options)]
        given = request_files.after_clear([*defaults, own, *options])
        sources = [*inherited, *zip(dialects, given, strict=True)]
        submissions.append(_new_submission(text, origin, command, header, path))
        submissions[-1].warnings += warnings
        _apply_sources(submissions[-1], sources, arguments, aliases or {})
        if count > 1:
            components.check(submissions[-1].spec)
            of_slurm = (source for dialect, source in sources if dialect is SLURM)
            inherited = [(SLURM, components.propagated(of_slurm))]
    leader = submissions[0]
    leader.later_components = submissions[1:]
    for component in leader.later_components:
        for flag in ("wait", "quiet", "terse", "test_only"):
            setattr(leader, flag, getattr(leader, flag) or getattr(component, flag))
    return leader


def _new_submission(
    text: str, origin: Origin, command: Dialect, header: Dialect | None, path: str
) -> Submission:
    main = SLURM if header is SLURM else command
    submission = main.new_submission(origin)
    spec = submission.spec
    spec.second_dialect = next((d.name for d in (header, command) if d and d is not main), "")
    spec.name = printable(posixpath.basename(path))[: values.MAX_NAME_LENGTH] or "job"
    spec.command = path
    spec.submit_dir = origin.directory
    spec.submit_host = origin.host
    submission.script = text
    return submission


def _apply_sources(
    submission: Submission, sources: list[_Source], arguments: Sequence[str], aliases: Aliases
) -> None:
    spec, origin = submission.spec, submission.origin
    for dialect, source in sources:
        if dialect:
            dialect.apply(source, submission, aliases)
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
