"""Reading a process's signal dispositions."""

import re
import signal


def ignored_signals(status):
    """The ignored signals in /proc/PID/status, less the two of libc that `make` leaves ignored."""
    mask = int(re.search(r"SigIgn:\s+(\w+)", status)[1], 16)
    return [number for number in signal.valid_signals() if mask >> (number - 1) & 1]
