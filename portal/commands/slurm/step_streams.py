"""Where a step's input comes from and its output goes, by --input, --output and --error.

As in Slurm, a file that the tasks share is relative to srun's own directory, and one whose name has
the task or the node in it is relative to that of --chdir.
"""

import posixpath
from typing import Any

from portal.client.steps import paths
from portal.commands.common.call import Call
from portal.commands.slurm.srun_options import OPTIONS, OUTPUTS
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects import job_environment
from scheduling.dialects.options import ParsedOptions
from scheduling.dialects.slurm import parsers
from scheduling.execution.launch_requests import run_context
from scheduling.models import Attempt

Stream = dict[str, Any]  # An empty `path` is srun's own stream, which is for one `rank` or for all.


def directory(call: Call, options: ParsedOptions) -> str:
    """Return the directory of --chdir, or "" for the caller's own."""
    return posixpath.join(call.origin.directory, options["chdir"]) if "chdir" in options else ""


def _base_directory(call: Call, options: ParsedOptions, text: str) -> str:
    is_shared = not paths.letters(parsers.path_template(text, in_step=True))
    return (
        call.origin.directory if is_shared or "chdir" not in options else directory(call, options)
    )


def _is_rank(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 9


def stream(call: Call, options: ParsedOptions, key: str, attempt: Attempt, tasks: int) -> Stream:
    text = options.get(key, options.get("output", "") if key == "error" else "")
    if text.lower() in ("", "all") or "pty" in options:
        return {"path": "", "rank": None}
    if _is_rank(text) and int(text) < tasks:
        return {"path": "", "rank": int(text)}
    if text.lower() == "none":
        return {"path": "/dev/null", "rank": None}
    template = parsers.path_template(text, in_step=True)
    run = run_context(attempt.task, call.config.site)
    path = job_environment.fill_path(template, attempt.job.spec, run)
    # Without --chdir it stays relative, since another node may have another name for TMPDIR.
    base = _base_directory(call, options, text) if "chdir" in options else ""
    return {"path": posixpath.join(base, path), "rank": None}


def outputs(
    call: Call, programs: list[ParsedOptions], attempt: Attempt, tasks: int
) -> dict[str, Stream]:
    """Return the output streams of the programs that run in one job."""
    first, *others = programs
    for given in (given for options in others for given in options.occurrences(*OUTPUTS)):
        if given.value != first.get(given.option.key):
            message = f"{given.name} applies to all programs in a job: give it before the first"
            raise RequestError(ErrorCode.UNSUPPORTED, message)
    keys = {"stdout": "output", "stderr": "error"}
    return {name: stream(call, first, key, attempt, tasks) for name, key in keys.items()}


def with_full_paths(call: Call, options: ParsedOptions) -> ParsedOptions:
    """Return options that name the same files to an srun in another directory."""
    words = []
    for key in filter(options.__contains__, ("input", *OUTPUTS)):
        text = options[key]
        if not (text.lower() in ("", "all", "none") or _is_rank(text)):
            base = _base_directory(call, options, text)
            escaped = base if "\\" in text else base.replace("%", "%%")
            words.append(f"--{key}={posixpath.join(escaped, text)}")
    return ParsedOptions([*options.given, *OPTIONS.scan(words).given], options.operands)
