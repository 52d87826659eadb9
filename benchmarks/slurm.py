"""A private one-node Slurm on loopback, set for throughput, to measure Fairway against.

It has no cgroups and no accounting, both of which would slow it. It needs root, and Debian's
slurm-wlm and munge.
"""

import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.starts import CORES
from tests.support.waiting import free_port, until

_DAEMONS = Path("/usr/sbin")
_SCHEDULING = {
    "batch_sched_delay": 0,
    "sched_min_interval": 0,
    "sched_interval": 1,
    "bf_interval": 1,
    "bf_max_time": 30,
    "bf_max_job_test": 100_000,
    "bf_resolution": 600,
}


def is_usable() -> bool:
    installed = all((_DAEMONS / name).exists() for name in ("munged", "slurmctld", "slurmd"))
    return installed and os.getuid() == 0


def _settings(root: Path) -> str:
    host = socket.gethostname().partition(".")[0]
    scheduling = ["bf_continue", *(f"{name}={value}" for name, value in _SCHEDULING.items())]
    settings = {
        "ClusterName": "benchmark",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmdPort": free_port(),
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "AuthInfo": f"socket={root}/munge",
        "StateSaveLocation": root,
        "SlurmdSpoolDir": root / "spool",
        "MailProg": "/bin/true",
        "ProctrackType": "proctrack/pgid",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core",
        "SlurmdParameters": "config_overrides",
        "ReturnToService": 2,
        "SchedulerParameters": ",".join(scheduling),
        "Epilog": "/bin/true",  # With one, the end of a job starts a pass without waiting a second.
        "EpilogMsgTime": 1,
        "MaxJobCount": 200_000,
        "MinJobAge": 2,
        "MessageTimeout": 30,
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs={CORES} RealMemory=64000",
        "PartitionName": "main Nodes=ALL Default=YES MaxTime=1-0",
    }
    for daemon in ("Slurmctld", "Slurmd"):
        settings |= {f"{daemon}PidFile": root / f"{daemon}.pid", f"{daemon}Debug": "error"}
        settings[f"{daemon}LogFile"] = root / f"{daemon}.log"
    return "".join(f"{name}={value}\n" for name, value in settings.items())


@contextmanager
def running() -> Iterator[dict[str, str]]:
    """Start the daemons, and yield the variables with which Slurm's commands find them."""
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        raise RuntimeError("Slurm listens where the host's name points, and that is not loopback")
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        root.chmod(0o755)
        (root / "spool").mkdir()
        (root / "slurm.conf").write_text(_settings(root))
        (root / "key").touch(0o600)
        (root / "key").write_bytes(os.urandom(64))
        variables = {"SLURM_CONF": str(root / "slurm.conf"), "PATH": "/usr/bin:/bin"}

        def start(name: str, *options: str) -> None:
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            daemon = subprocess.Popen([_DAEMONS / name, *options], env=variables, **quiet)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        def is_idle() -> bool:
            asked = subprocess.run(["sinfo", "-ho", "%t"], env=variables, capture_output=True)
            return asked.stdout == b"idle\n"

        files = [f"--{name}-file={root}/{name}" for name in ("key", "pid", "seed")]
        start(
            "munged",
            "--foreground",
            "--force",
            "--num-threads=10",
            f"--socket={root}/munge",
            *files,
        )
        until((root / "munge").exists, "munged")
        start("slurmctld", "-Dc")
        start("slurmd", "-Dc")
        until(is_idle, "Slurm's node")
        yield variables
