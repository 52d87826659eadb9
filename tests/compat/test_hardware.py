"""Asking for cores, threads and types of GPU in each dialect, and how the commands show them."""

import pytest

from nodes.models import Node
from scheduling.sitefile import exporting
from scheduling.sitefile.schema import SiteFileError
from tests.compat.conftest import SCRIPT

SMT = {"cpus": 16, "cores": 8, "sockets": 2, "numa_nodes": 2, "mem_total": 16 << 30}


@pytest.fixture
def site_file():
    return """
        [[nodes]]
        name = "mixed"
        ssh = "root@mixed.invalid"
        cpus = 8
        gpu_types = ["A100", "1g.10gb", "1g.10gb"]
        [[nodes]]
        name = "smt"
        ssh = "root@smt.invalid"
        features = ["volta"]
        [[queues]]
        name = "q"
        [[projects]]
        name = "general"
        open = true
        """


@pytest.fixture(autouse=True)
def _hardware(loop):
    node = loop.node("smt")
    node.facts |= SMT | {"gpus": 2, "gpu_types": ["v100", "v100"]}
    node.reconnect()
    loop.run_until_idle()


def launched(loop, job_id, *keys):
    [run] = loop.runs(job_id)
    request = {**run.request["environment"], **run.request}
    return [request.get(key) for key in keys]


def refusal(cli, line):
    done = cli.run(line, SCRIPT)
    assert done.returncode
    return done.stderr


@pytest.mark.parametrize(
    ("line", "types"),
    [
        ("sbatch --gres=gpu:a100:1", {"a100": 1}),
        ("sbatch --gres=gpu:1g.10gb", {"1g.10gb": 1}),
        ("sbatch --gres=gpu:a100:1,gpu:1g.10gb:2", {"1g.10gb": 2, "a100": 1}),
        ("sbatch -n2 --gpus=v100:2", {"v100": 2}),
        ("sbatch -n2 --gpus-per-task=1g.10gb:1", {"1g.10gb": 2}),
        ("sbatch -n2 --gres=gpu:1g.10gb:2 --gpus-per-task=1", {"1g.10gb": 2}),
        ("sbatch --gpus-per-socket=V100:1 --sockets-per-node=2", {"v100": 2}),
        ("sbatch --gres=gpu:volta:1", {"v100": 1}),
        ("sbatch -w mixed -G2", {"1g.10gb": 2}),
        ("sbatch -w mixed --exclusive", {"1g.10gb": 2, "a100": 1}),
        ("qsub -l select=1:ngpus=1:gpu_type=a100+2:ngpus=1:gpu_model=v100", {"a100": 1, "v100": 2}),
        ("qsub -l nodes=1:gpus=1,gpu_type=1g.10gb", {"1g.10gb": 1}),
        ("qsub -cwd -l gpus=1,gpu_model=h100|A*", {"a100": 1}),
    ],
)
def test_a_job_gets_the_types_that_it_asks_for(loop, cli, line, types):
    assert loop.job(cli.begin(line, SCRIPT)).attempts.get().gpus_by_type == types


def test_the_api_takes_a_type_and_keeps_the_scripts(loop, cli):
    def types(**fields):
        answer = cli.api("POST", "jobs/", {"script": "#!/bin/sh\n#SBATCH -G v100:1\n", **fields})
        loop.run_until_idle()
        return loop.job(answer.json()["id"]).attempts.get().gpus_by_type

    assert (types(gpus=2), types(gpu_type="A100")) == ({"v100": 2}, {"a100": 1})
    assert cli.api("POST", "jobs/", {"script": SCRIPT, "gpu_type": "a100"}).status_code == 400


def test_types_are_counted_apart_and_named_everywhere(loop, cli):
    first = cli.begin("sbatch --gres=gpu:a100:1", SCRIPT)
    second = cli.submit("sbatch --gres=gpu:a100:1", SCRIPT)
    third = cli.begin("sbatch --gres=gpu:1g.10gb:1", SCRIPT)
    cli.begin("sbatch --gres=gpu:v100:1", SCRIPT)
    assert launched(loop, third, "node_gpu_types", "gpu_types") == [
        ["a100", "1g.10gb", "1g.10gb"],
        ["1g.10gb"],
    ]
    loop.update_estimates()
    assert "and 1 a100 GPU to be free" in cli.job(second)["reason"]
    assert cli(f"squeue -h -j {second} -o %b") == "gres:gpu:a100:1\n"
    assert cli(f"sacct -nXP -j {first} -o AllocTRES").endswith("gres/gpu=1,gres/gpu:a100=1\n")
    assert cli("sinfo -hN -O nodelist:6,gres:30,gresused:30").split() == [
        *("mixed", "gpu:a100:1,gpu:1g.10gb:2", "gpu:a100:1,gpu:1g.10gb:1"),
        *("smt", "gpu:v100:2", "gpu:v100:1"),
    ]
    assert "gres/gpu=2,gres/gpu:a100=1,gres/gpu:1g.10gb=1\n" in cli("scontrol show node mixed")
    assert "resources_available.gpu_type = a100,1g.10gb\n" in cli("pbsnodes mixed")
    assert "hc:gpus_1g.10gb=1\n" in cli("qhost -F -h mixed")
    loop.end(first)
    assert loop.states(second) == ["running"]


def test_refusals_name_the_type(cli):
    assert "the type h100; there are: 1g.10gb, a100, v100" in refusal(cli, "sbatch -G h100:1")
    assert "2 a100 GPUs on one node; the most in the queue q is 1 a100 GPU" in refusal(
        cli, "sbatch --gres=gpu:a100:2"
    )
    assert "different types" in refusal(cli, "sbatch --gres=gpu:a100:1 --gpus=v100:1")
    assert "asks for none" in refusal(cli, "qsub -l gpu_type=a100")
    assert "needs --sockets-per-node" in refusal(cli, "sbatch --gpus-per-socket=1")


def test_a_sites_own_resource_called_gpu_type_still_chooses_nodes(loop, cli):
    nodes = [{"name": "smt", "resources": {"gpu_type": "Tesla V100"}}]
    loop.apply(resources=[{"name": "gpu_type", "kind": "text"}], nodes=nodes)

    def placed(resources):
        attempt = loop.job(cli.finish(f"qsub -cwd -l '{resources}'", SCRIPT)).attempts.get()
        return attempt.node_name, attempt.gpus_by_type

    assert placed("gpu_type=tesla v100") == ("smt", {})
    assert placed("gpus=1,gpu_type=tesla v100") == ("smt", {"v100": 1})
    assert placed("gpus=1,gpu_type=1g.10gb") == ("mixed", {"1g.10gb": 1})
    assert "has gpu_type=v100" in refusal(cli, "qsub -l ngpus=1,gpu_type=v100")


def test_a_gpu_that_was_given_before_the_node_had_types_may_be_any_of_them(loop, cli):
    loop.apply(nodes=[{"name": "mixed", "gpus": 3, "gpu_types": []}])
    old = cli.begin("sbatch -w mixed -G1", SCRIPT)
    loop.apply(nodes=[{"name": "mixed", "gpu_types": ["a100", "t4", "t4"]}])
    waiting = [cli.submit(f"sbatch -t 5 -G {name}:1", SCRIPT) for name in ("a100", "t4", "t4")]
    assert loop.states(*waiting) == ["queued", "running", "queued"]
    loop.end(old)
    assert loop.states(*waiting) == ["running"] * 3


def test_such_gpus_keep_no_other_job_from_the_node(loop, cli):
    loop.apply(nodes=[{"name": "mixed", "gpus": 3, "gpu_types": []}])
    cli.begin("sbatch -w mixed -a 1-2 -G1", SCRIPT)
    loop.apply(nodes=[{"name": "mixed", "gpu_types": ["a100", "t4", "t4"]}])
    cli.begin("sbatch -w mixed", SCRIPT)


def test_a_reservation_holds_its_types(loop, cli):
    cli("pbs_rsub -R 0901 -D 3600 -l select=1:ngpus=1:gpu_type=a100")
    loop.advance(61)
    outside = cli.submit("sbatch -t 5 -G a100:1", SCRIPT)
    inside = cli.begin("sbatch -t 5 --reservation=1 -G1", SCRIPT)
    assert (loop.states(outside), launched(loop, inside, "gpu_types")) == (["queued"], [["a100"]])


def test_a_sites_types_are_checked_and_exported(loop):
    for types in (["a 100"], ["a100", "t4"]):
        with pytest.raises(SiteFileError, match="gpu_types"):
            loop.apply(nodes=[{"name": "mixed", "gpus": 3, "gpu_types": types}])
    loop.apply(nodes=[{"name": "smt", "gpu_types": "volta32"}])
    assert Node.objects.get(name="smt").gpus_by_type == {"volta32": 2}
    assert exporting.sections()["nodes"][1]["gpu_types"] == ["volta32"]


def test_a_new_node_counts_cores_and_an_old_one_threads(loop, cli):
    assert cli("sinfo -h -n smt -o '%c %z %X %Y %Z'") == "8 2:4:2 2 4 2\n"
    assert cli("qhost -h smt").splitlines()[-1].split()[2:6] == ["8", "2", "8", "16"]
    assert "Sockets=2 " in (shown := cli("scontrol show node smt"))
    assert "CoresPerSocket=4\n" in shown and "ThreadsPerCore=2 " in shown
    assert "resources_available.threads_per_core = 2\n" in cli("pbsnodes smt")
    assert loop.job(cli.finish("sbatch -w smt --exclusive", SCRIPT)).attempts.get().ncpus == 8
    loop.apply(nodes=[{"name": "smt", "count_threads": True}])
    assert cli("sinfo -h -n smt -o '%c %z'") == "16 2:4:2\n"
    job_id = cli.begin("sbatch -w smt -n16 --ntasks-per-core=2", SCRIPT)
    assert launched(loop, job_id, "ncpus", "node_cpus", "cpus_per_core") == [16, 16, 1]


def test_an_old_node_gives_out_a_divided_card_whole(loop, cli):
    node = loop.node("smt")
    node.facts |= {"gpu_types": ["3g.40gb"] * 2, "gpu_devices": ["/dev/cap1", "/dev/cap2"]}
    node.facts["gpu_cards"] = [["/dev/nvidia0", "h100"]]
    node.reconnect()
    loop.run_until_idle()
    assert cli("sinfo -h -n smt -o %G") == "gpu:3g.40gb:2\n"
    loop.apply(nodes=[{"name": "smt", "count_mig_instances": False}])
    job_id = cli.begin("sbatch -G h100:1", SCRIPT)
    assert launched(loop, job_id, "node_gpus", "gpu_devices") == [1, ["/dev/nvidia0"]]


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ("-B 2:4", {"ncpus": 1, "SLURM_NTASKS": None}),
        ("-N1 -B 2:3", {"ncpus": 6, "SLURM_NTASKS": "6"}),
        ("-N1 -B 2:4:2", {"ncpus": 8, "SLURM_NTASKS": "16", "SLURM_CPUS_ON_NODE": "16"}),
        ("-N1 --sockets-per-node=2 --ntasks-per-socket=3", {"ncpus": 6, "cpus_per_socket": 3}),
        ("-w smt -n2 -c2 --ntasks-per-socket=1", {"ncpus": 4, "cpus_per_socket": 2}),
        ("-n6 --threads-per-core=2 --mem-per-cpu=1G", {"ncpus": 3, "mem_bytes": 6 << 30}),
        ("-n2 -c4 --threads-per-core=2", {"ncpus": 4, "cpus_per_core": 2}),
        ("-n3 --threads-per-core=2", {"ncpus": 3, "cpus_per_core": 1}),
        ("-w smt -n16 --ntasks-per-core=2", {"ncpus": 8, "SLURM_TASKS_PER_NODE": "16"}),
        ("-w smt -c8 --hint=multithread", {"ncpus": 4, "SLURM_CPUS_PER_TASK": "8"}),
        ("-w smt -n2 --hint=nomultithread", {"one_thread": True, "SLURM_HINT": "nomultithread"}),
        ("-w smt -n2 --hint=memory_bound", {"ncpus": 2, "spreads_cpus": True}),
    ],
)
def test_the_options_for_sockets_and_threads_act(loop, cli, options, wanted):
    done = cli.run(f"sbatch --parsable {options}", SCRIPT)
    assert done.stderr == ""
    assert dict(zip(wanted, launched(loop, int(done.stdout), *wanted), strict=True)) == wanted
    job = loop.job(int(done.stdout))
    attempt = job.attempts.get()
    assert (attempt.node_name, attempt.ncpus, attempt.mem_bytes) == (
        "smt",
        job.ncpus,
        job.mem_bytes,
    )


def test_what_no_node_has_is_refused(loop, cli):
    loop.apply(queues=[{"name": "q", "nodes": ["smt"]}])
    assert "has 4 sockets" in refusal(cli, "sbatch --sockets-per-node=4")
    assert "has 5 cores on each socket" in refusal(cli, "sbatch -B '*:5'")
    assert "has 4 threads on each core" in refusal(cli, "sbatch --threads-per-core=4")
    assert "2 tasks to a socket" in refusal(cli, "sbatch -n5 --ntasks-per-socket=2")
    assert "expected one of" in refusal(cli, "sbatch --hint=fast")
    warning = cli.run("sbatch --hint=nomultithread --ntasks-per-core=1", SCRIPT).stderr
    assert "--hint has no effect beside --ntasks-per-core" in warning
