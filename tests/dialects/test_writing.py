"""Writing a form's fields as directives."""

import random

import pytest

from scheduling.core.errors import RequestError
from scheduling.core.units import GB
from scheduling.dialects import DIALECTS, PBS, SGE, SLURM, script_editing
from scheduling.dialects.script_editing.fields import EMPTY, SiteNames

TERMS = SiteNames({"rmem": "mem"}, {"smp": "single", "mpi": "fill"})
BODY = "# my notes\n\necho '#PBS -N quoted'  # stays\n"
NAMES = ["tide", "two words", "it's #1", 'a"b\\', "$(reboot)", "-q short", "é=1,x", "x -h"]


def some_fields(rng, system):
    nodes = rng.choice([None, 1, 2, 4]) if system != "sge" else None
    tasks = rng.choice([4, 8, 16]) if nodes or rng.random() < 0.5 else None
    cores = rng.choice([None, 2, 8]) if system != "sge" or not tasks else None
    kind = "afterany" if system == "sge" else rng.choice(["afterok", "afternotok"])
    reservation = rng.choice(["", "R12"])
    gpus = rng.choice([None, 1, 3, 4])
    groups = [
        {"nodes": nodes, "tasks": tasks, "cores": cores},
        {"gpus": gpus, "gpu_type": rng.choice(["", "a100", "1g.10gb"]) if gpus else ""},
        {"reservation": reservation, "queue": "" if reservation else rng.choice(["", "cpu"])},
    ]
    choices = {
        "name": NAMES,
        "project": ["ocean"],
        "memory": [GB, 48 * GB],
        "walltime": [60, 200 * 3600],
        "array": ["1-9:2", "1-100%4"],
        "dependencies": [f"{kind}:3", f"{kind}:3:4"],
        "requirements": ['arch == "x86_64"'],
        "mail": ["a", "be", "abe"],
        "mail_to": ["o'k@example.org,b@example.org"],
        "checkpoint": ["criu", "signal:USR2"],
        "checkpoint_every": [1800],
        "harvest": [True],
        "container": ["~/my images/a#1 $(x) 'q'.sif", "docker://alpine:3", "-x"],
        "hold": [True],
    }
    groups += [{name: rng.choice([EMPTY[name], *some])} for name, some in choices.items()]
    return {k: v for group in rng.sample(groups, rng.randint(1, 6)) for k, v in group.items()}


@pytest.mark.parametrize("system", DIALECTS)
def test_what_is_written_is_read_back_and_all_else_stays(system):
    rng, dialect = random.Random(7), DIALECTS[system]
    for _ in range(25):
        own = f"{dialect.header.prefix}   -o  out.log   # the log\n"
        text = f"#!/bin/bash\n{own}{BODY}"
        wanted = vars(script_editing.read(text, dialect, TERMS).fields)
        for _ in range(8):
            wanted |= (changes := some_fields(rng, system))
            text = script_editing.write(text, dialect, changes, TERMS)
            request, _, errors, *_ = script_editing.read(text, dialect, TERMS)
            assert (vars(request), errors) == (wanted, []), text
            assert text.startswith(f"#!/bin/bash\n{own}") and text.endswith(BODY)
        for other in {PBS, SLURM} - {dialect}:
            converted, notes = script_editing.convert(text, dialect, other, TERMS)
            found = vars(script_editing.read(converted, other, TERMS).fields)
            assert found | {"cwd": 0} == wanted | {"cwd": 0}, converted
            assert len(notes) == 1 and not dialect.header.found_in(converted)


@pytest.mark.parametrize(
    ("dialect", "before", "changes", "after"),
    [
        (SLURM, "-J a -t 5  # short", {"walltime": 600}, "-J a -t 00:10:00  # short"),
        (SLURM, "--time=soon", {"walltime": 600}, "--time=00:10:00"),
        (SLURM, "--mem-per-cpu=1G -c 2", {"cores": 4}, "--mem-per-cpu=1G -c 4"),
        (SLURM, "--gres=gpu:a100:1,licence", {"gpus": 2}, "--gres=gpu:a100:2,licence"),
        (SLURM, "-J a", {"name": "it\u2019s -H"}, "-J 'it'\"'\"'s -H'"),
        (PBS, "-l ncpus=2,walltime=5", {"walltime": 60}, "-l ncpus=2,walltime=00:01:00"),
        (PBS, "-l ncpus=2 \\\n  -N a", {"name": "b"}, "-l ncpus=2 -N b"),
        (PBS, "-l select=2:ncpus=4:scratch=1gb", {"cores": 2}, "-l select=2:ncpus=2:scratch=1gb"),
        (PBS, "-l select=2:rmem=1gb", {"memory": 8 * GB}, "-l select=2:mem=4GB"),
        (PBS, "-W umask=022,depend=afterok:1", {"dependencies": ""}, "-W umask=022"),
        (SGE, "-pe smp 2 -l h_vmem=1G", {"memory": 8 * GB}, "-pe smp 2 -l h_vmem=4G"),
        (SGE, "-soft -l h_rt=5", {"walltime": 60}, "-soft -l h_rt=5\n#$ -hard -l h_rt=00:01:00"),
        (PBS, "-c c=30", {"checkpoint_every": None}, "--checkpoint=signal"),
        (SGE, "-pe smp 2 -l mem=2G", {"cores": 4}, "-pe smp 4 -l memory=1G"),
    ],
)
def test_a_directive_changes_where_it_stands(dialect, before, changes, after):
    form = f"#!/bin/sh\n{dialect.header.prefix} {{}}\ntrue\n"
    assert script_editing.write(form.format(before), dialect, changes, TERMS) == form.format(after)


@pytest.mark.parametrize(
    ("dialect", "changes", "why"),
    [
        (SLURM, {"requirements": "a\n#SBATCH -H"}, "line breaks"),
        (SGE, {"name": "3d"}, "cannot start with a digit"),
        (SGE, {"dependencies": "afterok:3"}, "use afterany"),
        (PBS, {"nodes": 2, "tasks": 3}, "multiple of 2"),
    ],
)
def test_what_a_dialect_cannot_say_is_refused(dialect, changes, why):
    with pytest.raises(RequestError, match=why):
        script_editing.write("true\n", dialect, changes, TERMS)


def test_every_wrong_line_is_named_and_the_others_are_read():
    text = "#!/bin/sh\n#SBATCH --tiem=5\n#SBATCH -J kept\n#SBATCH --mem=lots\n"
    request, _, errors, *_ = script_editing.read(text, SLURM, TERMS)
    assert (request.name, [error.line for error in errors]) == ("kept", [2, 4])
