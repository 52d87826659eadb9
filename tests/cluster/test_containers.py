"""--container under a real Apptainer, with images that have a shell and no Python."""

import glob
import shlex
import subprocess

import pytest

from tests.support import images, mpis, needs
from tests.support.site import Shell
from tests.support.terminal import Terminal

pytestmark = pytest.mark.needs("apptainer")
ODD_NAME = "-an image,with:$(touch made) 'odd\" words"
# Writes a line for each signal. A shell would take two that come close together for one.
COUNTER = r"""
#include <signal.h>
#include <unistd.h>
static void note(int number) { write(1, number == SIGTERM ? "TERM\n" : "USR1\n", 5); }
int main(void) {
    signal(SIGTERM, note);
    signal(SIGUSR1, note);
    write(1, "ready\n", 6);
    for (;;) pause();
}
"""


@pytest.fixture(scope="session")
def image(world):
    return images.build(world.directory() / "image")


@pytest.fixture
def user(user):
    user.environment["PATH"] += f":{needs.APPTAINER.parent}"
    return user


@pytest.mark.parametrize(
    ("command", "header"),
    [
        ("sbatch -o out", "#SBATCH --container=./{}"),
        ("qsub -V -j oe -o out", "#PBS --container {}\ncd $PBS_O_WORKDIR"),
        ("qsub -V -cwd -j y -o out", "#$ --container {}"),
    ],
)
def test_a_script_runs_in_the_image_with_the_jobs_variables_and_status(
    cluster, user, image, command, header
):
    (user.directory / ODD_NAME).symlink_to(image)
    body = (
        'cat /etc/image; pwd; echo "$ODD $FROM_IMAGE"; echo x > $TMPDIR/x; ls $FAIRWAY_JOB_TMPDIR/x'
    )
    script = f"#!/bin/bash\n{header.format(shlex.quote(ODD_NAME))}\n{body}\nexit 3\n"
    job = cluster.site.wait(user.submit(command, script, ODD="$(touch made)"))
    *lines, in_tmpdir = user.read("out").splitlines()
    assert lines == ["image", str(user.directory), "$(touch made) image"]
    assert in_tmpdir.startswith(str(cluster.network.directory)) and job["exit_status"] == 3
    assert not (user.directory / "made").exists() and not cluster.leftovers()


def test_interactive_jobs_and_the_api_run_in_the_image(cluster, user, image):
    assert user(f"srun -N2 --container {image} cat /etc/image") == "image\n" * 2
    assert user(f"qrsh -V --container {image} cat /etc/image") == "image\n"
    assert user.run(f"srun --container {image} sh -c 'kill -KILL $$'").returncode == 137
    # salloc's own command stays on this host, and its steps get the image.
    steps = "srun cat /etc/image; srun --container none ls /etc/image; ls /etc/image; true"
    assert user(f"salloc --container {image} sh -c '{steps}'") == "image\n"
    both = f"srun -n1 --container {image} cat /etc/image : -n1 --container none ls /etc/image"
    assert (done := user.run(both)).stdout == "image\n" and "No such file" in done.stderr
    script = f"#!/bin/sh\n#SBATCH -o out --export=PATH={needs.APPTAINER.parent}\ncat /etc/image\n"
    fields = {"script": script, "container": str(image), "workdir": str(user.directory)}
    answer = cluster.site.api("POST", "jobs/", user.account, json=fields)
    assert cluster.site.wait(answer.json()["id"])["state"] == "completed"
    assert user.read("out") == "image\n"


def test_a_sif_file_and_apptainers_own_settings_reach_the_steps(user, image):
    user(f"apptainer -q build image.sif {image}")
    script = "srun cat /etc/image; pbsdsh cat /etc/image"
    user.finish(
        f"sbatch -N2 -o out --container image.sif --wrap '{script}'", APPTAINER_UNSQUASH="1"
    )
    assert user.read("out") == "image\n" * 4


def test_a_terminal_is_in_the_image(user, image):
    for command in ("qsub -I -V", "srun --pty"):
        shell = "bash" if "srun" in command else ""
        terminal = Terminal(user, f"{command} --container {image} {shell}")
        terminal.expect("Apptainer> ")
        terminal.type("cat /etc/image; sleep 999\n")
        terminal.expect(r"image\r\n")
        terminal.type("\x03")
        terminal.expect("Apptainer> ")
        terminal.type("exit\n")
        terminal.process.wait(60)
        terminal.close()


def test_the_image_is_shown_only_to_its_owner(cluster, user, image):
    admin = Shell(cluster.site, cluster.site.directory)
    job_id = admin.submit(f"sbatch --hold --container {image} --wrap true")
    assert f"Container={image}" in admin(f"scontrol show job {job_id}")
    assert "Container=(private)" in user(f"scontrol show job {job_id}")


def test_a_missing_image_or_apptainer_is_named(cluster, user, image):
    done = user.run("srun --container nothing.sif true")
    problem = f"cannot use the container image {user.directory}/nothing.sif: No such file"
    assert done.returncode == 127 and problem in done.stderr
    path = f"{cluster.site.home}/bin:/usr/bin"
    job_id = user.submit(f"sbatch -o out --container {image} --wrap true", PATH=path)
    assert cluster.site.wait(job_id)["state"] == "failed"
    assert "--container needs Apptainer" in user.read("out")
    done = user.run(f"sbatch --container {image} --checkpoint criu --wrap true")
    assert "CRIU cannot save a container" in done.stderr


def test_what_a_script_starts_from_its_container_runs_in_that_image(world, user, image):
    other = images.build(world.directory() / "other", "other")
    script = f"""#!/bin/bash
export FROM_IMAGE=script PATH=/opt/app:$PATH
cd /opt/app
show='echo $(hostname) $(cat /etc/image) $PWD $FROM_IMAGE'
srun sh -c "$show; case \\$PATH in *:/opt/app:*) ;; *) echo lost; esac" | sort
fairway-rsh n2 "$show"
cd $SLURM_SUBMIT_DIR
srun -N1 -n1 --export=NONE cat /etc/image
srun -N1 -n1 --container {other} cat /etc/image
srun -N1 -n1 --container none python3 -c 'print("host")'
squeue -h -j $SLURM_JOB_ID -o %T
sbatch -Q -W -w n3 -o inner --wrap 'ls /etc/image; {needs.APPTAINER} -q exec {other} cat /etc/image'
"""
    user.finish(f"sbatch -N2 -w n1,n2 -o out --container {image}", script)
    assert user.read("out").splitlines() == [
        *(f"{node} image /opt/app script" for node in ("n1", "n2", "n2")),
        *("image", "other", "host", "RUNNING"),
    ]
    missing, found = user.read("inner").splitlines()
    assert "No such file" in missing and found == "other"


@pytest.mark.needs("mpi")
def test_each_signal_arrives_once(cluster, user, image):
    subprocess.run(["gcc", "-w", "-o", user.directory / "count", user.write("c.c", COUNTER)])
    script = "#!/bin/bash\nsrun -o step count & echo $! > srun\nexec ./count > script\n"
    job_id = user.submit(f"sbatch -o out --container {image}", script)
    user.wait_for("step", "ready"), user.wait_for("script", "ready")
    user(f"scancel --signal=USR1 {job_id}")
    user.wait_for("step", "USR1")
    user(f"kill -USR1 {user.read('srun')}")
    user.wait_for("step", "USR1\nUSR1")
    user(f"scancel --batch --signal=USR1 {job_id}")
    user.wait_for("script", "USR1")
    user(f"scancel {job_id}")
    cluster.site.wait(job_id)
    assert user.read("script") == "ready\nUSR1\nTERM\n"
    assert user.read("step").startswith("ready\nUSR1\nUSR1\nTERM\n")
    assert not cluster.leftovers()


def test_a_job_with_gpus_gets_their_drivers(cluster, user, image):
    """With no card here, a wrapper records what Apptainer is asked for."""
    user.write("spy/apptainer", f'#!/bin/sh\necho "$*" >> asked\nexec {needs.APPTAINER} "$@"\n')
    path = f"{user.directory}/spy:{user.environment['PATH']}"
    step = f"srun --container {image} sh -c 'echo \"[$CUDA_VISIBLE_DEVICES]\"' 2>/dev/null"
    cluster.apply('[[nodes]]\nname = "n3"\ngpus = 1')
    try:
        assert user(step.replace("srun", "srun -w n3 --gpus=1"), PATH=path) == "[0]\n"
        assert user(step.replace("srun", "srun -w n3"), PATH=path) == "[]\n"
    finally:
        cluster.apply('[[nodes]]\nname = "n3"\ngpus = 0')
    assert ["--nv" in line.split() for line in user.read("asked").splitlines()] == [True, False]


@pytest.mark.needs("mpi")
@pytest.mark.parametrize("name", mpis.OF_DEBIAN)
def test_ranks_in_containers_are_one_world_across_hosts(world, user, name):
    image = images.build(world.directory() / "image")
    source = user.write("exchange.c", EXCHANGE)
    subprocess.run([f"mpicc.{name}", "-o", image / "usr/bin/exchange", source], check=True)
    parts = {
        "openmpi": [
            "*/openmpi/lib/openmpi3",
            "*/pmix2/lib",
            "../share/openmpi",
            "../bin/orte[dr]*",
        ],
        "mpich": ["*/ucx", "../bin/mpiexec.hydra", "../bin/hydra_pmi_proxy"],
    }
    found = [path for part in parts[name] for path in glob.glob(f"/usr/lib/{part}")]
    images.add(image, image / "usr/bin/exchange", *found)
    launcher = {"openmpi": "orterun", "mpich": "mpiexec.hydra"}[name]
    assert user(f"srun -N1 -n2 --container {image} exchange") == "2 ranks on 1 hosts sum to 1\n"
    transports = f"--container {image} sh -c 'echo ${{UCX_TLS:-any}}'"
    chosen = [user(f"srun -N{nodes} -n2 {transports}").split() for nodes in (1, 2)]
    assert chosen == [["^tcp"] * 2, ["any"] * 2]
    mixed = f"srun -n1 --container {image} exchange : -n1 --container none {image}/usr/bin/exchange"
    if name == "mpich":  # The host's Open MPI has other plugins than the image's.
        assert user(f"salloc -N1 -n2 {mixed}") == "2 ranks on 1 hosts sum to 1\n"
    # UCX takes the test hosts for one machine, though each has its own /dev/shm.
    user.environment["UCX_TLS"] = "self,sysv"
    done = user.run(f"timeout 60 srun -n6 --container {image} exchange")
    assert done.stdout == "6 ranks on 3 hosts sum to 15\n", done.stderr
    script = f"#!/bin/sh\nsrun exchange\n{launcher} exchange\n"
    user.finish(f"sbatch -t1 -n4 -N2 -o out -e err --container {image}", script)
    assert user.read("out") == "4 ranks on 2 hosts sum to 6\n" * 2, user.read("err")


# Its messages are large enough for neighbours on one host to read each other's memory.
EXCHANGE = r"""
#include <mpi.h>
#include <stdio.h>
#define COUNT (1 << 18)
static int mine[COUNT], theirs[COUNT];
int main(int argc, char **argv) {
    int rank, size, local, sums[2];
    MPI_Comm host;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &local);
    mine[COUNT - 1] = rank;
    MPI_Sendrecv(mine, COUNT, MPI_INT, rank ^ 1, 0, theirs, COUNT, MPI_INT, rank ^ 1, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    int parts[2] = {local == 0, theirs[COUNT - 1]};
    MPI_Reduce(parts, sums, 2, MPI_INT, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) printf("%d ranks on %d hosts sum to %d\n", size, sums[0], sums[1]);
    return MPI_Finalize();
}
"""
