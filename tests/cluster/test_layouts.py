"""On real hosts: where a job's slots go, and what the nodes share."""

import re
import shutil
from pathlib import Path

from tests.support.waiting import until


def test_each_parallel_environment_lays_out_its_slots(user):
    def hosts(request):
        user.finish(f"rm -f out; qsub -cwd -o out -pe {request}", "cat $TMPDIR/machines")
        names = user.read("out").split()
        return sorted(map(names.count, set(names)), reverse=True)

    assert hosts("'*mpi' 3") == [2, 1]
    assert hosts("mpi_rr 3") == [1, 1, 1]
    assert hosts("'*mpisingle' 1-6") == [2]
    assert hosts("mpifull 3-5") == [2, 2]
    for request in ("p2-mpisingle 3", "mpifull 3"):
        assert "no suitable queues" in user.run(f"qsub -pe {request}", "true").stderr
    assert "far does not offer mpifull" in user.run("qsub -pe mpifull 2 -q far", "true").stderr


def test_qrsh_goes_to_the_node_that_it_names(user):
    program = user.write("where", "#!/bin/sh\nhostname\n")
    assert user(f"qrsh -q cpu@n2.local {program}") == "n2\n"


def test_only_a_time_shared_node_runs_more_jobs_than_it_has_cores(cluster, user):
    script = f"#!/bin/sh\n{user.barrier}"
    user.begin("sbatch -w n1 -c 2", script)
    second = user.submit("sbatch -w n1 -c 2 --wrap true")
    assert until(lambda: cluster.site.job(second)["reason"]).startswith("Waiting for 2 cores")
    cluster.apply('[[nodes]]\nname = "n1"\njobs_per_core = 2\n')
    try:
        assert cluster.site.wait(second)["state"] == "completed"
        assert user("squeue -h -o %t") == "R\n"
    finally:
        cluster.apply('[[nodes]]\nname = "n1"\njobs_per_core = 1\n')


def test_a_shared_scratch_root_gives_one_tmpdir_that_the_first_node_removes(cluster, user):
    def use(root_of):
        roots = (f'[[nodes]]\nname = "{n}"\nscratch = "{root_of(n)}"\n' for n in ("n1", "n2", "n3"))
        cluster.apply("".join(roots))

    qsub = "qsub -l select=3:ncpus=2 -j oe -o out"
    script = "pbsdsh -- sh -c 'touch $TMPDIR/$(hostname)'; ls $TMPDIR"
    use(lambda name: cluster.hosts["n1"].scratch)
    try:
        user.finish(qsub, script)
        assert (user.read("out").split(), cluster.leftovers()) == (["n1", "n2", "n3"], [])
        staging = f"-W sandbox=private,stageout=n2@login:/closed/{user.account}"
        job = cluster.site.wait(user.submit(f"{qsub} {staging}", script))
        kept = Path(re.search(r"kept in (\S+)", job["reason"])[1])
        assert sorted(path.name for path in kept.iterdir()) == ["n1", "n2", "n3"]
    finally:
        use(lambda name: cluster.hosts[name].scratch)
        for directory in cluster.hosts["n1"].scratch.iterdir():
            shutil.rmtree(directory)


def test_an_interactive_job_may_be_parallel(user):
    hosts = user("qsub -I -l select=3:ncpus=2", "pbsdsh hostname; exit")
    assert {"n1", "n2", "n3"} <= set(hosts.split())
    assert user("qrsh -pe mpi_rr 3 'sort $TMPDIR/machines'").split() == ["n1", "n2", "n3"]


def test_a_queue_that_spreads_gives_each_job_the_emptiest_node(cluster, user):
    cluster.apply('[[queues]]\nname = "cpu"\nplacement = "spread"\n')
    try:
        for _ in range(3):
            user.begin("sbatch", f"#!/bin/sh\n{user.barrier}")
        assert sorted(user("squeue -h -o %N").split()) == ["n1", "n2", "n3"]
    finally:
        cluster.apply('[[queues]]\nname = "cpu"\nplacement = "pack"\n')
