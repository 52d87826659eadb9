"""The whole agent on a node that has only Python 3.9, and on one that has no cgroups."""

import os
import signal
from pathlib import Path

import pytest

from nodes.agent.daemon import systemd_scope
from nodes.agent.job import shepherd_pool
from tests.agent.cgroup_checks import state_of
from tests.backup.support import migrated
from tests.support import needs
from tests.support.signals import ignored_signals
from tests.support.site import Shell
from tests.support.waiting import is_alive, until

MUST_HIDE_CGROUPS = needs.has("cgroups") or systemd_scope.is_offered()
HIDE_CGROUPS = 'mount -t tmpfs none /sys/fs/cgroup && exec "$@"'
NODES = [
    pytest.param("python3.9", marks=pytest.mark.needs("python3.9", "sshd")),
    pytest.param("no-cgroups", marks=pytest.mark.needs(*["namespaces"] * MUST_HIDE_CGROUPS)),
]
# It forks twice, and leaves the session and the job's variables behind.
ESCAPE = (
    "(env -i setsid sh -c 'echo $$ > stray; exec sleep 999' &)\n"
    "until [ -s stray ]; do sleep .02; done\n"
)


def start_site(world, node):
    site = migrated(world.new_site("sqlite"))
    keys = site.node_keys(ssh=node == "python3.9")
    if site.sshd:
        (programs := world.directory()).joinpath("python3").symlink_to(needs.python("3.9"))
        site.sshd.stop()
        with open(site.sshd.directory / "config", "a") as config:
            # Another home, so that no start-up file of the account's changes the PATH.
            config.write(f"SetEnv PATH={programs}:/usr/bin:/bin HOME={programs}\n")
        site.sshd.start()
    elif MUST_HIDE_CGROUPS:
        site.program = ["unshare", "--mount", "sh", "-c", HIDE_CGROUPS, "sh", *site.program]
    return site.up(
        f'[site]\nkill_delay = "00:00:01"\n[[nodes]]\nname = "n01"\ncpus = 4\nmem = "8GB"\n{keys}'
    )


@pytest.fixture(params=NODES)
def node(request):
    return request.param


@pytest.fixture
def site(world, node):
    site = world.once(node, lambda: start_site(world, node), "close", within=__file__)
    yield site
    site.clear()
    assert "Traceback" not in site.log(), site.log()


@pytest.fixture
def sh(world, site):
    return Shell(site, world.directory())


def begin(sh, options=""):
    """Start a job that waits. Return its id and the pids of script, stray, shepherd and daemon."""
    daemon = "$(cut -d' ' -f4 /proc/$PPID/stat)"
    script = f"#!/bin/sh\n{ESCAPE}echo $$ $(cat stray) $PPID {daemon} > pids\n{sh.barrier}exit 6"
    job_id = sh.begin(f"sbatch {options}", script)
    return job_id, *map(int, sh.read("pids").split())


def test_the_node_is_what_it_is_said_to_be(sh, node):
    _, script, _, shepherd, _ = begin(sh)
    if node == "python3.9":
        assert os.path.samefile(f"/proc/{shepherd}/exe", needs.python("3.9"))
    else:
        cgroups = [Path(f"/proc/{pid}/cgroup").read_text() for pid in (script, shepherd)]
        assert cgroups[0] == cgroups[1]


def test_a_job_runs_on_its_cpus_and_leaves_only_its_output(sh):
    script = f"#!/bin/sh\n{ESCAPE}env -u OMP_NUM_THREADS nproc; touch $TMPDIR/x; echo é >&2"
    job_id = sh.finish("sbatch -o out", script)
    assert sh.read("out") == sh(f"qcat {job_id}") == "1\né\n"
    assert not is_alive(int(sh.read("stray")))
    assert list(sh.site.scratch.iterdir()) == []


@pytest.mark.needs("mpi")
def test_open_mpi_keeps_to_the_jobs_cpus(sh):
    begin(sh)  # It has the first CPU, to which Open MPI would bind a rank.
    show = "grep Cpus_allowed_list /proc/self/status"
    sh.finish("sbatch -o out", f"#!/bin/sh\n{show}\nmpirun.openmpi --allow-run-as-root {show}")
    of_script, of_rank = sh.read("out").splitlines()
    assert of_rank == of_script


def shepherd_of(sh, script="true", **variables):
    """Runs a job. Returns its shepherd's pid, and the record of its attempt."""
    job_id = sh.finish("sbatch -o out", f"#!/bin/sh\necho $PPID > pid\n{script}", **variables)
    return int(sh.read("pid")), sh.site.api("GET", f"jobs/{job_id}/attempts/").json()[0]


def test_a_reused_shepherd_brings_nothing_from_its_last_job(sh):
    hog = "x = b'x' * 100_000_000\nimport time\nwhile time.process_time() < .3: pass"
    show = "ls /proc/$$/fd; grep SigIgn /proc/$$/status"

    def two_jobs_of_one_shepherd():
        first, before = shepherd_of(sh, f'/usr/bin/python3 -IS -c "{hog}"')
        second, after = shepherd_of(sh, show)
        return first == second and (before, after)

    before, after = until(two_jobs_of_one_shepherd)
    assert before["peak_mem_bytes"] > 100e6 > 50e6 > after["peak_mem_bytes"]
    assert before["cpu_seconds"] > 0.29 > after["cpu_seconds"]
    assert sh.read("out").split()[:-2] == ["0", "1", "10", "2"]
    assert ignored_signals(sh.read("out")) == []


def test_a_killed_idle_shepherd_costs_no_job_and_none_outlives_the_daemon(sh):
    os.kill(idle := shepherd_of(sh)[0], signal.SIGKILL)
    until(lambda: not is_alive(idle))
    idle, attempt = shepherd_of(sh, "cut -d' ' -f4 /proc/$PPID/stat")
    assert attempt["exit_status"] == 0
    connections = sh.site.log().count("is connected")
    os.kill(int(sh.read("out")), signal.SIGKILL)
    until(lambda: not is_alive(idle), "the idle shepherd to exit")
    until(lambda: sh.site.log().count("is connected") > connections, "a new daemon")


def test_a_request_too_large_for_an_idle_shepherd_gets_a_new_one(sh):
    idle, _ = shepherd_of(sh)
    half = "x" * (shepherd_pool.MAX_BYTES // 2)  # Each half is small enough to go in the request.
    shepherd, attempt = shepherd_of(sh, f"# {half}\necho whole", HALF=half)
    assert (shepherd != idle, attempt["exit_status"], sh.read("out")) == (True, 0, "whole\n")


def test_the_walltime_ends_a_job_that_ignores_the_first_signal(sh):
    job = sh.site.wait(sh.submit("qsub -l walltime=00:00:01", "trap '' TERM; sleep 999"))
    assert job["state"] == "failed" and "walltime" in job["reason"]


def test_a_job_over_its_memory_is_killed(sh):
    script = "#!/usr/bin/python3\nimport time\nx = b'x' * 200_000_000\ntime.sleep(999)"
    job = sh.site.wait(sh.submit("sbatch --mem=50M", script))
    assert job["exit_status"] == 137 and "more than its 50 MB of memory" in job["reason"]


def test_suspend_resume_and_cancel_reach_every_process(sh):
    job_id, script, stray, _, _ = begin(sh)
    sh.site.wait(job_id, "running")
    sh(f"scontrol suspend {job_id}")
    until(lambda: state_of(stray) == "T", "the job to stop")
    sh(f"scontrol resume {job_id}")
    until(lambda: state_of(stray) == "S", "the job to go on")
    sh(f"scancel {job_id}")
    assert sh.site.wait(job_id)["state"] == "cancelled"
    until(lambda: not is_alive(script) and not is_alive(stray), "the processes to end")


def test_an_adopted_session_is_counted_and_ends_with_the_job(sh):
    """A shell stands in for sshd. tests/cluster/test_ssh_access.py has the real one."""
    job_id, _, _, shepherd, _ = begin(sh)
    [archive] = sh.site.spool.glob("code/*.pyz")
    join = f"{os.readlink(f'/proc/{shepherd}/exe')} -IS {archive} pam {sh.site.spool} join"
    burn = "python3 -c 'import time\nwhile time.process_time() < .5: pass'"
    escape = ESCAPE.replace("stray", "left")
    session = sh.start(f"{join}; {burn}; {escape}nproc > cores; read -r", PAM_USER=sh.account)
    assert sh.wait_for("cores", "\n") == "1\n"
    sh(f"scontrol suspend {job_id}")
    until(lambda: state_of(session.pid) == "T", "the session to stop")
    sh(f"scontrol resume {job_id}")
    sh.open_barrier()
    sh.site.wait(job_id)
    assert session.wait(60) == -signal.SIGKILL and not is_alive(int(sh.read("left")))
    assert f"part of job {job_id}" in session.communicate()[0]
    assert sh.site.api("GET", f"jobs/{job_id}/attempts/").json()[0]["cpu_seconds"] > 0.45


def test_a_job_outlives_its_daemon(sh):
    job_id, _, stray, _, daemon = begin(sh)
    connections = sh.site.log().count("is connected")
    os.kill(daemon, signal.SIGKILL)
    until(lambda: sh.site.log().count("is connected") > connections, "a new daemon")
    sh.open_barrier()
    assert sh.site.wait(job_id)["exit_status"] == 6
    assert not is_alive(stray)


def test_no_process_outlives_a_killed_shepherd(sh):
    job_id, script, stray, shepherd, _ = begin(sh, "--no-requeue")
    os.kill(shepherd, signal.SIGKILL)
    assert "the process that watched it was killed" in sh.site.wait(job_id)["reason"]
    until(lambda: not is_alive(script) and not is_alive(stray), "the processes to end")
    assert list(sh.site.scratch.iterdir()) == []
