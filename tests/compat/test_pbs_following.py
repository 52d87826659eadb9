"""Following and steering PBS jobs: rows P10 to P14, and C14."""

import json
import re
import uuid

import pytest

from tests.support.waiting import until


@pytest.fixture
def address():
    return f"{uuid.uuid4().hex}@example.org"


def letters(sh, *ids):
    return "".join(
        line.split()[4] for line in sh(f"qstat -x {' '.join(map(str, ids))}").splitlines()[2:]
    )


def test_p10_begin_and_end_mail(sh, address):
    header = f"#PBS -l select=1:ncpus=2\n#PBS -M {address},second@example.org\n#PBS -m be\n"
    sh.write("pbs.pbs", header + "true\n")
    job_id = sh.finish("qsub pbs.pbs")
    begun, ended = sh.site.smtp.to(address, 2)
    assert begun.recipients == [address, "second@example.org"]
    assert begun.lines == [f"PBS Job Id: {job_id}.hub", "Job Name:   pbs.pbs", "Begun execution"]
    wanted = (
        rf"PBS Job Id: {job_id}.hub\nJob Name:   pbs.pbs\nExecution terminated\nExit_status=0\n"
        r"resources_used.cpupercent=\d+\nresources_used.cput=00:00:00\nresources_used.mem=\d+kb\n"
        r"resources_used.ncpus=2\nresources_used.vmem=\d+kb\nresources_used.walltime=00:00:0\d"
    )
    assert re.fullmatch(wanted, "\n".join(ended.lines))


def test_p10_abort_mail_is_for_what_the_system_ends(sh, address):
    sh.site.wait(sh.submit(f"qsub -M {address} -N own", "exit 1"))
    sh.site.wait(sh.submit(f"qsub -M {address} -N none -m n -l walltime=1", "sleep 99"))
    sh.site.wait(sh.submit(f"qsub -M {address} -N late -l walltime=1", "sleep 99"))
    [message] = sh.site.smtp.to(address, 1)
    assert message.lines[1:] == [
        "Job Name:   late",
        "Aborted by the batch system",
        "Killed at the end of its walltime, 00:00:01",
    ]


def test_p10_j_mails_each_subjob_and_needs_another_letter(sh, address):
    whole = sh.finish(f"qsub -J 1-3 -m e -M {address}", "true")
    each = sh.finish(f"qsub -J 1-2 -m ej -M {address}", "true")
    about = sorted(message.lines[0].split()[-1] for message in sh.site.smtp.to(address, 3))
    assert about == sorted([f"{whole}[].hub", f"{each}[1].hub", f"{each}[2].hub"])
    assert sh.run("qsub -J 1-2 -m j", "true").stderr.startswith("qsub: illegal -m value\n")


def test_p11_the_layout_of_qstat(sh):
    running = sh.begin("qsub -N mpi+omp_s", sh.gate)
    held = sh.submit("qsub -h -N a_name_that_is_too_long", "true")
    assert sh("qstat").splitlines() == [
        "Job id            Name             User              Time Use S Queue",
        "----------------  ---------------- ----------------  -------- - -----",
        f"{f'{running}.hub':17} mpi+omp_s        {sh.account:16}  00:00:00 R cpu             ",
        f"{f'{held}.hub':17} a_name_that_is_* {sh.account:16}         0 H cpu             ",
    ]
    assert sh(f"qstat -E {held} {running}") == sh("qstat")
    assert "a_name_that_is*" in sh("qstat -w")
    wide = sh("qstat -ans").splitlines()
    assert wide[3].startswith("Job ID          Username Queue    Jobname    SessID NDS TSK Memory")
    assert wide[5].split()[5:] == ["1", "1", "3500mb", "48:00", "R", "00:00"]
    assert (wide[6], wide[-1]) == ("   n01/0", "   Not Running: Held by its owner")
    sh(f"qalter -l walltime=168:00:00 {held}")
    rule, _, long = sh("qstat -a").splitlines()[4:]
    assert (len(long), long.split()[-3]) == (len(rule), "168:0")


def test_p11_finished_jobs_need_x(sh):
    job_id = sh.site.wait(sh.submit("qsub", "exit 7"))["id"]
    done = sh.run(f"qstat {job_id}")
    advice = "Job has finished, use -x or -H to obtain historical job information"
    assert (done.stderr, done.returncode) == (f"qstat: {job_id}.hub {advice}\n", 35)
    lines = sh(f"qstat -fxw {job_id}").splitlines()
    assert (lines[0], lines[-1]) == (f"Job Id: {job_id}.hub", "")
    wanted = {"    job_state = F", "    Exit_status = 7", "    Resource_List.ncpus = 1"}
    assert wanted <= set(lines)
    wrapped = sh(f"qstat -fx {job_id}")
    assert max(len(line.expandtabs()) for line in wrapped.splitlines()) <= 78
    assert wrapped.replace("\n\t", "").splitlines() == lines


def test_p11_arrays_with_t_and_p(sh):
    job_id = sh.submit("qsub -J 1-4%1", f"[ $PBS_ARRAY_INDEX = 1 ] && exit\n{sh.gate}")
    sh.wait_for("reached")
    assert letters(sh, "-t", f"'{job_id}[]'") == "BXRQQ"
    assert sh.run(f"qdel '{job_id}[1]'").stderr == f"qdel: Job has finished {job_id}[1].hub\n"
    assert sh(f"qstat -p '{job_id}[]'").splitlines()[2].split()[3] == "25"
    assert [line.split()[0] for line in sh("qstat -Jt").splitlines()[2:4]] == [
        f"{job_id}[1].hub",
        f"{job_id}[2].hub",
    ]


def test_p11_queues_and_the_server(sh):
    sh.begin("qsub", sh.gate)
    sh("qsub -h", "true")
    assert sh("qstat -Q RouteQ cpu closed").splitlines()[2:] == [
        "RouteQ               0     0 yes yes     0     0     0     0     0     0 Rout",
        "cpu                  0     2 yes yes     0     1     1     0     0     0 Exec",
        "closed               0     0  no yes     0     0     0     0     0     0 Exec",
    ]
    limits = sh("qstat -q short").splitlines()
    assert (limits[1], limits[5].split()) == (
        "server: hub",
        ["short", "--", "--", "24:00:00", "--", "0", "0", "--", "E", "R"],
    )
    assert "    resources_max.walltime = 168:00:00\n" in sh("qstat -Qf cpu")
    assert json.loads(sh("qstat -Bf -F json"))["Server"]["hub"]["total_jobs"] == 2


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
def test_p11_errors_have_the_text_and_status_of_pbs(sh, command, message, status):
    done = sh.run(command, "true")
    assert (done.stderr.splitlines()[0], done.returncode, done.stdout) == (message, status, "")


def test_p12_qcat_and_qtail_show_a_running_jobs_output(sh):
    job_id = sh.begin("qsub", f"seq 25; echo oops >&2\n{sh.gate}echo last\n")
    until(lambda: sh.run(f"qcat {job_id}").returncode == 0)
    assert sh(f"qcat {job_id}") == sh("seq 25")
    assert sh(f"qtail {job_id}.hub") == sh("seq 16 25")
    assert sh(f"qcat -e {job_id}") == sh(f"qtail -e {job_id}") == "oops\n"
    following = sh.start(f"qtail -f -n 1 {job_id}")
    assert following.stdout.readline() == "25\n"
    sh.open_gate()
    assert following.communicate()[0] == "last\n"


def test_p12_qtail_f_waits_for_a_job_to_start(sh):
    runs, never = (sh.submit("qsub -h", "seq 12") for _ in range(2))
    assert "has not run" in sh.run(f"qtail {runs}").stderr
    following = [sh.start(f"qtail -f {job_id}") for job_id in (runs, never)]
    for job_id, process in zip((runs, never), following, strict=True):
        assert process.stderr.readline() == f"qtail: waiting for job {job_id} to start\n"
    sh(f"qrls {runs}; qdel {never}")
    assert following[0].communicate() == (sh("seq 12"), "")
    assert "has not run" in following[1].communicate()[1]


def test_p12_qcat_shows_a_file_longer_than_one_answer(sh):
    job_id = sh.finish("qsub -o out", "seq 1500000")
    assert sh(f"qcat {job_id} | cmp - out && echo same") == "same\n"


def test_p12_tracejob(sh):
    job_id = sh.submit("qsub -h -N mapping", "true")
    sh(f"qrls {job_id}")
    sh.site.wait(job_id)
    printed = sh(f"tracejob {job_id}")
    assert printed.startswith(f"\nJob: {job_id}.hub\n\n")
    lines = re.findall(r"^\d\d/\d\d/\d{4} \d\d:\d\d:\d\d  ([LS])    (\w+ ?\w* ?\w*)", printed, re.M)
    wanted = [("S", "Job Queued at"), ("S", "Holds u set"), ("S", "Holds u released")]
    wanted += [("L", "Considering job to"), ("S", "Job Run at"), ("L", "Job run")]
    assert [line for line in lines if line in wanted] == wanted


def test_p13_hold_release_and_delete(sh):
    blocker = sh.begin("qsub -l ncpus=32", sh.gate)
    waiting = sh.submit("qsub", "true")
    assert until(lambda: sh.site.job(waiting)["reason"]).startswith("Waiting for 1 core and 3.4 GB")
    sh(f"qhold {waiting}")
    sh(f"qdel {blocker}")
    assert sh.site.wait(blocker)["state"] == "cancelled"
    assert "Exit_status = 271" in sh(f"qstat -fx {blocker}")
    assert letters(sh, waiting) == "H"
    sh(f"qrls {waiting}")
    assert sh.site.wait(waiting)["state"] == "completed"
    done = sh.run(f"qdel {waiting}")
    assert (done.stderr, done.returncode) == (f"qdel: Job has finished {waiting}.hub\n", 35)
    sh(f"qdel -W force -x {waiting}")


def test_p13_force_records_a_kill_and_the_time_until_then(sh):
    sh.write("job.sh", sh.gate)
    blocking = sh.start("qsub -W block=true job.sh")
    job_id = blocking.stdout.readline().strip()
    until(lambda: re.search(r"used.walltime = (?!00:00:00)", sh(f"qstat -f {job_id}")))
    sh(f"qdel -W force {job_id}")
    assert (blocking.communicate()[1], blocking.returncode) == ("", 137)
    record = sh(f"qstat -fx {job_id}")
    assert "Exit_status = 265" in record and "used.walltime = 00:00:00" not in record


def test_p13_another_servers_name_gets_a_warning(sh):
    warning = "warning: the server other is not this one; using hub\n"
    done = sh.run("qsub -h", "#PBS -q cpu@other\ntrue\n")
    assert done.stderr == f"qsub: {warning}"
    job_id = int(done.stdout.removesuffix(".hub\n"))
    for command in (
        "qstat cpu@other",
        f"qalter -q all.q@other {job_id}",
    ):
        assert sh.run(command, "true").stderr == f"{command.split()[0]}: {warning}"
    assert sh.run(f"qstat {job_id}.hub.example.org cpu@hub").stderr == ""
    made = sh.site.api("POST", "jobs/", json={"script": "#PBS -h -q cpu@other\ntrue\n"}).json()
    assert [f"warning: {text}\n" for text in made["warnings"]] == [warning]


def test_p13_others_cannot_touch_a_job_nor_read_it(sh, guest):
    job_id = sh.begin("qsub -v TOKEN=hidden", sh.gate)
    for command in ("qdel", "qhold", "qsig", "qrerun", "qalter -N mine"):
        assert guest.run(f"{command} {job_id}").returncode == 159
    until(lambda: guest.run(f"qcat {job_id}").returncode == 159)
    assert "hidden" in sh(f"qstat -fw {job_id}")
    assert "hidden" not in guest(
        f"qstat -fw {job_id}; qstat -j {job_id}; scontrol show job {job_id}"
    )
    assert letters(guest, job_id) == "R"


def test_p13_an_owner_cannot_release_an_admins_hold(sh, guest):
    job_id = guest.submit("qsub -h", "true")
    sh(f"qhold -h s {job_id}")
    guest(f"qrls {job_id}")
    assert guest.run(f"qrls -h s {job_id}").returncode == 159
    assert sh.site.job(job_id)["reason"] == "Held by an admin"


@pytest.mark.parametrize(("status", "runs", "deleted"), [(0, "ok", "notok"), (1, "notok", "ok")])
def test_p14_after_conditions(sh, status, runs, deleted):
    first = sh.submit("qsub -h", f"{sh.gate}exit {status}")
    kinds = ("", "ok", "notok", "any")
    ids = {kind: sh.submit(f"qsub -W depend=after{kind}:{first}.hub", "true") for kind in kinds}
    assert letters(sh, *ids.values()) == "HHHH"
    sh(f"qrls {first}")
    assert sh.site.wait(ids[""])["state"] == "completed"
    assert letters(sh, first, ids["ok"], ids["notok"], ids["any"]) == "RHHH"
    sh.open_gate()
    assert sh.site.wait(ids[runs])["state"] == sh.site.wait(ids["any"])["state"] == "completed"
    job = sh.site.wait(ids[deleted])
    assert job["state"] == "cancelled"
    assert job["reason"].startswith(f"Its dependency can never be met: job {first} did not")


def test_p14_on_and_before(sh):
    last = sh.submit("qsub -W depend=on:2 -d .", "cat a b > both")
    one = sh.finish(f"qsub -W depend=beforeok:{last} -d .", "echo 1 > a")
    assert letters(sh, one, last) == "FH"
    two = sh.begin(f"qsub -W depend=beforeany:{last} -d .", f"{sh.gate}echo 2 > b; false")
    assert letters(sh, last, two) == "HR"
    sh.open_gate()
    assert sh.site.wait(last)["state"] == "completed"
    assert sh.read("both") == "1\n2\n"


def test_p14_before_frees_at_the_start_and_beforenotok_at_a_failure(sh):
    early, rescue, sequel = (sh.submit("qsub -W depend=on:1", "true") for _ in range(3))
    conditions = f"before:{early},beforenotok:{rescue},beforeok:{sequel}"
    first = sh.begin(f"qsub -W depend={conditions}", f"{sh.gate}false")
    assert sh.site.wait(early)["state"] == "completed"
    assert letters(sh, rescue, sequel, first) == "HHR"
    sh.open_gate()
    assert [sh.site.wait(job)["state"] for job in (rescue, sequel)] == ["completed", "cancelled"]


def test_p14_a_finished_job_is_judged_by_its_end_and_an_unknown_one_refused(sh):
    good = sh.finish("qsub", "true")
    sh.finish(f"qsub -W depend=afterok:{good}", "true")
    assert (
        sh.site.wait(sh.submit(f"qsub -W depend=afternotok:{good}", "true"))["state"] == "cancelled"
    )
    done = sh.run("qsub -W depend=afterok:9999999", "true")
    assert (done.stdout, done.returncode) == ("", 153)


def test_p14_deleting_the_head_of_a_chain_deletes_the_chain(sh):
    ids = [sh.submit("qsub -h", "true")]
    for _ in range(3):
        ids.append(sh.submit(f"qsub -W depend=afterany:{ids[-1]}", "true"))
    sh(f"qdel {ids[0]}")
    assert sh.site.wait(ids[-1])["reason"].endswith(f"job {ids[-2]} never ran")


def test_p14_qrls_says_how_to_remove_a_dependency(sh):
    first = sh.submit("qsub -h", "true")
    second = sh.submit(f"qsub -W depend=afterok:{first}", "true")
    done = sh.run(f"qrls -h s {second}")
    assert done.returncode == 168
    sh(re.search("`(.*)`", done.stderr)[1])
    assert sh.site.wait(second)["state"] == "completed"


def test_p14_a_circle_is_refused(sh):
    first = sh.submit("qsub -h", "true")
    second = sh.submit(f"qsub -W depend=afterok:{first}", "true")
    for command in (
        f"qalter -W depend=afterok:{second} {first}",
        f"qsub -W depend=afterok:{second},beforeok:{first}",
    ):
        assert "wait for each other for ever" in sh.run(command, "true").stderr


def test_block_returns_the_jobs_status(sh):
    assert sh.run("qsub -W block=true", "exit 5").returncode == 5
    waiting = sh.start("echo true | qsub -h -W block=true")
    sh(f"qdel {waiting.stdout.readline()}")
    assert waiting.wait(60) == 3
    waiting.communicate()


def test_qsig_and_qrerun(sh):
    script = f"trap 'echo caught' USR1; echo begun\n{sh.gate}"
    job_id = sh.begin("qsub -o out", script)
    sh(f"qsig -s USR1 {job_id}")
    sh.wait_for("out", "caught")
    sh(f"qrerun {job_id}")
    sh.wait_for("out", "begun\ncaught\nbegun\n")
    assert "run_count = 2" in sh(f"qstat -f {job_id}")
    once = sh.begin("qsub -r n", sh.gate)
    assert "not rerunnable" in sh.run(f"qrerun {once}").stderr


def test_qselect_and_pbsnodes(sh):
    running = sh.begin("qsub -N one -l ncpus=8", sh.gate)
    held = sh.submit("qsub -h -N two -q short", "true")
    for options, wanted in {
        "-s R": running,
        "-q short": held,
        "-N two": held,
        "-l ncpus.gt.4": running,
    }.items():
        assert sh(f"qselect {options} -u {sh.account}") == f"{wanted}.hub\n"
    assert {"     state = free", "     resources_assigned.ncpus = 8"} <= set(
        sh("pbsnodes -a").splitlines()
    )
    assert sh("pbsnodes -aSj").splitlines()[3].split()[6:] == ["24/32", "0/0", "2/2", str(running)]
    why = "new disk, which the vendor has promised for Tuesday"
    sh(f"pbsnodes -o -C '{why}' n01")
    try:
        assert sh("pbsnodes -l").split() == ["n01", "offline", *why.split()]
        assert sh("sinfo -R -h") == f"{why} n01\n"
        sh(f"qrls {held}")
        until(lambda: "down or drained" in sh.site.job(held)["reason"])
    finally:
        sh("pbsnodes -r n01")
    assert sh.site.wait(held)["state"] == "completed"


def test_c14_a_waiting_job_changes_within_the_limits(sh):
    job_id = sh.submit("qsub -h -q cpu -l select=1:ncpus=2", "echo $PBS_JOBNAME $NCPUS")
    sh(f"qalter -N renamed -l ncpus=4,walltime=1:00:00 -o out {job_id}")
    for change in ("-l walltime=200:00:00", "-l select=1:ncpus=64", "-q cpu_long"):
        assert sh.run(f"qalter {change} {job_id}").returncode == 188
    assert sh.site.job(job_id)["walltime_seconds"] == 3600
    sh(f"qalter -h n {job_id}")
    sh.site.wait(job_id)
    assert sh.read("out") == "renamed 4\n"


def test_c14_a_running_job_keeps_its_size_but_its_walltime_can_shrink(guest):
    job_id = guest.begin("qsub -l walltime=1:00:00", guest.gate)
    assert guest.run(f"qalter -l ncpus=2 {job_id}").returncode == 168
    assert guest.run(f"qalter -l walltime=2:00:00 {job_id}").returncode == 159
    guest(f"qalter -l walltime=1 {job_id}")
    assert "walltime" in guest.site.wait(job_id)["reason"]
