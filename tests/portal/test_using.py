"""The page "Using this cluster", and its API."""

import dataclasses
import re
import tomllib

import pytest
from django.contrib.auth.models import User
from playwright.sync_api import expect

from nodes.models import Node
from portal.cluster_guide.guide import build_guide
from scheduling.accounting import corrections
from scheduling.config import cluster_config
from scheduling.core.units import GB
from scheduling.models import Profile, Project, Token
from scheduling.sitefile import applying, schema
from tests.support.axe import serious_faults

HOURS = 3600
CENTRE = """
site = { default_queue = "entry", max_array_size = 500 }
defaults = { mem = "2GB", walltime = "12:00:00" }
resources = [
    { name = "card", kind = "text" },
    { name = "fast", kind = "flag" },
    { name = "fpga" },
    { name = "pool", kind = "size", total = 10737418240 },
]
queues = [
    { name = "entry", route_to = ["theirs", "long"] },
    { name = "long", nodes = ["n01", "g01"], min_walltime = "24:00:00", max_array_size = 9 },
    { name = "ours", nodes = ["g01"], projects = ["ocean"], max_walltime = "00:05:00" },
    { name = "desks", nodes = ["desk"], preemption = "requeue" },
    { name = "theirs", nodes = ["hidden"], users = ["outsider"] },
    { name = "closed", enabled = false },
    { name = "cpu", nodes = ["n01"] },
]
parallel_environments = [{ name = "four", rule = 4, queues = ["theirs"] }]
limits = [
    { name = "a", per = "user", cores = 64, queued_jobs = 100 },
    { name = "b", user = "outsider", cores = 7771 },
    { name = "c", project = "private", cores = 7772 },
    { name = "d", queue = "theirs", cores = 7773 },
    { name = "e", queue = "ours", gpus = 1 },
]
projects = [
    { name = "ocean", member_core_hours = { owner = 300, lead = 7774 } },
    { name = "anyone", open = true, description = "<img src=x>" },
    { name = "private", members = ["outsider"], core_hours = 7775 },
]

[[nodes]]
name = "g01"
ssh = "root@g01"
cpus = 8
mem = "64GB"
gpus = 2
features = ["a100"]
resources = { card = "A100", fast = true, fpga = 2, scratch = "1TB" }

[[nodes]]
name = "desk"
ssh = "root@desk"
cpus = 2
mem = "1GB"
harvest = true

[[nodes]]
name = "hidden"
ssh = "root@hidden"
features = ["hidden"]

[[nodes]]
name = "login1"
ssh = "fairway@login1.example.org"
cpus = 0
submit_host = true

[[nodes]]
name = "login2"
ssh = "fairway@10.9.8.7:2222"
cpus = 0
submit_host = true
"""


def apply(text):
    applying.apply(schema.SiteFile.model_validate(tomllib.loads(text)))


@pytest.fixture
def api(as_):
    """As the user `owner`. No loop runs, so no node is ever called."""
    apply(CENTRE)
    client = as_("owner")
    headers = {"Authorization": f"Bearer {Token.issue(User.objects.get(username='owner'))}"}

    def api(path, body=None):
        method = client.post if body else client.get
        return method(f"/api/v1/{path}", body, content_type="application/json", headers=headers)

    return api


def test_it_gives_a_users_own_terms_and_nobody_elses(api, client):
    owner, boss = (User.objects.get(username=name) for name in ("owner", "boss"))
    ocean = Project.objects.get(name="ocean")
    corrections.correct(ocean, owner, core_seconds=20 * HOURS, reason="Elsewhere", author=boss)
    found = api("using/").json()
    assert found == dataclasses.asdict(build_guide(owner, cluster_config.current()))
    assert [host["command"] for host in found["login_hosts"]] == [
        *("ssh owner@login1.example.org", "ssh owner@login2")
    ]
    queues = {queue["name"]: queue for queue in found["queues"]}
    assert list(queues) == ["cpu", "entry", "long", "ours", "desks"]
    assert (queues["entry"]["route_to"], queues["entry"]["is_default"]) == (["long"], True)
    assert [queue["only_for"] for queue in queues.values()] == [[], [], [], ["ocean"], []]
    assert [queue["max_array_size"] for queue in queues.values()] == [500, 9, 9, 500, 500]
    assert list(queues["long"]["size"].values()) == [2, 12, 8, 64 * GB, 2, 2 * GB]
    for name in ("cpu", "long", "ours"):  # The defaults are those that a job gets.
        job = api("jobs/", {"script": "true", "queue": name}).json()
        assert job["walltime_seconds"] == queues[name]["default_walltime_seconds"]
        assert job["mem_bytes"] == queues[name]["size"]["default_mem_bytes"]
    assert [(p["name"], p["core_seconds_left"]) for p in found["projects"]] == [
        *(("ocean", 4980 * HOURS), ("anyone", None))
    ]

    page = client.get("/using/").text
    assert "You have used 20.0 core-hours" in page
    for text in ("100 queued jobs, 64 cores", "1 GPU", "300 core-hours", "&lt;img src=x&gt;"):
        assert text in page
    page = re.sub(r"\w{16,}", "", page)  # Anything short can turn up in a random token.
    for text in ("theirs", "closed", "hidden<", "private", "four", "777", "7,77", "10.9.8.7"):
        assert text not in page.partition("<h1>")[2] and text not in str(found), text


def test_every_script_and_option_that_it_shows_is_taken(api):
    found = api("using/").json()
    for queue in found["queues"]:
        for example in api(f"using/?queue={queue['name']}").json()["examples"]:
            job = api("jobs/", {"script": example["script"]}).json()
            assert (job["dialect"], job["warnings"]) == (example["dialect"], []), job
            assert job["queue"] == next(iter(queue["route_to"]), queue["name"])
    names = ["GPUs", "Features", "card", "fast", "fpga", "licence", "pool", "scratch"]
    assert [extra["name"] for extra in found["extras"]] == names
    for extra in found["extras"]:
        for dialect, prefix in {"pbs": "#PBS", "sge": "#$", "slurm": "#SBATCH"}.items():
            script = f"#!/bin/bash\n{prefix} {extra[dialect]}\ntrue\n"
            answer = api("jobs/", {"script": script, "queue": "ours"})
            assert (answer.status_code, answer.json()["warnings"]) == (201, []), script
            # Where there is none, it is refused: so it did ask for something.
            is_everywhere = extra["name"] in ("licence", "pool", "scratch")
            answer = api("jobs/", {"script": script, "queue": "cpu"})
            assert answer.status_code == (201 if is_everywhere else 400), script


def test_the_script_avoids_what_would_not_run_or_says_why_there_is_none(api, as_):
    def example(query=""):
        return api(f"using/{query}").json()["examples"][-1]

    assert "--partition=entry\n" in example()["script"] == example("?queue=ENTRY")["script"]
    assert example("?queue=theirs") == example("?queue=nowhere")
    assert example("?queue=theirs")["problem"] == "No such queue is open to you."
    assert "--account=ocean\n" in example()["script"]
    apply('projects = [{ name = "ocean", core_hours = 0 }]')
    assert "--account=anyone\n" in example()["script"]
    apply('limits = [{ name = "z", queue = "long", queued_jobs = 0 }]')
    assert "--partition=cpu\n" in example()["script"]
    assert example("?queue=long")["problem"] == "No job may be queued in the queue long."

    apply('projects = [{ name = "anyone", open = false }]')
    Profile.objects.filter(user__username="boss").delete()
    page = as_("boss").get("/using/?queue=%00").text
    assert "no Unix account" in page and "in no project" in page and "#SBATCH" not in page


def test_alike_nodes_are_one_row_and_cost_no_queries(as_, django_assert_max_num_queries):
    Node.objects.bulk_create(
        Node(name=f"c{n:04}", ssh="c", facts={"cpus": 64, "mem_total": 251 * GB - n * 4096})
        for n in range(1000)
    )
    Node.objects.bulk_create(Node(name=f"odd{n}", ssh="c", cpus=100 + n) for n in range(40))
    cluster_config.announce_change()
    (client := as_("owner")).get("/using/")
    with django_assert_max_num_queries(10):
        page = client.get("/using/").text
    assert "c[0000-0999]" in page and "64 cores, 251 GB" in page and "12 more, of other" in page


def test_its_scripts_are_copied_and_run_and_it_fits_a_phone(page, sh):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("link", name="Guide").click()
    jobs = []
    for title, command in {"PBS": "qsub", "Grid Engine": "qsub", "Slurm": "sbatch"}.items():
        (button := page.get_by_role("button", name=f"Copy the {title} script")).click()
        expect(button.locator("..")).to_contain_text(f"{command} hello.sh Copied")
        sh.write("hello.sh", page.evaluate("navigator.clipboard.readText()"))
        done = sh.run(f"{command} hello.sh")
        assert (done.returncode, done.stderr) == (0, "")
        jobs.append(re.search(r"\d+", done.stdout)[0])
    assert [sh.site.wait(job)["state"] for job in jobs] == ["completed"] * 3
    for name in (f"hello.o{jobs[0]}", f"hello.o{jobs[1]}", f"slurm-{jobs[2]}.out"):
        assert sh.read(name).startswith("Hello from ")

    assert serious_faults(page) == []
    page.set_viewport_size({"width": 360, "height": 740})
    too_wide = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
    assert page.locator("html, .card").evaluate_all(too_wide) == 0
