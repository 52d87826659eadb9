"""site.private_jobs: no command, page or route names another user's job, or its owner."""

import pytest
from django.contrib.auth.models import User
from django.test import Client

from tests.compat.conftest import SCRIPT
from tests.support.commands import Commands

NAME = "embargo"


@pytest.fixture
def site_file():
    return """
        [site]
        private_jobs = true
        [[nodes]]
        name = "n1"
        ssh = "root@n1.invalid"
        cpus = 2
        mem = "8GB"
        [[queues]]
        name = "q"
        [[projects]]
        name = "general"
        members = ["owner", "zelda", "lead"]
        leads = ["lead"]
        [[users]]
        name = "boss"
        admin = true
        """


def test_only_its_owner_a_lead_and_an_admin_see_a_job(loop):
    zelda = Commands("zelda", loop)
    ended, running, waiting = (
        zelda.submit(f"sbatch -J {NAME} -t 9 -c 2 --comment={NAME}", SCRIPT) for _ in range(3)
    )
    loop.advance(60)
    loop.end(ended)
    own = Commands("owner", loop).submit(f"sbatch -d afterany:{waiting}", SCRIPT)
    loop.update_estimates()
    listings = ["squeue", "squeue -S j", "squeue -t all", f"squeue -j {running}", "sacct -a"]
    listings += [f"sacct -j {ended}", "scontrol show job", f"scontrol show job {waiting}"]
    listings += ["sprio -o %u", "qstat", "qstat -fx", f"qstat -f {running}", f"qstat -j {waiting}"]
    listings += ["qstat -j 'e*'", "qstat -xml -u '*'", "qhost -j", "qacct -j", "qacct -o"]
    others = ["squeue -s", "scontrol show step", "pbsnodes -a", "qselect", f"tracejob {ended}"]
    others += [f"{name} {running}" for name in ("qdel", "scancel", "qcat", "scontrol hold")]
    others += [f"scontrol update JobId={waiting} Name=x", f"qalter -N x {waiting}"]
    pages = ["/jobs/?who=all", "/jobs/?who=all&q=emb", f"/jobs/{running}/", "/cluster/"]
    routes = ["jobs/", f"jobs/{running}/", "timeline/"]
    other_pages = ["/", f"/jobs/{own}/", f"/jobs/new/?copy={ended}", "/projects/general/"]
    other_routes = [f"jobs/{own}/workflow/", f"jobs/{running}/events/", f"jobs/{running}/output/"]

    def named_to(name, lines, paths, routes):
        commands, browser = Commands(name), Client()
        browser.force_login(User.objects.get(username=name))
        texts = {line: (done := commands.run(line)).stdout + done.stderr for line in lines}
        texts |= {path: browser.get(path).text for path in paths}
        texts |= {route: commands.api("GET", route).text for route in routes}
        return [where for where, text in texts.items() if NAME in text or "zelda" in text]

    assert named_to("owner", listings + others, pages + other_pages, routes + other_routes) == []
    assert loop.states(running, waiting) == ["running", "queued"]
    for name in ("zelda", "lead", "boss"):
        assert named_to(name, listings, pages, routes) == listings + pages + routes, name
    loop.apply(site={"private_jobs": False})
    assert named_to("owner", listings, pages, routes) == listings + pages + routes
