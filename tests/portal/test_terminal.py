"""Terminals in the browser."""

import re
from contextlib import suppress

import pytest
from django.contrib.auth.models import User
from playwright.sync_api import expect
from websockets.exceptions import InvalidStatus

from portal.client.session_host import SCREEN_BYTES
from portal.gateway.browsers import Ticket
from scheduling.models import Job, Profile, Token
from tests.support.axe import serious_faults
from tests.support.waiting import until
from tests.support.web_terminal import WebTerminal

KEEP_SOCKET = "WebSocket = class extends WebSocket { constructor(u) { super(u); window.ws = this }}"


def enter(page, line, shown=None):
    page.keyboard.insert_text(line)
    page.keyboard.press("Enter")
    if shown:
        expect(page.locator(".xterm-rows")).to_contain_text(shown)


def wait_for_prompt(page):
    expect(page.locator(".xterm-rows")).to_contain_text(re.compile("[$#]"))


def test_a_terminal_outlasts_a_break_a_reload_and_a_restart_and_ends_with_its_shell(page, sh):
    page.add_init_script(KEEP_SOCKET)
    page.get_by_role("link", name="Terminal").click()
    page.get_by_label("Cores").fill("2")
    page.get_by_label("GPUs").fill("1")
    page.get_by_role("button", name="Start a terminal").click()
    wait_for_prompt(page)
    job_id = page.url.split("/")[-2]
    page.keyboard.type("kept=$((6*7)); echo job $FAIRWAY_JOB_ID gpu $CUDA_VISIBLE_DEVICES\n")
    expect(page.locator(".xterm-rows")).to_contain_text(f"job {job_id} gpu 0")
    enter(page, "echo umask=$(umask)", "umask=0022")
    enter(page, r"w='é水'; printf '\e[38;2;250;200;0m%s\e[m\n' ${#w}$w'<b>'", "2é水<b>")
    expect(page.locator(".xterm-rows span", has_text="2é")).to_have_css("color", "rgb(250, 200, 0)")
    assert serious_faults(page) == []

    before = (rows := page.locator(".xterm-rows > div")).count()
    page.set_viewport_size({"width": 1280, "height": 900})
    expect(rows).not_to_have_count(before)
    enter(page, "echo rows=$(stty size)", f"rows={rows.count()} ")

    page.evaluate("ws.close()")  # What is typed meanwhile arrives, and only once.
    enter(page, "echo after-break-$((++kept))", "after-break-43")
    enter(page, r"printf '\e[c'; read -rsd c; echo asked-$kept", "asked-43")
    page.reload()
    expect(page.locator(".xterm-rows")).to_contain_text("after-break-43")
    enter(page, "echo after-reload-$kept", "after-reload-43")  # The question is not answered again.

    sh.site.down()
    expect(page.locator("#news")).to_contain_text("The connection is lost")
    sh.site.up()
    enter(page, "echo after-restart-$kept", "after-restart-43")

    page.keyboard.press("Control+,")
    expect(page.get_by_role("link", name="Job page")).to_be_focused()
    page.locator("#screen").click()
    page.keyboard.type("exit 0\n")
    expect(page.locator("#news")).to_have_text("The shell has ended.")
    expect(page.locator("#state")).to_have_text("completed")
    assert sh.site.job(job_id)["ncpus"] == 2


def test_a_shell_opens_in_a_batch_job_once_it_runs_and_in_one_window_at_a_time(page, sh):
    script = f"#!/bin/sh\ncat /proc/self/cgroup > cgroup\n{sh.barrier}"
    job_id = sh.submit("sbatch --hold", script)
    page.goto(f"{sh.site.url}/terminal/{job_id}/")
    expect(page.locator("#status")).to_contain_text("The shell opens here when the job starts")
    sh(f"scontrol release {job_id}")
    sh.wait_for("reached")
    wait_for_prompt(page)
    enter(page, "cmp cgroup /proc/self/cgroup && echo inside-$SLURM_JOB_ID", f"inside-{job_id}")

    enter(page, "yes", "yyyyyyyy")
    page.keyboard.press("Control+c")
    enter(page, "stty -echo; echo calm-$?; wc -c; stty echo", "calm-0")
    paste = """text => { const clipboardData = new DataTransfer();
        clipboardData.setData("text/plain", text);
        document.activeElement.dispatchEvent(new ClipboardEvent("paste", {clipboardData})) }"""
    page.evaluate(paste, ("é" * 500 + "\n") * 1200)
    page.keyboard.press("Control+d")
    expect(page.locator(".xterm-rows")).to_contain_text("1201200")

    (other := page.context.new_page()).goto(page.url)
    expect(other.locator(".xterm-rows")).to_contain_text("1201200")
    page.get_by_role("button", name="Use it here").click()
    expect(other.locator("#news")).to_contain_text("open in another window")
    expect(page.locator("#news")).to_be_hidden()
    enter(page, "exit 3")
    expect(page.locator("#news")).to_contain_text("The shell has ended, with status 3")
    page.get_by_role("button", name="Open another").click()
    expect(page.locator(".xterm-rows")).not_to_contain_text("1201200")
    wait_for_prompt(page)
    assert sh.site.job(job_id)["state"] == "running"

    cookie = "; ".join(f"{c['name']}={c['value']}" for c in page.context.cookies())
    for origin in ({"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {}):
        with pytest.raises(InvalidStatus, match="403"):
            WebTerminal(f"{page.url}socket/", {"Cookie": cookie, **origin}, {})
    sh.open_barrier()
    expect(page.locator("#news")).to_have_text("The terminal has closed with its job.")


def test_a_flood_waits_on_the_node_and_a_deserted_terminal_frees_its_cores(sh, guest):
    site, owner = sh.site, guest.account
    job_id = site.api("POST", "terminals/", owner, json={"memory": "1GB"}).json()["id"]
    asked = until(
        lambda: (a := site.api("GET", f"terminals/{job_id}/", owner)).json()["node"] and a
    )
    url, headers = f"{asked.url}socket/", {"Authorization": asked.request.headers["Authorization"]}
    of_admin = site.api("GET", "me/").request.headers["Authorization"]
    with pytest.raises(InvalidStatus, match="403"):
        WebTerminal(url, {"Authorization": of_admin}, {})
    assert site.api("GET", f"terminals/{job_id}/socket/", owner).status_code == 400

    terminal = WebTerminal(url, headers, asked.json()["wish"] | {"patience": 1})
    terminal.type("echo I am $(id -un); yes\n")
    terminal.expect(f"I am {owner}")
    while len(terminal.shown) < SCREEN_BYTES / 2:
        terminal.receive(acknowledge=False)
    with suppress(TimeoutError):
        while len(terminal.shown) < 3 * SCREEN_BYTES:
            terminal.receive(0.3, acknowledge=False)
    assert len(terminal.shown) < 2 * SCREEN_BYTES

    terminal.socket.close()
    assert site.wait(job_id)["state"] == "cancelled"


@pytest.fixture
def owner(as_):
    for name in ("owner", "boss"):
        Profile.objects.update_or_create(
            user=User.objects.get(username=name), defaults={"account": name}
        )
    return as_("owner")


def test_only_the_owner_comes_to_a_terminal(owner, as_):
    for _ in range(2):
        address = owner.post("/terminal/", {"cores": "2", "key": "once"}).url
    assert (Job.objects.get().ncpus, Job.objects.get().walltime_seconds) == (2, 7200)
    assert f'href="{address}"' in owner.get("/terminal/").text
    origin = {"Origin": "http://testserver"}
    answers = [owner.get(address + end, headers=origin) for end in ("", "status/", "socket/")]
    assert [answer.status_code for answer in answers] == [200, 200, 409]
    for name in ("lead", "outsider", "boss"):
        assert address not in as_(name).get("/terminal/").text
        for end in ("", "status/", "socket/"):
            assert as_(name).get(address + end, headers=origin).status_code == 403

    as_("owner").post(re.search(r'id="end"[^>]* action="(.*?)"', as_("owner").get(address).text)[1])
    assert "The job has ended" in as_("owner").get(address).text
    assert address not in as_("owner").get("/terminal/").text


def test_a_terminal_that_cannot_run_is_refused_and_the_form_is_kept(owner):
    text = owner.post("/terminal/", {"cores": "400", "memory": "3GB"}).text
    assert "The terminal was not started" in text
    assert 'value="3GB"' in text
    assert not Job.objects.exists()


def test_a_ticket_lapses_with_the_sign_in_or_the_token(owner):
    user = User.objects.get(username="owner")
    token, secret = Token.issue_named(user, "terminal")
    by_cookie = Ticket(1, 1, "main", user.pk, cookie=owner.session.session_key)
    by_token = Ticket(1, 1, "main", user.pk, token=secret)
    assert (by_cookie.is_valid(), by_token.is_valid()) == (True, True)
    owner.logout()
    token.delete()
    assert (by_cookie.is_valid(), by_token.is_valid()) == (False, False)
