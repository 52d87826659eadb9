"""A node that is cut off from the controller, and not from the shared files."""

import contextlib

from tests.support.waiting import until

# Each run says which it is, and goes on writing if it is asked to stop.
WRITER = """#!/bin/bash
trap '' TERM HUP
until [ -e enough ]; do echo $FAIRWAY_JOB_ATTEMPT >> log.$1$SLURM_ARRAY_TASK_ID; sleep .1; done
"""


def runs(user, name):
    """The attempts that have written, with one entry for each change of writer."""
    lines = user.wait_for(f"log.{name}", "\n").split()
    return [line for before, line in zip([None, *lines], lines, strict=False) if line != before]


@contextlib.contextmanager
def cut_off(user, host):
    host.cut_off()
    try:
        yield
    finally:
        host.reconnect()
        until(lambda: "down" not in user("sinfo"), seconds=120)


def test_old_attempts_stop_before_new_ones_start(cluster, user):
    """n2 has a rank of a job from n1, a task of an array, and a job that is requeued by force."""
    user.write("writer", WRITER)
    cluster.apply('[[nodes]]\nname = "n2"\ncpus = 3\n[[nodes]]\nname = "n3"\ndrained = true\n')
    try:
        rank = "srun -N1 -n1 -w $(scontrol show hostnames | tail -1) ./writer wide"
        jobs = [user.submit(f"sbatch -N 2 --wrap '{rank}'")]
        runs(user, "wide")
        jobs.append(user.submit("sbatch -a 1-2 writer task"))
        runs(user, "task1"), runs(user, "task2")
        jobs.append(user.submit("sbatch writer forced"))
        runs(user, "forced")
        assert user("squeue -h -w n2 -o %A | wc -l") == "3\n"
        user(f"scancel {jobs[1]}_1")
        cluster.apply('[[nodes]]\nname = "n3"\ndrained = false\n')
        names = ("wide", "task2", "forced")
        with cut_off(user, cluster.hosts["n2"]):
            user(f"qrerun -W force {jobs[2]}")
            until(lambda: all(len(runs(user, name)) > 1 for name in names), seconds=120)
            left = cluster.hosts["n2"].pids()
            assert not set(map(int, user("pgrep -f '[w]riter'").split())) & set(left)
            user.write("enough", "")
            assert [cluster.site.wait(job)["completed_count"] for job in jobs] == [1, 1, 1]
    finally:
        cluster.apply('[[nodes]]\nname = "n2"\ncpus = 2\n[[nodes]]\nname = "n3"\ndrained = false\n')
    assert [len(runs(user, name)) for name in names] == [2, 2, 2]
    assert not list(user.directory.glob(".fairway-stop*"))
    until(lambda: not cluster.leftovers(), cluster.leftovers)


def test_a_job_that_is_requeued_by_force_on_a_connected_node_does_not_overlap_itself(user):
    user.write("writer", WRITER)
    job_id = user.submit("sbatch writer forced")
    runs(user, "forced")
    user(f"qrerun -W force {job_id}")
    until(lambda: len(runs(user, "forced")) > 1)
    user.write("enough", "")
    assert user.site.wait(job_id)["state"] == "completed"
    assert (len(runs(user, "forced")), list(user.directory.glob(".fairway-stop*"))) == (2, [])


def test_a_job_that_is_cancelled_by_force_stops_before_its_dependant_starts(cluster, user):
    user.write("writer", WRITER)
    first = user.submit("sbatch -w n2 --no-requeue writer shared")
    runs(user, "shared")
    mark = f"echo next >> {user.directory}/log.shared"
    second = user.submit(f"sbatch -w n1 -d afterany:{first} -D /tmp -o /dev/null --wrap '{mark}'")
    with cut_off(user, cluster.hosts["n2"]):
        user(f"qdel -W force {first}")
        until(lambda: cluster.site.job(second)["state"] == "completed", seconds=120)
        left = cluster.hosts["n2"].pids()
        assert not set(map(int, user("pgrep -f '[w]riter' || true").split())) & set(left)
    assert runs(user, "shared")[1:] == ["next"]
    assert not list(user.directory.glob(".fairway-stop*"))
