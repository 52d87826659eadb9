"""site.private_tmp: a /tmp and a /dev/shm for each job, on real hosts."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from tests.support import images, needs
from tests.support.site import Shell


@pytest.fixture(autouse=True)
def private_tmp(cluster):
    cluster.apply("[site]\nprivate_tmp = true")
    yield
    cluster.apply("[site]\nprivate_tmp = false")


@pytest.fixture
def in_tmp():
    """A new name in this machine's /tmp, which the hosts share."""
    yield (path := Path(f"/tmp/fairway-{os.urandom(6).hex()}"))
    for each in path.parent.glob(f"{path.name}*"):
        shutil.rmtree(each) if each.is_dir() else each.unlink()


def test_a_jobs_processes_share_them_and_no_one_else_does(cluster, user, in_tmp):
    Path(f"{in_tmp}.node").touch()
    files = f"{in_tmp} /dev/shm/mine"
    script = f"""#!/bin/bash
echo first | tee {files} >/dev/null
srun -w n1 -N1 -n1 cat {files}
fairway-rsh n1 cat {files}
srun -w n2 -N1 -n1 sh -c 'ls {files} {in_tmp}.node 2>/dev/null; echo second > {in_tmp}'
fairway-rsh n2 cat {in_tmp}
mkdir -p /tmp/closed/full && chmod 0 /tmp/closed && touch $TMPDIR/works
{user.barrier}"""
    job_id = user.begin("sbatch -N2 -w n1,n2 -o out", script)
    assert user.read("out") == "first\n" * 4 + "second\n"
    assert user(f"srun --jobid {job_id} --overlap -w n1 -N1 -n1 cat {in_tmp}") == "first\n"
    assert user(f"srun -w n1 sh -c 'ls {files} 2>/dev/null; true'") == ""
    assert cluster.hosts["n1"].run(f"ls {files}").stdout == ""
    user.open_barrier()
    assert cluster.site.wait(job_id)["state"] == "completed"
    assert not cluster.leftovers()


def test_dev_shm_counts_against_the_jobs_memory(cluster, user):
    fill = "head -c 300M /dev/zero > /dev/shm/big"
    job = cluster.site.wait(user.submit(f"sbatch --mem=100M -o out --wrap '{fill}'"))
    assert job["state"] == "failed" and "memory" in job["reason"]
    assert not cluster.leftovers()


def test_they_go_even_if_the_shepherd_is_killed(cluster, user):
    script = f"#!/bin/sh\ntouch /tmp/x /dev/shm/x; echo $PPID > shepherd\n{user.barrier}"
    job_id = user.begin("sbatch --no-requeue", script)
    os.kill(int(user.read("shepherd")), signal.SIGKILL)
    assert cluster.site.wait(job_id)["state"] == "failed"
    assert not cluster.leftovers()


def test_results_in_the_nodes_tmp_outlive_the_job(cluster, user, in_tmp):
    in_tmp.mkdir()
    working = Shell(cluster.site, in_tmp, user.account)
    working.finish("sbatch -o out --wrap 'srun touch result; touch /tmp/own'")
    assert sorted(path.name for path in in_tmp.iterdir()) == ["out", "result"]
    (link := user.directory / "link").symlink_to(in_tmp)
    user.finish(f"sbatch -D {link} --wrap 'touch {link}/by_link'")
    assert (in_tmp / "by_link").exists()
    streams = f"-o {in_tmp}.out -e {in_tmp}.new/deep/err"
    user.finish(f"sbatch {streams} --wrap 'echo out; echo err >&2'")
    assert Path(f"{in_tmp}.out").read_text() == "out\n"
    assert Path(f"{in_tmp}.new/deep/err").read_text() == "err\n"
    assert "are deleted when it ends" in user.run(f"srun srun -o {in_tmp}.step true").stderr


def test_a_job_that_works_or_stages_in_tmp_itself_keeps_the_nodes(user, in_tmp):
    user.finish(f"sbatch -D /tmp -o {user.directory}/out --wrap 'touch {in_tmp.name}'")
    assert in_tmp.exists() and "the job shares the node's /tmp" in user.read("out")
    staging = f"-W stageout={in_tmp}.staged@login:{user.directory}/staged"
    user.finish(f"qsub {staging}", f"echo data > {in_tmp}.staged")
    assert user.read("staged") == "data\n"


def test_what_is_mounted_later_is_seen(cluster, user):
    host, place = cluster.hosts["n1"], Path(tempfile.mkdtemp(dir=cluster.files))
    place.chmod(0o755)
    # As systemd has it. The automounter relies on that.
    shared = f"mount --bind {place} {place} && mount --make-shared {place} && mkdir {place}/auto"
    assert host.run(shared).returncode == 0
    job_id = user.begin("sbatch -w n1 -o out", f"#!/bin/sh\n{user.barrier}cat {place}/auto/file")
    host.run(f"mount -t tmpfs tmpfs {place}/auto && echo mounted > {place}/auto/file")
    user.open_barrier()
    cluster.site.wait(job_id)
    host.run(f"umount -R {place}")
    assert user.read("out") == "mounted\n"


@pytest.mark.needs("apptainer")
def test_a_container_sees_the_jobs_own(world, user, in_tmp):
    image = images.build(world.directory() / "image")
    script = (
        f"echo own | tee {in_tmp} > /dev/shm/x; srun --container {image} cat {in_tmp} /dev/shm/x"
    )
    path = f"{user.environment['PATH']}:{needs.APPTAINER.parent}"
    user.finish(f"sbatch -o out --wrap '{script}'", PATH=path)
    assert user.read("out") == "own\n" * 2 and not in_tmp.exists()
