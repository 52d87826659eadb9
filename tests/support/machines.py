"""Whole machines for tests: each boots systemd, on a root file system that only it can change.

A machine's root is an overlay in memory over this one's, and its cgroups are beneath ours. It
cannot change the kernel's settings, modules or clock. Its first process dies with the one that
started it, and takes all the others along.
"""

import os
import shlex
import signal
import subprocess
import uuid
from pathlib import Path

from nodes.agent.confinement import cgroupfs
from tests.support.servers import children_of
from tests.support.waiting import until

BOOT = Path(__file__).with_name("machine_boot.sh")
_KINDS = ["--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup"]
_WITHHELD = "-sys_module,-sys_time,-sys_rawio,-sys_boot,-syslog,-mknod,-audit_control"
_ROOTS_VARIABLES = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root", "LANG": "C.UTF-8"}


class Machine:
    """A machine. `shared` maps its directories to ours, and `prepare` runs before systemd."""

    def __init__(self, network, name, shared, prepare=""):
        self.name, self.directory = name, network.directory / name
        self.directory.mkdir()
        self._cgroups = self._make_cgroups()
        joins = [f"echo $$ >{shlex.quote(path)}/cgroup.procs" for path in self._cgroups]
        command = ["sh", "-ec", "\n".join([*joins, 'exec "$@"']), "sh"]
        command += ["setpriv", "--pdeathsig=KILL", "unshare", *_KINDS, "--kill-child"]
        command += ["sh", BOOT, name, "/", self.directory, _WITHHELD, prepare]
        command += [
            word for pair in {"/etc/hosts": network.names, **shared}.items() for word in pair
        ]
        with open(self.directory / "log", "w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._holder = subprocess.Popen(command, env=_ROOTS_VARIABLES, cwd="/", **streams)
        network.hosts.append(self)
        until(self._has_systemd, lambda: f"{name} to boot: {(self.directory / 'log').read_text()}")
        self.address = network.plug_in(name, self.pid)
        self(f"ip address add {self.address}/24 dev eth0; ip link set eth0 up")

    def _make_cgroups(self):
        name = f"fairway-machine-{uuid.uuid4().hex[:12]}"
        made = sorted({f"{place.directory}/{name}" for place in cgroupfs.own_cgroups().values()})
        for path in map(Path, made):
            path.mkdir()
            for file in ("cpuset.cpus", "cpuset.mems"):  # In cgroup v1, they begin empty.
                if (path / "tasks").exists() and (path / file).exists():
                    (path / file).write_text((path.parent / file).read_text())
        return made

    def _has_systemd(self):
        assert self._holder.poll() is None, (self.directory / "log").read_text()
        self.pid = next(iter(children_of(self._holder.pid)), None)
        return self.pid and self.path("/run/systemd/private").exists()

    def path(self, inside):
        return Path(f"/proc/{self.pid}/root{inside}")

    def words(self, kinds=_KINDS):
        """The prefix that runs a command in the machine's namespaces and cgroups."""
        joins = [f"echo $$ >{shlex.quote(path)}/cgroup.procs 2>&-" for path in self._cgroups]
        enter = ["nsenter", f"--target={self.pid}", *kinds, "--root", "--wd"]
        within = ["setpriv", f"--bounding-set={_WITHHELD}", "env", "--chdir=/root"]
        return ["sh", "-c", "\n".join([*joins, 'exec "$@"']), "sh", *enter, *within]

    def run(self, script, stdin=""):
        command = [*self.words(), "bash", "-eo", "pipefail", "-c", script]
        options = {"capture_output": True, "text": True, "timeout": 200}
        return subprocess.run(command, env=_ROOTS_VARIABLES, input=stdin, **options)

    def __call__(self, script, stdin=""):
        """The output of a script of root's that must succeed."""
        done = self.run(script, stdin)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}\n{self.journal()}"
        return done.stdout

    def answering(self, script, answer):
        """Run a script at a terminal, and type the answer to its question."""
        command = shlex.quote(f"bash -eo pipefail -c {shlex.quote(script)}")
        return self(f"script --quiet --return --command {command} /dev/null", f"{answer}\n")

    def journal(self):
        return self.run(
            "journalctl | grep -v sudo | tail -n 20; tail /var/lib/fairway/logs/*"
        ).stdout

    def close(self):
        if self._holder.poll() is None:
            for pid in children_of(self._holder.pid):
                os.kill(pid, signal.SIGKILL)
            self._holder.wait()
        for path in self._cgroups:
            cgroupfs.remove(path)
