"""srun on one node: its variables, statuses, programs, scripts and limits, as srun(1) has them."""

import re

import pytest

from tests.support.terminal import Terminal

# Slurm counts a step's time limit in whole minutes. This srun makes each of them a second.
HURRIED_SRUN = """
    #!/usr/bin/python3
    import re, shutil, sys
    sys.argv[0] = shutil.which("srun")
    launcher, last_line = open(sys.argv[0]).read().strip().rsplit("\\n", 1)
    exec(launcher)
    from fairway_client import remote_commands
    run, minute = remote_commands.run, b'"time_limit_seconds": 60'
    remote_commands.run = lambda plan, *rest: run(plan.replace(minute, minute[:-2] + b"1"), *rest)
    exec(last_line)
"""


def output_of(shell, options, lines):
    shell.finish(f"sbatch {options} -o out -e err", f"#!/bin/bash\n{lines}\n")
    return shell.read("out").splitlines()


def test_the_status_is_that_of_the_task_that_ended_worst(guest):
    cases = {
        "sh -c 'exit $((SLURM_PROCID + 1))'": 2,
        "sh -c '[ $SLURM_PROCID = 0 ] && kill $$; exit 200'": 143,
        "-K sh -c '[ $SLURM_PROCID = 0 ] && exit 3; sleep 99'": 143,
        "-W1 sh -c '[ $SLURM_PROCID = 0 ] || sleep 99'": 137,
        "/etc/passwd": 13,
        "-o /dev/full echo lost": 1,
        "-o /dev/full yes": 1,
        "-o %n -l sh -c 'sleep 99 & echo left behind'": 0,
        "--mem=1T true": 1,
    }
    printed = output_of(guest, "-n 2", "\n".join(f"srun {case}; echo $?" for case in cases))
    assert printed == [str(status) for status in cases.values()]
    assert "cannot write the step's output: No space left on device" in guest.read("err")


def test_variables_are_exported_and_read_as_options(guest):
    show = "sh -c 'echo $A,$B,$C,$SLURM_NTASKS,$SLURM_CPUS_PER_TASK'"
    script = f"""
        export A=1 B=2
        srun -n1 --export=A,C=3 {show}
        srun -n1 --export=ALL,C=3 {show}
        SLURM_EXPORT_ENV=NONE srun -n1 {show}
        SLURM_EXPORT_ENV=NONE SRUN_EXPORT_ENV=ALL SRUN_CPUS_PER_TASK=2 srun -n1 {show}
        SLURM_LABELIO=1 SRUN_CPUS_PER_TASK=2 srun -n1 -c1 -E {show}
        srun -n1 srun -n2 --export=NONE {show}"""
    printed = output_of(guest, "-n 2", script)
    assert printed == ["1,,3,1,", "1,2,3,1,", ",,,1,", "1,2,,1,2", "0: 1,2,,2,1", ",,,2,", ",,,2,"]


def test_a_job_of_another_dialect_has_steps_too(guest):
    guest.finish("qsub -l select=2 -d . -o out", "srun sh -c 'echo $SLURM_JOB_ID $PBS_JOBID'")
    lines = guest.read("out").splitlines()
    assert len(lines) == 2 and all(f"{a}.hub" == b for a, b in map(str.split, lines))


def test_each_task_gets_its_own_gpu(guest):
    show = "sh -c 'echo $SLURM_LOCALID:$CUDA_VISIBLE_DEVICES:$SLURM_STEP_GPUS:$SLURM_JOB_GPUS'"
    script = f"""
        srun --gpus-per-task=1 {show} | sort
        srun -n1 {show}
        srun -n1 --gres=none {show}
        CUDA_VISIBLE_DEVICES=1 srun -n1 {show}"""
    printed = output_of(guest, "-n 2 --gres=gpu:2", script)
    assert printed == ["0:0:0,1:0,1", "1:1:0,1:0,1", "0:0,1:0,1:0,1", "0:::0,1", "0:1:0,1:0,1"]


def test_several_programs_and_a_file_of_them(guest):
    guest.write(
        "programs", "# ranks\r\n2,0\techo first %t %o\r\n\r\n* echo 'and  %t' \\\r\n %t\r\n"
    )
    guest.write("short", "0 echo a\n2 echo b\n")
    script = """
        srun -l -n1 echo a : -n2 echo b | sort
        srun -l -n1 : -n1 echo both | sort
        srun -l --multi-prog programs more | sort
        srun --multi-prog short; srun -n1 true : -l true; true"""
    assert output_of(guest, "-n 3", script) == [
        *("0: a", "1: b", "2: b", "0: both", "1: both"),
        *("0: first 0 1 more", "1: and  %t 1 more", "2: first 2 0 more"),
    ]
    assert guest.read("err").splitlines() == [
        "srun: error: Configuration file short invalid: task id 1 is not configured",
        "srun: error: -l applies to the whole step: give it before the first program",
    ]
    guest.write("two", "0 echo a\n1 echo b\n")
    assert sorted(guest("srun --multi-prog two").split()) == ["a", "b"]


def test_prologs_and_epilogs_run_around_the_step_and_its_tasks(guest):
    guest.write(
        "before", "#!/bin/sh\necho export A=$SLURM_PROCID; echo unset B; echo print hello\n"
    )
    guest.write("note", '#!/bin/sh\necho "${SLURM_STEP_ID:-srun} $*" >> notes\n')
    options = "--task-prolog=./before --task-epilog=./note --prolog=./note --epilog=./note"
    printed = output_of(guest, "", f"B=1 srun {options} printenv A B; true")
    assert printed == ["hello", "0"]
    assert guest.read("notes").splitlines() == ["srun printenv A B", "0 ", "srun printenv A B"]


def test_a_step_is_warned_and_then_killed_at_its_time_limit(guest):
    guest.write("hurried", HURRIED_SRUN)
    task = "bash -c 'trap \"echo warned\" USR1; while :; do sleep .1; done'"
    printed = output_of(guest, "", f"./hurried -t 0:05 --signal=USR1@1 {task}; echo $?")
    assert printed == ["warned", "143"]
    assert "DUE TO TIME LIMIT" in guest.read("err")
    assert guest("sacct -nP -o JobName,State").splitlines()[-1] == "bash|TIMEOUT"


@pytest.mark.parametrize(
    ("first", "second", "waits"),
    [
        ("-n1", "-n1", False),
        ("-n1 --whole", "-n1", True),
        ("-n2", "-n1 --overlap", False),
        ("-n1 --mem=600M", "-n1 --mem=600M", True),
        ("-n1 --gpus=1", "-n1 --gpus=1", True),
    ],
)
def test_a_step_waits_only_for_what_another_holds(guest, first, second, waits):
    script = f"""
        srun {first} sh -c '{guest.barrier.strip()}' &
        until [ -e reached ]; do sleep .05; done
        srun --immediate {second} true; echo $?
        touch open; wait"""
    assert output_of(guest, "-n 2 --mem=1G --gpus=1", script) == [str(int(waits))]


def test_a_terminal_is_a_step_that_can_run_others(sh):
    terminal = Terminal(sh, "srun -n 2 --pty bash --norc")
    terminal.type("echo step $SLURM_STEP_ID of $(stty size); srun -l printenv SLURM_STEP_ID\n")
    terminal.expect(r"step 0 of 24 80")
    terminal.expect(r"(?s)[01]: 1.*[01]: 1")
    terminal.resize(30, 100)
    terminal.type("until [ $(tput cols) = 100 ]; do sleep .1; done; exit 4\n")
    assert (terminal.process.wait(60), terminal.close()) == (4, 4)
    assert sh("sacct -nP -o JobName").splitlines()[-3:] == ["bash", "bash", "printenv"]


def test_options_that_only_answer_run_nothing(sh):
    assert sh("srun --mpi=list").split()[-3:] == ["none", "pmi2", "pmix"]
    for line in ("-n 2", "-n 2 touch ran"):
        done = sh.run(f"srun --test-only {line}")
        assert (done.returncode, done.stdout) == (0, ""), done.stderr
        assert re.match(r"srun: Job \d+ to start at \S+ using 2 processors on nodes", done.stderr)
    assert sh.run("srun --test-only -n 9999 true").returncode == 1
    assert sh("squeue -h; ls") == ""


def test_slurm_job_id_says_which_job_a_step_is_in(guest):
    script = """
        echo $SLURM_JOB_ID
        other=$(env -u SLURM_JOB_ID -u SLURM_JOBID srun -Q printenv SLURM_JOB_ID); echo $other
        SLURM_JOB_ID=$other srun true; echo $?
        srun sh -c 'exit 7'; srun true"""
    own, other, status = output_of(guest, "-n 1", script)
    assert (int(other) > int(own), status) == (True, "1")
    assert guest(f"sacct -nPX -j {own} -o ExitCode,DerivedExitCode") == "0:0|7:0\n"


def test_a_task_of_an_array_is_named_as_squeue_shows_it(sh):
    job_id = sh.begin("sbatch -a 3", "#!/bin/sh\ntouch reached; sleep 99\n")
    assert sh(f"srun --jobid {job_id}_3 printenv SLURM_ARRAY_TASK_ID") == "3\n"
    assert sh.run(f"srun --jobid {job_id}_4 true").returncode == 1
    fields = "AvePages,TRESUsageInAve,TRESUsageInMax"
    assert re.fullmatch(r"\|cpu=.*K\|mem=.*K\n", sh(f"sstat -nP -j {job_id}_3.batch -o {fields}"))
    sh(f"scancel {job_id}")


def test_tasks_get_the_term_of_an_srun_that_made_its_own_job(sh):
    sh.write("work", "trap 'echo saved; exit 0' TERM; touch $SLURM_PROCID; sleep 99 & wait\n")
    script = "srun -n 2 sh work & until [ -e 0 -a -e 1 ]; do sleep .05; done; kill $!; wait $!"
    assert sh(script) == "saved\nsaved\n"
