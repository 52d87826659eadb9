"""Parts of the system that some tests use. A test whose part is missing is left out, and named."""

import functools
import glob
import os
import platform
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from nodes.agent import confinement
from nodes.agent.confinement import cgroupfs
from nodes.agent.daemon import systemd_scope

SSHD = "/usr/sbin/sshd"
SLAPD = "/usr/sbin/slapd"
NFT = "/usr/sbin/nft"
RELEASE = "f41474f"  # The commit of the last release, whose sites the tests upgrade.
CACHE = Path("/var/cache/fairway-tests")  # Filled by tests/install-system-packages.
OLD_SQLITE = CACHE / "sqlite/lib/libsqlite3.so.0"
NEW_SSHD = CACHE / "openssh/bin/sshd"
LIBPMI2 = "/usr/lib/*/libpmi2.so.0"
APPTAINER = CACHE / "apptainer/bin/apptainer"
PGBOUNCER = "/usr/sbin/pgbouncer"
_FROM_CONDA = "install micromamba and run tests/install-system-packages as root"
MPIS = ["openmpi5", *["intelmpi"] * (platform.machine() == "x86_64")]  # Those in CACHE.
QEMU = f"qemu-system-{platform.machine()}"


def postgres_directory():
    found = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")) or [shutil.which("initdb")]
    return found[-1] and os.path.dirname(found[-1])


def chromium():
    """Chromium's path. The headless shell opens a page in a quarter of the full browser's time."""
    names = ("chromium-headless-shell", "chromium", "chromium-browser")
    return next(filter(None, map(shutil.which, names)), None)


def programs(*names):
    return all(map(shutil.which, names))


def namespaces():
    if os.getuid() != 0 or not programs("ip", "unshare"):
        return False
    # In a mount namespace of its own, so that nothing of the probe is left.
    probe = "mkdir -p /run/netns && mount -t tmpfs none /run/netns && ip netns add probe"
    command = ["unshare", "--mount", "--uts", "--net", "sh", "-c", probe]
    return subprocess.run(command, capture_output=True).returncode == 0


def cgroups():
    """Whether an agent that a test starts gets cgroups. This process is not moved to find out."""
    if confinement.detect_backend(f"fairway-probe-{os.getpid()}").kind != "none":
        return True
    unified = cgroupfs.own_cgroups().get(cgroupfs.UNIFIED)
    if not (unified and os.getuid() == 0 and systemd_scope.is_offered()):
        return False
    return {"memory", "cpuset"} <= set(
        Path(unified.mount_point, "cgroup.controllers").read_text().split()
    )


def qemu():
    parts = [SSHD, CACHE / "kernel/modules", "/usr/lib/systemd/systemd-logind", "/usr/sbin/criu"]
    return programs(QEMU, "busybox", "setpriv", "dbus-daemon") and all(map(os.path.exists, parts))


def machines():
    """Whether a test machine can boot, and run this environment's libraries on its own Python."""
    version = f"/usr/bin/python3.{sys.version_info.minor}"
    parts = [version, SSHD, SLAPD, "/lib/systemd/systemd", "/usr/sbin/nginx", "/usr/sbin/logrotate"]
    is_installed = all(map(os.path.exists, parts)) and programs("sudo", "pg_ctlcluster")
    return is_installed and has("namespaces") and has("cgroups")


@functools.cache
def python(version):
    """The real path of that Python: what is on PATH may be a wrapper that needs this shell."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    places = [
        *glob.glob(f"{pyenv}/versions/{version}.*/bin/python"),  # It may be closed to this user.
        CACHE / f"python{version}/bin/python",
    ]
    for program in filter(None, map(shutil.which, [f"python{version}", *places])):
        command = [program, "-c", "import sys; print(sys.executable)"]
        if found := subprocess.run(command, capture_output=True, text=True).stdout.strip():
            return found
    return None


def release():
    command = ["git", "-C", Path(__file__).parent, "cat-file", "-e", RELEASE]
    return programs("git") and subprocess.run(command, capture_output=True).returncode == 0


PARTS = {
    "postgresql": (postgres_directory, "install postgresql"),
    "sshd": (lambda: os.path.exists(SSHD), "install openssh-server"),
    "chromium": (chromium, "install chromium"),
    "root": (lambda: os.getuid() == 0, "run as root, which can make a second Unix user"),
    "cgroups": (cgroups, "run as root on a machine with cgroup v1, or with v2 and systemd"),
    "fuse": (lambda: os.access("/dev/fuse", os.W_OK), "run as root on a kernel with FUSE"),
    "mpi": (
        lambda: programs("mpicc.openmpi", "mpicc.mpich"),
        "install openmpi-bin libopenmpi-dev mpich libmpich-dev gcc",
    ),
    "libpmi2": (lambda: glob.glob(LIBPMI2), "install libpmi2-0"),
    "xvfb": (lambda: programs("Xvfb", "xauth", "xdpyinfo"), "install xvfb xauth x11-utils"),
    "modules": (lambda: os.path.exists("/etc/profile.d/modules.sh"), "install environment-modules"),
    "namespaces": (namespaces, "run as root where `ip netns` and `unshare` work"),
    "qemu": (qemu, "run tests/install-system-packages as root, for QEMU, a kernel and CRIU"),
    "nginx": (
        lambda: os.path.exists("/usr/sbin/nginx") and programs("sudo", "openssl"),
        "install nginx-light sudo openssl",
    ),
    "machines": (machines, "run tests/install-system-packages as root on Debian, with its Python"),
    "openssl": (lambda: programs("openssl"), "install openssl"),
    "slapd": (
        lambda: os.path.exists(SLAPD) and programs("ldapadd", "openssl") and find_spec("ldap"),
        "install slapd ldap-utils openssl gcc python3-dev libldap-dev libsasl2-dev",
    ),
    "release": (release, "use a git clone with its whole history"),
    "curl": (lambda: programs("curl", "jq"), "install curl jq"),
    "nftables": (lambda: os.path.exists(NFT), "install nftables"),
    "pgbouncer": (lambda: os.path.exists(PGBOUNCER), "install pgbouncer"),
    "make": (lambda: programs("make"), "install make"),
    "old sqlite": (OLD_SQLITE.exists, _FROM_CONDA),
    "more mpis": (
        lambda: all((CACHE / name / "bin/mpirun").exists() for name in MPIS),
        _FROM_CONDA,
    ),
    "apptainer": (APPTAINER.exists, _FROM_CONDA),
    "new sshd": (NEW_SSHD.exists, _FROM_CONDA),
    **{
        f"python{version}": (
            functools.partial(python, version),
            f"install Python {version} on PATH or by pyenv, or {_FROM_CONDA}",
        )
        for version in ("3.9", "3.11", "3.14")
    },
}


@functools.cache
def has(name):
    return bool(PARTS[name][0]())
