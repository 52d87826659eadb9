"""Refusals in Slurm's words and with its exit status, after a line that says what to change."""

from portal.commands.common.call import Call
from scheduling.core.errors import Fault, Refusal

_NO_NODES = "Requested node configuration is not available"
_FAILED = {
    Fault.QUEUE: "Invalid partition name specified",
    Fault.QUEUE_CLOSED: "Required partition not available (inactive or drain)",
    Fault.PROJECT: "Invalid account or account/partition combination specified",
    Fault.WALLTIME: "Requested time limit is invalid (missing or exceeds some limit)",
    Fault.NEVER_FITS: _NO_NODES,
    Fault.LIMIT: (
        "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
    ),
    Fault.RESERVATION: "Requested reservation is invalid",
    Fault.HOST: "Invalid node name specified",
    Fault.FEATURE: "Invalid feature specification",
    Fault.GPUS: "Invalid generic resource (gres) specification",
    Fault.RESOURCE: "Invalid generic resource (gres) specification",
    Fault.ARRAY: "Invalid job array specification",
    Fault.ARRAY_SIZE: "Invalid job array specification",
    Fault.DEPENDENCY: "Job dependency problem",
    Fault.BAD_ID: "Job dependency problem",
    Fault.UNKNOWN_JOB: "Job dependency problem",
    Fault.PERMISSION: "Access/permission denied",
}
_NO_SCRIPT = (
    "This does not look like a batch script.  The first",
    "line must start with #! followed by the path to an interpreter.",
    "For instance: #!/bin/sh",
)
_COUNTS = ("--ntasks", "--cpus-per-task", "--ntasks-per-node")


def report(call: Call, refusal: Refusal) -> int:
    name, submitting = call.name, call.name in ("sbatch", "srun", "salloc")
    if refusal.fault == Fault.OPTION:
        lines = [f"unrecognized option '{refusal.subject}'"] * refusal.message.startswith("unknown")
        call.complain(*(f"{name}: {line}" for line in (*lines, refusal)))
        call.complain(f'Try "{name} --help" for more information')
        return 255 if submitting else 1
    if refusal.fault == Fault.CONFLICT and submitting:
        call.complain(f"{name}: fatal: {refusal.subject}")
        return 1
    lines, status = _submission_lines(refusal) if name == "sbatch" else ([str(refusal)], 1)
    call.complain(*(f"{name}: error: {line}" for line in lines))
    return status


def _submission_lines(refusal: Refusal) -> tuple[list[str], int]:
    fault, subject = refusal.fault, refusal.subject
    if fault == Fault.VALUE and subject in _COUNTS:
        value = refusal.message.partition(":")[0].replace("=", " ").partition(" ")[2]
        return [f'Invalid numeric value "{value}" for {subject}.', str(refusal)], 1
    if fault == Fault.VALUE:
        return [f"Invalid {subject} specification", str(refusal)], 255
    if fault == Fault.DIRECTIVE:
        return [f"Invalid directive found in batch script: {subject}", str(refusal)], 255
    if fault == Fault.UNREADABLE:
        return [f"Unable to open file {subject}", str(refusal)], 1
    if fault == Fault.SCRIPT and subject:
        return list(_NO_SCRIPT) if subject == "shebang" else ["Batch script is empty!"], 1
    if fault not in _FAILED:
        return [str(refusal)], 1
    lines = [f"invalid partition specified: {subject}"] * (fault == Fault.QUEUE)
    return [*lines, str(refusal), f"Batch job submission failed: {_FAILED[fault]}"], 1
