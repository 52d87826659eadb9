"""Slurm's sbatch, arrays, dependencies and srun."""

from datetime import timedelta

import pytest

from tests.compat.conftest import SCRIPT, sent_mail
from tests.support.waiting import until

ARRAY_JOB = """
    #!/bin/bash
    #SBATCH --job-name=array_test
    #SBATCH --partition=short  # here: short; elsewhere: cpu_short
    #SBATCH --nodes=1
    #SBATCH --ntasks=4
    #SBATCH --cpus-per-task=2
    #SBATCH --output=out_array_%A_%a.out
    #SBATCH --error=err_array_%A_%a.err
    #SBATCH --array=1-8

    echo "task" $SLURM_ARRAY_TASK_ID
    srun ./app --input data_${SLURM_ARRAY_TASK_ID}.inp
"""


def running_indices(loop, job_id):
    return [int(run.request["environment"]["SLURM_ARRAY_TASK_ID"]) for run in loop.runs(job_id)]


def test_a_script_with_arguments_writes_one_file_here(sh):
    sh.write("hello.sh", '#!/bin/bash\necho "$PWD $1/$2"; echo err >&2\n')
    printed = sh("sbatch hello.sh -n 'b c'")
    job_id = sh.site.wait(int(printed.removeprefix("Submitted batch job ")))["id"]
    assert sh.read(f"slurm-{job_id}.out") == f"{sh.directory} -n/b c\nerr\n"
    assert sh(f"stat -c %a slurm-{job_id}.out") == "644\n"


@pytest.mark.both_setups
def test_each_task_of_an_array_starts_its_ranks(sh):
    sh.write("app", '#!/bin/bash\necho "$SLURM_PROCID/$SLURM_NTASKS $*"\n')
    sh.write("array.job.sh", ARRAY_JOB)
    job_id = sh.finish("sbatch array.job.sh")
    first, *ranks = sh.read(f"out_array_{job_id}_6.out").splitlines()
    assert first == "task 6"
    assert sorted(ranks) == [f"{rank}/4 --input data_6.inp" for rank in range(4)]
    assert sh(f"cat err_array_{job_id}_[1-8].err") == ""


def test_patterns_in_file_names(sh):
    job_id = sh.finish("sbatch -J '{pat}' -o '%x.%j.%A.%a.%u.%N.%7j.%%.%z' --wrap true")
    name = f"{{pat}}.{job_id}.{job_id}.4294967294.{sh.account}.n01.{job_id:07}.%.%z"
    assert [path.name for path in sh.directory.iterdir()] == [name]


def test_everyday_options(sh):
    sh("mkdir sub")
    options = "--time=1:30 --mem-per-cpu 1G -c2 --gres=gpu:a100:1 --acco local --chdir sub -o out"
    printed = sh(f"sbatch --parsable {options} --export=NONE --wrap 'env -0 > env'", MINE="1")
    job = sh.site.wait(int(printed))
    assert (job["walltime_seconds"], job["mem_bytes"], job["ngpus"]) == (120, 2 << 30, 1)
    assert (job["project"], job["name"], sh.read("sub/out")) == ("local", "wrap", "")
    assert "MINE" not in sh.variables("sub/env")
    sh.finish("sbatch --export=ALL,NEW=a,b=c --wrap 'env -0 > env'", MINE="1")
    assert {"MINE": "1", "NEW": "a", "b": "c"}.items() <= sh.variables("env").items()


def test_the_command_line_beats_the_environment_which_beats_the_script(cli):
    cli.files["job.sh"] = "#!/bin/sh\n#SBATCH -J script --mem=1G -t 5\n"
    for command, name in {"sbatch": "env", "sbatch -J cli --mem-per-cpu=2G": "cli"}.items():
        job = cli.job(cli.submit(f"{command} -H job.sh", SBATCH_JOB_NAME="env"))
        assert (job["name"], job["walltime_seconds"]) == (name, 300)


def test_wait_returns_the_status(sh):
    assert sh.run("sbatch --wait --wrap 'exit 3'").returncode == 3
    assert sh.run("sbatch -W -a 1-3 --wrap 'exit $SLURM_ARRAY_TASK_ID'").returncode == 3
    assert sh.run("sbatch -W --wrap 'kill -9 $$'").returncode == 1


def test_fail_mail_comes_for_any_failure(loop, cli):
    sbatch = "sbatch --mail-type=FAIL --mail-user=a@example.org --wrap"
    cli.finish(f"{sbatch} true")
    loop.end(cli.begin(f"{sbatch} 'exit 4'"), exit_code=4)
    [lines] = sent_mail()
    assert "Exit_status=4" in lines


@pytest.mark.parametrize(("scope", "hit"), [("B:", "script"), ("", "rank")])
def test_a_warning_signal_goes_to_the_script_or_to_the_ranks(sh, scope, hit):
    sh.write(
        "rank", "#!/bin/bash\ntrap 'echo rank >> hit; exit' USR1; while :; do sleep .1; done\n"
    )
    script = "#!/bin/bash\ntrap 'echo script >> hit; exit' USR1\nsrun ./rank & wait\n"
    sh.finish(f"sbatch -t 1 --signal={scope}USR1@57", script)
    assert sh.read("hit") == f"{hit}\n"


@pytest.mark.parametrize(
    ("ranges", "indices"),
    [
        ("0-15", range(16)),
        ("1,2,9,22,31", [1, 2, 9, 22, 31]),
        ("1-7:2", [1, 3, 5, 7]),
        ("1-7:2,20", [1, 3, 5, 7, 20]),
        ("5000", [5000]),
    ],
)
def test_ranges_lists_and_steps(loop, cli, ranges, indices):
    job_id = cli.begin(f"sbatch --array={ranges} --wrap true")
    assert [run.request["stdout"]["path"] for run in loop.runs(job_id)] == [
        f"slurm-{job_id}_{index}.out" for index in indices
    ]


def test_a_throttle_caps_the_running_tasks(loop, cli):
    job_id = cli.submit("sbatch --array=1-100%10 -o /dev/null", SCRIPT)
    loop.update_estimates()
    waiting = f"{job_id}_[11-100%10] JobArrayTaskLimit\n"
    assert cli("squeue -h -t PD -o '%i %r'") == waiting
    cli(f"scancel {job_id}_3")
    assert cli("squeue -h -t PD -o %K") == "12-100%10\n"
    cli(f"scontrol update JobId={job_id} ArrayTaskThrottle=12")
    assert len(cli("squeue -h -t R").splitlines()) == 12


def test_the_largest_array_counts_tasks(cli):
    cli("sbatch -H --array=1-1001 --wrap true")
    for options, limit in {
        "--array=1-1002": "the limit at this site is 1001",
        "--array=1-201 -p short": "the limit in the queue short is 200",
        "--array=1-999999999": "1,000,000 tasks at most",
    }.items():
        done = cli.run(f"sbatch {options} --wrap true")
        assert (done.returncode, limit in done.stderr) == (1, True)
        assert done.stderr.endswith(
            "Batch job submission failed: Invalid job array specification\n"
        )


def test_same_runs_the_tasks_one_after_another(loop, cli):
    job_id = cli.submit("sbatch --dependency=same --array=1-8", SCRIPT)
    for index in range(1, 9):
        assert running_indices(loop, job_id) == [index]
        loop.end(job_id, exit_code=1)


def test_a_list_of_files_by_index(sh):
    sh.write("app", '#!/bin/sh\necho "$*"\n')
    sh.write("list.txt", "A.dat\nB.dat\nC.dat\nD.dat\n")
    body = 'INPUT=$(sed -n "${SLURM_ARRAY_TASK_ID}p" list.txt)\nsrun ./app --input ${INPUT}\n'
    job_id = sh.finish("sbatch", f"#!/bin/bash\n#SBATCH --array=1-4\n{body}")
    assert sh.read(f"slurm-{job_id}_3.out") == "--input C.dat\n"


def test_steps_labels_files_and_statuses(sh):
    script = """#!/bin/bash
        srun -l sh -c 'echo $SLURM_STEP_ID' | sort
        srun -n 1 sh -c 'exit 7'; echo "status $?"
        srun -n 9 true; echo "status $?"
        srun -n 1 nope; echo "status $?"
        echo in | srun --unbuffered --output r_%t_%s.txt cat
    """
    job_id = sh.finish("sbatch -n 2 -c 2 -o out -e err", script)
    assert sh.read("out").splitlines() == ["0: 0", "1: 0", "status 7", "status 1", "status 2"]
    assert sh.read("err").splitlines()[:2] == [
        "srun: error: n01: task 0: Exited with exit code 7",
        f"srun: error: Unable to create step for job {job_id}: "
        "More processors requested than permitted",
    ]
    assert (sh.read("r_0_3.txt"), sh.read("r_1_3.txt")) == ("in\n", "in\n")
    assert "not a running job of yours" in sh.run(f"srun --jobid {job_id} hostname").stderr


def test_steps_side_by_side_wait_for_cores(sh):
    step = "srun -n1 --exclusive sh -c 'echo + >> log; sleep .1; echo - >> log' &"
    sh.finish("sbatch -n 2", f"#!/bin/bash\nfor i in 1 2 3 4 5 6; do {step} done; wait\n")
    marks = sh.read("log").split()
    assert len(marks) == 12
    assert max(marks[:end].count("+") - marks[:end].count("-") for end in range(12)) <= 2


def test_squeue_folds_waiting_tasks_and_scancel_takes_ranges(sh):
    job_id = sh.submit("sbatch -J example -p short -c 10 --array=1-8", f"#!/bin/sh\n{sh.barrier}")
    until(lambda: "(Resources)" in sh("squeue"))
    heading, waiting, *running = sh(f"squeue -u {sh.account}").splitlines()
    assert (
        heading
        == "             JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)"
    )
    start = f"    short  example {sh.account:>8.8}"
    assert waiting == f"{f'{job_id}_[4-8]':>18} {start} PD       0:00      1 (Resources)"
    assert [line.split()[::7] for line in running] == [[f"{job_id}_{i}", "n01"] for i in (1, 2, 3)]
    sh(f"scancel {job_id}_7 {job_id}_[1-3]")
    until(
        lambda: (
            sh("squeue -h -o '%i %t'").split()
            == f"{job_id}_8 PD {job_id}_4 R {job_id}_5 R {job_id}_6 R".split()
        )
    )
    assert "CANCELLED AT" in sh.read(f"slurm-{job_id}_1.out")
    sh(f"scancel {job_id}")
    assert sh.site.wait(job_id)["cancelled_count"] == 8


def test_environment(sh):
    job_id = sh.finish(
        "sbatch -a 3-7:2%1 -n 2 -c 2 --mem 1G --wrap 'env -0 > env.$SLURM_ARRAY_TASK_ID'"
    )
    wanted = {
        "ARRAY_JOB_ID": str(job_id),
        "ARRAY_TASK_ID": "7",
        "ARRAY_TASK_COUNT": "3",
        "ARRAY_TASK_MIN": "3",
        "ARRAY_TASK_MAX": "7",
        "ARRAY_TASK_STEP": "2",
        "JOB_ID": str(job_id),
        "CPUS_ON_NODE": "4",
        "CPUS_PER_TASK": "2",
        "MEM_PER_NODE": "1024",
        "NTASKS": "2",
        "JOB_NODELIST": "n01",
        "JOB_PARTITION": "cpu",
        "SUBMIT_DIR": str(sh.directory),
    }
    assert {f"SLURM_{n}": value for n, value in wanted.items()}.items() <= sh.variables(
        "env.7"
    ).items()
    own_id = sh.variables("env.3")["SLURM_JOB_ID"]
    assert sh(f"sacct -nPX -j {own_id} -o JobID") == f"{job_id}_3\n"


def test_a_job_that_submits_another_hands_down_nothing_of_its_own(sh):
    sh.write("inner.sh", "#!/bin/sh\nenv -0 > env.new; mv env.new env\n")
    sh.finish("sbatch -a 4 -n 2 --wrap 'sbatch inner.sh'")
    sh.wait_for("env")
    assert not {"SLURM_ARRAY_TASK_ID", "SLURM_NTASKS"} & sh.variables("env").keys()


def test_a_failed_dependency_waits_and_says_so_unless_told_to_cancel(loop, cli):
    first = cli.begin("sbatch", SCRIPT)
    stays = cli.submit(f"sbatch -d afterok:{first} --wrap true")
    goes = cli.submit(f"sbatch -d afterok:{first} --kill-on-invalid-dep=yes --wrap true")
    either = cli.submit(f"sbatch -d 'afterok:{first}?afternotok:{first}' --wrap true")
    assert cli(f"squeue -h -j {stays} -o '%r %E'") == f"Dependency afterok:{first}(unfulfilled)\n"
    loop.end(first, exit_code=1)
    loop.end(either)
    assert (cli.job(goes)["state"], cli.job(either)["state"]) == (
        "cancelled",
        "completed",
    )
    assert (
        cli("squeue -h -o '%i %r %E'")
        == f"{stays} DependencyNeverSatisfied afterok:{first}(failed)\n"
    )
    cli(f"scontrol update JobId={stays} Dependency=")
    assert cli.complete(stays)["state"] == "completed"


def test_dependencies_on_arrays(loop, cli):
    array = cli.submit("sbatch -H -a 1-3", SCRIPT)
    each = cli.submit(f"sbatch -a 1-3 -d aftercorr:{array}", SCRIPT)
    on_one = cli.submit(f"sbatch -d afterok:{array}_3", SCRIPT)
    on_failure = cli.submit(f"sbatch -d afternotok:{array}", SCRIPT)
    on_all = cli.submit(f"sbatch -d afterok:{array}", SCRIPT)
    cli(f"scontrol release {array}_3")
    loop.end(array)
    assert cli.complete(on_one)["state"] == "completed"
    assert running_indices(loop, each) == [3]
    loop.end(each)
    cli(f"scontrol release {array}")
    first, second = loop.runs(array)
    first.end(exit_code=0)
    second.end(exit_code=1)
    loop.run_until_idle()
    assert cli.complete(on_failure)["state"] == "completed"
    assert running_indices(loop, each) == [1]
    loop.end(each)
    never = f"{each}_2 DependencyNeverSatisfied\n{on_all} DependencyNeverSatisfied\n"
    assert cli("squeue -h -o '%i %r'") == never


def test_singleton_waits_for_every_earlier_namesake(loop, cli):
    first = cli.begin("sbatch -J only", SCRIPT)
    second, third, fourth = (cli.submit("sbatch -J only -d singleton", SCRIPT) for _ in range(3))
    cli(f"scancel {second}")
    cli.finish("sbatch -J other -d singleton", SCRIPT)
    for job_id in (first, third, fourth):
        assert cli("squeue -h -t R -o %i") == f"{job_id}\n"
        loop.end(job_id)


def test_after_with_a_delay_becomes_a_start_time(loop, cli):
    first = cli.begin("sbatch", SCRIPT)
    later = cli.submit(f"sbatch -d after:{first}+30 --wrap true")
    assert cli(f"squeue -h -j {later} -o %r") == "BeginTime\n"
    loop.advance(3600)
    assert loop.job(later).started_at - loop.job(first).started_at == timedelta(minutes=30)


@pytest.mark.both_setups
def test_requeue_from_inside_runs_the_job_again(sh):
    script = 'n=$SLURM_RESTART_COUNT; echo "run $n"; [ "$n" ] || scontrol requeue $SLURM_JOB_ID'
    job_id = sh.finish("sbatch -o out", f"#!/bin/sh\n{script}\n")
    assert [line for line in sh.read("out").splitlines() if "REQUEUE" not in line] == [
        "run ",
        "run 1",
    ]
    sh(f"scontrol requeuehold {job_id}")
    assert sh.site.job(job_id)["state"] == "held"
    sh(f"scontrol release {job_id}")
    sh.wait_for("out", "run 2")
    assert sh.site.wait(job_id)["completed_count"] == 1


def test_an_arrays_status_forgets_a_failure_that_was_run_again(loop, cli):
    job_id = cli.begin("sbatch -a 1-3", SCRIPT)
    for index, run in enumerate(loop.runs(job_id), 1):
        run.end(exit_code=index)
    assert (loop.states(job_id), cli.job(job_id)["exit_status"]) == (["failed"], 3)
    loop.advance(1)
    cli(f"scontrol requeue {job_id}_2,{job_id}_3")
    assert cli.complete(job_id)["exit_status"] == 1
    loop.advance(1)
    cli(f"scontrol requeue {job_id}_1")
    job = cli.complete(job_id)
    assert (job["state"], job["exit_status"]) == ("completed", 0)


def test_a_job_that_its_owner_suspends_gives_its_cores_back_at_its_time_limit(loop, cli):
    job_id = cli.begin("sbatch -t 10", SCRIPT)
    cli(f"scontrol suspend {job_id}")
    cli(f"qalter -l walltime=3 {job_id}")
    loop.advance(60)
    assert cli.job(job_id)["reason"].startswith("Killed at the end of its walltime")
    assert cli(f"sacct -nPX -j {job_id} -o ElapsedRaw") == "3\n"
