"""The exit statuses that PBS users' scripts look for."""

import pytest

from scheduling.dialects.pbs import exit_status


@pytest.mark.parametrize(
    ("cause", "exit_code", "signal", "status"),
    [
        ("exit", 0, None, 0),
        ("exit", 3, None, 3),
        ("signal", None, 11, 267),
        ("walltime", None, 15, -29),
        ("memory", 137, None, -27),
        ("lost", None, None, -14),
        ("stagein", None, None, -1),
        ("cancelled", None, None, 271),
        ("cancelled", 5, None, 5),
        ("requeue", None, None, -11),
        ("", None, None, -1),
    ],
)
def test_an_attempts_status(cause, exit_code, signal, status):
    assert str(exit_status.attempt_status(cause, exit_code, signal)) == str(status)


def test_an_arrays_status_tells_failed_subjobs_from_aborted_ones():
    assert exit_status.array_status("completed", 0) == 0
    assert exit_status.array_status("failed", 0) == 1
    assert exit_status.array_status("failed", 1) == 2
