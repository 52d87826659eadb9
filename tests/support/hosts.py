"""Hosts for tests: each has its own network, name, mounts and sshd. For root only.

They share this machine's processes, accounts and files. A namespace is held by a process that
reads a pipe from ours, so the network goes away even if the tests are killed.
"""

import contextlib
import errno
import ipaddress
import itertools
import json
import os
import pwd
import shlex
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

from tests.support import needs
from tests.support.servers import Sshd
from tests.support.waiting import until

# Reserved for tests of networks by RFC 2544.
ADDRESSES = ipaddress.ip_network("198.18.0.0/15")
IP = shutil.which("ip", path="/usr/sbin:/sbin:/usr/bin:/bin") or "ip"


def _must(*command):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    assert done.returncode == 0, done
    return done.stdout


class _Namespaces:
    """Linux namespaces, which last as long as the process that holds them."""

    def __init__(self, kinds, script):
        """Make namespaces of these kinds, and run `script` in them."""
        command = ["unshare", *kinds, "sh", "-ec", f"{script}\necho ready\nexec cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._holder = subprocess.Popen(command, cwd="/", text=True, **pipes)
        said = self._holder.stdout.readline()
        assert said == "ready\n", said + self._holder.communicate()[0]
        self.pid = self._holder.pid
        self.enter = ["nsenter", f"--target={self.pid}", *kinds]
        self._network = os.readlink(f"/proc/{self.pid}/ns/net")

    def ip(self, command):
        _must(*self.enter, IP, *command.split())

    def prefix(self, account=None):
        """The prefix with which root runs a command here, keeping its variables and directory."""
        enter = f'exec {shlex.join(self.enter)} env --chdir="$PWD" "$@"'
        words = ["sh", "-c", enter, "sh"]
        if account:
            entry = pwd.getpwnam(account)
            words += ["setpriv", f"--reuid={entry.pw_uid}", f"--regid={entry.pw_gid}"]
            words += ["--init-groups"]
        return words

    def pids(self):
        found = []
        for entry in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{entry}/ns/net") == self._network:
                    found.append(int(entry))
        return [pid for pid in found if pid != self.pid]

    def _kill_some(self):
        for pid in (pids := self.pids()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return not pids

    def kill_all(self):
        until(self._kill_some, lambda: f"the end of {self.pids()}")

    def close(self):
        # The holder goes last: after it, the namespace's number may be given to another.
        self.kill_all()
        self.let_go()

    def let_go(self):
        self._holder.kill()
        self._holder.communicate()


class Disks:
    """Small file systems, which only the processes that are started with `prefix()` see."""

    def __init__(self):
        self._namespaces = _Namespaces(["--mount"], "")
        self.prefix, self.close = self._namespaces.prefix, self._namespaces.let_go

    def add(self, path, size, options="mode=755"):
        mount = ["mount", "--mkdir", "-t", "tmpfs", "-o", f"size={size},{options}", "tmpfs", path]
        _must(*self._namespaces.enter, *mount)

    def outside(self, path):
        """The path by which this process reaches a file on one of these file systems."""
        return Path(f"/proc/{self._namespaces.pid}/root{path}")

    def fill(self, path):
        with open(self.outside(path) / "filling", "ab", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def free_space(self, path):
        (self.outside(path) / "filling").unlink()


class Network:
    """A bridge in a namespace of its own, with a cable to this machine and one to each host."""

    def __init__(self, directory):
        self.directory, self.hosts, self._numbers = directory, [], itertools.count(2)
        directory.mkdir(exist_ok=True)
        self.names = directory / "hosts"
        self.names.write_text("127.0.0.1 localhost\n")
        self._switch = _Namespaces(["--net"], f"{IP} link add name switch up type bridge")
        self._cable, self.subnet = self._claim_subnet()
        self.address = str(self.subnet[1])
        self._switch.ip("link set uplink master switch up")
        _must(IP, "address", "add", f"{self.address}/24", "dev", self._cable)
        _must(IP, "link", "set", self._cable, "up")

    def _claim_subnet(self):
        """The cable is named after its subnet, so the kernel gives each to one process only."""
        routes = json.loads(_must(IP, "-4", "-json", "route", "show", "table", "all"))
        used = [ipaddress.ip_network(r["dst"], False) for r in routes if r["dst"] != "default"]
        refusal = "this machine has routes to them all"
        for number, subnet in enumerate(ADDRESSES.subnets(new_prefix=24)):
            if any(subnet.overlaps(other) for other in used):
                continue
            cable = f"fairway{number}"
            command = f"link add {cable} type veth peer name uplink netns {self._switch.pid}"
            done = subprocess.run([IP, *command.split()], capture_output=True, text=True)
            if done.returncode == 0:
                return cable, subnet
            refusal = done.stderr
        self._switch.close()
        raise AssertionError(f"no subnet of {ADDRESSES} can be had: {refusal}")

    def host(self, name, authorised_key, hide=()):
        """Start a host. On it, each directory in `hide` is empty."""
        self.hosts.append(host := Host(self, name, hide))
        host.address = self.plug_in(name, host.namespaces.pid)
        host.boot(authorised_key)
        return host

    def plug_in(self, name, pid):
        """Give a process's network namespace an `eth0`. Returns the address that it is to have."""
        number = next(self._numbers)
        self.add_name(name, address := str(self.subnet[number]))
        self._switch.ip(f"link add port{number} type veth peer name eth0 netns {pid}")
        self._switch.ip(f"link set port{number} master switch up")
        return address

    def add_name(self, name, address):
        with open(self.names, "a") as names:  # In place, since the hosts have it mounted.
            names.write(f"{address} {name}\n")

    def close(self):
        if not self._switch:
            return
        for host in self.hosts:
            host.close()
        _must(IP, "link", "delete", self._cable)
        self._switch.close()
        self._switch = None
        shutil.rmtree(self.directory)


class Host:
    """A host on the network, with its own name, /dev/shm, spool and scratch directory."""

    def __init__(self, network, name, hide):
        self.name, self.address, self.sshd = name, None, None
        self.directory = network.directory / name
        self.spool, self.scratch = self.directory / "spool", self.directory / "scratch"
        self.scratch.mkdir(parents=True)
        (sysfs := self.directory / "sys").mkdir()
        steps = [
            ["hostname", name],
            ["mount", "--bind", network.names, "/etc/hosts"],
            ["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"],
            # MPI libraries find the interfaces in /sys, which shows those of whoever mounted it.
            ["mount", "-t", "sysfs", "sysfs", sysfs],
            ["mount", "--rbind", "/sys/fs/cgroup", sysfs / "fs/cgroup"],
            ["mount", "--move", sysfs, "/sys"],
            *(["mount", "-t", "tmpfs", "tmpfs", path] for path in hide),
            ["mkdir", "-p", "/run/sshd"],
        ]
        script = "\n".join(shlex.join(map(str, step)) for step in steps)
        self.namespaces = _Namespaces(["--net", "--uts", "--mount"], script)

    def boot(self, authorised_key):
        self.namespaces.ip("link set lo up")
        self.namespaces.ip(f"address add {self.address}/24 dev eth0")
        self.namespaces.ip("link set eth0 up")
        place = {"address": self.address, "inside": self.namespaces.enter}
        self.sshd = Sshd(self.directory / "sshd", authorised_key, **place)
        self.login, self.host_key = self.sshd.login, self.sshd.host_key

    @property
    def keys(self):
        """The lines of a site file that say how to reach this host."""
        values = {"ssh": self.login, "host_key": self.host_key}
        values |= {"spool": self.spool, "scratch": self.scratch}
        return "".join(f'{key} = "{value}"\n' for key, value in values.items())

    def prefix(self, account=None):
        return self.namespaces.prefix(account)

    def run(self, command, account=None):
        """Run a shell line, or a list of arguments, on this host."""
        words = ["bash", "-c", command] if isinstance(command, str) else command
        words = [*self.prefix(account), *words]
        return subprocess.run(words, cwd="/", capture_output=True, text=True, timeout=200)

    def pids(self):
        return self.namespaces.pids()

    def cut_off(self):
        """Drop every packet that comes to this host, with no reply to the sender."""
        chain = "add chain inet cut inbound { type filter hook input priority 0; policy drop; }"
        _must(*self.namespaces.enter, needs.NFT, f"add table inet cut; {chain}")

    def reconnect(self):
        _must(*self.namespaces.enter, needs.NFT, "delete table inet cut")

    def crash(self):
        """Kill the host's processes and change its boot id. `sshd.start()` brings it back."""
        for pid in self.pids():  # So that none lives to see another die.
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
        self.sshd.stop()
        self.namespaces.kill_all()
        (boot_id := self.directory / f"boot-{uuid.uuid4()}").write_text(f"{uuid.uuid4()}\n")
        _must(*self.namespaces.enter, "mount", "--bind", boot_id, "/proc/sys/kernel/random/boot_id")

    def close(self):
        if self.sshd:
            self.sshd.stop()
        self.namespaces.close()
