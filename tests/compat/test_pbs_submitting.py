"""Submitting with PBS's qsub: options, resources, the job's environment, arrays and queues."""

import json
import os
import pty
import stat
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest

from tests.support.waiting import is_alive, until


def described(commands, job_id):
    [job] = json.loads(commands(f"qstat -fx -F json {job_id}"))["Jobs"].values()
    return job


@pytest.mark.both_setups
def test_qsub_prints_the_id_and_copies_the_script(sh):
    sh.write("hello.sh", '#!/bin/bash\n\n#PBS -N hello\necho "Hello world"\n')
    printed = sh("qsub -h hello.sh")
    job_id = int(printed.removesuffix(".hub\n"))
    sh("rm hello.sh")
    sh(f"qrls {printed}")
    sh.site.wait(job_id)
    assert (sh.read(f"hello.o{job_id}"), sh.read(f"hello.e{job_id}")) == ("Hello world\n", "")


def test_a_script_on_standard_input_is_named_stdin(sh):
    done = sh.run("qsub", 'echo "Hello world"\n')
    job = sh.site.wait(int(done.stdout.split(".")[0]))
    assert (job["name"], done.stderr) == ("STDIN", "")
    assert sh.read(f"STDIN.o{job['id']}") == "Hello world\n"


def test_a_terminal_gets_a_hint(sh):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"echo typed\n\x04")
    done = subprocess.run(
        ["qsub"],
        stdin=terminal,
        env=sh.environment,
        cwd=sh.directory,
        capture_output=True,
        text=True,
    )
    os.close(keyboard), os.close(terminal)
    assert done.stderr == "Job script will be read from standard input. Submit with CTRL+D.\n"
    job = sh.site.wait(int(done.stdout.split(".")[0]))
    assert sh.read(f"STDIN.o{job['id']}") == "typed\n"


def test_options_beat_directives_resource_by_resource(cli):
    cli.files["job.pbs"] = (
        "#PBS -N inner -q short\n#PBS -l ncpus=2:mem=1GB,walltime=0:10:00\ntrue\n"
    )
    job_id = cli.submit("qsub -h -q cpu -l select=1:ncpus=4:mem=10GB job.pbs")
    job = described(cli, job_id)
    assert (job["Job_Name"], job["queue"]) == ("inner", "cpu")
    wanted = {"ncpus": 4, "mem": "10gb", "walltime": "00:10:00"}
    assert wanted.items() <= job["Resource_List"].items()


def test_help_lists_the_options(cli):
    assert "-J X-Y[:Z][%MAX]" in cli("qsub --help")


def test_a_program_after_two_dashes_is_run_as_it_is(sh):
    sh.finish("qsub -o out -- /bin/echo 'a  b' '$HOME'")
    assert sh.read("out") == "a  b $HOME\n"


def test_output_goes_to_files_or_directories_and_can_be_joined(sh):
    sh.write("job.pbs", "echo out; echo err >&2")
    sh("mkdir logs")
    first = sh.finish("qsub -o new/deep/out.txt -e logs job.pbs")
    assert sh.read("new/deep/out.txt") == "out\n"
    assert sh.read(f"logs/{first}.hub.ER") == "err\n"
    second = sh.finish("qsub -j oe job.pbs")
    assert sh.read(f"job.pbs.o{second}") == "out\nerr\n"
    third = sh.finish("qsub -j eo job.pbs")
    assert sh.read(f"job.pbs.e{third}") == "out\nerr\n"
    assert len(list(sh.directory.glob("job.pbs.*"))) == 2


@pytest.mark.parametrize(
    "option", ["-P local", "-W group_list=local", "-Wgroup_list=local", "-A local"]
)
def test_choosing_the_project(cli, option):
    assert cli.job(cli.submit(f"qsub -h {option}", "true"))["project"] == "local"


def test_a_user_cannot_charge_a_project_that_is_not_theirs(guest_cli):
    done = guest_cli.run("qsub -P secret", "true")
    assert done.returncode == 159
    assert "no project called secret; yours are: general, local" in done.stderr


def test_variables_are_passed_only_when_asked_for(sh):
    script = f"env -0 > {sh.directory}/env"
    sh.finish("qsub -v MINE,SET=1", script, MINE="x", OTHER="y")
    found = sh.variables("env")
    assert (found["MINE"], found["SET"], found.get("OTHER")) == ("x", "1", None)
    sh.finish("qsub -V", script, OTHER="y", PBS_ARRAY_INDEX="7")
    found = sh.variables("env")
    assert (found["OTHER"], found.get("PBS_ARRAY_INDEX")) == ("y", None)


def test_start_time_rerun_shell_and_priority(sh):
    job = described(
        sh, sh.submit("qsub -q cpu@hub -a 209901021530.45 -r n -S /bin/sh -p -5", "true")
    )
    assert (job["job_state"], job["Execution_Time"]) == ("W", "Fri Jan  2 15:30:45 2099")
    assert (job["Rerunable"], job["Shell_Path_List"], job["Priority"]) == ("False", "/bin/sh", -5)
    sh.finish("qsub -S /usr/bin/python3 -o out", "#!/bin/bash\nprint(6 * 7)\n")
    assert sh.read("out") == "42\n"


def test_a_job_starts_when_its_time_comes(loop, cli):
    when = loop.now + timedelta(minutes=90, seconds=7)
    job_id = cli.submit(f"qsub -a {when:%Y%m%d%H%M.%S}", "true")
    loop.advance(2 * 3600)
    assert loop.job(job_id).started_at == when


def test_priority_orders_a_users_own_jobs(loop, cli):
    blocker = cli.begin("qsub -l select=1:ncpus=32", "true")
    low, plain, high = (cli.submit(f"qsub -l ncpus=32 -p {p}", "true") for p in (-10, 0, 10))
    for job_id in (blocker, high, plain, low):
        assert cli("qselect -s R") == f"{job_id}.hub\n"
        loop.end(job_id)


@pytest.mark.both_setups
def test_output_is_private_and_the_job_starts_at_home(guest):
    job_id = guest.finish("qsub -N where", "pwd")
    assert guest.read(f"where.o{job_id}") == f"{guest.home}\n"
    for name in (f"where.o{job_id}", f"where.e{job_id}"):
        path = guest.directory / name
        assert (stat.S_IMODE(path.stat().st_mode), path.owner()) == (0o600, guest.account)


@pytest.mark.parametrize(
    ("request_", "cores", "gigabytes", "gpus"),
    [
        ("select=3:ncpus=2:mem=1GB", 6, 3, 0),
        ("select=1:ncpus=10:mem=20GB", 10, 20, 0),
        ("select=2:ncpus=10:mem=10GB", 20, 20, 0),
        ("select=10:ncpus=1:mem=1GB:place=pack", 10, 10, 0),
        ("ncpus=4:mem=14GB", 4, 14, 0),
        ("select=1:ncpus=2:mem=2gb+2:ncpus=3:mem=1gb:ngpus=1", 8, 4, 2),
        ("mem=1gb -l ngpus=2 -l place=free", 1, 1, 2),
        ("nodes=2:ppn=8,mem=6gb", 16, 6, 0),
    ],
)
def test_chunks_add_up(cli, request_, cores, gigabytes, gpus):
    job = cli.job(cli.finish(f"qsub -l {request_}", "true"))
    assert (job["ncpus"], job["mem_bytes"], job["ngpus"]) == (cores, gigabytes << 30, gpus)


def test_a_chunk_never_spans_nodes(cli):
    done = cli.run("qsub -l select=1:ncpus=33", "true")
    assert (done.returncode, done.stdout) == (188, "")
    assert "33 cores on one node; the most in the queue cpu is 32 cores" in done.stderr


def test_defaults_come_from_the_site(cli):
    wanted = described(cli, cli.submit("qsub -h -q all.q", "true"))["Resource_List"]
    assert (wanted["select"], wanted["walltime"]) == ("1:ncpus=1:mem=3500mb", "4320:00:00")
    assert (
        described(cli, cli.submit("qsub -h -l select=2", "true"))["Resource_List"]["mem"]
        == "7000mb"
    )


def test_environment(sh):
    script = "cd $PBS_O_WORKDIR; env -0 > env; cp $PBS_NODEFILE nodes"
    job_id = sh.finish("qsub -N probe -l select=2:ncpus=4:mpiprocs=3", script)
    wanted = {
        "PBS_JOBID": f"{job_id}.hub",
        "PBS_JOBNAME": "probe",
        "PBS_O_WORKDIR": str(sh.directory),
        "PBS_O_HOST": os.uname().nodename,
        "PBS_O_HOME": str(sh.home),
        "PBS_O_PATH": sh.environment["PATH"],
        "PBS_O_QUEUE": "RouteQ",
        "PBS_QUEUE": "cpu",
        "NCPUS": "4",
        "OMP_NUM_THREADS": "4",
    }
    assert wanted.items() <= sh.variables("env").items()
    assert sh.read("nodes") == "n01\n" * 6


def test_an_openmp_script_finds_its_threads_and_its_directory(sh):
    sh.write("solver", '#!/bin/sh\necho "$OMP_NUM_THREADS threads: $*"\n')
    sh.write(
        "job.pbs",
        """
        #!/bin/bash

        #PBS -q cpu
        #PBS -l walltime=10:00:00
        #PBS -l ncpus=8:mem=28GB

        cd ${PBS_O_WORKDIR}
        ./solver input.xyz
        """,
    )
    assert sh.read(f"job.pbs.o{sh.finish('qsub job.pbs')}") == "8 threads: input.xyz\n"


@pytest.mark.parametrize("ending", ["true", "exit 3", "kill -KILL $$", "qdel $PBS_JOBID; sleep 99"])
def test_tmpdir_is_private_and_goes_however_the_job_ends(sh, ending):
    script = (
        "cd $TMPDIR; mkdir -p data/locked; echo x > data/locked/f; chmod 500 data/locked\n"
        f"pwd > test; stat -c %a . >> test; cp test $PBS_O_WORKDIR\n{ending}\n"
    )
    sh.site.wait(sh.submit("qsub", script))
    path, mode = sh.read("test").split()
    assert (Path(path).parent, mode) == (sh.site.scratch, "700")
    assert list(sh.site.scratch.iterdir()) == []


@pytest.mark.needs("cgroups")
def test_a_job_cannot_widen_its_cpus(sh):
    sh.finish("qsub -o out", "taskset -pc 0-1023 $$ > /dev/null; env -u OMP_NUM_THREADS nproc")
    assert sh.read("out") == "1\n"


def test_a_job_over_its_memory_is_killed_and_told(sh):
    hog = "python3 -c 'import time; x = b\"x\" * 400_000_000; time.sleep(99)'"
    job = sh.site.wait(sh.submit("qsub -e err -l mem=50mb", hog))
    assert (job["state"], job["exit_status"]) == ("failed", 137)
    assert "more than its 50 MB of memory" in job["reason"]
    assert sh.read("err").splitlines()[-1].startswith("Cgroup mem limit exceeded:")


@pytest.mark.needs("cgroups")
def test_a_child_killed_for_memory_fails_a_script_that_exits_0(sh):
    script = "python3 -c 'x = b\"x\" * 400_000_000'\nexit 0\n"
    job = sh.site.wait(sh.submit("qsub -e err -l mem=50mb", script))
    assert job["state"] == "failed"
    assert described(sh, job["id"])["Exit_status"] == -27


def test_no_process_outlives_its_job(sh):
    script = "(setsid sh -c 'echo $$ > pid.new; mv pid.new pid; exec sleep 999' &)\n"
    sh.finish("qsub -d .", script + "until [ -e pid ]; do sleep .02; done")
    assert not is_alive(int(sh.read("pid")))


@pytest.mark.both_setups
def test_an_array_runs_each_index(sh):
    sh.write("hello.sh", "#PBS -N hello\necho $PBS_ARRAY_INDEX $PBS_ARRAY_ID $PBS_JOBID\n")
    printed = sh("qsub -J 1-10:2 hello.sh")
    job_id = sh.site.wait(int(printed.removesuffix("[].hub\n")))["id"]
    indices = (1, 3, 5, 7, 9)
    names = {f"hello.{stream}{job_id}.{index}" for stream in "oe" for index in indices}
    assert {path.name for path in sh.directory.glob("hello.[oe]*")} == names
    assert sh.read(f"hello.o{job_id}.7") == f"7 {job_id}[].hub {job_id}[7].hub\n"


def test_commands_take_an_array_a_subjob_or_a_range(sh):
    script = "cd $PBS_O_WORKDIR; echo $PBS_ARRAY_INDEX >> ran"
    job_id = sh.submit("qsub -h -J 1-8 -o 'log.^array_index^'", script)
    sh(f"qdel '{job_id}[2]' '{job_id}[5-7].hub'")
    sh(f"qrls '{job_id}[3]'")
    until(lambda: sh.site.job(job_id)["completed_count"] == 1)
    assert sh.read("ran") == "3\n"
    counts = described(sh, f"'{job_id}[]'")["array_state_count"]
    assert counts == "Queued:3 Running:0 Exiting:0 Expired:5"
    sh(f"qrls '{job_id}[]'")
    sh.site.wait(job_id)
    assert sorted(sh.read("ran").split()) == ["1", "3", "4", "8"]
    assert (sh.directory / "log.8").exists()


def test_a_job_is_stopped_when_its_walltime_ends(sh):
    job = sh.site.wait(sh.submit("qsub -e err -l walltime=1", "trap '' TERM; sleep 99"))
    assert (job["state"], job["reason"]) == (
        "failed",
        "Killed at the end of its walltime, 00:00:01",
    )
    assert described(sh, job["id"])["Exit_status"] == -29
    assert "PBS: job killed: walltime" in sh.read("err")


@pytest.mark.parametrize(
    ("options", "queue", "walltime"),
    [
        ("", "cpu", "48:00:00"),
        ("-l walltime=168:00:00", "cpu", "168:00:00"),
        ("-l walltime=168:00:01", "cpu_long", "168:00:01"),
        ("-q cpu", "cpu", "168:00:00"),
        ("-q cpu_long", "cpu_long", "4320:00:00"),
    ],
)
def test_routing_and_the_default_walltime(cli, options, queue, walltime):
    job = described(cli, cli.submit(f"qsub -h {options}", "true"))
    assert (job["queue"], job["Resource_List"]["walltime"]) == (queue, walltime)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ("-q cpu -l walltime=200:00:00", "above the maximum of the queue cpu, 168:00:00"),
        ("-q cpu_long -l walltime=1:00:00", "below the minimum of the queue cpu_long, 168:00:01"),
        ("-l walltime=5000:00:00", "above the maximum of the queue cpu_long, 4320:00:00"),
        ("-l mem=1TB", "the most in the queue cpu is 256 GB of memory"),
    ],
)
def test_a_request_outside_the_limits_names_the_limit(cli, options, limit):
    done = cli.run(f"qsub {options}", "true")
    first, second = done.stderr.splitlines()
    assert (first, done.returncode) == (
        "qsub: Job violates queue and/or server resource limits",
        188,
    )
    assert limit in second
    assert cli("qstat") == ""
