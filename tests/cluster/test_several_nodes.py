"""Steps, use and failures of a job that spans nodes."""

import os
import signal

from tests.support.waiting import until

WHERE = "sh -c 'echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID $(hostname) $SLURMD_NODENAME'"


def test_srun_starts_its_tasks_across_the_nodes(user):
    script = f"""#!/bin/bash -l
        srun {WHERE} | sort
        srun -N 2 -n 2 -x n1 {WHERE} | sort
        echo piped | srun -o all.txt sh -c 'cat; cd $TMPDIR'
        srun -n 3 -o %N_%2t.txt hostname
        srun -w n3 -n 1 sh -c 'exit 7'; echo status $?
        srun -N 4 true"""
    job_id = user.site.wait(user.submit("sbatch -n 5 -o out", script))["id"]
    assert user.read("out").splitlines() == [
        *("0 0 0 n1 n1", "1 1 0 n1 n1", "2 0 1 n2 n2", "3 1 1 n2 n2", "4 0 2 n3 n3"),
        *("0 0 0 n2 n2", "1 0 1 n3 n3"),
        "srun: error: n3: task 0: Exited with exit code 7",
        "status 7",
        f"srun: error: Unable to create step for job {job_id}: "
        "Requested node configuration is not available",
    ]
    assert (user.read("all.txt"), user.read("n3_02.txt")) == ("piped\n" * 5, "n3\n")


def test_steps_side_by_side_fill_all_the_nodes(user):
    step = (
        "srun -N1 -n1 sh -c 'hostname >> log; until [ $(wc -l < log) -ge 6 ]; do sleep .1; done' &"
    )
    user.finish("sbatch -n 6", f"#!/bin/sh\nfor n in 1 2 3 4 5 6; do\n{step}\ndone; wait")
    assert sorted(user.read("log").split()) == ["n1", "n1", "n2", "n2", "n3", "n3"]


def test_pbsdsh_and_qrsh_inherit_reach_only_the_jobs_nodes(user):
    script = """
        pbsdsh sh -c 'echo $PBS_VNODENUM $PBS_NODENUM $(hostname)' | sort
        pbsdsh -u -- sh -c 'ls -d $TMPDIR' | xargs -n 1 basename | uniq -c | wc -l
        pbsdsh -n 2 hostname
        qrsh -inherit n2 'hostname; exit 3'; echo status $?
        qrsh -inherit n3 hostname || true"""
    job_id = user.finish("qsub -l select=2:ncpus=2:mpiprocs=2 -j oe -o out", script)
    assert user.read("out").splitlines() == [
        *("0 0 n1", "1 0 n1", "2 1 n2", "3 1 n2", "1", "n2", "n2", "status 3"),
        f"qrsh: n3 is not one of the nodes of job {job_id}",
    ]


def test_use_is_summed_over_the_nodes(user):
    user.write("busy", "#!/usr/bin/python3\nimport time\nwhile time.process_time() < 0.7: pass\n")
    job_id = user.finish("sbatch -N 3 --wrap 'srun ./busy'")
    seconds = user(f"sacct -nPX -j {job_id} -o TotalCPU").strip().removeprefix("00:")
    assert 2.1 <= float(seconds) < 10


def test_memory_is_enforced_on_every_node(cluster, user):
    hog = "srun -w n2 -n1 python3 -c 'b\"x\" * 300_000_000'; exit 0"
    job = cluster.site.wait(user.submit("sbatch -N 2 --mem 100M", f"#!/bin/sh\n{hog}"))
    assert job["reason"] == "Killed for using more than its 100 MB of memory on n2"
    assert not cluster.leftovers()


def test_limits_are_multiplied_by_the_slots_on_each_node(user):
    script = "ulimit -f; qrsh -inherit n2 \"bash -c 'ulimit -f'\""
    user.finish("qsub -cwd -o out -pe mpi 3 -l fsize=1M", script)
    assert user.read("out").split() == ["2048", "1024"]


def test_signals_and_suspension_reach_remote_ranks(user):
    user.write(
        "rank", "#!/bin/bash\ntrap 'hostname >> hit' USR1; echo $$ > $(hostname)\n" + user.barrier
    )
    job_id = user.submit("sbatch -N 2 --wrap 'srun ./rank'")
    pids = [user.wait_for(name, "\n").strip() for name in ("n1", "n2")]
    user(f"scancel -s USR1 {job_id}")
    assert sorted(until(lambda: len(w := user.wait_for("hit").split()) == 2 and w)) == ["n1", "n2"]
    user(f"scontrol suspend {job_id}")
    until(lambda: user(f"ps -o state= -p {','.join(pids)}").split() == ["T", "T"])
    user(f"scontrol resume {job_id}")
    user.open_barrier()
    assert user.site.wait(job_id)["state"] == "completed"


def test_losing_a_part_stops_the_others_and_the_job_runs_again(cluster, user):
    script = f"#!/bin/sh\necho run >> runs\n{user.barrier}"
    job_id = user.begin("sbatch -N 2", script)
    shepherds = user(f"pgrep -f {cluster.hosts['n2'].spool}/code/.*[l]ink").split()
    parents = {pid: user.run(f"ps -o ppid= {pid}").stdout.strip() for pid in shepherds}
    [shepherd] = [
        pid
        for pid, parent in parents.items()
        if parent in shepherds and os.path.realpath(f"/proc/{pid}/fd/3").endswith(".ctl")
    ]
    os.kill(int(shepherd), signal.SIGKILL)
    user.wait_for("runs", "run\nrun\n")
    user.open_barrier()
    assert cluster.site.wait(job_id)["state"] == "completed"
    assert "Lost on the node n2: the process that watched it" in user(f"tracejob {job_id}")
    assert not cluster.leftovers()


def test_a_node_that_cannot_prepare_rolls_all_back_and_is_drained(cluster, user):
    prolog = "[ $FAIRWAY_NODE != n2 ] || { echo no disk >&2; exit 1; }"
    cluster.apply(f'[site]\nprolog = "{prolog}"\n')
    try:
        user.finish("sbatch -N 2 --no-requeue -o out --wrap 'echo $SLURM_JOB_NODELIST'")
        assert (user.read("out"), cluster.leftovers()) == ("n[1,3]\n", [])
        assert "The prolog exited with status 1: no disk" in user("scontrol show node n2")
    finally:
        cluster.apply('[site]\nprolog = ""\n[[nodes]]\nname = "n2"\ndrained = false\n')


def test_srun_and_salloc_from_a_login_host(shell_on):
    login = shell_on("login")
    assert login("srun -N 3 -l hostname | sort").splitlines() == ["0: n1", "1: n2", "2: n3"]
    done = login.run("salloc -N 2 sh -c 'hostname; srun hostname | sort; exit 4'")
    assert (done.stdout.split(), done.returncode) == (["login", "n1", "n2"], 4)
    assert "Nodes n[1-2] are ready for job" in done.stderr


def test_a_job_is_listed_under_each_of_its_nodes(user):
    job_id = user.begin("qsub -pe mpi 3", user.barrier)
    assert user("squeue -h -w n2 -o '%i %N'") == f"{job_id} n[1-2]\n"
    listed = user("qstat -f", FAIRWAY_FLAVOUR="sge").splitlines()
    assert [row.split()[-1] for row in listed if row.split()[0] == str(job_id)] == ["2", "1"]
    user("scancel --me -w n2")
    assert user.site.wait(job_id)["state"] == "cancelled"
