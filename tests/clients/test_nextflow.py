"""The calls that Nextflow's three executors make, and the way that it reads the answers.

It merges stderr into what it parses, so these do too.
"""

import re

import pytest

from tests.support.waiting import until


@pytest.fixture
def task(sh):
    def write(prefix, *options):
        header = "".join(f"{prefix} {option}\n" for option in options)
        sh.write(".command.run", f"#!/bin/bash\n{header}echo ran\n{sh.barrier}")

    return write


def test_pbspro(sh, task):
    log = sh.directory / ".command.log"
    own = ("-N nf-align_1", f"-o {log}", "-j oe", "-q short", "-P local")
    task(
        "#PBS",
        "-l walltime=00:30:00",
        *own,
        "-l select=1:ncpus=2:mem=512mb",
        "-l walltime=01:00:00",
    )
    assert sh("qstat -f short 2>&1") == ""
    [job_id] = sh("qsub -N nf-align_1 .command.run 2>&1").splitlines()
    sh.wait_for(".command.log", "ran")
    assert sh.site.job(job_id.split(".")[0])["walltime_seconds"] == 1800
    [array] = sh("qsub -h -J 0-2 -o /dev/null .command.run 2>&1").splitlines()
    [server] = re.findall(r"^Server: (.*)", sh("qstat -B -f"), re.M)
    for place in ("short", f"@{server}"):
        listed = re.findall(r"^Job Id: (.*)|job_state = (.)", sh(f"qstat -f {place} 2>&1"), re.M)
        assert ["".join(found) for found in listed] == [job_id, "R", array, "H"]
    assert sh(f"qdel {job_id} '{array.replace('[]', '[1]')}' 2>&1") == ""


def test_sge(sh, task):
    sh.environment["FAIRWAY_FLAVOUR"] = "sge"
    own = (
        "-N nf-align_1",
        f"-o {sh.directory}/.command.log",
        "-j y",
        "-terse",
        "-notify",
        "-q short",
    )
    task("#$", *own, "-l slots=2", "-l h_rt=01:00:00", "-l h_rss=512M,mem_free=512M")
    assert sh("qstat 2>&1; qstat -q short 2>&1") == ""
    [job_id] = sh("qsub -terse .command.run 2>&1").splitlines()
    [array] = sh("qsub -h -t 1-5 - < .command.run 2>&1").splitlines()
    assert array.endswith(".1-5:1")
    wanted = [(job_id, "r"), (array.split(".")[0], "hqw")]
    for command in ("qstat", "qstat -q short"):
        until(
            lambda c=command: (
                [(w[0], w[4]) for w in map(str.split, sh(c).splitlines()[2:])] == wanted
            )
        )
    sh(f"qdel {job_id} {array.split('.')[0]}.3")


def test_slurm(sh, task):
    own = ("-J nf-align_1", f"-o {sh.directory}/.command.log", "--no-requeue", "--signal B:USR2@30")
    task("#SBATCH", *own, "-c 2", "-t 01:00:00", "--mem 512M", "-p short", "-A local")
    status = f"squeue --noheader -o '%i %t' -t all -p short -u {sh.account} 2>&1"
    [job_id] = re.findall(r"\ASubmitted batch job (\d+)\n\Z", sh("sbatch .command.run 2>&1"))
    array = sh.submit("sbatch -H --array 0-2 -o /dev/null < .command.run")
    sh.wait_for(".command.log", "ran")
    sh(f"scancel {array}_2")
    wanted = {f"{job_id} R", f"{array}_[0-1] PD", f"{array}_2 CA"}
    assert wanted <= set(sh(status).splitlines())
    assert wanted <= set(sh("squeue --noheader -o '%i %t' -t all --only-job-state").splitlines())
    sh.open_barrier()
    until(lambda: f"{job_id} CD" in sh(status).splitlines())
