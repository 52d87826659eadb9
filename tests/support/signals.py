import re
import signal


def ignored_signals(status):
    """From /proc/PID/status, less the C library's own two, which `make` leaves ignored."""
    mask = int(re.search(r"SigIgn:\s+(\w+)", status)[1], 16)
    return [number for number in signal.valid_signals() if mask >> (number - 1) & 1]
