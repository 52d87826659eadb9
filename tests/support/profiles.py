"""Keeping the tester's own shell profile out of the tests.

Each PBS or Grid Engine job and each SSH command would read it. What it prints or puts on PATH could
change a result, and a version manager in it costs several times as much as the job.
"""

import ctypes
import os
import pwd
import subprocess
from pathlib import Path

_CLONE_NEWNS = 0x20000


def hide_own_profile():
    """Hide the profile from this process and its children, if it may make a mount namespace."""
    home = Path(pwd.getpwuid(os.getuid()).pw_dir)
    names = (".bash_profile", ".bash_login", ".profile", ".bashrc")
    files = [home / name for name in names if (home / name).is_file()]
    if not files or ctypes.CDLL(None).unshare(_CLONE_NEWNS):
        return
    # Without this, the mounts below could spread to the rest of the machine.
    if subprocess.run(["mount", "--make-rslave", "/"], capture_output=True).returncode == 0:
        for file in files:
            subprocess.run(["mount", "--bind", os.devnull, file], check=True)
