"""The cluster page and its API, on a real site."""

from playwright.sync_api import expect

from tests.support.axe import serious_faults
from tests.support.waiting import until


def test_the_timeline_shows_a_running_job_a_backfill_reservation_and_an_advance_reservation(
    page, sh
):
    running = sh.begin("sbatch -J '<b>big</b>' -c 24 -t 120", f"#!/bin/sh\n{sh.barrier}")
    waiting = sh.submit("sbatch -J next -c 32 -t 60 --wrap true")
    sh("scontrol create res StartTime=now+9hours Duration=60 CoreCnt=16 ReservationName=class")
    try:
        booked = until(lambda: len(found := sh.site.api("GET", "timeline/").json()) == 3 and found)
        assert [(each["kind"], each["cores"]) for each in booked] == [
            *(("running", {"n01": 24}), ("reservation", {"n01": 16}), ("protected", {"n01": 32}))
        ]
        [node] = sh.site.api("GET", "nodes/").json()
        assert (node["state"], node["used"]["cores"]) == ("mixed", 24)
        queues = {queue["name"]: queue for queue in sh.site.api("GET", "queues/").json()}
        assert [queues["cpu"][key] for key in ("running", "waiting")] == [1, 1]
        assert queues["short"]["free"]["cores"] == 8

        page.get_by_role("link", name="Cluster").click()
        first, second = (
            page.locator(f'.lane a[href="/jobs/{job_id}/"]') for job_id in (running, waiting)
        )
        expect(first.locator("text")).to_have_text("<b>big</b>")
        boxes = [link.locator("rect").bounding_box() for link in (first, second)]
        assert abs(boxes[0]["x"] + boxes[0]["width"] - boxes[1]["x"]) < 4
        assert boxes[0]["height"] < boxes[1]["height"]
        assert serious_faults(page) == []
    finally:
        sh("scontrol delete ReservationName=class")


def test_ticked_jobs_are_held_from_the_keyboard_while_the_list_refreshes(page, sh):
    ids = [sh.submit("sbatch --begin=now+1hour --wrap true") for _ in range(2)]
    page.goto(f"{sh.site.url}/jobs/?state=queued")
    page.get_by_label("Tick all").focus()
    page.keyboard.press("Space")
    page.keyboard.press("Enter")  # It presses no button.
    with page.expect_console_message(lambda line: line.text == "asked"):
        page.evaluate("addEventListener('htmx:beforeRequest', () => console.log('asked'))")
    for _ in range(3):
        page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("2 jobs held.")
    assert [sh.site.job(job_id)["state"] for job_id in ids] == ["held", "held"]
