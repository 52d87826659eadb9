"""Heterogeneous jobs on real nodes: their steps, their variables, and one MPI world across them."""

import functools

import pytest

from tests.support import mpis
from tests.support.waiting import until

WHO = "sh -c 'echo $SLURM_PROCID/$SLURM_NTASKS $(hostname) $SLURM_JOB_ID ${SLURM_CPUS_PER_TASK:--}'"


@pytest.fixture(scope="session")
def built(world):
    return functools.cache(lambda name: mpis.build(name, world.directory(), mpis.SUMS))


def wait_for_all(cluster, leader, size=2):
    return [cluster.site.wait(job)["state"] for job in range(leader, leader + size)]


def test_the_script_runs_once_and_starts_steps_in_any_component(cluster, user):
    script = f"""#!/bin/sh
#SBATCH -w n1 -c 2 -o out
#SBATCH hetjob
#SBATCH -w n2,n3 -n 3 -m cyclic
echo $SLURM_HET_SIZE $SLURM_JOB_NODELIST_HET_GROUP_1
srun {WHO}
srun --het-group=1 {WHO} | sort
srun --het-group=0-1 {WHO} | sort
srun --export=ALL,X=x sh -c 'echo a$X' : -n1 sh -c 'echo b$X' | sort
srun true : true : true
sbcast $0 $TMPDIR/copy && srun --het-group=1 sh -c 'test -f $TMPDIR/copy' && echo copied
"""
    job = user.submit("sbatch", script)
    assert wait_for_all(cluster, job) == ["completed", "completed"], user.read("out")
    *lines, refusal, copied = user.read("out").splitlines()
    assert lines == [
        "2 n[2-3]",
        f"0/1 n1 {job} 2",
        *(f"0/3 n2 {job + 1} -", f"1/3 n3 {job + 1} -", f"2/3 n2 {job + 1} -"),
        *(f"0/4 n1 {job} 2", f"1/4 n2 {job} -", f"2/4 n3 {job} -", f"3/4 n2 {job} -"),
        *("ax", "bx"),
    ]
    assert ("maximum value of 1" in refusal, copied) == (True, "copied")
    assert user(f"sacct -nP -j {job}+1.1 -o JobID,NTasks") == f"{job}+1.1|3\n"
    assert not cluster.leftovers()


@pytest.mark.parametrize("second", ["n1", "n2"])
def test_srun_and_salloc_make_such_a_job(cluster, user, second):
    printed = user(f"srun -n1 -w n1 echo a : -n1 -w {second} echo b")
    assert sorted(printed.split()) == ["a", "b"]
    inner = "echo $SLURM_NODELIST_HET_GROUP_1; srun --het-group=1 hostname"
    assert user(f"salloc -w n1 : -w {second} sh -c '{inner}'").split() == [second, second]
    assert user.run(f"srun -w n1 true : -w {second} sh -c 'exit 4'").returncode == 4
    until(lambda: not (user("squeue -h") or cluster.leftovers()))


@pytest.mark.needs("mpi")
@pytest.mark.parametrize(
    ("components", "hosts"),
    [("-w n1 -n2 : -w n2,n3 -n3", ["n1", "n1", "n2", "n2", "n3"]), ("-w n1 : -w n1", ["n1", "n1"])],
)
def test_one_mpi_world_spans_the_components(cluster, user, mpi, components, hosts):
    job = user.submit(
        f"sbatch -o out -e err {components}", f"#!/bin/sh\nsrun {mpi}/sums : {mpi}/sums"
    )
    assert wait_for_all(cluster, job) == ["completed", "completed"], user.read("err")
    size = len(hosts)
    for rank, line in enumerate(lines := sorted(user.read("out").splitlines())):
        assert line.startswith(f"rank {rank} procid {rank} of {size} on {hosts[rank]} ")
        assert line.endswith(f"program {int(rank >= size // 2)}, sum {size * (size - 1) // 2}")
    assert (len(lines), user.read("err"), cluster.leftovers()) == (size, "", [])


def test_a_cancel_of_a_step_or_of_the_job_reaches_every_component(cluster, user):
    line = "srun --het-group=0,1 sh -c 'touch at.$SLURM_STEP_ID.$SLURM_PROCID; exec sleep 600'"
    job = user.submit("sbatch -w n1 : -w n2", f"#!/bin/sh\n{line}\n{line}\n")
    for rank in range(2):
        user.wait_for(f"at.0.{rank}")
    until(lambda: f"{job}+1.0" in user("squeue -s"))
    user(f"scancel {job}+1.0")
    for rank in range(2):
        user.wait_for(f"at.1.{rank}")
    user(f"scancel {job}")
    assert (wait_for_all(cluster, job), cluster.leftovers()) == (["cancelled", "cancelled"], [])


def test_a_step_has_one_number_and_is_signalled_in_every_component(cluster, user):
    user.write("work", "trap 'echo saved; exit 0' USR1; touch $SLURM_PROCID; sleep 99 & wait\n")
    script = "#!/bin/sh\nsrun --het-group=1 true\nsrun -o a sh work : -o b.%j sh work\n"
    job = user.submit("sbatch -w n1 : -w n2", script)
    until(lambda: user("cat 0 1 && squeue -hs -o %i | grep -c '[.]1$'; :") == "2\n")
    user(f"scancel -s USR1 {job}.1")
    assert wait_for_all(cluster, job) == ["completed", "completed"]
    assert [user.read(name) for name in ("a", f"b.{job + 1}")] == ["saved\n"] * 2


def test_a_later_component_that_passed_its_memory_says_so(cluster, user):
    hog = "srun --het-group=1 python3 -c 'held = b\"x\" * 400_000_000'"
    job = user.submit("sbatch --mem=100M : -w n2", f"#!/bin/sh\n{hog}\nexit 0\n")
    wait_for_all(cluster, job)
    assert user(f"sacct -nPX -j {job} -o State").split() == ["COMPLETED", "OUT_OF_MEMORY"]
