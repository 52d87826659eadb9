"""The manual's examples, taken from its own text and run on one real site."""

import re
import shlex
import shutil
import sqlite3
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
from django.core.management import get_commands
from django.db import transaction

from portal.cli.parser import build
from scheduling.config import validation
from scheduling.sitefile import applying, schema
from tests.manual import examples
from tests.support.site import FAIRWAY, Shell

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
# Who runs each page, and the number of its first job. user1 leads a project, and has no `fairway`.
RUNS = {
    "README.md": ("user1", 1),
    "researchers.md": ("user1", 101),
    "leads.md": ("user1", 201),
    "jobs.md": ("user1", 301),
    "pbs.md": ("user1", 401),
    "grid-engine.md": ("user1", 501),
    "slurm.md": ("user1", 601),
    "parallel.md": ("user1", 701),
    "srun.md": ("user1", 751),
    "api.md": ("user1", 801),
    "files.md": ("user1", 901),
    "scheduling.md": ("admin", 1001),
    "checkpoints.md": ("admin", 1101),
    "monitoring.md": ("admin", 1201),
    "importing.md": ("admin", 1301),
    "moving-from-slurm.md": ("admin", 1851),
    "site-file.md": ("admin", 1861),
    "heterogeneous-jobs.md": ("user1", 1901),
}
ELSEWHERE = {
    "commands.md": "It is written from the commands' tables: see tests/test_docs.py.",
    "performance.md": "Its commands are the benchmarks, which need an idle machine.",
    "agent-protocol.md": "It has diagrams, and no examples.",
    "backups.md": "It stops sites and writes to /etc. tests/backup runs the same commands.",
    "upgrading.md": "It needs systemd and two releases: see tests/site/test_upgrade.py.",
    "sign-on.md": "It needs a directory and an identity provider: see tests/sign_on.",
    "installing.md": "It sets up whole hosts: see tests/deployment.",
}
PRELUDE = """
eventually() { for _ in $(seq 200); do "$@" && return; sleep .2; done; echo "never: $*"; false; }
is() { [ "$(squeue -h -t all -j "$1" -o %T 2>&1 | sort -u)" = "$2" ]; }
mail_about() { eventually grep -rq "Id: $1" $MAIL; sed 1,/^$/d $(grep -rl "Id: $1" $MAIL); }
await() { eventually is "$1" "${2:-COMPLETED}"; }
"""


def examples_in(name):
    return examples.read(PAGES[name].read_text())


def steps_in(name):
    return [step for example in examples_in(name) for step in example.steps]


@pytest.mark.parametrize("name", sorted(PAGES.keys() - ELSEWHERE.keys()))
def test_each_example_is_run_or_says_why_not(name):
    assert bool(steps_in(name)) == (name in RUNS), "RUNS lists the pages that have commands"


def test_every_fairway_command_is_one_that_exists_even_where_it_is_not_run():
    (parser, own), count = build(), 0
    for name in PAGES:
        text = "".join(e.text for e in examples_in(name) if e.language in ("sh", "console"))
        for line in re.findall(r"(?:^|/bin/|[$&;(] ?| do )fairway ([^|;<>#&)\n]*)", text, re.M):
            words, count = line.replace("'", "").split(), count + 1
            if words[0] in own:
                assert parser.parse_known_args(words)[1] == [], (name, line)
            else:
                assert words[0] in get_commands(), (name, line)
    assert count > 20


def test_the_site_files_apply_without_a_contradiction(db):
    """In this process, where no loop runs and so none of their nodes is called."""
    found = [
        example.text
        for name in PAGES
        for example in examples_in(name)
        if example.language == "toml" and not example.marks.keys() & {"not run", "file"}
    ]
    assert len(found) >= 2
    for text in found:
        with transaction.atomic():
            applying.apply(schema.SiteFile.model_validate(tomllib.loads(text)))
            assert not list(validation.find_contradictions()), text
            transaction.set_rollback(True)


def test_a_page_that_has_drifted_is_caught(world, new_site):
    def complaints(text):
        steps = [step for example in examples.read(text) for step in example.steps]
        return [found.split(":")[0] for found in examples.run(steps, sh)]

    sh = Shell(new_site(), world.directory())
    assert complaints("```console\n$ x=1\n$ seq $x 3; echo a  b\n1\n...\na ...\n```") == []
    assert complaints("```console\n$ echo a\nb\n$ echo c\n$ false\n```") == [
        *("line 2", "line 4", "line 5")
    ]
    assert complaints("Text\n\n```sh\nfalse | cat\ntrue\n```") == ["line 3"]
    assert complaints("<!-- not run: it fails -->\n```sh\nfalse\n```") == []
    for text in ("```yaml\na: b\n```", "<!-- file: a -->\n\nText", "<!-- not run: -->\n```\n```"):
        with pytest.raises(ValueError, match="mark"):
            complaints(text)


@pytest.fixture
def hub(world, new_site):
    site, guest = new_site(), world.guest()
    text = (Path(__file__).parent / "site.toml").read_text().replace('"ACCOUNT"', f'"{guest.name}"')
    text = text.replace("CHECKPOINTS", str(site.directory / "checkpoints"))
    had = set(guest.home.iterdir())
    yield site.up(text.replace("\nPLACES\n", f'\nlocal = true\nscratch = "{site.scratch}"\n'))
    for path in set(guest.home.iterdir()) - had:  # Other tests share the account.
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def on_this_site(step, url):
    command = re.sub(r"https://hub\.example\.org", url, step.command)
    assert all(found == url for found in re.findall(r"https?://[^/\s\"']+", command)), command
    return step._replace(command=command)


@pytest.mark.needs("root", "curl")
def test_the_examples_do_what_the_manual_shows(world, hub):
    (mail := hub.home / "mail").chmod(0o755)
    prelude = f"{PRELUDE}MAIL={mail} URL={hub.url} TOKEN={hub.fairway('token', 'user1').stdout}"
    own = [f"{name}={value}" for name, value in hub.environment.items() if "FAIRWAY_" in name]
    for_admin = f'fairway() {{ env {shlex.join([*own, *FAIRWAY])} "$@"; }}\n'
    complaints = []
    for name, (who, first_job) in RUNS.items():
        with (
            closing(sqlite3.connect(hub.home / "private/fairway.sqlite3", 60)) as database,
            database,
        ):
            database.execute("UPDATE scheduling_turn SET next_number = ?", [first_job])
        sh = Shell(hub, world.directory(), *[world.guest().name] * (who != "admin"))
        steps = [on_this_site(step, hub.url) for step in steps_in(name)]
        found = examples.run(steps, sh, prelude + for_admin * (who == "admin"))
        complaints += [f"{name}, {complaint}" for complaint in found]
        hub.clear()
    assert not complaints, "\n".join(complaints)
    assert "Traceback" not in hub.log()
