"""Prints a line that explains an error, then Slurm's own words for it, with Slurm's status."""

from portal.commands.common.call import Call
from scheduling.core.errors import ErrorCode, RequestError

_NO_NODES = "Requested node configuration is not available"
_SUBMISSION_FAILURES = {
    ErrorCode.QUEUE: "Invalid partition name specified",
    ErrorCode.QUEUE_CLOSED: "Required partition not available (inactive or drain)",
    ErrorCode.PROJECT: "Invalid account or account/partition combination specified",
    ErrorCode.QOS: "Invalid qos specification",
    ErrorCode.WALLTIME: "Requested time limit is invalid (missing or exceeds some limit)",
    ErrorCode.NEVER_FITS: _NO_NODES,
    ErrorCode.LIMIT: (
        "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
    ),
    ErrorCode.FILTER: "Unspecified error",
    ErrorCode.RESERVATION: "Requested reservation is invalid",
    ErrorCode.HOST: "Invalid node name specified",
    ErrorCode.FEATURE: "Invalid feature specification",
    ErrorCode.GPUS: "Invalid generic resource (gres) specification",
    ErrorCode.RESOURCE: "Invalid generic resource (gres) specification",
    ErrorCode.ARRAY: "Invalid job array specification",
    ErrorCode.ARRAY_SIZE: "Invalid job array specification",
    ErrorCode.DEPENDENCY: "Job dependency problem",
    ErrorCode.BAD_ID: "Job dependency problem",
    ErrorCode.UNKNOWN_JOB: "Job dependency problem",
    ErrorCode.PERMISSION: "Access/permission denied",
}
_NO_SCRIPT = (
    "This does not look like a batch script.  The first",
    "line must start with #! followed by the path to an interpreter.",
    "For instance: #!/bin/sh",
)
_COUNT_OPTIONS = ("--ntasks", "--cpus-per-task", "--ntasks-per-node")


def report(call: Call, error: RequestError) -> int:
    """Print the error, and return the exit status."""
    name = call.name
    submitting = name in ("sbatch", "srun", "salloc")
    if error.error_code == ErrorCode.OPTION:
        if error.message.startswith("unknown"):
            call.print_error(f"{name}: unrecognized option '{error.subject}'")
        call.print_error(f"{name}: {error}", f'Try "{name} --help" for more information')
        return 255 if submitting else 1
    if error.error_code == ErrorCode.CONFLICT and submitting:
        call.print_error(f"{name}: fatal: {error.subject}")
        return 1
    lines, status = _submission_lines(error) if name == "sbatch" else ([str(error)], 1)
    call.print_error(*(f"{name}: error: {line}" for line in lines))
    return status


def _submission_lines(error: RequestError) -> tuple[list[str], int]:
    """Return sbatch's lines for the error, and its exit status."""
    error_code = error.error_code
    subject = error.subject
    if error_code == ErrorCode.VALUE and subject in _COUNT_OPTIONS:
        value = error.message.partition(":")[0].replace("=", " ").partition(" ")[2]
        return [f'Invalid numeric value "{value}" for {subject}.', str(error)], 1
    if error_code == ErrorCode.VALUE:
        return [f"Invalid {subject} specification", str(error)], 255
    if error_code == ErrorCode.DIRECTIVE:
        return [f"Invalid directive found in batch script: {subject}", str(error)], 255
    if error_code == ErrorCode.UNREADABLE:
        return [f"Unable to open file {subject}", str(error)], 1
    if error_code == ErrorCode.SCRIPT and subject:
        return list(_NO_SCRIPT) if subject == "shebang" else ["Batch script is empty!"], 1
    if error_code not in _SUBMISSION_FAILURES:
        return [str(error)], 1
    lines = [str(error), f"Batch job submission failed: {_SUBMISSION_FAILURES[error_code]}"]
    if error_code == ErrorCode.QUEUE:
        lines.insert(0, f"invalid partition specified: {subject}")
    return lines, 1
