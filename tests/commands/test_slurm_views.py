"""What squeue, sacct, sinfo, scontrol and scancel print."""

import os
import re

import pytest

from tests.compat.conftest import SCRIPT
from tests.support.waiting import until


def test_squeue_formats(cli):
    job_id = cli.submit(
        "sbatch -H -J array_test -p short -t 90 -n 4 -c 2 --mem 1G -a 1-7:2,20 --wrap true"
    )
    assert cli("squeue -o '%i|%A|%F|%K|%j|%T|%t|%M|%l|%L|%C|%D|%m|%N|%r|%R'").splitlines() == [
        "JOBID|JOBID|ARRAY_JOB_ID|ARRAY_TASK_ID|NAME|STATE|ST|TIME|TIME_LIMIT|TIME_LEFT|CPUS|NODES"
        "|MIN_MEMORY|NODELIST|REASON|NODELIST(REASON)",
        f"{job_id}_[1,3,5,7,20]|{job_id}|{job_id}|1,3,5,7,20|array_test|PENDING|PD|0:00|1:30:00"
        "|1:30:00|8|1|1G||JobHeldUser|(JobHeldUser)",
    ]
    assert cli("squeue -o '%10P|%.4j|%4j|'") == "PARTITION |NAME|NAME|\nshort     |arra|arra|\n"
    assert cli("squeue -O jobid,arraytaskid:12,state:.10,name:\\|").splitlines() == [
        "JOBID               ARRAY_TASK_I     STATENAME|",
        f"{job_id:<20}1,3,5,7,20     PENDINGarray_test|",
    ]
    assert cli(f"squeue -rh -o %K -S -i -j {job_id}_[3-7]").split() == ["7", "5", "3"]
    assert len(cli("squeue -l").splitlines()) == 3
    assert cli("squeue -o '%.4l|%4L|%.2M'") == "TIME|TIME|TI\n1:30:00|1:30:00|0:00\n"
    unknown = cli.run("squeue -h -u nope")
    assert (unknown.returncode, unknown.stdout) == (0, "")
    assert unknown.stderr == "squeue: error: Invalid user: nope\n"
    assert "SCHEDNODES" in cli("squeue --start")
    assert cli("squeue -h -o %all").count("|") > 30


def test_squeue_lists_a_finished_job_only_when_asked_for_its_state(loop, cli):
    name = "a_long_job_name"
    job_id = cli.begin(f"sbatch -J {name} --wrap 'exit 1'")
    loop.end(job_id, exit_code=1)
    assert cli(f"squeue -h -j {job_id}") == ""
    assert cli(f"squeue -h -t all -n {name} -o '%i %T %r'") == f"{job_id} FAILED NonZeroExitCode\n"


def test_sacct(loop, cli):
    name = "a_long_job_name"
    failed = cli.begin(f"sbatch -J {name} -c 2 --wrap 'exit 3'")
    loop.end(failed, exit_code=3, peak_mem_bytes=1234 << 10)
    array = cli.submit(f"sbatch -H -J {name} -a 4-9%2 --wrap true")
    cli(f"scancel {array}_8")
    assert cli(f"sacct -j {failed}").splitlines() == [
        "JobID           JobName  Partition    Account  AllocCPUS      State ExitCode ",
        "------------ ---------- ---------- ---------- ---------- ---------- -------- ",
        f"{failed:<12} {name[:9]}+        cpu    general          2     FAILED      3:0 ",
        f"{f'{failed}.batch':<12}      batch               general          2     FAILED      3:0 ",
    ]
    assert cli(
        f"sacct -X -o JobID,State,NodeList --parsable2 -j {failed} -j {array}"
    ).splitlines() == [
        "JobID|State|NodeList",
        f"{failed}|FAILED|n01",
        f"{array}_[4-7,9%2]|PENDING|None assigned",
        f"{array}_8|CANCELLED|None assigned",
    ]
    window = "--starttime 2020-01-01T00:00 --endtime now"
    assert (
        cli(f"sacct -Xnp {window} --name {name} -s F --format=JobIdRaw,exit") == f"{failed}|3:0|\n"
    )
    since_new_year = f"sacct -XnP -S 01/01 --name {name} -s PD -o State"
    assert cli(since_new_year) == "PENDING\n"
    assert cli(f"sacct -nP -j {failed} -o MaxRSS") == "\n1234K\n"
    assert cli(f"sacct -nX -j {failed} -o nodelist%-6") == "n01    \n"
    assert cli(f"sacct -nPX -j {failed} -o ALL").count("|") > 30


def test_a_real_job_is_found_by_its_owners_uid_and_has_its_memory_measured(sh):
    job_id = sh.finish("sbatch --wrap true")
    assert sh(f"squeue -h -t all -u {os.getuid()} -j {job_id} -o %i") == f"{job_id}\n"
    assert re.fullmatch(r"\n\d+K\n", sh(f"sacct -nP -u {os.getuid()} -j {job_id} -o MaxRSS"))


def test_sinfo(cli):
    assert cli("sinfo -p short").splitlines() == [
        "PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST",
        "short        up 1-00:00:00      1   idle n01",
    ]
    assert " 180-00:00:00 " in cli("sinfo -h -p cpu_long")
    assert cli("sinfo -h -o %P").split()[:2] == ["RouteQ*", "cpu"]
    cli.begin("sbatch -c 8", SCRIPT)
    assert cli("sinfo -h -p all.q -o '%P %a %l %D %t %C %m %N %G'") == (
        "all.q up infinite 1 mix 8/24/0/32 262144 n01 gpu:2\n"
    )
    assert cli("sinfo -h -o %C") == "8/24/0/32\n"
    assert (
        cli("sinfo -s -p short").splitlines()[1]
        == "short        up 1-00:00:00          1/0/0/1 n01"
    )
    assert cli("sinfo -N -l -p short").splitlines()[2].split()[:5] == [
        "n01",
        "1",
        "short",
        "mixed",
        "32",
    ]


def test_scontrol_shows_and_updates(cli):
    job_id = cli.submit("sbatch --begin=now+1hour -t 10 -J first --wrap true")
    cli(f"scontrol update JobId={job_id} TimeLimit+=10 JobName=second Partition=short NumCPUs=3")
    shown = dict(re.findall(r"(\S+?)=(\S*)", cli(f"scontrol show job {job_id}")))
    wanted = {"JobName": "second", "JobState": "PENDING", "Reason": "BeginTime", "NumCPUs": "3"}
    wanted |= {"TimeLimit": "00:20:00", "Partition": "short"}
    wanted["StdOut"] = f"{cli.directory}/slurm-{job_id}.out"
    assert wanted.items() <= shown.items()
    assert "by an admin's leave" in cli.run(f"scontrol update job {job_id} TimeLimit=2-0").stderr
    cli(f"scontrol update jobid={job_id} starttime=now")
    assert cli.complete(job_id)["state"] == "completed"
    assert "MaxTime=1-00:00:00" in cli("scontrol show partition short")
    assert "CPUTot=32" in cli("scontrol -o show node n01")
    assert re.search(r"^MaxArraySize += 1001$", cli("scontrol show config"), re.M)
    assert cli("scontrol show hostnames 'n[08-10],m7'").split() == ["n08", "n09", "n10", "m7"]
    assert cli("scontrol show hostlist n01,n02,n03,n07,m7") == "n[01-03,07],m7\n"
    assert cli(f"scontrol write batch_script {job_id} -") == "#!/bin/sh\ntrue\n"


def test_scancel_by_name_and_state_and_with_a_signal(sh):
    running = sh.begin("sbatch -J a -o out", f"#!/bin/bash\ntrap 'echo caught' USR2\n{sh.barrier}")
    waiting = [sh.submit(f"sbatch -H -J {name} --wrap true") for name in "ab"]
    sh("scancel -n a -t PENDING")
    assert sh("squeue -h -S i -o %i").split() == [str(running), str(waiting[1])]
    sh(f"scancel {running} --signal SIGUSR2 -b")
    sh.wait_for("out", "caught")
    sh(f"scancel --me --clusters=all; scancel 9999999 {waiting[0]}")
    until(lambda: sh("squeue -h") == "")


def test_an_empty_id_or_filter_is_refused_and_cancels_nothing(cli):
    job_id = cli.submit("sbatch -H -a 1-2 --wrap true")
    for command in (
        *(f"scancel {option} ''" for option in ("--me", "-t", "-u", "-n", "-p", "-A", "-w")),
        *("scancel --me ,", "scancel -t ,", f"scancel '{job_id}_[]'", f"qdel -u '' {job_id}"),
        *("squeue -h -j ''", "squeue -h -n ''", "sacct -j ''", "qselect -q ''"),
    ):
        assert cli.run(command).returncode != 0, command
    assert cli(f"squeue -h -o %i -j {job_id},") == f"{job_id}_[1-2]\n"


def test_queue_filters_find_routed_jobs_and_those_of_several_queues(cli):
    name = "a_long_job_name"
    routed, direct, either = (
        cli.submit(f"sbatch -H -J {name} {option} --wrap true")
        for option in ("", "-p cpu", "-p all.q,short -t 10")
    )
    assert cli("squeue -h -p RouteQ -o '%i %P'") == f"{routed} cpu\n"
    assert cli("squeue -h -p short -o '%i %P'") == f"{either} all.q,short\n"
    assert cli("squeue -h -p cpu -o %i").split() == [str(routed), str(direct)]
    assert cli(f"sacct -nPX --name {name} -r RouteQ -o JobID") == f"{routed}\n"
    assert cli("sprio -h -p RouteQ -o %i") == f"{routed}\n"
    assert re.findall(r"Job Id: (\d+)", cli("qstat -f RouteQ")) == [str(routed)]
    assert cli("qselect -q RouteQ") == f"{routed}.hub\n"
    assert cli("qstat -q short", FAIRWAY_FLAVOUR="sge").splitlines()[2].split()[0] == str(either)
    cli("scancel -p RouteQ,short")
    assert cli("squeue -h -o %i") == f"{direct}\n"


def test_altering_an_array_leaves_the_request_of_tasks_that_started(loop, cli):
    job_id = cli.submit("sbatch -H -a 1-3 -t 10 --mem 1G --wrap true")
    for index, change in ((1, "NumCPUs=2 MinMemoryNode=2G"), (2, "NumCPUs=3 TimeLimit=20")):
        loop.advance(1)
        cli(f"scontrol release {job_id}_{index}")
        loop.advance(1)
        assert cli.complete(job_id)["completed_count"] == index
        cli(f"scontrol update JobId={job_id} {change}")
    assert cli(f"sacct -nPX -j {job_id} -o ReqCPUS,ReqMem,TimelimitRaw").split() == [
        "1|1G|10",
        "2|2G|10",
        "3|2G|20",
    ]
    assert "Resource_List.mem = 1gb" in cli(f"qstat -fx '{job_id}[1]'")


def test_scancel_of_anothers_job_fails(cli, guest_cli):
    job_id = cli.submit("sbatch -H --wrap true")
    assert "Access/permission denied" in guest_cli.run(f"scancel {job_id}").stderr
    guest_cli("scancel -t PENDING")
    assert cli.job(job_id)["state"] == "held"


FAILED = "sbatch: error: Batch job submission failed: "


@pytest.mark.parametrize(
    ("command", "line", "status"),
    [
        ("sbatch /dev/null", "sbatch: error: Batch script is empty!", 1),
        ("sbatch bare.sh", "sbatch: error: For instance: #!/bin/sh", 1),
        ("sbatch missing.sh", "sbatch: error: Unable to open file missing.sh", 1),
        ("sbatch -p nope", FAILED + "Invalid partition name specified", 1),
        ("sbatch -t abc", "sbatch: error: Invalid --time specification", 255),
        ("sbatch --mem=abc", "sbatch: error: Invalid --mem specification", 255),
        ("sbatch --mem=999G", FAILED + "Requested node configuration is not available", 1),
        ("sbatch -N 2", FAILED + "Requested node configuration is not available", 1),
        ("sbatch -n 0", 'sbatch: error: Invalid numeric value "0" for --ntasks.', 1),
        ("sbatch -C nope", FAILED + "Invalid feature specification", 1),
        ("sbatch -w nope", FAILED + "Invalid node name specified", 1),
        ("sbatch -d afterok:9999999", FAILED + "Job dependency problem", 1),
        ("sbatch --array=5-1", FAILED + "Invalid job array specification", 1),
        ("sbatch --bogus", "sbatch: unrecognized option '--bogus'", 255),
        ("sbatch --begin=never", "sbatch: error: Invalid --begin specification", 255),
        (
            "sbatch --wrap true a",
            "sbatch: error: Script arguments not permitted with --wrap option",
            1,
        ),
        ("squeue -j 9999999", "slurm_load_jobs error: Invalid job id specified", 1),
        ("squeue -j abc", "squeue: error: Invalid job id: abc", 1),
        ("scontrol show job 9999999", "slurm_load_jobs error: Invalid job id specified", 1),
        ("scancel abc", "scancel: error: Invalid job id abc", 1),
        ("scancel -v 9999999", "scancel: Terminating job 9999999", 0),
        ("scancel -u nope", "scancel: error: Invalid user: nope", 1),
        ("scancel -t ''", "scancel: error: the value of -t is empty", 1),
        ("squeue -i 5", "squeue: error: -i: use `watch squeue`", 1),
        ("scancel", "scancel: error: No job identification provided", 1),
    ],
)
def test_errors_have_the_text_and_status_of_slurm(cli, command, line, status):
    cli.files = {"/dev/null": "", "bare.sh": "date\n"}
    done = cli.run(command, "#!/bin/sh\ntrue\n")
    assert line in done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (status, "")
