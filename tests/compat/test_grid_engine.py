"""Submitting, listing and steering Grid Engine jobs."""

import os
import re
import uuid
from xml.etree import ElementTree

import pytest

from tests.support.waiting import until

HEADING = (
    "job-ID  prior   name       user         state submit/start at     "
    "queue                          slots ja-task-ID "
)


@pytest.fixture
def sh(sh):
    sh.environment["FAIRWAY_FLAVOUR"] = "sge"
    return sh


@pytest.fixture
def guest(guest):
    guest.environment["FAIRWAY_FLAVOUR"] = "sge"
    return guest


@pytest.fixture
def cli(cli):
    cli.environment["FAIRWAY_FLAVOUR"] = "sge"
    return cli


@pytest.fixture
def guest_cli(guest_cli):
    guest_cli.environment["FAIRWAY_FLAVOUR"] = "sge"
    return guest_cli


def states(commands, options=""):
    return [line.split()[4] for line in commands(f"qstat {options}").splitlines()[2:]]


def test_without_cwd_the_job_and_its_output_go_home(guest):
    guest.write("date.sh", "#!/bin/bash\npwd\n")
    printed = guest("rm -f ~/date.sh.*; qsub date.sh")
    job_id = int(re.fullmatch(r'Your job (\d+) \("date.sh"\) has been submitted\n', printed)[1])
    guest.site.wait(job_id)
    assert (guest.home / f"date.sh.o{job_id}").read_text() == f"{guest.home}\n"
    assert (guest.home / f"date.sh.e{job_id}").read_text() == ""


def test_output_is_appended(sh):
    sh.write(
        "job.sh", "#!/bin/bash\n#$ -N Date_SGE_script\n#$ -o a.out\n#$ -e a.err\n#$ -cwd\necho x\n"
    )
    sh.finish("qsub job.sh"), sh.finish("qsub job.sh")
    assert (sh.read("a.out"), sh.read("a.err")) == ("x\nx\n", "")


def test_a_project_and_a_program_on_the_path(sh):
    sh.write("bin/solver", "#!/bin/sh\necho solved\n")
    sh.write("job.sh", "#!/bin/bash\n#$ -N solver\n#$ -P local\n#$ -o s.out\n#$ -cwd\nsolver\n")
    job_id = sh.finish("PATH=$PWD/bin:$PATH qsub -V job.sh")
    assert (sh.read("s.out"), sh.site.job(job_id)["project"]) == ("solved\n", "local")


def test_mail_variables_and_a_rerunnable_job(sh):
    address = f"{uuid.uuid4().hex}@example.org"
    header = f"#$ -cwd -o out -r y\n#$ -M {address} -m be\n#$ -v MINE,SET=1\n"
    job_id = sh.begin("qsub", f"{header}echo $MINE $SET $OTHER\n{sh.barrier}", MINE="x", OTHER="y")
    sh(f"qmod -r {job_id}")
    sh.wait_for("out", "x 1\nx 1\n")
    sh.open_barrier()
    events = [message.lines[2] for message in sh.site.smtp.to(address, 3)]
    assert sorted(events) == ["Begun execution", "Begun execution", "Execution terminated"]


def test_scratch_work_with_a_missing_output_directory(sh):
    header = "#$ -N scratch\n#$ -cwd\n#$ -o output/scratch.out\n#$ -j y\n\n"
    sh.finish("qsub", header + "cd $TMPDIR\npwd > test\ncp test $SGE_O_WORKDIR\necho warn >&2\n")
    assert sh.read("test").startswith(str(sh.site.scratch))
    assert sh.read("output/scratch.out") == "warn\n"


@pytest.mark.both_setups
def test_sync_terse_binary_and_wd(sh):
    done = sh.run("qsub -cwd -sync y", "exit 3")
    assert (done.returncode, done.stderr.split()[2:]) == (
        3,
        ["exited", "with", "exit", "code", "3."],
    )
    sh("mkdir sub")
    job_id, ended = sh("qsub -terse -sync y -wd sub -b y /bin/echo hi '$JOB_NAME'").splitlines()
    assert ended == f"Job {job_id} exited with exit code 0."
    assert sh.read(f"sub/echo.o{job_id}") == "hi echo\n"


def test_the_first_line_does_not_choose_the_shell(sh):
    done = sh.run("qsub -cwd -sync y -o a", "#!/usr/bin/python3\necho $BASH\n")
    assert (sh.read("a"), "add -S /usr/bin/python3" in done.stderr) == ("/bin/bash\n", True)
    sh.finish("qsub -cwd -o 'b.$JOB_NAME.$USER.$TASK_ID' -S /usr/bin/python3", "print(1)")
    assert sh.read(f"b.STDIN.{sh.account}.0") == "1\n"


def test_now_starts_at_once_or_not_at_all(cli):
    assert "successfully scheduled" in cli("qsub -cwd -now y -pe mpi 32", "true")
    done = cli.run("qsub -cwd -now y", "true")
    assert (done.returncode, "could not be scheduled" in done.stderr) == (1, True)
    assert states(cli) == ["r"]


def test_hold_jid_waits_for_any_end_by_id_or_name(loop, cli):
    first = cli.begin("qsub -cwd -N prep_1", "exit 1")
    by_id = cli.submit(f"qsub -cwd -hold_jid {first}", "true")
    by_name = cli.submit("qsub -cwd -hold_jid 'prep_*,absent'", "true")
    assert states(cli) == ["r", "hqw", "hqw"]
    loop.end(first, exit_code=1)
    assert loop.states(by_id, by_name) == ["running", "running"]


def test_hold_jid_ad_goes_task_by_task(loop, cli):
    first = cli.submit("qsub -cwd -h -t 1-3", "true")
    second = cli.submit(f"qsub -cwd -t 1-3 -hold_jid_ad {first}", "true")
    cli(f"qrls {first}.2")
    assert not loop.runs(second)
    loop.end(first)
    assert [run.request["environment"]["SGE_TASK_ID"] for run in loop.runs(second)] == ["2"]
    cli(f"qdel {first}")
    assert cli.complete(second)["completed_count"] == 3


def test_exit_99_runs_again_and_100_is_an_error(sh):
    sh.finish("qsub -cwd -o out", "echo $RESTARTED; [ $RESTARTED = 1 ] || exit 99")
    assert sh.read("out") == "0\n1\n"
    broken = sh.submit("qsub -cwd", "[ -e fixed ] || exit 100")
    after = sh.submit(f"qsub -cwd -hold_jid {broken}", "true")
    until(lambda: states(sh) == ["Eqw", "hqw"])
    assert "Exited with status 100" in sh(f"qstat -j {broken} | grep 'error reason'")
    assert "cleared error state of job" in sh(f"touch fixed; qmod -cj {broken}")
    assert sh.site.wait(after)["state"] == "completed"


def test_a_job_that_always_exits_99_does_not_run_for_ever(loop, cli):
    job_id = cli.begin("qsub -cwd", "exit 99")
    for _ in range(100):
        loop.end(job_id, exit_code=99)
    assert states(cli) == ["Eqw"]
    assert "status 99, 100 times" in cli.job(job_id)["reason"]


def test_notify_warns_before_the_kill(sh):
    job_id = sh.begin("qsub -cwd -o out -notify", f"trap 'echo warned; exit' USR2\n{sh.barrier}")
    assert sh(f"qdel {job_id}") == f"{sh.account} has registered the job {job_id} for deletion\n"
    sh.site.wait(job_id)
    assert sh.read("out") == "warned\n"


def test_queue_lists_and_nodes(sh):
    sh.finish("qsub -cwd -o a -q short,all.q -l h_rt=30:00:00", "echo $QUEUE")
    sh.finish("qsub -cwd -o a -q all.q@n01.local", "echo $QUEUE $HOSTNAME")
    assert sh.read("a") == "all.q\nall.q n01\n"
    assert "there is no node n02" in sh.run("qsub -q all.q@n02", "true").stderr


@pytest.mark.parametrize(
    ("request_", "granted"),
    [
        ("mpi 2-4", "mpi 4"),
        ("mpi 1,4", "mpi 4"),
        ("mpi 1,20-99", "mpi 32"),
        ("'*full' 3-11", "p4-mpifull 4"),
    ],
)
def test_a_range_gets_the_most_slots_that_fit(sh, request_, granted):
    sh.finish(f"qsub -cwd -o out -pe {request_}", "echo $PE $NSLOTS; wc -l < $TMPDIR/machines")
    assert sh.read("out") == f"{granted}\n{granted.split()[1]}\n"


def test_an_array_with_an_output_directory_and_one_error_file(sh):
    sh.write("seek", '#!/bin/sh\necho "$1"; echo "$NSLOTS" >&2\n')
    header = "#$ -N starSeeker\n#$ -o ./out/\n#$ -e errors\n#$ -pe mpi 4\n#$ -t 1-10\n"
    printed = sh("qsub -cwd", header + "./seek cluster.$SGE_TASK_ID\n")
    job_id = int(re.match(r'Your job-array (\d+)\.1-10:1 \("starSeeker"\)', printed)[1])
    sh.site.wait(job_id)
    assert sh.read(f"out/starSeeker.o{job_id}.3") == "cluster.3\n"
    assert sh.read("errors") == "4\n" * 10


@pytest.mark.parametrize("tasks", ["1-10:2", "1:10:2"])
def test_steps(sh, tasks):
    printed = sh(
        f"qsub -terse -cwd -o out -tc 1 -t {tasks}", "echo $SGE_TASK_ID/$SGE_TASK_STEPSIZE"
    )
    job_id = sh.site.wait(int(printed.removesuffix(".1-10:2\n")))["id"]
    assert sh.read("out").split() == ["1/2", "3/2", "5/2", "7/2", "9/2"]
    assert sh(f"qacct -j {job_id} | grep -c ^taskid") == "5\n"


def test_requirements(cli):
    met = "arch=x86_64,hostname=n0*,mem_free=1M,swap_free=0,virtual_free=1M"
    cli.finish(f"qsub -cwd -l {met},mem_total=200G,swap_total=0,virtual_total=1G", "true")
    cli("qsub -h -l 'hostname=n02|n01'", "true")
    for unmet in (
        "arch=sol-sparc64",
        "hostname=n02",
        "mem_total=1T",
        "mem_free=2T",
        "swap_total=9T",
        *(f"{name}=9T" for name in ("swap_free", "virtual_free", "virtual_total")),
    ):
        done = cli.run(f"qsub -l {unmet}", "true")
        assert done.stderr.startswith("Unable to run job: error: no suitable queues\nno node of")


def test_limits_are_multiplied_by_the_slots(sh):
    limits = "vmem=1G,core=1M,stack=8M,fsize=10M,cput=100,rss=500M,rt=0:10:00"
    script = "for flag in v d c s f t m; do ulimit -H -$flag; done"
    job = sh.site.job(sh.finish(f"qsub -cwd -o out -pe mpi 3 -l {limits}", script))
    kilobytes = [3 << 20, 3 << 20, 3 << 10, 24 << 10, 30 << 10]
    assert [int(word) for word in sh.read("out").split()] == [*kilobytes, 300, 1500 << 10]
    assert (job["walltime_seconds"], job["mem_bytes"]) == (600, 1500 << 20)


def test_soft_and_hard_limits_and_data_of_its_own(sh):
    script = "for flag in Sv Hv Hd Sc; do ulimit -$flag; done"
    sh.finish("qsub -cwd -o out -l s_vmem=1G,h_vmem=2G,data=512M,h_core=0", script)
    assert [int(word) for word in sh.read("out").split()] == [1 << 20, 2 << 20, 512 << 10, 0]


def test_s_rt_warns_and_h_rt_kills(sh):
    script = "trap 'echo warned' USR1; while :; do sleep .1; done"
    done = sh.run("qsub -cwd -o out -sync y -l s_rt=1,h_rt=3", script)
    assert (done.returncode, done.stderr.split()[2:]) == (
        1,
        ["exited", "because", "of", "signal", "SIGKILL"],
    )
    assert sh.read("out") == "warned\n"


def test_memory_and_scratch_are_gigabytes_for_each_slot(loop, cli):
    job = cli.job(cli.finish("qsub -cwd", "#$ -pe mpi 20\n#$ -l memory=10\ntrue\n"))
    assert job["mem_bytes"] == 200 << 30
    header = "#$ -cwd\n#$ -pe mpisingle 4\n"
    cli.begin("qsub -l scratch=100", header + "true")
    second = cli.submit("qsub -l scratch=50", header + "true")
    loop.update_estimates()
    assert "200 GB of scratch" in cli.job(second)["reason"]
    assert "500 GB of scratch" in cli.run("qsub -l scratch=200", header + "true").stderr


def test_environment(sh):
    job_id = sh.finish(
        "qsub -cwd -N probe -q all.q -pe mpi 2", "env -0 > env; cp $PE_HOSTFILE hosts"
    )
    found = sh.variables("env")
    wanted = {
        "SGE_O_HOST": os.uname().nodename,
        "SGE_O_PATH": sh.environment["PATH"],
        "SGE_O_WORKDIR": str(sh.directory),
        "SGE_STDOUT_PATH": f"{sh.directory}/probe.o{job_id}",
        "SGE_STDERR_PATH": f"{sh.directory}/probe.e{job_id}",
        "HOSTNAME": "n01",
        "JOB_ID": str(job_id),
        "JOB_NAME": "probe",
        "QUEUE": "all.q",
        "SGE_TASK_ID": "undefined",
    }
    assert wanted.items() <= found.items()
    assert "FAIRWAY_FLAVOUR" not in found
    assert sh.read("hosts") == "n01 2 all.q@n01 UNDEFINED\n"


@pytest.fixture
def three_jobs(cli):
    running = cli.begin("qsub -cwd -q all.q -N par -pe mpi 3", "true")
    array = cli.begin("qsub -cwd -q all.q -N a_long_array_name -t 1-8 -tc 1", "true")
    after = cli.submit("qsub -cwd -q short -N after -hold_jid par", "true")
    assert states(cli) == ["r", "r", "qw", "hqw"]
    return running, array, after


def test_the_layout_of_qstat(cli, three_jobs):
    running, array, after = three_jobs
    lines = re.sub(r"\d\d/\d\d/\d{4} \d\d:\d\d:\d\d", "WHEN", cli("qstat")).splitlines()
    user = f"{cli.account:12.12}"
    assert lines == [
        HEADING,
        "-" * 113,
        f"{running:7} 0.50000 par        {user} r     WHEN {'all.q@n01':30}     3        ",
        f"{array:7} 0.50000 a_long_arr {user} r     WHEN {'all.q@n01':30}     1 1",
        f"{array:7} 0.00000 a_long_arr {user} qw    WHEN {'':30}     1 2-8:1",
        f"{after:7} 0.00000 after      {user} hqw   WHEN {'':30}     1        ",
    ]
    jobs = ElementTree.fromstring(cli("qstat -xml"))
    assert [job.findtext("JB_name") for job in jobs.findall("queue_info/job_list")] == [
        "par",
        "a_long_array_name",
    ]
    assert [job.findtext("tasks") for job in jobs.findall("job_info/job_list")] == ["2-8:1", None]


def test_filters_and_views(loop, cli, three_jobs):
    running, _, after = three_jobs
    loop.update_estimates()
    assert [states(cli, f"-s {s}") for s in "rphs"] == [["r", "r"], ["qw", "hqw"], ["hqw"], []]
    assert (states(cli, "-q short"), cli("qstat -u nobody")) == (["hqw"], "")
    assert len(states(cli, "-g d -s p")) == 8
    assert cli("qstat -g t").count("SLAVE") == 3
    assert cli("qstat -g c -q all.q").splitlines()[2].split()[2:] == [
        "4",
        "0",
        "28",
        "32",
        "0",
        "0",
    ]
    full = cli("qstat -s r -f -q all.q")
    assert "all.q@n01                      BIP   0/4/32 " in full and "PENDING" not in full
    assert "PENDING JOBS" in cli("qstat -f") and "par " not in cli("qstat -q")
    assert "\thl:num_proc=32\n" in cli("qstat -F")
    assert cli(f"qstat -f {after}") == cli("qstat -j after")
    assert f"scheduling info:            Waiting for job {running} to end\n" in cli(
        "qstat -j after"
    )
    assert f"Waiting for job {running} to end\n\t{after}\n" in cli("qstat -j")
    requests = cli("qstat -r")
    assert "Full jobname:     a_long_array_name" in requests
    assert f"Predecessor Jobs (request): par\n       Predecessor Jobs: {running}\n" in requests
    assert re.search(r"cpu=\S+, mem=\d\.\d{5} GB s, io=0.00000 GB, vmem=", cli("qstat -j par"))
    assert "PENDING JOBS" in cli("qstat -explain E")
    assert cli("qhost").splitlines()[3].split()[:3:2] == ["n01", "32"]
    assert (
        ElementTree.fromstring(cli(f"qstat -xml -j {after}")).findtext(".//JB_job_name") == "after"
    )
    assert ElementTree.fromstring(cli("qstat -f -xml")).find(".//Queue-List/job_list") is not None


def test_holding_altering_and_deleting_tasks(cli, three_jobs):
    running, array, after = three_jobs
    assert cli(f"qhold {running}") == f"modified hold of job {running}\n"
    cli(f"qhold {array}.5-6")
    assert [line.split()[-1] for line in cli("qstat -s p").splitlines()[2:4]] == [
        "2-4:1,7,8",
        "5,6",
    ]
    assert states(cli)[0] == "hr"
    assert cli(f"qalter -N renamed {after}") == f"modified job name of job {after}\n"
    assert (
        cli(f"qdel {array} -t 7-8")
        == f"{cli.account} has deleted job-array tasks 7,8 of job {array}\n"
    )
    assert "held by a dependency" in cli.run(f"qrls -h s {after}").stdout
    other = cli.submit("qsub -h", "true")
    assert cli(f"qdel {array}.5,{other}").splitlines() == [
        f"{cli.account} has deleted job-array tasks 5 of job {array}",
        f"{cli.account} has deleted job {other}",
    ]
    assert cli.run(f"qdel {array}.5").stdout == f'denied: job "{array}.5" does not exist\n'
    assert cli("qdel renamed") == f"{cli.account} has deleted job {after}\n"
    cli(f"qdel -u {cli.account}")
    assert cli("qstat") == ""


def test_suspend_resume_and_requeue(sh):
    job_id = sh.begin("qsub -cwd -o out", f"echo $$\n{sh.barrier}")
    process = f"/proc/{sh.wait_for('out', chr(10)).strip()}/stat"
    assert sh(f"qmod -s {job_id}") == f"{sh.account} - suspended job {job_id}\n"
    until(lambda: sh.read(process).split()[2] == "T")
    assert (states(sh, "-s s"), sh.site.job(job_id)["state"]) == (["s"], "suspended")
    assert "already suspended" in sh(f"qmod -sj {job_id}")
    sh(f"qmod -us {job_id}")
    until(lambda: sh.read(process).split()[2] != "T")
    assert "not rerunable" in sh.run(f"qmod -r {job_id}").stdout
    sh(f"qmod -f -r {job_id}")
    until(lambda: len(sh.read("out").split()) == 2)


def test_only_an_admin_deletes_everyones_jobs(cli, guest_cli):
    job_id = guest_cli.submit("qsub -h", "true")
    assert "must be manager" in guest_cli.run("qdel -u all").stdout
    assert (cli("qstat"), states(cli, "-u '*'")) == ("", ["hqw"])
    cli("qdel -u all")
    assert cli.job(job_id)["state"] == "cancelled"


def test_accounting_by_job_slots_and_project(loop, cli):
    name = "acct"
    wide = cli.begin(f"qsub -cwd -N {name} -P secret -pe mpisingle 4", "exit 2")
    loop.advance(60)
    loop.end(wide, exit_code=2)
    cli.finish(f"qsub -cwd -N {name} -P secret", "true")
    record = dict(line.split(None, 1) for line in cli(f"qacct -j {wide}").splitlines()[1:])
    wanted = {"project": "secret", "granted_pe": "mpisingle", "slots": "4", "exit_status": "2"}
    wanted |= {"io": "0.000B", "iow": "0.000s"}
    assert wanted.items() <= {key: value.strip() for key, value in record.items()}.items()
    assert cli(f"qacct -j {name}").count("jobnumber") == 2
    assert cli(f"qacct -o {cli.account} -slots 4 -j {name}").count("jobnumber") == 1
    assert name in cli(f"qacct -o {cli.account} -slots 4 -j")
    assert cli("qacct").startswith("Total System Usage\n    WALLCLOCK         UTIME")
    for options, first in {
        "-P secret": "secret",
        "-h": "n01",
        "-h n01": "n01",
        f"-o {cli.account}": cli.account,
        "-q cpu": "n01",
        "-pe mpisingle": "mpisingle",
    }.items():
        assert cli(f"qacct {options}").splitlines()[2].split()[0] == first
    assert "secret" in cli("qacct -P")


@pytest.mark.parametrize(
    ("command", "message", "status"),
    [
        (
            "qsub -q nope",
            'Unable to run job: Job was rejected because job requests unknown queue "nope"',
            1,
        ),
        (
            "qsub -P nope",
            'Unable to run job: job rejected: the requested project "nope" does not exist',
            1,
        ),
        ("qsub -l tmem=1G", 'Unable to run job: unknown resource "tmem"', 1),
        ("qsub -pe mpi 64", "Unable to run job: error: no suitable queues", 1),
        ("qsub -bogus", 'qsub: invalid option argument "-bogus"', 2),
        (
            "qsub missing.sh",
            "Unable to read script file because of error: error opening missing.sh",
            14,
        ),
        ("qsub /dev/null", "Unable to run job: job rejected: no script in your request", 1),
        ("qstat -j 9999999", "Following jobs do not exist: ", 1),
        ("qacct -j 9999999", "error: job id 9999999 not found", 1),
        ("qdel 9999999", 'denied: job "9999999" does not exist', 1),
        ("qhold 9999999", 'denied: job "9999999" does not exist', 3),
        ("qmod -sj 9999999", 'invalid queue or job "9999999"', 1),
    ],
)
def test_errors_have_the_text_and_status_of_grid_engine(cli, command, message, status):
    cli.files["/dev/null"] = ""
    done = cli.run(command, "true")
    assert (done.stdout + done.stderr).startswith(message)
    assert done.returncode == status
