"""The admin's guide, followed on machines that boot systemd."""

import json
import re
import shlex

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.deployment.guide import PASSWORD, PORTAL, DataCentre, step
from tests.support import needs
from tests.support.waiting import until

pytestmark = [pytest.mark.needs("machines", "chromium", "curl"), pytest.mark.timeout(600)]
TWO_NODES = "#!/bin/bash\n#SBATCH -N 2 -n 2 -A physics --mem 200M --mail-type END\n"
TWO_NODES += "srun sh -c 'echo $(id -un) on $(hostname)' | sort\n"


@pytest.fixture
def centre(world):
    centre = DataCentre(world.directory())
    yield centre
    centre.close()


def test_the_guide_leads_to_a_site_that_a_directory_user_works_on(centre):
    head, n01, _, login = map(centre.machine, ("head", "n01", "n02", "login"))
    centre.network.add_name(PORTAL, head.address)
    centre.serve_mail(head)
    centre.serve_directory(login)
    centre.install(head)
    for title in ("2.", "3."):
        head(step(title))
    link = re.search(f"https://{PORTAL}/login/\\S+", head(step("4.")))[0]
    for title in ("5.", "6."):
        assert "added" in head.answering(step(title), "y")
    head(step("7."))
    until(lambda: head("fairway node list").count("cgroup") >= 2, head.journal)
    assert "The database and 3 nodes agree" in head(step("8."))
    assert "no issues (0 silenced)" in head("fairway check --deploy --fail-level WARNING")
    owners = head("ps -eo user:20,args | grep '[-]m portal' | cut -d' ' -f1")
    assert set(owners.split()) == {"fairway"}

    use_the_portal(head, link)
    assert submit(login) == "researcher on n01\nresearcher on n02\n"
    until(lambda: f"https://{PORTAL}/jobs/1/" in head("journalctl -u mail"), head.journal)
    move_a_large_file(head)
    check_the_logs(head, link)
    check_the_doctor(head)
    add_a_second_controller(centre, head, login, n01)


def use_the_portal(head, link):
    with sync_playwright() as playwright:
        flags = ["--no-proxy-server", f"--host-resolver-rules=MAP {PORTAL} {head.address}"]
        chromium = playwright.chromium.launch(executable_path=needs.chromium(), args=flags)
        page = chromium.new_page(ignore_https_errors=True)
        page.set_default_timeout(60_000)
        page.goto(link)
        assert page.goto(f"https://{PORTAL}/admin/").headers["strict-transport-security"]
        assert page.url == f"https://{PORTAL}/admin/"
        page.context.clear_cookies()

        page.goto(f"http://{PORTAL}/jobs/new/")
        page.locator("[name=username]").fill("researcher")
        page.locator("[name=password]").fill(PASSWORD)
        page.keyboard.press("Enter")
        page.get_by_label("Script").fill(TWO_NODES)
        assert all(cookie["secure"] for cookie in page.context.cookies())
        page.get_by_role("button", name="Submit job").click()
        output = "researcher on n01\nresearcher on n02\n"
        expect(page.locator("#stdout")).to_have_text(output, timeout=60_000)

        page.goto(f"https://{PORTAL}/terminal/")
        page.get_by_role("button", name="Start a terminal").click()
        screen = page.locator(".xterm-rows")
        expect(screen).to_contain_text("$", timeout=60_000)
        page.keyboard.type("echo $(id -un)-$((6*7))\n")
        expect(screen).to_contain_text("researcher-42", timeout=60_000)
        page.keyboard.type("exit\n")
        expect(page.locator("#news")).to_contain_text("ended", timeout=60_000)
        chromium.close()


def as_researcher(machine, command):
    return machine(f"su -l researcher -c {shlex.quote(command)}", TWO_NODES)


def submit(machine):
    return as_researcher(machine, "sbatch --wait -Q -o out && cat out && rm out")


def move_a_large_file(head):
    """Larger than any other request may be."""
    head(f"""
        curl="curl -sSf --oauth2-bearer $(fairway token researcher)"
        address=https://{PORTAL}/api/v1/files/content/?path=large
        head -c 40M /dev/urandom >large
        $curl --data-binary @large -X PUT -H 'Content-Type: application/octet-stream' $address
        $curl $address | cmp - large
        test $(stat -c %U /home/researcher/large) = researcher""")


def check_the_logs(head, link):
    head("logrotate --force /etc/logrotate.d/fairway")
    lines = head("cat /var/lib/fairway/logs/*").splitlines()
    assert [entry for entry in map(json.loads, lines) if entry["level"] == "ERROR"] == []
    everything = head("cat /var/log/nginx/* /var/lib/fairway/logs/*; journalctl")
    assert "GET /login/[hidden]" in everything
    assert link.split("/")[-2] not in everything and PASSWORD not in everything


def check_the_doctor(head):
    damage = {
        "chmod 644 /etc/fairway/settings.env": "settings.env is open to other accounts",
        "chmod 640 /var/lib/fairway/private/ssh_key": "ssh_key is open to other accounts",
        "sudo -iu postgres psql -c 'ALTER ROLE fairway SET synchronous_commit = off'": "power cut",
        "systemctl stop mail": "The mail server localhost:25 cannot be used",
        "systemctl stop nginx": f"https://{PORTAL} does not answer",
    }
    head("\n".join(damage))
    done = head.run("fairway doctor")
    assert done.returncode == 1 and f"{len(damage)} problems" in done.stderr, done
    assert [text for text in damage.values() if text not in done.stdout] == []
    head("\n".join(re.findall(r"chmod \d+ \S+", done.stdout)))


def add_a_second_controller(centre, head, login, n01):
    refusal = head.run("fairway deploy second-controller")
    assert "another host cannot reach this database" in refusal.stderr and not refusal.stdout
    head("""
        sudo -iu postgres psql -c "ALTER ROLE fairway PASSWORD 'shared'"
        sudo -iu postgres psql -c "ALTER SYSTEM SET listen_addresses = '*'"
        echo host fairway fairway samenet scram-sha-256 | tee -a /etc/postgresql/*/main/pg_hba.conf
        sed -i s,postgresql:///,postgresql://fairway:shared@head/, /etc/fairway/settings.env
        systemctl restart 'postgresql@*'""")
    centre.install(second := centre.machine("head2"))
    second(step("2.").splitlines()[0])
    head(step("A second controller"))

    waits = "until [ -e go ]; do sleep .1; done; echo survived"
    as_researcher(second, f"sbatch -w n01 -o long --wrap '{waits}'")
    until(lambda: n01.run("test -e /home/researcher/long").returncode == 0, second.journal)
    head("systemctl stop fairway-web fairway-scheduler")
    assert submit(login) == "researcher on n01\nresearcher on n02\n"
    as_researcher(second, "touch go")
    until(lambda: not as_researcher(second, "squeue -h"), second.journal)
    assert as_researcher(second, "sacct -S 2025-01-01 -Xnpo state").split() == ["COMPLETED|"] * 5
