"""MPI programs under srun, which serves them PMI and PMIx without looking at them."""

import functools
import glob
import signal
import subprocess

import pytest

from tests.support import mpis
from tests.support.needs import CACHE, LIBPMI2
from tests.support.waiting import until

pytestmark = pytest.mark.needs("mpi")


@pytest.fixture(scope="session")
def built(world):
    return functools.cache(lambda name: mpis.build(name, world.directory(), mpis.SUMS))


def world_of(hosts, programs=None):
    """What `sums` prints when its ranks are on these hosts."""
    size, programs = len(hosts), programs or [0] * len(hosts)
    return [
        f"rank {rank} procid {rank} of {size} on {host} with {hosts.count(host)}, "
        f"program {programs[rank]}, sum {size * (size - 1) // 2}"
        for rank, host in enumerate(hosts)
    ]


def run(user, options, lines):
    """Run a script, and return the job with the sorted lines of its output."""
    job = user.site.wait(user.submit(f"sbatch {options} -o out -e err", f"#!/bin/bash\n{lines}\n"))
    return job, sorted(user.read("out").splitlines())


def test_a_wrapped_program_sums_across_hosts_and_through_a_restart(cluster, user, any_mpi):
    line = f"srun {any_mpi}/wrapped {any_mpi}/sums wait"
    job_id = user.begin("sbatch -n 6 -o out -e err", f"#!/bin/sh\n{line}\n")
    cluster.site.down(signal.SIGKILL)
    user.open_barrier()
    assert cluster.site.up().wait(job_id)["state"] == "completed", user.read("err")
    assert sorted(user.read("out").splitlines()) == world_of(["n1", "n1", "n2", "n2", "n3", "n3"])
    assert user(f"sacct -nP -j {job_id}.0 -o State,NTasks,NodeList") == "COMPLETED|6|n[1-3]\n"
    assert not cluster.leftovers()


def test_several_programs_form_one_world_in_any_layout(user, any_mpi):
    sums = f"{any_mpi}/wrapped {any_mpi}/sums"
    _, printed = run(user, "-n 6", f"srun -n4 -N3 -m cyclic {sums} : -n1 -w n3 {sums}")
    assert printed == world_of(["n1", "n2", "n3", "n1", "n3"], [0, 0, 0, 0, 1]), user.read("err")


@pytest.mark.parametrize(("how", "status"), [("abort", 7), ("crash", 5)])
def test_a_rank_that_fails_ends_the_others(cluster, user, mpi, how, status):
    segments = cluster.hosts["n1"].run("ls /dev/shm | grep vader").stdout
    job, printed = run(user, "-N 2 -n 3", f"srun {mpi}/sums {how}")
    assert (job["exit_status"], printed) == (status, []), user.read("err")
    assert not cluster.leftovers()
    assert cluster.hosts["n1"].run("ls /dev/shm | grep vader").stdout == segments


def test_a_task_that_never_joins_does_not_leave_the_others_waiting(user, mpi):
    job, printed = run(user, "-N 2", f"srun sh -c '[ $SLURM_PROCID = 1 ] || exec {mpi}/sums'")
    assert (job["exit_status"], printed) == (1, [])
    assert "task 1 ended without joining the MPI program" in user.read("err")


def test_open_mpis_tasks_may_run_one_program_after_another(user, built):
    sums = built("openmpi") / "sums"
    _, printed = run(user, "-N 2", f"srun sh -c '{sums} && {sums}'")
    assert printed == sorted(world_of(["n1", "n2"]) * 2), user.read("err")


def test_a_lone_task_runs_many_mpi_programs_and_outlives_one_that_fails(user, any_mpi):
    sums = f"{any_mpi}/wrapped {any_mpi}/sums"
    lines = f"{sums}; {sums} abort; {sums} crash; {sums} & {sums}; wait"
    job, printed = run(user, "-n 1", f"srun sh -c '{lines}'")
    assert job["exit_status"] == 0
    assert [line[:25] for line in printed] == ["rank 0 procid 0 of 1 on n"] * 3, user.read("err")


def test_a_farm_that_only_links_an_mpi_runs_each_shard_once(user, mpi):
    source = '#include <stdio.h>\n#include <stdlib.h>\nint main() { puts(getenv("SLURM_PROCID")); }'
    link = ["-Wl,--no-as-needed", "-x", "c", "-", "-o", user.directory / "farm"]
    compiler = "mpicc.mpich" if "mpich" in (mpi / "mpirun").read_text() else "mpicc.openmpi"
    subprocess.run([compiler, *link], input=source, text=True, check=True)
    assert "libmpi" in user("ldd farm")
    assert run(user, "-n 4", "srun ./farm")[1] == ["0", "1", "2", "3"]


def test_a_large_input_waits_until_the_first_rank_reads_it(user, mpi):
    user("head -c 5000000 /dev/zero > deck")
    job_id = user.begin("sbatch -n 3 -o out", f"#!/bin/sh\nsrun {mpi}/sums read < deck\n")
    user.open_barrier()
    assert user.site.wait(job_id)["state"] == "completed"
    assert "read 5000000" in user.read("out").splitlines()


def test_mpiexec_works_inside_a_step_and_a_job_from_a_step_is_no_rank(user, any_mpi):
    nested = f"sbatch -QW -o nested --wrap '{any_mpi}/wrapped {any_mpi}/sums'"
    lines = f"srun -n1 {any_mpi}/mpiexec -n 2 {any_mpi}/sums\nsrun -n1 {nested}"
    job, printed = run(user, "-N 2", lines)
    assert job["state"] == "completed", user.read("err")
    assert [line.split()[5] for line in printed] == ["2", "2"]
    assert " of 1 on " in user.read("nested")


def test_open_mpi_joins_without_slurms_variables_and_asks_for_data_on_demand(user, built):
    hidden = "env -u SLURM_JOBID -u SLURM_NODELIST -u SLURM_STEP_ID"
    on_demand = "OMPI_MCA_pmix_base_async_modex=1 OMPI_MCA_pmix_base_collect_data=0"
    _, printed = run(user, "-N 3", f"srun {hidden} {on_demand} {built('openmpi')}/sums")
    assert printed == world_of(["n1", "n2", "n3"]), user.read("err")


@pytest.mark.needs("more mpis")
def test_mpi4py_forms_one_world(user):
    code = "from mpi4py import MPI; w = MPI.COMM_WORLD; print(w.rank, w.allreduce(w.rank + 1))"
    _, printed = run(user, "-N 3", f"srun nice {CACHE}/openmpi5/bin/python -c '{code}'")
    assert printed == ["0 6", "1 6", "2 6"], user.read("err")


@pytest.mark.needs("more mpis", "libpmi2")
@pytest.mark.parametrize("name", [name for name in mpis.ALL if name == "intelmpi"])
@pytest.mark.parametrize("library", ["libpmi2.so.0", "libpmi.so"])
def test_intel_mpi_may_be_told_to_use_slurms_libraries(user, built, name, library):
    intel, path = built(name), glob.glob(LIBPMI2)[0].replace("libpmi2.so.0", library)
    _, printed = run(user, "-n 3", f"I_MPI_PMI_LIBRARY={path} srun {intel}/wrapped {intel}/sums")
    assert printed == world_of(["n1", "n1", "n2"]), user.read("err")


def test_a_node_without_libpmix_fails_loudly_and_runs_no_lone_ranks(cluster, user, built):
    """The ranks keep their own copy of the library, under a name that tells nothing."""
    host, sums = cluster.hosts["n2"], built("openmpi") / "sums"
    library = host.run("realpath /usr/lib/*/libpmix.so.2").stdout.strip()
    user(f"mkdir lib; cp {library} lib/copy; ln -s copy lib/libpmix.so.2")
    assert not host.run(f"mount --bind /dev/null {library}").returncode
    try:
        job, printed = run(user, "-N 2", f"LD_LIBRARY_PATH=$PWD/lib srun {sums}")
        assert (job["exit_status"], printed) == (1, [])
        assert "n2: this MPI needs PMIx, but this node has no libpmix" in user.read("err")
        user("mv lib/copy lib/libpmix.so.2")
        _, printed = run(user, "-N 2", f"LD_LIBRARY_PATH=$PWD/lib srun {sums}")
        assert printed == world_of(["n1", "n2"])
    finally:
        until(lambda: not host.run(f"umount {library}").returncode)
