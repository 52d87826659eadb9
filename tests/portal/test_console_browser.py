"""The admin in Chromium."""

from playwright.sync_api import expect

from tests.support.axe import serious_faults
from tests.support.site import Shell

SITE = '[[nodes]]\nname = "n01"\nlocal = true\ncpus = 2\n[[queues]]\nname = "batch"\n'


def test_a_job_is_routed_to_a_new_queue_with_no_restart(browser, new_site, world):
    page, site = browser, new_site()
    site.up(SITE + '[[queues]]\nname = "entry"\nroute_to = ["batch"]\n')
    sh = Shell(site, world.directory())
    page.goto(site.fairway("login-link", sh.account).stdout)
    page.get_by_role("link", name="Admin").click()
    assert serious_faults(page) == []
    page.get_by_role("link", name="Add to Queues").click()
    page.get_by_label("Name:").fill("quick")
    page.get_by_label("Max walltime").fill("00:10:00")
    page.get_by_role("button", name="Save", exact=True).click()

    page.get_by_role("link", name="entry", exact=True).click()
    page.locator("#id_routes-0-position").fill("1")
    page.get_by_text("Add another Route").click()
    page.locator("#id_routes-1-destination").select_option(label="quick")
    assert serious_faults(page) == []
    page.get_by_role("button", name="Save", exact=True).click()
    expect(page.locator("#result_list")).to_contain_text("routes to quick, batch")

    jobs = [site.job(sh.finish(f"sbatch -p entry -t {t} --mem 50M --wrap true")) for t in (5, 20)]
    assert [(job["queue"], job["state"]) for job in jobs] == [
        ("quick", "completed"),
        ("batch", "completed"),
    ]
    page.goto(f"{site.url}/admin/scheduling/limit/add/")
    expect(page.get_by_role("combobox", name="Project")).to_be_visible()
    assert serious_faults(page) == []
    page.get_by_role("link", name="Audit log").click()
    row = page.get_by_role("row").filter(has_text="Route entry to quick")
    expect(row).to_contain_text(sh.account)
    assert serious_faults(page) == []


def test_a_laptop_shows_every_digit_and_every_column_of_a_reservation(page, sh):
    overflows = "box => box.scrollWidth > box.clientWidth"
    page.set_viewport_size({"width": 1300, "height": 800})
    page.goto(f"{sh.site.url}/admin/scheduling/site/1/change/")
    (box := page.get_by_label("Max queued tasks")).fill("2147483647")
    assert not box.evaluate(overflows)
    terms = "StartTime=2099-01-05T09:00 Duration=60 CoreCnt=1"
    sh(f"scontrol create reservation ReservationName=autumn_workshop_of_2099 {terms}")
    try:
        page.goto(f"{sh.site.url}/admin/scheduling/reservation/")
        expect(page.locator("#result_list")).to_contain_text("autumn_workshop_of_2099")
        assert not page.locator(".results").evaluate(overflows)
    finally:
        sh("scontrol delete ReservationName=autumn_workshop_of_2099")
