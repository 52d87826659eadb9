"""Workflow tools, unmodified, doing real work."""

import sys

import pytest

PYTHON = f"{sys.executable} driver.py"


@pytest.mark.parametrize(
    "cluster",
    [
        'PBSCluster(queue="short", account="local", **common)',
        'SGECluster(queue="short", project="local", resource_spec="h_rss=1G", **common)',
        'SLURMCluster(queue="short", account="local", **common)',
    ],
)
def test_dask_jobqueue(sh, cluster):
    sh.write(
        "driver.py",
        f"""
        import os
        from dask_jobqueue import PBSCluster, SGECluster, SLURMCluster
        from distributed import Client

        common = dict(
            cores=1, memory="1GB", walltime="00:10:00", log_directory="logs", nanny=False,
            local_directory=os.getcwd(),
            worker_extra_args=["--host", "127.0.0.1", "--no-dashboard"],
            scheduler_options=dict(host="127.0.0.1", dashboard_address=None),
        )
        with {cluster} as cluster, Client(cluster) as client:
            cluster.scale(jobs=1)
            print(sum(client.gather(client.map(lambda n: n * n, range(10)))))
            print(client.submit(lambda: os.environ["FAIRWAY_JOB_ID"]).result())
        """,
    )
    total, job_id = sh(PYTHON).split()
    job = sh.site.wait(job_id)
    assert (total, job["queue"], job["project"], job["walltime_seconds"]) == (
        "285",
        "short",
        "local",
        600,
    )
    assert list(sh.directory.glob("logs/*"))


def test_submitit_runs_an_array(sh):
    sh.write(
        "driver.py",
        """
        import submitit

        def work(n):
            return n * n, submitit.JobEnvironment().array_task_id

        executor = submitit.AutoExecutor("logs")
        executor.update_parameters(timeout_min=5, mem_gb=1, slurm_array_parallelism=2)
        jobs = executor.map_array(work, range(4))
        print(executor.cluster, [job.result() for job in jobs], jobs[0].job_id)
        """,
    )
    printed, _, first = sh(PYTHON).strip().rpartition(" ")
    assert printed == "slurm [(0, '0'), (1, '1'), (4, '2'), (9, '3')]"
    assert sh.site.wait(first.removesuffix("_0"))["completed_count"] == 4


def test_submitit_checkpoints_and_requeues_at_the_time_limit(sh):
    sh.write(
        "driver.py",
        """
        import os, time, submitit

        class Training:
            stage = 0

            def __call__(self):
                while self.stage == 0:
                    time.sleep(0.1)
                return self.stage, os.environ["SLURM_RESTART_COUNT"]

            def checkpoint(self):
                self.stage += 1
                return submitit.helpers.DelayedSubmission(self)

        executor = submitit.AutoExecutor("logs", slurm_max_num_timeout=1)
        executor.update_parameters(timeout_min=1, slurm_signal_delay_s=52)
        print(executor.submit(Training()).result())
        """,
    )
    assert sh(PYTHON) == "(1, '1')\n"
    assert "is timed-out" in sh("cat logs/*_log.out logs/*_log.err")


def test_snakemake_with_its_slurm_executor(sh):
    sh.write(
        "Snakefile",
        """
        localrules: total

        rule total:
            input: expand("part{n}.txt", n=[1, 2])
            output: "total.txt"
            shell: "cat {input} > {output}"

        rule part:
            output: "part{n}.txt"
            threads: 2
            resources: mem_mb=800, runtime=5, slurm_partition="short", slurm_account="local"
            shell: "echo {wildcards.n} $SLURM_JOB_PARTITION $SLURM_CPUS_PER_TASK > {output}"
        """,
    )
    polling = "--slurm-init-seconds-before-status-checks 1 --seconds-between-status-checks 1"
    snakemake = f"{sys.executable} -m snakemake --executor slurm --jobs 2 --cores 4 {polling}"
    sh(snakemake, XDG_CACHE_HOME=str(sh.directory), HOME=str(sh.directory))
    assert sh.read("total.txt") == "1 short 2\n2 short 2\n"
