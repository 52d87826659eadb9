"""Where a step's input comes from and its output goes, by --input, --output and --error.

As in Slurm, a file that the tasks share is relative to srun's own directory, and one whose name has
the task or the node in it is relative to that of --chdir.
"""

import posixpath
import re
from typing import Any

from portal.client.steps import paths
from portal.commands.common.call import Call
from portal.commands.slurm.srun_options import OUTPUTS, with_words
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.core.jobspec import JobSpec
from scheduling.dialects import job_environment
from scheduling.dialects.options import ParsedOptions
from scheduling.dialects.slurm import parsers
from scheduling.execution.launch_requests import run_context
from scheduling.models import Attempt

Stream = dict[str, Any]  # An empty `path` is srun's own stream, which is for one `rank` or for all.


def directory(call: Call, options: ParsedOptions) -> str:
    """Return the directory of --chdir, or "" for the caller's own."""
    return posixpath.join(call.origin.directory, options["chdir"]) if "chdir" in options else ""


def _is_shared(text: str) -> bool:
    return not paths.letters(parsers.path_template(text, in_step=True))


def _base_directory(call: Call, options: ParsedOptions, text: str) -> str:
    return (not _is_shared(text) and directory(call, options)) or call.origin.directory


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
    streams = {key: stream(call, first, key, attempt, tasks) for key in OUTPUTS}
    for given in first.occurrences(*OUTPUTS) if call.config.site.private_tmp else ():
        if _is_in_private_tmp(streams[given.option.key]["path"], call, attempt.job.spec):
            call.warn(f"{given}: a job's own /tmp and /dev/shm are deleted when it ends")
    return {"stdout": streams["output"], "stderr": streams["error"]}


def _is_in_private_tmp(path: str, call: Call, spec: JobSpec) -> bool:
    """Return whether a path lies in the job's own /tmp or /dev/shm, and not in a shared part.

    nodes/agent/launch/private_tmp.py says which parts a job shares.
    """
    if not (entry := re.match(r"(/tmp|/dev/shm)/[^/]+", posixpath.normpath(path))):
        return False
    shared = (spec.workdir, spec.submit_dir, call.environment.get("FAIRWAY_JOB_TMPDIR", ""))
    return not any(each == entry[1] or f"{each}/".startswith(f"{entry[0]}/") for each in shared)


# An srun that makes a new job, in which a second srun runs the step


def _is_file(text: str) -> bool:
    return not (text.lower() in ("", "all", "none") or _is_rank(text))


def _local_keys(options: ParsedOptions) -> list[str]:
    """Return the options whose files the first srun opens, since only its host may have them."""
    keys = [] if "pty" in options else ["input", *OUTPUTS]
    return [key for key in keys if _is_file(text := options.get(key, "")) and _is_shared(text)]


def local_files(call: Call, options: ParsedOptions, attempt: Attempt) -> dict[str, Any]:
    """Return the files that the first srun opens, as its client's plan has them."""
    found = {key: stream(call, options, key, attempt, 0)["path"] for key in _local_keys(options)}
    files = {key: paths.expand(path, 0) for key, path in found.items()}
    return {"files": files, "appends": options.get("open-mode") == "append"}


def without_local_files(options: ParsedOptions) -> ParsedOptions:
    """Return the options by which the second srun leaves those files to the first."""
    local = _local_keys(options)
    words = [f"--{key}=all" for key in local]
    if "output" in local and "error" not in options:
        words.append("--error=/dev/stdout")
    return with_words(options, *words)


def with_full_paths(call: Call, options: ParsedOptions) -> ParsedOptions:
    """Return options that name the same files to an srun in another directory."""
    words = []
    for key in filter(options.__contains__, ("input", *OUTPUTS)):
        if _is_file(text := options[key]):
            base = _base_directory(call, options, text)
            escaped = base if "\\" in text else base.replace("%", "%%")
            words.append(f"--{key}={posixpath.join(escaped, text)}")
    return with_words(options, *words)
