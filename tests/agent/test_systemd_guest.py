"""A node with real systemd, logind and sshd, on each version of cgroups.

Booting is slow, so each test is a series of steps on one machine.
"""

import os
import shutil
from contextlib import ExitStack

import pytest

from nodes.ssh.agent_package import agent_archive
from tests.agent import cgroup_checks, hardware_checks, ssh_sessions, transparent_checkpoints
from tests.support.guest_vm import TIMEOUT_SECONDS, GuestVm
from tests.support.hardware import add_card
from tests.support.site import ENDED, Shell
from tests.support.waiting import until

pytestmark = [pytest.mark.needs("qemu", "root"), pytest.mark.timeout(4 * TIMEOUT_SECONDS)]


class GuestSite:
    """A site whose node is the guest, and a shell in the directory that the two share."""

    def __init__(self, world, site, stack, version):
        self.site, self.sh, self.version = site, Shell(site, world.directory()), version
        key = site.public_key()
        self.vm = GuestVm(world.directory(), self.sh.directory, key, cgroup_version=version)
        stack.callback(self.vm.stop)
        stack.callback(lambda: site.process and site.down())
        self.vm.wait_for_boot()

    def up(self):
        # Two cards that only the driver's files know of. Their devices are those of others.
        add_card(self.sh.directory, "0000:01:00.0", 0, "GPU-a", numa_node=1)
        add_card(self.sh.directory, "0000:02:00.0", 1, "GPU-b", numa_node=0)
        self.vm(
            f"mount --bind {self.sh.directory}/proc/driver /proc/driver"
            f" && mount --bind {self.sh.directory}/sys/bus/pci/devices /sys/bus/pci/devices"
            " && mknod /dev/nvidia0 c 1 5 && mknod /dev/nvidia1 c 1 7"
        )
        node = f'[[nodes]]\nname = "root"\ngpus = 2\n{self.vm.node_keys()}'
        self.site.up(f'[defaults]\nmem = "100MB"\n{node}[[users]]\nname = "ada"\n')

    def until(self, condition, what):
        def explain():
            logs = self.vm("cat /var/spool/fairway/*/agent.log /var/tmp/*/agent.log; true")
            return f"{what}\n{self.site.log()}\n{logs}\n{self.vm.log()}"

        return until(condition, explain, TIMEOUT_SECONDS)

    def until_gone(self, pid):
        self.until(lambda: self.vm(f"test -e /proc/{pid} || echo gone"), f"{pid} to end")

    def result(self, job_id):
        return self.until(
            lambda: (job := self.site.job(job_id))["state"] in ENDED and job, "the end"
        )

    def begin(self, user="root", options=""):
        """Start a job that waits. Return its id and the pids of script, shepherd and daemon."""
        self.sh.directory.chmod(0o777)
        script = f"""#!/bin/sh
#SBATCH --no-requeue -w {user} -o out.%j {options}
mkfifo /tmp/input; exec 3<> /tmp/input
echo $$ $PPID $(cut -d' ' -f4 /proc/$PPID/stat) .
read word <&3; echo $word; exit 6
"""
        self.vm("rm -f /tmp/input")
        request = {"script": script, "workdir": str(self.sh.directory)}
        job_id = self.site.api("POST", "jobs/", user=user, json=request).json()["id"]
        out = self.sh.directory / f"out.{job_id}"
        self.until(lambda: out.exists() and "." in out.read_text(), "the job to start")
        return job_id, *map(int, out.read_text().split()[:3])

    def cgroup_of(self, pid):
        lines = [line.split(":", 2) for line in self.vm(f"cat /proc/{pid}/cgroup").splitlines()]
        path = {name: path for _, name, path in lines}["" if self.version == 2 else "memory"]
        return path.removesuffix("/main")  # A job's script is in that leaf of the job's cgroup.

    def cgroups(self, pattern):
        """The names, in any hierarchy, that match."""
        found = self.vm(f"find /sys/fs/cgroup -ignore_readdir_race -type d -name '{pattern}'; true")
        return set(map(os.path.basename, found.split()))

    def end_agents_sessions(self):
        """Stop sshd, and have logind kill all that is in any session but the test's own."""
        self.vm("systemctl stop ssh")
        own = self.vm("echo session-$XDG_SESSION_ID.scope").strip()
        others = self.cgroups("session-*.scope") - {own}
        assert others
        for name in others:  # One may have ended by itself meanwhile.
            self.vm(f"loginctl terminate-session {name[len('session-') : -len('.scope')]}; true")
        self.until(lambda: self.cgroups("session-*.scope") == {own}, "the sessions to be empty")


@pytest.fixture
def boot(world, new_site):
    with ExitStack() as stack:
        yield lambda version: GuestSite(world, new_site(), stack, version)


def pytest_generate_tests(metafunc):
    """Other tests run v1, though without systemd."""
    metafunc.parametrize("version", [2, 1] if metafunc.config.getoption("both_setups") else [2])


def test_cgroups_under_systemd(boot, version, request):
    """The guest is emulated and slow, so the rarer cases wait for --both-setups."""
    guest, is_thorough = boot(version), request.config.getoption("both_setups")
    if version == 2:
        the_cgroup_backend_passes_its_checks(guest)
    guest.up()
    a_job_has_its_cpu_its_card_and_no_more_than_its_memory(guest)
    if version == 2:
        guest.site.apply("[site]\nprivate_tmp = true")  # A job that CRIU saves does without.
        transparent_checkpoints.a_program_that_knows_nothing_of_them_counts_on(guest)
        transparent_checkpoints.what_is_unsafe_is_refused_with_a_warning_to_the_job(guest)
        ssh_sessions.a_session_leaves_its_scope_for_the_job(guest)
    hardware_checks.jobs_get_whole_cores_and_tasks_are_bound_within_them(guest)
    hardware_checks.a_card_and_a_mig_instance_are_different_devices(guest)
    a_job_outlives_the_session_that_started_the_agent(guest, "root")
    if is_thorough:
        a_successor_salvages_the_job_and_the_old_scope_goes(guest)
        if version == 2:
            an_account_that_lingers_gets_a_scope_too(guest)
        without_a_scope_jobs_run_but_end_with_the_session(guest)
    assert "Traceback" not in guest.site.log() + guest.vm("cat /var/spool/fairway/*/agent.log")


def the_cgroup_backend_passes_its_checks(guest):
    here = guest.sh.directory
    (here / "agent.pyz").write_bytes(agent_archive().content)
    shutil.copy(cgroup_checks.__file__, here)
    names = [
        each.__name__
        for each in cgroup_checks.FOR_ALL + cgroup_checks.FOR_CGROUPS + cgroup_checks.FOR_V2
    ]
    command = f"python3 -IS {here}/cgroup_checks.py {here}/agent.pyz 'cgroup v2' --in-scope"
    passed = guest.vm(f"systemd-run --scope -q -p Delegate=yes {command} {' '.join(names)}")
    assert passed.split() == names


def a_job_has_its_cpu_its_card_and_no_more_than_its_memory(guest):
    script = """#!/bin/sh
        taskset -pc 0-7 $$ > /dev/null; env -u OMP_NUM_THREADS nproc
        for card in 0 1; do true 2> /dev/null < /dev/nvidia$card && echo opens || echo denied; done
        echo $CUDA_VISIBLE_DEVICES $(ulimit -l) $(ulimit -Hs)
        dd if=/dev/zero of=/dev/null bs=200M count=1 2> /dev/null
        exit 0
        """
    job = guest.result(guest.sh.submit("sbatch -o out -e err --gres=gpu:1 --mem=30M", script))
    assert guest.sh.read("out").split() == ["2", "opens", "denied", "0", *["unlimited"] * 2], job
    assert "more than its 30 MB of memory" in job["reason"]
    assert job["state"] == "failed"


def a_job_outlives_the_session_that_started_the_agent(guest, user):
    job_id, script, shepherd, _ = guest.begin(user)
    scope = os.path.dirname(guest.cgroup_of(script))
    assert os.path.basename(scope).startswith("fairway-agent-")
    assert guest.cgroup_of(shepherd) == scope + "/fairway-agent" * (guest.version == 2)
    guest.end_agents_sessions()
    guest.vm(f"kill -0 {script} && echo unreported >> /tmp/input")
    guest.until_gone(shepherd)
    assert guest.site.job(job_id)["state"] not in ENDED
    guest.vm("systemctl start ssh")
    assert guest.result(job_id)["exit_status"] == 6
    assert guest.sh.read(f"out.{job_id}").endswith("unreported\n")


def a_successor_salvages_the_job_and_the_old_scope_goes(guest):
    job_id, script, shepherd, daemon = guest.begin()
    # Only its cgroup shows that this process is the job's.
    old_scope, name = guest.cgroup_of(script).split("/")[-2:]
    join = (
        f"for procs in $(find /sys/fs/cgroup -name {name}); do echo $! > $procs/cgroup.procs; done"
    )
    stray = int(guest.vm(f"sleep 999 > /dev/null 2>&1 & {join}; echo $!"))
    guest.vm(f"kill -KILL {daemon}")
    scopes = guest.until(
        lambda: len(found := guest.cgroups("fairway-agent-*.scope")) == 2 and found, "a new scope"
    )
    guest.vm(f"kill -KILL {shepherd}")
    assert "the process that watched it was killed" in guest.result(job_id)["reason"]
    assert guest.cgroups(name) == set()
    guest.until_gone(stray)
    # In v1 systemd may never learn that a scope has emptied.
    processes = f"find /sys/fs/cgroup -path '*/{old_scope}/cgroup.procs' -exec cat {{}} +; true"
    guest.until(lambda: not guest.vm(processes), "the old scope to empty")
    if guest.version == 2:
        left = scopes - {old_scope}
        guest.until(lambda: guest.cgroups("fairway-agent-*.scope") == left, "the old scope to go")


def an_account_that_lingers_gets_a_scope_too(guest):
    guest.vm("loginctl enable-linger ada")
    node = f'[[nodes]]\nname = "ada"\n{guest.vm.node_keys("ada")}'
    text = f'[defaults]\nmem = "100MB"\n{node}[[users]]\nname = "ada"\n'
    guest.site.fairway("site", "apply", guest.site.site_file(text))
    a_job_outlives_the_session_that_started_the_agent(guest, "ada")


def without_a_scope_jobs_run_but_end_with_the_session(guest):
    job_id, _, _, daemon = guest.begin()
    guest.vm(
        f"mount --bind /bin/false /usr/bin/systemd-run; kill -KILL {daemon}; echo > /tmp/input"
    )
    assert guest.result(job_id)["exit_status"] == 6
    _, script, _, daemon = guest.begin()
    session, job = guest.cgroup_of(daemon), guest.cgroup_of(script)
    assert os.path.basename(session).startswith("session-")
    # In v2 the session's cgroup cannot be divided without changing it.
    assert session == (job if guest.version == 2 else os.path.dirname(job))
    assert "systemd gave the agent no scope" in guest.vm("cat /var/spool/fairway/*/agent.log")
    guest.end_agents_sessions()
    guest.until_gone(script)
