"""site.ssh_needs_job, with a real sshd and copies of this machine's PAM files in a test host."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.servers import Sshd
from tests.support.site import Shell
from tests.support.terminal import Terminal
from tests.support.waiting import until

PORT = 2222  # Beside the host's usual sshd, which does not use PAM.


class GuardedHost:
    """A host with a second sshd, whose PAM files and /run are the test's own."""

    def __init__(self, cluster, name, directory):
        self.cluster, self.host = cluster, cluster.hosts[name]
        self.pam, self.key = directory / "pam.d", directory / "key"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.key], check=True)
        shutil.chown(self.key, cluster.guest.name)
        for place in ("pam.d", "security"):
            shutil.copytree(f"/etc/{place}", directory / place)
            self._must(f"mount --bind {directory / place} /etc/{place}")
            assert self.host.run(f"test /etc/{place} -ef {directory / place}").returncode == 0
        self._must("mount -t tmpfs -o mode=755 tmpfs /run && mkdir /run/sshd")
        place = {"address": self.host.address, "inside": self.host.namespaces.enter, "port": PORT}
        key = Path(f"{self.key}.pub").read_text()
        self.sshd = Sshd(directory / "sshd", key, "UsePAM yes", **place)
        options = f"-F none -i {self.key} -o Port={PORT} -o BatchMode=yes -o LogLevel=INFO"
        (known := directory / "known").write_text(f"* {self.sshd.host_key}\n")
        self.options = f"{options} -o UserKnownHostsFile={known} -o HostKeyAlias=node"
        self.ssh = f"ssh {self.options} {self.host.address}"

    def _must(self, command):
        done = self.host.run(command)
        assert done.returncode == 0, done

    def set_rules(self, text):
        """Change the site's settings, and wait for the node to have them."""
        script = self.host.spool / "pam"

        def stored():
            with contextlib.suppress(FileNotFoundError):
                return script.read_text()

        before = stored()
        self.cluster.apply(f"[site]\n{text}")
        until(lambda: stored() != before, "the node's new rules")

    def install(self):
        return self.host.run(f"sh {self.host.spool}/pam install")

    def note(self):
        """What `fairway node list` says of this node."""
        lines = self.cluster.site.fairway("node", "list").stdout.splitlines()
        return next(line for line in lines if line.startswith(f"{self.host.name} "))

    def close(self):
        self.sshd.stop()
        self.set_rules("ssh_needs_job = false")
        self._must("umount -l /etc/pam.d /etc/security /run")


@pytest.fixture
def node(world, cluster):
    def make():
        node = GuardedHost(cluster, "n1", world.directory())
        node.set_rules("ssh_needs_job = true")
        until(lambda: "PAM is not set up" in node.note(), node.note)
        assert node.install().returncode == 0
        return node

    return world.once("guarded host", make, "close", within=Path(__file__))


def hold(user, options="", first=""):
    """Start a job on n1 that lasts until the barrier opens."""
    return user.begin(f"sbatch -w n1 -o out.%j {options}", f"#!/bin/sh\n{first}\n{user.barrier}")


def test_only_with_a_job_there_and_inside_it(cluster, node, user):
    user.begin("sbatch -w n2", f"#!/bin/sh\n{user.barrier}")
    for command in (f"{node.ssh} true", f"scp {node.options} /etc/hostname {node.host.address}:"):
        refused = user.run(command)
        assert refused.returncode == 255 and "you have no running job on n1" in refused.stderr
    show = "cat /proc/self/cgroup; grep Cpus_allowed /proc/self/status; echo $SLURM_JOB_ID $TMPDIR"
    job_id = hold(user, first=f"({show}) > inside")
    assert user(f"{node.ssh} '{show}'") == user.read("inside")
    assert user(f"{node.ssh} srun --overlap hostname") == "n1\n"
    user.write("file", "data")
    user(f"scp {node.options} file {node.host.address}:{user.directory}/copy")
    assert user.read("copy") == "data"
    terminal = Terminal(user, node.ssh)
    terminal.expect(f"This session is part of job {job_id}")
    burn = "python3 -c 'import time\nwhile time.process_time() < 1: pass'"
    user(f"{node.ssh} 'setsid sleep 999 >/dev/null 2>&1 </dev/null & sh'", burn)
    user.open_barrier()
    cluster.site.wait(job_id)
    assert terminal.process.wait(60) == 255
    terminal.close()
    assert int(user(f"sacct -nXP -j {job_id} -o TotalCPU").partition(":")[2][:2]) >= 1
    until(lambda: not cluster.leftovers(), cluster.leftovers)
    assert user.run(f"{node.ssh} true").returncode == 255
    until(lambda: "not in force" not in node.note(), node.note)


def test_a_session_is_suspended_and_limited_with_its_job(cluster, node, user):
    job_id = hold(user, "--mem=100M")
    session = user.start(f"{node.ssh} 'echo $$; exec cat'")
    status = Path(f"/proc/{int(session.stdout.readline())}/status")
    admin = Shell(cluster.site, cluster.site.directory)
    admin(f"scontrol suspend {job_id}")
    until(lambda: "T (stopped)" in status.read_text())
    assert "your job on n1 is suspended" in user.run(f"{node.ssh} true").stderr
    admin(f"scontrol resume {job_id}")
    assert session.communicate("awake\n")[0] == "awake\n"
    user.run(f"{node.ssh} python3", "b'x' * (300 << 20)")
    assert "memory" in cluster.site.wait(job_id)["reason"]


def test_a_session_sees_its_jobs_private_tmp(cluster, node, user):
    cluster.apply("[site]\nprivate_tmp = true")
    try:
        hold(user, first="echo script | tee /tmp/note > /dev/shm/note")
    finally:
        cluster.apply("[site]\nprivate_tmp = false")
    command = (
        f"cat /tmp/note /dev/shm/note; ls {user.directory}/reached; srun --overlap cat /tmp/note"
    )
    assert user(f"{node.ssh} '{command}'") == f"script\nscript\n{user.directory}/reached\nscript\n"
    assert node.host.run("ls /tmp/note /dev/shm/note").stdout == ""


def test_the_choice_among_several_jobs(node, user):
    ask = f"{node.ssh} 'echo $FAIRWAY_JOB_ID'"
    older, newer = (hold(user, "-N2 -w n1,n2") for _ in range(2))
    assert user(ask) == f"{newer}\n"
    (choice := user.home / ".fairway/ssh-job").parent.mkdir(exist_ok=True)
    choice.write_text(f"999999 {older}.hub\n")
    try:
        assert user(ask) == f"{older}\n"
        for job_id in (older, newer):
            for source in ("n1", "n2"):
                step = f"srun --jobid {job_id} --overlap -N1 -n1 -w {source}"
                assert user(f"{step} {ask}") == f"{job_id}\n"
    finally:
        choice.unlink()


def test_logins_need_neither_the_agent_nor_its_python(cluster, node, user):
    """The daemon and its links are stopped, and then the program that PAM runs is gone too."""
    root = Shell(cluster.site, cluster.site.directory)
    shutil.copy(node.key, root_key := cluster.site.directory / "root_key")
    as_root = f"{node.ssh.replace(str(node.key), str(root_key))} true"
    shepherd = int(user(f"srun --jobid {hold(user, first='echo $PPID > parent')} cat parent"))
    daemon = int(Path(f"/proc/{shepherd}/stat").read_text().rpartition(")")[2].split()[1])
    os.kill(daemon, signal.SIGSTOP)
    try:
        assert user(f"{node.ssh} 'echo $SLURMD_NODENAME'") == "n1\n"
    finally:
        os.kill(daemon, signal.SIGCONT)
    cluster.site.clear()
    for allowed in (user.account, f"@{cluster.guest.group}"):
        node.set_rules(f"""ssh_always_allowed = ["it's $(odd) *", "@no such", "{allowed}"]""")
        (code := node.host.spool / "code").rename(away := node.host.spool / "away")
        try:
            root(as_root)
            assert user(f"{node.ssh} 'echo in$FAIRWAY_JOB_ID'") == "in\n"
        finally:
            away.rename(code)
    node.set_rules("""ssh_always_allowed = ["*", "@no such"]""")
    assert user.run(f"{node.ssh} true").returncode == 255
    node.set_rules("ssh_needs_job = false\nssh_always_allowed = []")
    user(f"{node.ssh} true")
    node.set_rules("ssh_needs_job = true")


def test_the_lines_go_after_pam_systemd_and_before_users_own_variables(node):
    path = node.pam / "sshd"
    installed = path.read_text()
    assert node.install().returncode == 0 and path.read_text() == installed
    order = [
        "account include fairway",
        "common-session",
        "session include fairway",
        "user_readenv=1",
    ]
    positions = [installed.index(text) for text in order if text in installed]
    assert positions == sorted(positions) and len(positions) >= 3
    unsafe = "session optional pam_env.so user_readenv=1\nsession optional pam_systemd.so\n"
    try:
        path.write_text(unsafe)
        assert "pam_systemd comes after" in node.install().stderr and path.read_text() == unsafe
    finally:
        path.write_text(installed)
