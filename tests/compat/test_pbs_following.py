"""Following and steering PBS jobs: mail, listings, holds, dependencies and changes."""

import json
import re
import uuid

import pytest

from tests.compat.conftest import sent_mail
from tests.support.waiting import until


@pytest.fixture
def address():
    return f"{uuid.uuid4().hex}@example.org"


def letters(cli, *ids):
    return "".join(
        line.split()[4] for line in cli(f"qstat -x {' '.join(map(str, ids))}").splitlines()[2:]
    )


@pytest.mark.both_setups
def test_begin_and_end_mail(sh, address):
    header = f"#PBS -l select=1:ncpus=2\n#PBS -M {address},second@example.org\n#PBS -m be\n"
    sh.write("pbs.pbs", header + "true\n")
    job_id = sh.finish("qsub pbs.pbs")
    begun, ended = sh.site.smtp.to(address, 2)
    assert begun.recipients == [address, "second@example.org"]
    assert begun.lines == [f"PBS Job Id: {job_id}.hub", "Job Name:   pbs.pbs", "Begun execution"]
    wanted = (
        rf"PBS Job Id: {job_id}.hub\nJob Name:   pbs.pbs\nExecution terminated\nExit_status=0\n"
        r"resources_used.cpupercent=\d+\nresources_used.cput=00:00:00\nresources_used.mem=\d+kb\n"
        r"resources_used.ncpus=2\nresources_used.vmem=\d+kb\nresources_used.walltime=00:00:\d\d"
    )
    assert re.fullmatch(wanted, "\n".join(ended.lines))


def test_abort_mail_is_for_what_the_system_ends(loop, cli):
    loop.end(cli.begin("qsub -M a@example.org -N own", "exit 1"), exit_code=1)
    cli.begin("qsub -M a@example.org -N none -m n -l walltime=1", "sleep 99")
    cli.begin("qsub -M a@example.org -N late -l walltime=1", "sleep 99")
    loop.advance(1)
    [lines] = sent_mail()
    assert lines[1:] == [
        "Job Name:   late",
        "Aborted by the batch system",
        "Killed at the end of its walltime, 00:00:01",
    ]


def test_j_mails_each_subjob_and_needs_another_letter(cli):
    whole = cli.finish("qsub -J 1-3 -m e -M a@example.org", "true")
    each = cli.finish("qsub -J 1-2 -m ej -M a@example.org", "true")
    about = sorted(lines[0].split()[-1] for lines in sent_mail())
    assert about == sorted([f"{whole}[].hub", f"{each}[1].hub", f"{each}[2].hub"])
    assert cli.run("qsub -J 1-2 -m j", "true").stderr.startswith("qsub: illegal -m value\n")


def test_the_layout_of_qstat(cli):
    running = cli.begin("qsub -N mpi+omp_s", "true")
    held = cli.submit("qsub -h -N a_name_that_is_too_long", "true")
    assert cli("qstat").splitlines() == [
        "Job id            Name             User              Time Use S Queue",
        "----------------  ---------------- ----------------  -------- - -----",
        f"{f'{running}.hub':17} mpi+omp_s        {cli.account:16}  00:00:00 R cpu             ",
        f"{f'{held}.hub':17} a_name_that_is_* {cli.account:16}         0 H cpu             ",
    ]
    assert cli(f"qstat -E {held} {running}") == cli("qstat")
    assert "a_name_that_is*" in cli("qstat -w")
    wide = cli("qstat -ans").splitlines()
    assert wide[3].startswith("Job ID          Username Queue    Jobname    SessID NDS TSK Memory")
    assert wide[5].split()[5:] == ["1", "1", "3500mb", "48:00", "R", "00:00"]
    assert (wide[6], wide[-1]) == ("   n01/0", "   Not Running: Held by its owner")
    cli(f"qalter -l walltime=168:00:00 {held}")
    rule, _, long = cli("qstat -a").splitlines()[4:]
    assert (len(long), long.split()[-3]) == (len(rule), "168:0")


def test_finished_jobs_need_x(loop, cli):
    job_id = cli.begin("qsub", "exit 7")
    loop.end(job_id, exit_code=7)
    done = cli.run(f"qstat {job_id}")
    advice = "Job has finished, use -x or -H to obtain historical job information"
    assert (done.stderr, done.returncode) == (f"qstat: {job_id}.hub {advice}\n", 35)
    lines = cli(f"qstat -fxw {job_id}").splitlines()
    assert (lines[0], lines[-1]) == (f"Job Id: {job_id}.hub", "")
    wanted = {"    job_state = F", "    Exit_status = 7", "    Resource_List.ncpus = 1"}
    assert wanted <= set(lines)
    wrapped = cli(f"qstat -fx {job_id}")
    assert max(len(line.expandtabs()) for line in wrapped.splitlines()) <= 78
    assert wrapped.replace("\n\t", "").splitlines() == lines


def test_arrays_with_t_and_p(loop, cli):
    job_id = cli.begin("qsub -J 1-4%1", "true")
    loop.end(job_id)
    assert letters(cli, "-t", f"'{job_id}[]'") == "BXRQQ"
    assert cli.run(f"qdel '{job_id}[1]'").stderr == f"qdel: Job has finished {job_id}[1].hub\n"
    assert cli(f"qstat -p '{job_id}[]'").splitlines()[2].split()[3] == "25"
    assert [line.split()[0] for line in cli("qstat -Jt").splitlines()[2:4]] == [
        f"{job_id}[1].hub",
        f"{job_id}[2].hub",
    ]


def test_queues_and_the_server(cli):
    cli.begin("qsub", "true")
    cli("qsub -h", "true")
    assert cli("qstat -Q RouteQ cpu closed").splitlines()[2:] == [
        "RouteQ               0     0 yes yes     0     0     0     0     0     0 Rout",
        "cpu                  0     2 yes yes     0     1     1     0     0     0 Exec",
        "closed               0     0  no yes     0     0     0     0     0     0 Exec",
    ]
    limits = cli("qstat -q short").splitlines()
    assert (limits[1], limits[5].split()) == (
        "server: hub",
        ["short", "--", "--", "24:00:00", "--", "0", "0", "--", "E", "R"],
    )
    assert "    resources_max.walltime = 168:00:00\n" in cli("qstat -Qf cpu")
    assert json.loads(cli("qstat -Bf -F json"))["Server"]["hub"]["total_jobs"] == 2


@pytest.mark.parametrize(
    ("command", "message", "status"),
    [
        ("qstat 9999999", "qstat: Unknown Job Id 9999999.hub", 153),
        ("qdel 9999999.hub", "qdel: Unknown Job Id 9999999.hub", 153),
        ("qdel 12x", "qdel: illegally formed job identifier: 12x", 1),
        ("qsub -q nope", "qsub: Unknown queue", 170),
        ("qsub -q closed", "qsub: Queue is not enabled", 173),
        ("qsub -l walltme=1:00", "qsub: Unknown resource: walltme", 187),
        ("qsub -l select=1:mem=lots", "qsub: Illegal attribute or resource value", 166),
        ("qsub -J 1-1002", "qsub: Array job exceeds server or queue size limit", 3),
        ("qsub -J 5-1", "qsub: illegal -J value", 2),
        ("qsub -l select=1 -l nodes=1", "qsub: Cannot be used with select or place: nodes", 6),
        ("pbsnodes nope", "Node: nope,  Error: Unknown node ", 1),
    ],
)
def test_errors_have_the_text_and_status_of_pbs(cli, command, message, status):
    done = cli.run(command, "true")
    assert (done.stderr.splitlines()[0], done.returncode, done.stdout) == (message, status, "")


def test_qcat_and_qtail_show_a_running_jobs_output(sh):
    job_id = sh.begin("qsub", f"seq 25; echo oops >&2\n{sh.barrier}echo last\n")
    until(lambda: sh.run(f"qcat {job_id}").returncode == 0)
    assert sh(f"qcat {job_id}") == sh("seq 25")
    assert sh(f"qtail {job_id}.hub") == sh("seq 16 25")
    assert sh(f"qcat -e {job_id}") == sh(f"qtail -e {job_id}") == "oops\n"
    following = sh.start(f"qtail -f -n 1 {job_id}")
    assert following.stdout.readline() == "25\n"
    sh.open_barrier()
    assert following.communicate()[0] == "last\n"


def test_qtail_f_waits_for_a_job_to_start(sh):
    runs, never = (sh.submit("qsub -h", "seq 12") for _ in range(2))
    assert "has not run" in sh.run(f"qtail {runs}").stderr
    following = [sh.start(f"qtail -f {job_id}") for job_id in (runs, never)]
    for job_id, process in zip((runs, never), following, strict=True):
        assert process.stderr.readline() == f"qtail: waiting for job {job_id} to start\n"
    sh(f"qrls {runs}; qdel {never}")
    assert following[0].communicate() == (sh("seq 12"), "")
    assert "has not run" in following[1].communicate()[1]


def test_qcat_shows_a_file_longer_than_one_answer(sh):
    job_id = sh.finish("qsub -o out", "seq 1500000")
    assert sh(f"qcat {job_id} | cmp - out && echo same") == "same\n"


def test_tracejob(loop, cli):
    job_id = cli.submit("qsub -h -N mapping", "true")
    cli(f"qrls {job_id}")
    loop.end(job_id)
    printed = cli(f"tracejob {job_id}")
    assert printed.startswith(f"\nJob: {job_id}.hub\n\n")
    lines = re.findall(r"^\d\d/\d\d/\d{4} \d\d:\d\d:\d\d  ([LS])    (\w+ ?\w* ?\w*)", printed, re.M)
    wanted = [("S", "Job Queued at"), ("S", "Holds u set"), ("S", "Holds u released")]
    wanted += [("L", "Considering job to"), ("S", "Job Run at"), ("L", "Job run")]
    assert [line for line in lines if line in wanted] == wanted


def test_hold_release_and_delete(loop, cli):
    blocker = cli.begin("qsub -l ncpus=32", "true")
    waiting = cli.submit("qsub", "true")
    loop.update_estimates()
    assert cli.job(waiting)["reason"].startswith("Waiting for 1 core and 3.4 GB")
    cli(f"qhold {waiting}")
    cli(f"qdel {blocker}")
    assert cli.job(blocker)["state"] == "cancelled"
    assert "Exit_status = 271" in cli(f"qstat -fx {blocker}")
    assert letters(cli, waiting) == "H"
    cli(f"qrls {waiting}")
    assert cli.complete(waiting)["state"] == "completed"
    done = cli.run(f"qdel {waiting}")
    assert (done.stderr, done.returncode) == (f"qdel: Job has finished {waiting}.hub\n", 35)
    cli(f"qdel -W force -x {waiting}")


def test_force_records_a_kill_and_the_time_until_then(sh):
    sh.write("job.sh", sh.barrier)
    blocking = sh.start("qsub -W block=true job.sh")
    job_id = blocking.stdout.readline().strip()
    until(lambda: re.search(r"used.walltime = (?!00:00:00)", sh(f"qstat -f {job_id}")))
    sh(f"qdel -W force {job_id}")
    assert (blocking.communicate()[1], blocking.returncode) == ("", 137)
    record = sh(f"qstat -fx {job_id}")
    assert "Exit_status = 265" in record and "used.walltime = 00:00:00" not in record


def test_another_servers_name_gets_a_warning(cli):
    warning = "warning: the server other is not this one; using hub\n"
    done = cli.run("qsub -h", "#PBS -q cpu@other\ntrue\n")
    assert done.stderr == f"qsub: {warning}"
    job_id = int(done.stdout.removesuffix(".hub\n"))
    for command in (
        "qstat cpu@other",
        f"qalter -q all.q@other {job_id}",
    ):
        assert cli.run(command, "true").stderr == f"{command.split()[0]}: {warning}"
    assert cli.run(f"qstat {job_id}.hub.example.org cpu@hub").stderr == ""
    made = cli.api("POST", "jobs/", json={"script": "#PBS -h -q cpu@other\ntrue\n"}).json()
    assert [f"warning: {text}\n" for text in made["warnings"]] == [warning]


def test_others_cannot_touch_a_job_nor_read_it(sh, guest):
    job_id = sh.begin("qsub -v TOKEN=hidden", sh.barrier)
    for command in ("qdel", "qhold", "qsig", "qrerun", "qalter -N mine"):
        assert guest.run(f"{command} {job_id}").returncode == 159
    until(lambda: guest.run(f"qcat {job_id}").returncode == 159)
    assert "hidden" in sh(f"qstat -fw {job_id}")
    assert "hidden" not in guest(
        f"qstat -fw {job_id}; qstat -j {job_id}; scontrol show job {job_id}"
    )
    assert letters(guest, job_id) == "R"


def test_an_owner_cannot_release_an_admins_hold(cli, guest_cli):
    job_id = guest_cli.submit("qsub -h", "true")
    cli(f"qhold -h s {job_id}")
    guest_cli(f"qrls {job_id}")
    assert guest_cli.run(f"qrls -h s {job_id}").returncode == 159
    assert cli.job(job_id)["reason"] == "Held by an admin"


@pytest.mark.parametrize(("status", "runs", "deleted"), [(0, "ok", "notok"), (1, "notok", "ok")])
def test_after_conditions(loop, cli, status, runs, deleted):
    first = cli.submit("qsub -h", "true")
    kinds = ("", "ok", "notok", "any")
    ids = {kind: cli.submit(f"qsub -W depend=after{kind}:{first}.hub", "true") for kind in kinds}
    assert letters(cli, *ids.values()) == "HHHH"
    cli(f"qrls {first}")
    assert cli.complete(ids[""])["state"] == "completed"
    assert letters(cli, first, ids["ok"], ids["notok"], ids["any"]) == "RHHH"
    loop.end(first, exit_code=status)
    assert cli.complete(ids[runs])["state"] == cli.complete(ids["any"])["state"] == "completed"
    job = cli.job(ids[deleted])
    assert job["state"] == "cancelled"
    assert job["reason"].startswith(f"Its dependency can never be met: job {first} did not")


def test_on_and_before(loop, cli):
    last = cli.submit("qsub -W depend=on:2", "true")
    one = cli.finish(f"qsub -W depend=beforeok:{last}", "true")
    assert letters(cli, one, last) == "FH"
    two = cli.begin(f"qsub -W depend=beforeany:{last}", "false")
    assert letters(cli, last, two) == "HR"
    loop.end(two, exit_code=1)
    assert cli.complete(last)["state"] == "completed"


def test_before_frees_at_the_start_and_beforenotok_at_a_failure(loop, cli):
    early, rescue, sequel = (cli.submit("qsub -W depend=on:1", "true") for _ in range(3))
    conditions = f"before:{early},beforenotok:{rescue},beforeok:{sequel}"
    first = cli.begin(f"qsub -W depend={conditions}", "false")
    assert cli.complete(early)["state"] == "completed"
    assert letters(cli, rescue, sequel, first) == "HHR"
    loop.end(first, exit_code=1)
    loop.end(rescue)
    assert [cli.job(job)["state"] for job in (rescue, sequel)] == ["completed", "cancelled"]


def test_a_finished_job_is_judged_by_its_end_and_an_unknown_one_refused(cli):
    good = cli.finish("qsub", "true")
    cli.finish(f"qsub -W depend=afterok:{good}", "true")
    assert cli.job(cli.submit(f"qsub -W depend=afternotok:{good}", "true"))["state"] == "cancelled"
    done = cli.run("qsub -W depend=afterok:9999999", "true")
    assert (done.stdout, done.returncode) == ("", 153)


def test_deleting_the_head_of_a_chain_deletes_the_chain(cli):
    ids = [cli.submit("qsub -h", "true")]
    for _ in range(3):
        ids.append(cli.submit(f"qsub -W depend=afterany:{ids[-1]}", "true"))
    cli(f"qdel {ids[0]}")
    assert cli.job(ids[-1])["reason"].endswith(f"job {ids[-2]} never ran")


def test_qrls_says_how_to_remove_a_dependency(cli):
    first = cli.submit("qsub -h", "true")
    second = cli.submit(f"qsub -W depend=afterok:{first}", "true")
    done = cli.run(f"qrls -h s {second}")
    assert done.returncode == 168
    cli(re.search("`(.*)`", done.stderr)[1])
    assert cli.complete(second)["state"] == "completed"


def test_a_circle_is_refused(cli):
    first = cli.submit("qsub -h", "true")
    second = cli.submit(f"qsub -W depend=afterok:{first}", "true")
    for command in (
        f"qalter -W depend=afterok:{second} {first}",
        f"qsub -W depend=afterok:{second},beforeok:{first}",
    ):
        assert "wait for each other for ever" in cli.run(command, "true").stderr


def test_block_returns_the_jobs_status(sh):
    assert sh.run("qsub -W block=true", "exit 5").returncode == 5
    waiting = sh.start("echo true | qsub -h -W block=true")
    sh(f"qdel {waiting.stdout.readline()}")
    assert waiting.wait(60) == 3
    waiting.communicate()


def test_qsig_and_qrerun(sh):
    script = f"trap 'echo caught' USR1; echo begun\n{sh.barrier}"
    job_id = sh.begin("qsub -o out", script)
    sh(f"qsig -s USR1 {job_id}")
    sh.wait_for("out", "caught")
    sh(f"qrerun {job_id}")
    sh.wait_for("out", "begun\ncaught\nbegun\n")
    assert "run_count = 2" in sh(f"qstat -f {job_id}")
    once = sh.begin("qsub -r n", sh.barrier)
    assert "not rerunnable" in sh.run(f"qrerun {once}").stderr


def test_qselect_and_pbsnodes(loop, cli):
    running = cli.begin("qsub -N one -l ncpus=8", "true")
    held = cli.submit("qsub -h -N two -q short", "true")
    for options, wanted in {
        "-s R": running,
        "-q short": held,
        "-N two": held,
        "-l ncpus.gt.4": running,
    }.items():
        assert cli(f"qselect {options} -u {cli.account}") == f"{wanted}.hub\n"
    assert {"     state = free", "     resources_assigned.ncpus = 8"} <= set(
        cli("pbsnodes -a").splitlines()
    )
    assert cli("pbsnodes -aSj").splitlines()[3].split()[6:] == ["24/32", "0/0", "2/2", str(running)]
    why = "new disk, which the vendor has promised for Tuesday"
    cli(f"pbsnodes -o -C '{why}' n01")
    assert cli("pbsnodes -l").split() == ["n01", "offline", *why.split()]
    assert cli("sinfo -R -h") == f"{why} n01\n"
    cli(f"qrls {held}")
    loop.update_estimates()
    assert "down or drained" in cli.job(held)["reason"]
    cli("pbsnodes -r n01")
    assert cli.complete(held)["state"] == "completed"


def test_a_waiting_job_changes_within_the_limits(loop, guest_cli):
    cli = guest_cli
    job_id = cli.submit("qsub -h -q cpu -l select=1:ncpus=2", "true")
    cli(f"qalter -N renamed -l ncpus=4,walltime=1:00:00 -o out {job_id}")
    for change in ("-l walltime=200:00:00", "-l select=1:ncpus=64", "-q cpu_long"):
        assert cli.run(f"qalter {change} {job_id}").returncode == 188
    assert cli.job(job_id)["walltime_seconds"] == 3600
    cli(f"qalter -h n {job_id}")
    [run] = loop.runs(job_id)
    assert {"PBS_JOBNAME": "renamed", "NCPUS": "4"}.items() <= run.request["environment"].items()
    assert run.request["stdout"]["path"] == "/work/out"


def test_a_running_job_keeps_its_size_but_its_walltime_can_shrink(guest):
    job_id = guest.begin("qsub -l walltime=1:00:00", guest.barrier)
    assert guest.run(f"qalter -l ncpus=2 {job_id}").returncode == 168
    assert guest.run(f"qalter -l walltime=2:00:00 {job_id}").returncode == 159
    guest(f"qalter -l walltime=1 {job_id}")
    assert "walltime" in guest.site.wait(job_id)["reason"]
