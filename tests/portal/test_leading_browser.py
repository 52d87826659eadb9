"""A lead and an admin in Chromium, on a site with a real loop and a real mail server."""

from playwright.sync_api import expect

from tests.support.axe import serious_faults
from tests.support.servers import ME, Smtp
from tests.support.site import Shell
from tests.support.waiting import until

SITE = """
[[queues]]
name = "cpu"
[[users]]
name = "{me}"
email = "admin@example.org"
[[users]]
name = "lead"
email = "lead@example.org"
[[users]]
name = "student"
[[projects]]
name = "ocean"
core_hours = 10
leads = ["lead"]
members = ["{me}"]
[[nodes]]
name = "n01"
"""


def test_a_lead_asks_for_hours_and_the_waiting_job_starts(browser, new_site, world):
    site = new_site(smtp=(smtp := world.once("smtp of leads", lambda: Smtp().start(), "stop")))
    site.up(SITE.format(me=ME) + site.node_keys(ssh=False))
    used = {"user": ME, "core_seconds": 9 * 3600, "reason": "Used on the old cluster"}
    assert site.api("POST", "projects/ocean/ledger/", json=used).status_code == 201
    job = Shell(site, world.directory()).submit("sbatch -A ocean -t 5:00:00 --wrap true")

    page = browser
    page.goto(site.fairway("login-link", "lead").stdout)
    page.goto(f"{site.url}/projects/ocean/")
    expect(page.locator(".forecast").first).to_contain_text("run out on")
    page.get_by_role("link", name="Members", exact=True).click()
    page.get_by_label("User name").fill("student")
    page.get_by_role("button", name="Add").click()
    row = page.get_by_role("form", name="student")
    row.get_by_label("Cores at once").fill("2")
    row.get_by_role("button", name="Save").click()
    expect(page.get_by_role("status")).to_contain_text("Saved")
    expect(row.get_by_label("Cores at once")).to_have_value("2")
    assert serious_faults(page) == []

    page.get_by_role("link", name="Allocations").click()
    expect(page.get_by_label("Last day")).to_be_hidden()
    page.get_by_label("Core-hours").fill("500")
    page.get_by_label("Justification").fill("A finer mesh")
    page.get_by_role("button", name="Send to the admins").click()
    expect(page.locator(".asked")).to_contain_text("pending")
    assert serious_faults(page) == []
    until(lambda: "allocation of ocean has too few left" in site.job(job)["reason"])

    letter = smtp.to("admin@example.org", 1)[0]
    assert "A finer mesh" in letter.lines
    page.context.clear_cookies()
    page.goto(site.link)
    page.goto(site.url + letter.lines[-1].split()[-1])
    page.get_by_label("Approve").check()
    page.get_by_label("Core-hours to grant").fill("300")
    page.get_by_role("button", name="Save", exact=True).click()
    assert site.wait(job)["state"] == "completed"
    until(
        lambda: any(
            "granted 300 core-hours" in m.get_content() for m in smtp.to("lead@example.org", 1)
        )
    )
