"""`fairway site apply` and `export`."""

import re
import tomllib
from pathlib import Path

import pytest

from nodes.models import Node
from scheduling.models import Membership, Queue
from scheduling.sitefile import applying, exporting, schema

pytestmark = pytest.mark.django_db
MANUAL = (Path(__file__).parents[2] / "docs" / "site-file.md").read_text()
EXAMPLE = re.search(r"```toml\n(.*?)```", MANUAL, re.S)[1]


@pytest.fixture
def apply(tmp_path):
    def apply(content):
        (path := tmp_path / "site.toml").write_bytes(
            content.encode() if type(content) is str else content
        )
        applying.apply(schema.read(path))

    return apply


def test_applying_is_repeatable_and_the_export_gives_the_same_site(apply):
    apply(EXAMPLE)
    exported = exporting.export()
    apply(EXAMPLE)
    apply(exported)
    assert exporting.export() == exported
    written, read = tomllib.loads(EXAMPLE), tomllib.loads(exported)
    for section in ("nodes", "queues", "resources", "parallel_environments", "users"):
        by_name = {entry["name"]: entry for entry in read[section]}
        assert all(entry.items() <= by_name[entry["name"]].items() for entry in written[section])
    assert read["projects"][0]["core_hours"] == written["projects"][0]["core_hours"]


def test_what_a_file_leaves_out_stays(apply):
    apply(EXAMPLE)
    counts = Node.objects.count(), Membership.objects.count()
    apply('[[queues]]\nname = "cpu"\nstarted = false\n[[projects]]\nname = "ocean"\nmembers = []')
    queue = Queue.objects.get(name="cpu")
    assert (queue.started, queue.max_walltime_seconds) == (False, 168 * 3600)
    assert (Node.objects.count(), Membership.objects.count()) == counts


def test_a_file_saved_on_windows_reads_the_same(apply):
    apply(b"\xef\xbb\xbf\r\n" + EXAMPLE.replace("\n", "\r\n").encode())
    exported = exporting.export()
    apply(EXAMPLE)
    assert exporting.export() == exported


QUEUE, NODE = '[[queues]]\nname = "q"\n', '[[nodes]]\nname = "n"\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "[[queues]\n",
            "not valid TOML: Expected ']]' at the end of an array declaration (at line 1",
        ),
        ("[site]".encode("utf-16"), "encoding is not UTF-8"),
        (
            QUEUE + "max_waltime = '1:00:00'",
            'queues "q": unknown key max_waltime; did you mean max_walltime?',
        ),
        (QUEUE + "max_walltime = 60", 'queues "q", max_walltime: give a time as HH:MM:SS'),
        (
            QUEUE + "min_walltime = '2:00:00'\nmax_walltime = '1:00:00'",
            "max_walltime: It is zero, or below",
        ),
        (QUEUE + "route_to = ['q']", "The routes form a loop: q to q"),
        (QUEUE + "nodes = ['nope']", 'queues "q": there is no node nope'),
        (QUEUE + QUEUE, "[[queues]] has q twice"),
        (QUEUE + "[site]\ndefault_queue = 'r'", "site: there is no queue r"),
        (NODE, 'nodes "n", ssh: Give either an SSH login or `local`'),
        (NODE + "local = true\nmem = 64", 'nodes "n", mem: give a size with its unit'),
        (NODE + "local = true\ncpus = -1", 'nodes "n", cpus: Ensure this value'),
        (
            NODE + "ssh = 'root@a'\nhost_key = 'ssh-ed25519 AAAA'",
            "host_key: this is not a public key",
        ),
        (NODE + "local = true\nresources = { tape = 1 }", "tape is not one of the resources"),
        ("[[nodes]]\nlocal = true", "nodes number 1, name: Field required"),
        ("[[users]]\nname = 'a b'", 'users "a b"'),
    ],
)
def test_a_broken_file_gets_one_message_and_changes_nothing(apply, content, message):
    before = exporting.export()
    with pytest.raises(schema.SiteFileError, match=re.escape(message)):
        apply(content)
    assert exporting.export() == before


def test_up_with_a_broken_file_does_not_start(new_site):
    site = new_site()
    path = site.site_file(QUEUE + "nodes = ['nope']")
    done = site.fairway("up", "--port", 0, "--site", path, check=False)
    assert (done.returncode, done.stderr) == (
        1,
        f'fairway: {path}: queues "q": there is no node nope\n',
    )
    assert "queues" not in site.fairway("site", "export").stdout
