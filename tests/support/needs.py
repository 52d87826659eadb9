"""Parts of the system that some tests use. A test whose part is missing is left out, and named."""

import functools
import glob
import os
import shutil
import subprocess

from nodes.agent import confinement

SSHD = "/usr/sbin/sshd"


def postgres_directory():
    found = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")) or [shutil.which("initdb")]
    return found[-1] and os.path.dirname(found[-1])


def chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


def programs(*names):
    return all(map(shutil.which, names))


def namespaces():
    if os.getuid() != 0 or not programs("ip", "unshare"):
        return False
    # In a mount namespace of its own, so that nothing of the trial is left.
    trial = "mkdir -p /run/netns && mount -t tmpfs none /run/netns && ip netns add trial"
    command = ["unshare", "--mount", "--uts", "--net", "sh", "-c", trial]
    return subprocess.run(command, capture_output=True).returncode == 0


PARTS = {
    "postgresql": (postgres_directory, "install postgresql"),
    "sshd": (lambda: os.path.exists(SSHD), "install openssh-server"),
    "chromium": (chromium, "install chromium"),
    "root": (lambda: os.getuid() == 0, "run as root, which can make a second Unix user"),
    "cgroups": (
        lambda: confinement.best(f"fairway-probe-{os.getpid()}").kind != "none",
        "run as root on a machine with cgroup v1",
    ),
    "mpi": (
        lambda: programs("mpicc.openmpi", "mpicc.mpich"),
        "install openmpi-bin libopenmpi-dev mpich libmpich-dev gcc",
    ),
    "xvfb": (lambda: programs("Xvfb", "xauth", "xdpyinfo"), "install xvfb xauth x11-utils"),
    "modules": (lambda: os.path.exists("/etc/profile.d/modules.sh"), "install environment-modules"),
    "namespaces": (namespaces, "run as root where `ip netns` and `unshare` work"),
}


@functools.cache
def has(name):
    return bool(PARTS[name][0]())
