"""Back, reloads, double clicks and pasting, in Chromium."""

import re
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from playwright.sync_api import expect

from tests.support.axe import serious_faults

SAID = "You had sent this already"


def ticked(page):
    return page.locator("tbody :checked").evaluate_all("boxes => boxes.map((box) => box.value)")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


@pytest.fixture
def without_scripts(chromium, page):
    context = chromium.new_context(java_script_enabled=False)
    context.add_cookies(page.context.cookies())
    yield context.new_page()
    context.close()


def test_ticks_in_files_follow_names_and_the_dialog_lists_them(page, sh):
    for name in ("b.log", "c.log", "d.txt"):
        sh.write(name, name)
    wanted = [f"{sh.directory}/{name}" for name in ("b.log", "c.log")]
    page.goto(f"{sh.site.url}/files/?path={sh.directory}")
    page.get_by_label("Tick b.log").check()
    page.get_by_label("Tick c.log").check()
    page.get_by_role("link", name="b.log", exact=True).click()
    page.wait_for_url(re.compile("b.log"))
    sh.write("a3.dat", "precious")
    page.go_back()
    expect(page.get_by_label("Tick a3.dat")).not_to_be_checked()
    assert ticked(page) == wanted
    sh.write("a2.dat", "precious")
    page.reload()
    assert ticked(page) == wanted
    press(page, "New directory")
    page.get_by_label("Name", exact=True).fill("a1")
    press(page, "Create")
    expect(page.get_by_label("Tick a1")).not_to_be_checked()
    press(page, "Delete ticked")
    expect(page.get_by_role("dialog").get_by_role("listitem")).to_have_text(["b.log", "c.log"])
    assert serious_faults(page) == []
    press(page, "Delete")
    expect(page.get_by_label("Tick c.log")).to_have_count(0)
    assert sorted(path.name for path in sh.directory.iterdir()) == [
        "a1",
        "a2.dat",
        "a3.dat",
        "d.txt",
    ]


@pytest.mark.parametrize("address", ["/jobs/?state=held", "/admin/scheduling/job/?state=held"])
def test_ticks_on_jobs_follow_their_numbers(page, without_scripts, sh, address):
    first, _ = (str(sh.submit("sbatch -H --wrap true")) for _ in range(2))
    for tab in (page, without_scripts):
        tab.goto(sh.site.url + address)
        tab.locator(f"tbody [value='{first}']").check()
        tab.goto(f"{sh.site.url}/using/")
    sh.submit("sbatch -H --wrap true")
    for tab in (page, without_scripts):
        tab.go_back()
    assert ticked(page) == [first] and ticked(without_scripts) in ([], [first])
    page.reload()
    assert ticked(page) == [first]
    if "admin" in address:
        expect(page.locator(".action-counter")).to_have_text("1 of 3 selected")
    else:
        with page.expect_event("dialog") as question:
            press(page, "Cancel")
        assert question.value.message == f"Cancel the ticked jobs?\n{first} wrap"
        sh.site.wait(first, "cancelled")


def test_a_tick_outlasts_a_refresh_that_was_on_its_way(page, sh):
    first, held = str(sh.submit("sbatch -H --wrap true")), []
    page.goto(f"{sh.site.url}/jobs/?state=held")
    page.route("**/jobs/?state=held", lambda route: held.append(route), times=1)
    page.wait_for_event("request", lambda request: "hx-request" in request.headers)
    page.get_by_label(f"Job {first}").check()
    second = sh.submit("sbatch -H --wrap true")
    held[0].continue_()
    expect(page.get_by_label(f"Job {second}")).not_to_be_checked()
    assert ticked(page) == [first]


def test_back_and_save_makes_no_second_row_unless_the_form_was_changed(page, without_scripts, sh):
    def count():
        return sum(word in each["title"] for each in sh.site.api("GET", "announcements/").json())

    word = secrets.token_hex(4)
    for made, tab in enumerate((without_scripts, page), 1):
        tab.goto(f"{sh.site.url}/admin/scheduling/announcement/add/")
        tab.get_by_label("Title").fill(word)
        tab.locator("[name=_save]").click()
        expect(tab.get_by_text("was added successfully")).to_be_visible()
        tab.go_back()
        with tab.expect_navigation():
            tab.locator("[name=_save]").click()
        assert count() == made
    expect(page.get_by_text(SAID)).to_be_visible()
    page.go_back()
    expect(page.get_by_label("Title")).to_have_value(word)
    page.get_by_label("Title").fill(f"{word} changed")
    page.locator("[name=_save]").click()
    expect(page.get_by_text("was added successfully")).to_be_visible()
    assert count() == 3
    page.goto(f"{sh.site.url}/admin/scheduling/announcement/?q={word}")
    page.locator("#action-toggle").check()
    page.locator("[name=action]").select_option("delete_selected")
    press(page, "Go")
    page.locator("#content [type=submit]").click()
    expect(page.get_by_text("Successfully deleted 3")).to_be_visible()


def test_a_reload_makes_no_token_and_requests_at_one_moment_make_one(page, sh):
    def tokens():
        return [each for each in sh.site.api("GET", "tokens/").json() if each["name"] == name]

    name = secrets.token_hex(4)
    page.goto(f"{sh.site.url}/profile/")
    page.get_by_label("What is it for?").fill(name)
    press(page, "Make a token")
    expect(page.locator("#secret")).to_be_visible()
    page.reload()
    expect(page.get_by_text(SAID)).to_be_visible()
    assert len(tokens()) == 1

    cookies = {cookie["name"]: cookie["value"] for cookie in page.context.cookies()}
    data = {"csrfmiddlewaretoken": cookies["csrftoken"], "form_id": secrets.token_hex(16)}
    data |= {"name": name, "new_token": ""}

    def send(_):
        with requests.Session() as session:
            session.trust_env = False
            return session.post(page.url, data, cookies=cookies).text

    with ThreadPoolExecutor(8) as pool:
        assert (
            len({re.search(r'id="secret".*?>(\w+)', t)[1] for t in pool.map(send, range(8))}) == 1
        )
    assert len(tokens()) == 2


def test_back_and_submit_makes_no_second_job(page, sh):
    def submit():
        press(page, "Submit job")
        page.wait_for_url(re.compile(r"/jobs/\d+/"))
        return page.url

    page.goto(f"{sh.site.url}/jobs/new/?workdir={sh.directory}")
    page.get_by_label("Name", exact=True).fill("once")
    first = submit()
    page.go_back()
    expect(page.get_by_label("Script")).to_have_value(re.compile("once"))
    assert submit() == first
    page.go_back()
    page.get_by_label("Name", exact=True).fill("another")
    assert submit() != first


def test_an_edit_in_the_admin_follows_its_row_after_back_and_a_conflict_is_shown(page, sh):
    def patch(**values):
        assert sh.site.api("PATCH", "site/", json={"projects": [{"name": name} | values]}).ok

    def hours():
        boxes = page.locator(".has_original [name$=-core_hours]")
        return boxes.evaluate_all("boxes => boxes.map((box) => box.value)")

    name = f"p{secrets.token_hex(4)}"
    patch(allocations=[{"core_hours": n, "ends_on": f"299{n}-01-01"} for n in (1, 2, 3)])
    page.goto(f"{sh.site.url}/admin/scheduling/project/?q={name}")
    page.get_by_role("link", name=name).click()
    page.locator("[name=allocations-1-core_hours]").fill("20")
    keys = [page.locator(f"[name=allocations-{n}-id]").input_value() for n in range(3)]
    page.get_by_role("link", name="History").click()
    page.wait_for_url("**/history/*")
    assert sh.site.api("DELETE", f"projects/{name}/allocations/{keys[0]}/").ok
    page.go_back()
    assert hours() == ["20", "3"]
    patch(shares=4, description="Theirs")
    page.locator("[name=shares]").fill("9")
    page.locator("[name=_continue]").click()
    expect(page.get_by_text("and is now “4”")).to_be_visible()
    page.locator("[name=_continue]").click()
    expect(page.get_by_text("was changed successfully")).to_be_visible()
    expect(page.locator("[name=description]")).to_have_value("Theirs")
    expect(page.locator("[name=shares]")).to_have_value("9")
    assert "20" in hours()
    for path in (
        *(f"projects/{name}/allocations/{k}/" for k in keys[1:]),
        f"site/projects/{name}/",
    ):
        assert sh.site.api("DELETE", path).ok


def test_a_pasted_or_dropped_script_replaces_only_an_untouched_starter(page, sh):
    def paste(text):
        page.evaluate("text => navigator.clipboard.writeText(text)", text)
        script.press("Control+End")
        script.press("Control+V")

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    text, script = "#!/bin/sh\n#SBATCH -J pasted\necho mine\n", page.get_by_label("Script")
    page.goto(f"{sh.site.url}/jobs/new/")
    paste(text.replace("\n", "\r\n"))
    expect(page.get_by_label("Name", exact=True)).to_have_value("pasted")
    expect(script).to_have_value(text)
    paste(text)
    expect(script).to_have_value(text * 2)

    page.goto(f"{sh.site.url}/jobs/new/?cores=2&workdir=/data")
    dropped = "text => { const t = new DataTransfer(); t.setData('text/plain', text); return t }"
    script.dispatch_event("drop", {"dataTransfer": page.evaluate_handle(dropped, text)})
    expect(script).to_have_value(text.replace("echo", "#SBATCH --cpus-per-task=2\necho"))
    press(page, "Save as a template")
    page.wait_for_url("**/templates/new/")
    expect(page.get_by_label("Directory")).to_have_value("/data")
    assert serious_faults(page) == []
