"""Reaching nodes, and whom a job runs as."""

import grp
import os
import pwd
import subprocess
from pathlib import Path

import pytest

from tests.support import mpis
from tests.support.site import Shell
from tests.support.waiting import until


@pytest.mark.both_setups
def test_a_second_users_job_has_that_users_uid_and_groups(world, guest):
    guest.finish("sbatch -o out --wrap 'id -u; id -g; id -G; stat -c %u $TMPDIR'")
    entry, extra = pwd.getpwnam(guest.account), grp.getgrnam(world.guest().group).gr_gid
    uid, gid = entry.pw_uid, entry.pw_gid
    assert guest.read("out").splitlines() == [str(uid), str(gid), f"{gid} {extra}", str(uid)]


@pytest.mark.both_setups
def test_a_job_cannot_write_or_show_what_its_owner_could_not(guest, sh):
    secret = sh.write("secret", "root's own")
    secret.chmod(0o600)
    job = guest.site.wait(guest.submit(f"sbatch -o {secret} --wrap true"))
    assert job["reason"].endswith(f"cannot write to {secret}: Permission denied")
    job_id = guest.finish(f"sbatch -o out --wrap 'ln -sf {secret} out'")
    done = guest.run(f"qcat {job_id}")
    assert (done.stdout, "Permission denied" in done.stderr) == ("", True)
    assert secret.read_text() == "root's own"


@pytest.mark.needs("root")
def test_system_accounts_and_strangers_run_nothing(world, new_site):
    site = new_site()
    node = f'[[nodes]]\nname = "n01"\n{site.node_keys(ssh=False)}'
    site.up(f'{node}[[users]]\nname = "mallet"\naccount = "root"\n')
    job = site.api("POST", "jobs/", user="mallet", json={"script": "true"}).json()
    assert "root is a system account" in site.wait(job["id"])["reason"]
    done = Shell(site, world.directory(), "nobody").run("squeue")
    assert "the account nobody is not known to Fairway" in done.stderr


def test_use_is_measured(sh):
    busy = "import time\nx = b'x' * 80_000_000\nwhile time.process_time() < 1: pass"
    job_id = sh.finish("sbatch", f"#!/usr/bin/python3\n{busy}\n")
    seconds, kilobytes = sh(f"sacct -nP -j {job_id} -o TotalCPU,MaxRSS").split()[1].split("|")
    assert 1 <= float(seconds.removeprefix("00:")) < 10
    assert 78_000 < int(kilobytes.removesuffix("K")) < 130_000


def test_a_missing_directory_or_interpreter_fails_with_the_cause(sh):
    job = sh.site.wait(sh.submit("sbatch -D /no/such/place --wrap true"))
    assert "cannot enter the working directory /no/such/place" in job["reason"]
    job = sh.site.wait(sh.submit("sbatch -o out", "#!/no/such/shell\n"))
    assert "cannot run /no/such/shell" in job["reason"] and "/no/such/shell" in sh.read("out")


@pytest.mark.needs("sshd")
def test_a_node_is_used_only_with_its_pinned_host_key(world, new_site):
    site = new_site()
    node = f'[[nodes]]\nname = "n01"\n{site.node_keys(ssh=True)}'
    other = world.directory() / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", other], check=True)
    site.up(node.replace(site.sshd.host_key, other.with_suffix(".pub").read_text().strip()))
    assert "is not the pinned one" in site.printed
    sh = Shell(site, world.directory())
    job_id = sh.submit("sbatch --wrap true")
    until(lambda: site.job(job_id)["reason"])
    assert not site.spool.exists()
    site.fairway("site", "apply", site.site_file(node))
    assert site.wait(job_id)["state"] == "completed"


@pytest.mark.needs("sshd")
def test_a_node_that_refuses_the_sites_key_says_what_to_do(new_site):
    site = new_site()
    node = f'[[nodes]]\nname = "n01"\n{site.node_keys(ssh=True)}'
    (site.sshd.directory / "authorized_keys").write_text("")
    assert "`fairway ssh-key`" in site.up(node).printed


def test_jobs_go_to_the_nodes_that_suit_them_and_a_wider_one_spans_them(world, new_site):
    site = new_site()
    nodes = "".join(
        f'[[nodes]]\nname = "{name}"\nlocal = true\ncpus = 2\nmem = "2GB"\nfeatures = ["{name}x"]\n'
        for name in "ab"
    )
    site.up(nodes + '[[queues]]\nname = "any"\n[[queues]]\nname = "second"\nnodes = ["b"]\n')
    sh = Shell(site, world.directory())
    for options in ("", "-C bx", "-p second", "-x a", "-w b"):
        sh.finish(f"sbatch {options} -o out --open-mode=append --wrap 'echo $SLURMD_NODENAME'")
    assert sh.read("out").split() == list("abbbb")
    sh.write("in", "staged\n")
    staging = f"stagein=in@localhost:{sh.directory}/in"
    wide = f"qsub -o wide -l select=2:ncpus=2:mpiprocs=2 -W {staging},sandbox=private"
    job_id = sh.finish(wide, "cat $PBS_NODEFILE in; pbsdsh -n 3 printenv FAIRWAY_JOB_NODE")
    assert sh.read("wide").split() == [*"aabb", "staged", "b"]
    assert staging.replace("=", " = ") in sh(f"qstat -xfw {job_id}")


@pytest.mark.needs("mpi")
def test_open_mpi_spans_nodes_that_have_one_host_name(world, new_site):
    nodes = "".join(f'[[nodes]]\nname = "{name}"\nlocal = true\ncpus = 2\n' for name in "ab")
    sh = Shell(new_site().up(nodes), world.directory())
    sh(f"mpicc.openmpi -o ring {Path(__file__).parents[1]}/support/ring.c")
    as_root = dict.fromkeys(("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"), "1")
    assert "token 4 sum 6" in sh("srun -n 4 ./ring", **as_root)


@pytest.mark.needs("mpi", "more mpis")
def test_open_mpi_5_runs_more_ranks_than_a_node_has_real_cores(world, new_site):
    declared = len(os.sched_getaffinity(0)) + 2
    node = f'[[nodes]]\nname = "a"\nlocal = true\ncpus = {declared}\nmem = "1TB"\n'
    sh = Shell(new_site().up(node), world.directory())
    # Open MPI 5's daemon sometimes misses the end of a program that exits at once, such as echo.
    mpi = mpis.build("openmpi5", world.directory())
    script = f"#!/bin/sh\n{mpi}/mpirun --allow-run-as-root {mpi}/ring"
    for command, ranks in (
        (f"sbatch -n {declared}", declared),
        ("qsub -l select=1:ncpus=1:mpiprocs=2", 2),
    ):
        sh.finish(f"{command} -o out", script)
        assert sh.read("out").split().count("rank") == ranks


def test_a_sites_own_resources(sh):
    assert (
        sh.site.job(sh.finish("qsub -cwd -pe mpi 2 -l rmem=2G,gpu_type=a100", "true"))["mem_bytes"]
        == 4 << 30
    )
    assert (
        "no node of the queue cpu has gpu_type=h100"
        in sh.run("qsub -l gpu_type=h100", "true").stderr
    )
    sh.begin("sbatch -L licence:2", f"#!/bin/sh\n{sh.barrier}")
    second = sh.submit("qsub -l licence=1", "true")
    assert "1 of licence" in until(lambda: sh.site.job(second)["reason"])
    assert "the whole cluster has 2 of licence" in sh.run("qsub -l licence=3", "true").stderr
    sh.open_barrier()
    assert sh.site.wait(second)["state"] == "completed"
