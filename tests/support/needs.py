"""Parts of the system that some tests use. A test whose part is missing is left out, and named."""

import functools
import glob
import os
import shutil

from nodes.agent import confinement

SSHD = "/usr/sbin/sshd"


def postgres_directory():
    found = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")) or [shutil.which("initdb")]
    return found[-1] and os.path.dirname(found[-1])


def chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


PARTS = {
    "postgresql": (postgres_directory, "install postgresql"),
    "sshd": (lambda: os.path.exists(SSHD), "install openssh-server"),
    "chromium": (chromium, "install chromium"),
    "root": (lambda: os.getuid() == 0, "run as root, which can make a second Unix user"),
    "cgroups": (
        lambda: confinement.best(f"fairway-probe-{os.getpid()}").kind != "none",
        "run as root on a machine with cgroup v1",
    ),
}


@functools.cache
def has(name):
    return bool(PARTS[name][0]())
