"""A node that lacks a mount. Jobs are packed onto n1 first."""

import os

import pytest

from tests.cluster.test_checkpoints_and_migration import mounted
from tests.support.waiting import until

BARE = "-t tmpfs -o mode=755 tmpfs"


@pytest.fixture(autouse=True)
def _resumed(cluster):
    yield
    cluster.apply("".join(f'[[nodes]]\nname = "n{n}"\ndrained = false\n' for n in (1, 2, 3)))


def test_an_array_completes_elsewhere_and_the_node_is_drained(cluster, user):
    with mounted(cluster.hosts["n1"], BARE, cluster.files):
        job_id = user.finish("sbatch -a 1-100 --no-requeue -o /dev/null --wrap 'hostname >> ran'")
    assert cluster.site.job(job_id)["completed_count"] == len(user.read("ran").split()) == 100
    [line] = user("sinfo -hR -o '%N %E'").splitlines()
    assert line.startswith("n1 Jobs that start on other nodes fail to launch here: a directory")
    assert str(cluster.files) not in line
    failing = cluster.site.api("GET", "overview/").json()["failing_nodes"]
    [node] = [node for node in failing if node["drained_by_fairway"]]  # Earlier tests lost others.
    assert (node["name"], node["drained_by_fairway"]) == ("n1", True)


def test_every_kind_of_job_is_tried_on_another_node(cluster, user):
    script = "echo $(hostname) $RESTARTED"
    with mounted(cluster.hosts["n1"], BARE, cluster.files):
        user.finish("qsub -cwd -r n -q cpu -o sge", script)
        assert user("srun -p cpu sh -c 'hostname; pwd'").split() == ["n2", str(user.directory)]
    with mounted(cluster.hosts["n2"], BARE, cluster.files):
        user.finish("qsub -d . -r n -l select=2:ncpus=2 -o pbs", "cat $PBS_NODEFILE")
    assert (user.read("sge"), set(user.read("pbs").split())) == ("n2 0\n", {"n1", "n3"})


def test_a_path_that_is_bad_everywhere_or_that_a_user_made_on_one_node_drains_none(cluster, user):
    job = cluster.site.wait(user.submit("sbatch -a 1-6 -D /no/such/place --wrap true"))
    assert job["failed_count"] == 6
    job = cluster.site.wait(user.submit("sbatch -D /no/such/place --wrap true"))
    assert job["reason"].endswith("place: No such file or directory. Nor could it on n[1-2]")
    in_error = user.submit("qsub -wd /no/such/place", "true")
    until(lambda: "In error until cleared" in cluster.site.job(in_error)["reason"])
    for name in ("n2", "n3"):  # Each host has its own /dev/shm.
        assert cluster.hosts[name].run("mkdir /dev/shm/mine", user.account).returncode == 0
    user.finish("sbatch -a 1-12 -D /dev/shm/mine -o /dev/null --wrap true")
    assert user("sinfo -hR") == ""


def test_output_does_not_go_to_the_disk_beneath_a_missing_mount(cluster, user):
    (data := user.directory.parent / f"data{user.directory.name}").mkdir()
    (data / "old").touch()
    os.chmod(data, 0o1777)
    with mounted(cluster.hosts["n1"], "-t tmpfs tmpfs", data):
        user.finish(f"sbatch -o {data}/new/out --wrap hostname")
        assert cluster.hosts["n1"].run(f"ls {data}").stdout == ""
        job_id = user.finish(f"sbatch -w n1 -o {data}/new/out --wrap hostname")
    assert (data / "new/out").read_text() == "n2\n"
    assert f"{data} may be a mount point" in user(f"tracejob {job_id}")


def test_a_scratch_directory_that_is_empty_on_one_node_drains_none(cluster, user):
    (work := user.directory / "scratch/mine").mkdir(parents=True)
    with mounted(cluster.hosts["n1"], "-t tmpfs -o mode=1777 tmpfs", work.parent):
        user.finish(f"sbatch -a 1-12 -D {work} -o /dev/null --wrap true")
        wide = user.finish(f"sbatch -p cpu -N 2 -D {work} -o /dev/null --wrap true")
    assert "Could not start on n1" in user(f"tracejob {wide}")
    assert user("sinfo -hR") == ""


def test_a_pbs_job_prefers_a_node_that_has_its_submit_directory(cluster, user):
    (work := user.directory / "project/run").mkdir(parents=True)
    script = "cd $PBS_O_WORKDIR 2> /dev/null && hostname || echo without"
    user.write("job", script)
    qsub = f"cd {work} && qsub -j oe -o {user.directory}/{{}} {user.directory}/job"
    with mounted(cluster.hosts["n1"], BARE, work.parent):
        user.finish(qsub.format("free"))
        user.finish(qsub.format("bound -l select=1:host=n1"))
    assert (user.read("free"), user.read("bound")) == ("n2\n", "without\n")
