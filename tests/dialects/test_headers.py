"""Reading scripts, as `fairway check` does."""

import json
import subprocess
from datetime import UTC, datetime

import pytest

from portal.cli.check import describe_request
from scheduling.core.errors import RequestError
from scheduling.core.jobspec import Origin
from scheduling.core.units import GB, MB
from scheduling.dialects import PBS, checkpointing, parsing, script, values
from scheduling.dialects.slurm import parsers
from tests.support.site import FAIRWAY

NOW = datetime(2030, 3, 15, 12, 30, tzinfo=UTC)


def read(header):
    text = script.clean(f"#!/bin/bash\n{header}\necho done\n")
    dialect = parsing.detect_dialect(text, PBS) or PBS
    return parsing.parse_submission(text, Origin(NOW, "/work"), dialect, header=dialect)


@pytest.mark.parametrize(
    ("header", "wanted"),
    [
        (
            "#PBS -l select=2:ncpus=3:mem=1g+ncpus=1:ngpus=1:mem=512MB",
            {"ncpus": 7, "mem_bytes": 2560 * MB, "ngpus": 1},
        ),
        (
            "#PBS -l nodes=3:ppn=4:gpus=1:fast,pmem=1gb",
            {"ncpus": 12, "mem_bytes": 12 * GB, "ngpus": 3},
        ),
        ("#PBS -l nodes=1:ppn=2:walltime=1:00:00", {"ncpus": 2, "walltime_s": 3600}),
        ("#PBS -lWallTime=45:00 -Nglued", {"walltime_s": 2700, "name": "glued"}),
        ("#PBS -l walltime=1-12:00:00,mem=2.5gb", {"walltime_s": 129600, "mem_bytes": 2560 * MB}),
        ("#PBS -l walltime=10 -N a\n#PBS -l walltime=20 -N b", {"walltime_s": 10, "name": "b"}),
        ("  #PBS -q a \\\n  -N 'b c' # it's a comment", {"queue": "a", "name": "b c"}),
        (
            "#PBS -N a#b\n##PBS -N c\n# PBS -N d\n:\n#PBS -q e\ntrue\n#PBS -q f",
            {"name": "a#b", "queue": "e"},
        ),
        (
            "#PBS -t 2,5-6%1 -m eb -j eo",
            {
                "array_indices": [2, 5, 6],
                "array_limit": 1,
                "mail_events": "be",
                "join_output": True,
            },
        ),
        (
            "#PBS\u00a0\u2013N\u00a0\u201cpasted\u201d \u2013J 1\u20133",
            {"name": "pasted", "array_indices": [1, 2, 3]},
        ),
        ("#pbs settings follow\n#pbs -N lower", {"name": "lower"}),
        ("#$ -l h_vmem=2G\n#$ -pe smp 3", {"ncpus": 3, "mem_bytes": 6 * GB}),
        ("#$ -l h_vmem=500m,h_rt=1::", {"mem_bytes": 500_000_000, "walltime_s": 3600}),
        (
            "#$ -l memory=3,h_vmem=8G,gpu=2 -pe 'o*' 2-8",
            {"ncpus": 2, "mem_bytes": 6 * GB, "ngpus": 2},
        ),
        ("#$ -m b\ntrue\n#$ -m es\n #$ -m a", {"mail_events": "be"}),
        (
            "#$ -t 2:8:3 -tc 4 -soft -l h_rt=9 -hard -l s_rt=60",
            {"array_indices": [2, 5, 8], "array_limit": 4, "walltime_s": 120},
        ),
        (
            "#SBATCH -N2 --tasks-per-node 3 -c2 --mem=1024 --gres=gpu:k80:2",
            {"ncpus": 12, "mem_bytes": 2 * GB, "ngpus": 4},
        ),
        (
            "#SBATCH -G 2 --cpus-per-gpu=3 --mem-per-gpu=1G",
            {"ncpus": 6, "mem_bytes": 2 * GB, "ngpus": 2},
        ),
        ("#SBATCH -t 1:01", {"walltime_s": 120}),
        ("#SBATCH -t 2-", {"walltime_s": 172800}),
        ("#SBATCH --Time=0", {"walltime_s": None}),
        ("#SBATCH --mail-type=begin\n#SBATCH --mail-type=Fail", {"mail_events": "ab"}),
        (
            "#SBATCH \u2014job-name=a \u2013-ntasks=2 --cpus\u2013per\u2013task=2",
            {"name": "a", "ncpus": 4},
        ),
        ('#SBATCH -J "a # b" -e err # c\n #SBATCH -J d', {"name": "a # b", "join_output": False}),
    ],
)
def test_what_a_header_asks_for(header, wanted):
    found = describe_request(read(header).spec)
    assert {key: found[key] for key in wanted} == wanted


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (
            "#SBATCH --cpu-per-task=4",
            "line 2: unknown option --cpu-per-task; did you mean --cpus-per-task?",
        ),
        ("#SBATCH -time=5", "write two dashes: --time=5"),
        ("#SBATCH --n=2", "--n is ambiguous"),
        ("\n#SBATCH --job-name = a", "line 3: #SBATCH --job-name = a: 'a' belongs to no option"),
        ("#SBATCH -J 'a", "a quote is not closed"),
        ("#SBATCH -n $N", "directives do not expand variables"),
        ("#SBATCH -N 1 -n 8 --ntasks-per-node=2", "need 4 nodes, but it allows 1"),
        ("#SBATCH -d afterokk:1", "did you mean afterok?"),
        ("#SBATCH -C '" + "(" * 50 + "a'", "expected features"),
        ("#PBS -l mem=4", "a size without a unit is in bytes"),
        ("#PBS -l select=1:ncpus=2 -l mem=4gb", "write select=1:mem=..."),
        ("#PBS -W depnd=afterok:1", "did you mean depend?"),
        ("#PBS -a 13992500", "-a 13992500: "),
        ("#$ -l h_rt=2:30", "two fields could be hours or minutes"),
        ("#$ -n name", "did you mean -N? Letter case matters"),
        ("#$ -N 1st", "cannot start with a digit"),
    ],
)
def test_a_refusal_names_the_cause_and_the_likely_fix(header, message):
    with pytest.raises(RequestError) as refused:
        read(header)
    assert message in str(refused.value)


@pytest.mark.parametrize(
    ("header", "warning"),
    [
        ("#SBATCH -J a\nset -e\n#SBATCH -t 5", "line 4: this #SBATCH is not read: it comes after"),
        ("#SBATCH -o $SCRATCH/out", "$SCRATCH is not expanded"),
        ("#PBS -v ABSENT", "ABSENT is not set here"),
        ("#$ -soft -q a", "-soft -q a has no effect"),
    ],
)
def test_nothing_is_dropped_in_silence(header, warning):
    assert warning in read(header).warnings[0]


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("1300", "03-15 13:00"),
        ("1200", "03-16 12:00"),
        ("011200", "04-01 12:00"),
        ("04020800.30", "04-02 08:00"),
    ],
)
def test_a_pbs_start_time_is_the_next_such_moment(text, moment):
    assert f"{values.resolve_touch_time(text, NOW):%m-%d %H:%M}" == moment


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("now+90minutes", "03-15 14:00"),
        ("noon", "03-16 12:00"),
        ("4:15PM", "03-15 16:15"),
        ("2030-05-01T08:00", "05-01 08:00"),
    ],
)
def test_a_slurm_start_time(text, moment):
    assert f"{parsers.point_in_time(text, NOW):%m-%d %H:%M}" == moment


def test_check_needs_no_site_and_answers_in_json_or_on_stderr(tmp_path):
    def check(content, *options):
        (tmp_path / "job").write_bytes(content)
        command = [*FAIRWAY, "check", *options, "job"]
        home = {"FAIRWAY_HOME": str(tmp_path / "home")}
        return subprocess.run(command, cwd=tmp_path, env=home, capture_output=True, text=True)

    both = b"#!/bin/sh\n#PBS -N one\n#SBATCH -J two\n"
    assert json.loads(check(both, "--json").stdout)["name"] == "one"
    assert json.loads(check(both, "--json", "--dialect", "slurm").stdout)["name"] == "two"
    done = check(b"#PBS -l waltime=5 -c c=90 --checkpoint criu\n")
    assert "did you mean walltime?" in done.stderr and "CRIU, every 01:30:00" in done.stdout
    done = check("#PBS -N one\n".encode("utf-16"))
    assert (done.returncode, done.stdout, "UTF-16" in done.stderr) == (1, "", True)
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize(
    ("header", "queue", "chosen", "rerunnable"),
    [
        ("#PBS -N a", ("", 60), None, True),
        ("#PBS -N a", ("signal:usr2", 60), ("signal", "USR2", 60), True),
        ("#PBS -c n", ("signal", 60), None, True),
        ("#PBS -c c=30", ("criu", 60), ("criu", "USR1", 1800), True),
        ("#PBS -c c", ("", None), ("signal", "USR1", 3600), True),
        ("#PBS -c enabled,periodic,interval=5", ("", None), ("signal", "USR1", 300), True),
        ("#$ -ckpt BLCR -c 1:00:00", ("signal", 60), ("criu", "USR1", 3600), True),
        ("#$ -r n\n#$ -ckpt app -c sx", ("", 60), ("signal", "USR1", 0), False),
        ("#PBS -c s", ("", 60), ("signal", "USR1", 0), True),
        ("#PBS -c s\n#PBS -c c", ("", 60), ("signal", "USR1", 60), True),
        ("#PBS -c c=5\n#PBS --checkpoint none", ("", 60), None, True),
        ("#PBS -c n\n#PBS --checkpoint criu", ("", 60), ("criu", "USR1", 60), True),
        ("#PBS --checkpoint-every 1:00:00 -c c=7", ("", 60), ("signal", "USR1", 420), True),
        ("#PBS -c c=7 --checkpoint-every 1:00:00", ("", 60), ("signal", "USR1", 3600), True),
        ("#$ -ckpt app -c n\n#$ -c 90", ("", 60), ("signal", "USR1", 90), True),
        ("#$ -c 90 --checkpoint-every 0:02:00", ("", 60), ("signal", "USR1", 120), True),
        ("#$ --harvest", ("", None), None, True),
        ("#SBATCH --Checkpoint=Signal:SIGTERM --ch=/", ("", 9), ("signal", "TERM", 9), True),
    ],
)
def test_a_jobs_word_on_checkpoints_beats_its_queues(header, queue, chosen, rerunnable):
    spec = read(header).spec
    assert (checkpointing.choose(spec, *queue), spec.rerunnable) == (chosen, rerunnable)
