"""MPI jobs on several nodes, in each dialect and with each MPI."""

import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import mpis
from tests.support.waiting import until

pytestmark = pytest.mark.needs("mpi")
WORLD = [f"rank {rank} of 6 on n{rank // 2 + 1}" for rank in range(6)] + ["token 6 sum 15"]
SCRIPTS = {
    "pbs": ("qsub", "#PBS -l select=6\n#PBS -j oe\n#PBS -o out\ncd $PBS_O_WORKDIR\nmpiexec {}"),
    "sge": (
        "qsub",
        "#$ -pe mpi 6\n#$ -cwd -j y -o out\nmpirun -np $NSLOTS -machinefile $TMPDIR/machines {}",
    ),
    "slurm": ("sbatch", "#SBATCH --ntasks=6\n#SBATCH -o out\nsrun {}"),
    "slurm mpiexec": ("sbatch", "#SBATCH -N 3 --ntasks-per-node=2\n#SBATCH -o out\nmpiexec {}"),
}


def submit(user, mpi, dialect, program="ring", how="submit"):
    command, text = SCRIPTS[dialect]
    header, _, last = text.format(program).rpartition("\n")
    return getattr(user, how)(command, f"#!/bin/bash\n{header}\nPATH={mpi}:$PATH\n{last}\n")


@pytest.mark.parametrize("dialect", SCRIPTS)
def test_one_world_with_its_ranks_on_the_right_hosts(cluster, user, mpi, dialect):
    job = cluster.site.wait(submit(user, mpi, dialect))
    # On a busy machine Open MPI loses a race with its own child, and says so.
    lines = [line for line in user.read("out").splitlines() if "Warning: setpgid" not in line]
    assert (sorted(lines), job["state"]) == (WORLD, "completed")
    assert not cluster.leftovers()


@pytest.mark.needs("modules")
def test_a_hybrid_job_loads_its_mpi_as_a_module(user, mpi):
    user.write("modules/mpi/x86_64", f"#%Module\nprepend-path PATH {mpi}\n")
    user.write("hybrid", '#!/bin/sh\necho "$(hostname) has $OMP_NUM_THREADS"; exec ring\n')
    script = f"""#!/bin/bash
#PBS -l select=3:ncpus=2:mem=1GB
module use {user.directory}/modules
module load mpi/x86_64
cd ${{PBS_O_WORKDIR}}
mpiexec --bind-to none ./hybrid
mpiexec -machinefile $PBS_NODEFILE hostname > hosts
"""
    user.finish("qsub -o out", script)
    wanted = {"n1 has 2", "n2 has 2", "n3 has 2", "rank 2 of 3 on n3", "token 3 sum 3"}
    assert wanted <= set(user.read("out").splitlines())
    assert sorted(user.read("hosts").split()) == ["n1", "n2", "n3"]


def test_the_tasks_of_an_array_may_be_parallel(user, mpi):
    header = "#$ -N seeker\n#$ -o ./out/\n#$ -e errors\n#$ -pe mpi 3\n#$ -t 1-2\n"
    line = f"PATH={mpi}:$PATH mpiexec -machinefile $TMPDIR/machines ring"
    job_id = user.finish("qsub -cwd", f"{header}{line}\n")
    for task in (1, 2):
        assert "token 3 sum 3" in user.read(f"out/seeker.o{job_id}.{task}")


def test_qdel_leaves_nothing_on_any_node(cluster, user, mpi):
    job_id = submit(user, mpi, "sge", "ring met")
    user.wait_for("met")
    ranks = subprocess.check_output(["pgrep", "-u", user.account, "-x", "ring"], text=True).split()
    assert len(ranks) == 6
    assert all("fairway-" in Path(f"/proc/{pid}/cgroup").read_text() for pid in ranks)
    assert len([path for path in cluster.leftovers() if "scratch" in str(path)]) >= 6
    user(f"qdel {job_id}")
    assert (cluster.site.wait(job_id)["state"], cluster.leftovers()) == ("cancelled", [])


def test_an_mpi_program_also_runs_alone_or_on_one_node(user, mpi):
    lines = "ring\nsrun -n 1 ring\nmpiexec -n 2 ring"
    user.finish("sbatch -c 2 -o out", f"#!/bin/sh\nPATH={mpi}:$PATH\n{lines}\n")
    tokens = [line for line in user.read("out").splitlines() if line.startswith("token")]
    assert tokens == ["token 1 sum 0", "token 1 sum 0", "token 2 sum 1"]


def test_remote_ranks_outlive_a_killed_portal_and_lose_no_output(cluster, user):
    rank = f"seq 20000; touch at.$SLURM_PROCID; {user.barrier}seq 20001 40000\n"
    user.write("rank", f"#!/bin/sh\n{rank}")
    job_id = user.submit("sbatch -N 3 -o out --wrap 'srun -l ./rank'")
    for number in range(3):
        user.wait_for(f"at.{number}")
    cluster.site.down(signal.SIGKILL)
    user.open_barrier()
    until(lambda: b"rank" not in subprocess.run(["pgrep", "-lu", user.account], stdout=-1).stdout)
    assert cluster.site.up().wait(job_id)["state"] == "completed"
    lines = user.read("out").splitlines()
    for number in range(3):
        own = [line for line in lines if line.startswith(f"{number}: ")]
        assert own == [f"{number}: {n}" for n in range(1, 40001)]


def test_srun_forms_one_world_from_outside_the_job_too(shell_on, mpi):
    printed = shell_on("login")(f"salloc -Q -n 6 srun {mpi}/ring")
    assert sorted(line for line in printed.splitlines() if "setpgid" not in line) == WORLD


# Each rank writes down what it was given, and then joins the others.
RANK = """#!/bin/bash
is_inside=$(grep -c "/fairway-.*-$FAIRWAY_JOB_ATTEMPT$" /proc/self/cgroup)
echo $(hostname) $FAIRWAY_JOB_NODE ${TMPDIR%/*} gpus=$CUDA_VISIBLE_DEVICES $((is_inside > 0)) \\
    $(ulimit -Ss) $(umask) $MINE > rank.$$
exec ring
"""
CALLER = "ulimit -Ss 20000; umask 007; export MINE=mine"


def check_ranks(cluster, user, printed, gpus):
    assert "token 3 sum 3" in printed.splitlines(), printed
    seen = sorted(path.read_text() for path in user.directory.glob("rank.*"))
    assert seen == [
        f"{node} {node} {cluster.hosts[node].scratch} gpus={gpus.get(node, '')} 1 20000 0007 mine\n"
        for node in ("n1", "n1", "n2")
    ]


@pytest.fixture
def gpus(cluster):
    """Two cards on n1 and one on n2, with the value that a job on each whole node gets."""
    text = '[[nodes]]\nname = "n1"\ngpus = {}\n[[nodes]]\nname = "n2"\ngpus = {}\n'
    cluster.apply(text.format(2, 1))
    yield {"n1": "0,1", "n2": "0"}
    cluster.apply(text.format(0, 0))


@pytest.mark.parametrize(
    "command",
    [
        "qsub -d . -j oe -l select=3:ngpus=1",
        "qsub -cwd -j y -pe mpi 3",
        "sbatch -n 3 --gpus-per-task=1",
    ],
    ids=["pbs", "sge", "slurm"],
)
def test_mpirun_stays_in_the_job_and_each_rank_has_its_own_nodes_variables(
    cluster, user, any_mpi, command, request
):
    gpus = request.getfixturevalue("gpus") if "gpus" in command else {}
    user.write("rank", RANK)
    script = f"#!/bin/bash\n{CALLER}\nPATH={any_mpi}:$PATH\nmpirun ./rank\n"
    user.finish(f"{command} -o out", script)
    check_ranks(cluster, user, user.read("out"), gpus)
    assert not cluster.leftovers()


def test_mpirun_in_sallocs_shell_starts_every_rank_in_the_job(cluster, user, shell_on, any_mpi):
    """On one of the job's own nodes, where a launcher would rather fork."""
    user.write("rank", RANK)
    cluster.apply('[[nodes]]\nname = "n1"\nsubmit_host = true\n')
    try:
        printed = shell_on("n1")(f"{CALLER}; PATH={any_mpi}:$PATH salloc -n 3 mpirun ./rank")
    finally:
        cluster.apply('[[nodes]]\nname = "n1"\nsubmit_host = false\n')
    check_ranks(cluster, user, printed, {})


@pytest.mark.needs("more mpis")
@pytest.mark.parametrize("name", [name for name in mpis.ALL if name in ("mpich", "intelmpi")])
@pytest.mark.parametrize("bootstrap", ["ssh", "slurm"])
def test_a_script_may_name_another_way_to_reach_its_nodes(cluster, user, built, name, bootstrap):
    user.write("rank", RANK)
    line = f"PATH={built(name)}:$PATH mpirun -bootstrap {bootstrap} ./rank"
    user.finish("sbatch -n 3 -o out", f"#!/bin/bash\n{CALLER}\n{line}\n")
    check_ranks(cluster, user, user.read("out"), {})


def test_a_job_with_cores_to_spare_has_one_rank_for_each_chunk(user, any_mpi):
    script = f"PATH={any_mpi}:$PATH mpirun hostname"
    user.finish("qsub -l select=2:ncpus=2 -o out", script)
    assert sorted(user.read("out").split()) == ["n1", "n2"]
