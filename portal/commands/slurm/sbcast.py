"""sbcast copies a file to each node of a job. portal/client/broadcast.py does the copying."""

import posixpath

from portal.commands.common import in_job, inherited_limits
from portal.commands.common.call import Call
from portal.commands.slurm import step_ids
from scheduling.core.errors import ErrorCode, RequestError
from scheduling.dialects.options import Option, OptionTable

OPTIONS = OptionTable(
    "sbcast [options] source destination",
    Option("-f --force", help="Replace a file that is there."),
    Option("-p --preserve", help="Keep the file's times, as well as its mode."),
    Option("-j --jobid", "JOB[.STEP]", "Copy to the nodes of that job or step of yours."),
    Option("-C --compress", "[TYPE]", "Accepted; the copy is not compressed."),
    Option("-F --fanout", "N", "Accepted; every node gets its copy from here."),
    Option("-s --size", "SIZE", "Accepted; the file is sent as a stream."),
    Option("-t --timeout", "SECONDS", "Accepted; the copy waits for as long as it takes."),
    Option("--send-libs", "[yes|no]", refused="copy the libraries one by one"),
    Option("-v --verbose", help="Accepted; there is no more to say."),
    Option("-V --version", help="Print the version."),
    Option("--usage --help", help="Print this text."),
)
_FLAGS_FROM_ENVIRONMENT = {"force": "SBCAST_FORCE", "preserve": "SBCAST_PRESERVE"}


def run(call: Call) -> int:
    options = call.parse_options(OPTIONS)
    if len(options.operands) != 2:
        raise RequestError(ErrorCode.OPTION, "Need two file names, a source and a destination")
    source, destination = options.operands
    if destination.endswith("/"):
        raise RequestError(ErrorCode.VALUE, "Target filename cannot be a directory.")
    job_id, step_name = step_ids.split(options.get("jobid", ""))
    attempt = in_job.own_attempt(call, job_id) if job_id else in_job.enclosing_attempt(call)
    if not attempt:
        raise RequestError(ErrorCode.UNKNOWN_JOB, f"{job_id} is not a running job of yours")
    attempts = [attempt]
    if not (step_name or "+" in job_id or (job_id and attempt.job.het_offset)):
        attempts = in_job.component_attempts(attempt) or attempts
    if step_name:
        places = [(attempt, node) for node in step_ids.running_step(attempt, step_name).node_names]
    else:
        places = [(each, node) for each in attempts for node in each.node_names]
    if not call.config.site.private_tmp:  # Components on one node then see the same files.
        places = list({node: (each, node) for each, node in reversed(places)}.values())[::-1]
    is_set = {
        key: key in options or name in call.environment
        for key, name in _FLAGS_FROM_ENVIRONMENT.items()
    }
    target = {
        "path": posixpath.join(call.origin.directory, destination),
        "caller": inherited_limits.from_caller(call, attempt),
    }
    call.run_in_job(
        file={"source": source, "replaces": is_set["force"], "preserves": is_set["preserve"]},
        targets=[{**target, "attempt": each.pk, "node": node} for each, node in places],
    )
    call.exit(None)
