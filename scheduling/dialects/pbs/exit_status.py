"""Exit statuses as PBS reports them, in `qstat -f`, in tracejob and in every job's mail."""

import signal

_SIGNAL_OFFSET = 256  # PBS reports an end by a signal as this plus the signal's number.
# PBS's JOB_EXEC_* codes for a job that the batch system could not start, or ended itself.
_FAILED_TO_START = -1
_RERUN = -11
_BY_CAUSE = {
    "memory": -27,
    "walltime": -29,
    "lost": -14,
    "launch": _FAILED_TO_START,
    "node": _FAILED_TO_START,
    "stagein": _FAILED_TO_START,
}


def attempt_status(cause: str, exit_code: int | None, signal_number: int | None) -> int:
    """Return the Exit_status of an attempt that has ended."""
    if cause in _BY_CAUSE:
        return _BY_CAUSE[cause]
    if signal_number:
        return _SIGNAL_OFFSET + signal_number
    if exit_code is not None:
        return exit_code
    # The attempt was stopped before its script could give a status.
    if cause == "cancelled":
        return _SIGNAL_OFFSET + signal.SIGTERM
    return _RERUN if cause == "requeue" else _FAILED_TO_START


def array_status(state: str, aborted_count: int) -> int:
    """Return the Exit_status of a whole array: 0, 1 if a subjob failed, or 2 if one was aborted."""
    if state == "completed":
        return 0
    return 2 if aborted_count else 1
