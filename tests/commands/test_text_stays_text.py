"""What users write reaches the job unchanged, and limits are refused at once."""

import shlex
import uuid

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

AWKWARD = st.lists(
    st.sampled_from(
        ["'", '"', ",", "\\", "\n", " ", "=", "$x", "`", "%j", "{0}", "é", "\udcff", "A", "\r\n"]
    ),
    max_size=8,
).map("".join)


@pytest.mark.parametrize(
    "submit",
    [
        "qsub -d . -V",
        "qsub -d . -v A,B,C",
        "qsub -cwd -V",
        "qsub -cwd -v A,B,C",
        "sbatch",
        "sbatch --export=A,B,C",
    ],
)
@settings(
    max_examples=6,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
)
@given(values=st.tuples(AWKWARD, AWKWARD, AWKWARD))
def test_variables_reach_the_job_unchanged(sh, submit, values):
    wanted = dict(zip("ABC", values, strict=True))
    sh.finish(submit, "#!/bin/bash\nenv -0 > env\n", **wanted)
    assert wanted.items() <= sh.variables("env").items()


def test_a_name_and_arguments_are_never_run_or_expanded(sh):
    text, address = "$(touch bad); `touch bad` {job} %j <b>é", f"{uuid.uuid4().hex}@example.org"
    sh.write("job.sh", '#!/bin/bash\nprintf "%s\\n" "$SLURM_JOB_NAME" "$@" # \udcff\n')
    quoted = shlex.quote(text)
    sh.finish(f"sbatch -J {quoted} -o %x --mail-type=END --mail-user={address} job.sh {quoted} ''")
    assert sh.read(text) == f"{text}\n{text}\n\n"
    assert not (sh.directory / "bad").exists()
    assert text in sh.site.smtp.to(address, 1)[0]["Subject"]
    assert "line breaks" in sh.run("sbatch -J $'a\\nBcc: b' job.sh").stderr


def test_a_directory_need_not_be_named_in_utf_8(sh):
    job_id = sh.finish("mkdir $'caf\\xe9{}'; cd caf*; sbatch --wrap 'echo here'")
    assert sh(f"qcat {job_id}") == sh.read(f"caf\udce9{{}}/slurm-{job_id}.out") == "here\n"
    sh(f"qstat -fx {job_id}; scontrol show job {job_id}; sacct -j {job_id} -o workdir")


@pytest.mark.parametrize("header", ["#PBS -o out", "#$ -cwd -o out", "#SBATCH -o out"])
def test_a_script_saved_on_windows_runs(sh, header):
    script = (
        f"\ufeff#!/bin/bash\r\n\r\n{header}  # a comment\r\nif true; then\r\n echo ok\r\nfi\r\n"
    )
    sh.finish("sbatch" if "SBATCH" in header else "qsub", script)
    assert sh.read("out") == "ok\n"


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        ("yes | sbatch", "a script may be 4 MB at most"),
        ("qsub /dev/zero", "a script may be 4 MB at most"),
        (
            "for n in {1..12}; do export V$n=$(printf %0100000d); done; sbatch --wrap true",
            "the limit is 1 MB",
        ),
        (
            "sbatch -d afterok$(printf ':1%.0s' {0..10000}) --wrap true",
            "10,000 dependencies at most",
        ),
        ("echo true | qsub -J 1-999999999", "1,000,000 tasks at most"),
        ("echo true | qsub -cwd -t 1-999999999999999999", "1,000,000 tasks at most"),
    ],
)
def test_input_past_a_limit_is_refused(sh, command, limit):
    done = sh.run(command)
    assert (limit in done.stderr, done.stdout, sh("qstat")) == (True, "", "")
