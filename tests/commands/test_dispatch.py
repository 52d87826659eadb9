"""Which system a command belongs to, and jobs that cross from one system to another."""

import pytest

from portal import client
from portal.commands.registry import SYSTEMS

PBS, SGE = "#PBS -N named\ntrue\n", "#$ -N named\ntrue\n"


@pytest.mark.parametrize(
    ("flavour", "options", "script", "dialect"),
    [
        ("", "", "true", "pbs"),
        ("sge", "", "true", "sge"),
        ("sge", "", PBS, "pbs"),
        ("pbs", "", SGE, "sge"),
        ("sge", "", "#$ -N named\n" + PBS, "sge"),
        ("pbs", "", "#$HOME/bin/old\ntrue", "pbs"),
        ("pbs", "-cwd", "true", "sge"),
        ("pbs", "-notify", "true", "sge"),
        ("pbs", "-j y", "true", "sge"),
        ("pbs", "-l h_rt=60", "true", "sge"),
        ("sge", "-j oe", "true", "pbs"),
        ("sge", "-J 1-2", "true", "pbs"),
        ("sge", "-l walltime=60", "true", "pbs"),
        ("pbs", "-t 1-2", SGE, "sge"),
        ("pbs", "", "#!/bin/sh\n#SBATCH -J named\n", "slurm"),
    ],
)
def test_qsub_follows_directives_then_options_then_the_flavour(
    cli, flavour, options, script, dialect
):
    job_id = cli.submit(f"qsub -h {options}", script, FAIRWAY_FLAVOUR=flavour)
    assert cli.job(job_id)["dialect"] == dialect


def test_an_option_of_one_system_with_a_script_of_the_other_says_so(cli):
    assert "the script has PBS directives" in cli.run("qsub -pe mpi 2", PBS).stderr


@pytest.mark.parametrize("options", ["-N 1abc", "-t 0-3"])
def test_a_value_that_only_the_other_system_allows_does_not_choose_it(cli, options):
    assert "Unable to run job" in cli.run(f"qsub {options}", "true", FAIRWAY_FLAVOUR="sge").stderr
    assert cli(f"qsub -h {options}", PBS, FAIRWAY_FLAVOUR="sge").endswith(".hub\n")


def test_qstat_follows_options_then_the_flavour(cli):
    cli("qsub -h", "true")
    assert cli("qstat").startswith("Job id") and cli("qstat -x", FAIRWAY_FLAVOUR="sge").startswith(
        "Job id"
    )
    assert cli("qstat -g d").startswith("job-ID") and cli(
        "qstat", FAIRWAY_FLAVOUR="SGE"
    ).startswith("job-ID")
    assert "must be pbs or sge" in cli.run("qstat", FAIRWAY_FLAVOUR="lsf").stderr


def test_sbatch_reads_other_directives_only_when_it_has_none_of_its_own(sh):
    header = "#!/bin/sh\n#PBS -N frompbs -l walltime=00:09:00\n"
    job = sh.site.job(sh.finish("sbatch -c 2", header + "echo $PBS_O_WORKDIR $SLURM_CPUS_ON_NODE"))
    assert (job["name"], job["walltime_seconds"]) == ("frompbs", 540)
    assert sh.read(f"slurm-{job['id']}.out") == f"{sh.directory} 2\n"
    assert sh.site.job(sh.submit("sbatch", header + "#SBATCH -H\n"))["name"] == "sbatch"


@pytest.mark.parametrize("submit", ["qsub -h -J 1-4", "qsub -h -cwd -t 1-4", "sbatch -H -a 1-4"])
def test_every_command_can_address_a_job_of_any_dialect(cli, submit):
    job_id = cli.submit(f"{submit} -o /dev/null -e /dev/null", "#!/bin/sh\n")
    for command in (f"qdel {job_id}[1]", f"scancel {job_id}_2", f"qdel {job_id}.3"):
        cli(command, FAIRWAY_FLAVOUR="sge")
    cli(f"qalter -l walltime=60 {job_id}")
    cli(f"qalter -l h_vmem=1G {job_id}")
    cli(f"scontrol update JobId={job_id} Name=x")
    for command in ("qstat -f", "qstat -j", "scontrol show job", "scontrol release"):
        cli(f"{command} {job_id}")
    job = cli.complete(job_id)
    wanted = {
        "cancelled_count": 3,
        "completed_count": 1,
        "walltime_seconds": 60,
        "mem_bytes": 1 << 30,
    }
    assert wanted.items() <= job.items()
    for command in ("sacct -j", "qacct -j", "tracejob", "qstat -xft"):
        assert str(job_id) in cli(f"{command} {job_id}")


def test_an_option_without_effect_is_warned_about(cli):
    done = cli.run("sbatch -H", "#!/bin/sh\n#SBATCH --qos=high\n")
    assert done.stderr.startswith("sbatch: warning: --qos has no effect: ")
    assert "always runs as its owner" in cli.run("sbatch --uid=1 --wrap true").stderr


def test_each_command_is_installed_and_has_help(sh):
    assert set(client.COMMANDS) == {name for commands in SYSTEMS.values() for name in commands}
    for name in client.COMMANDS:
        assert f"usage: {name}" in sh(f"{name} --help")
