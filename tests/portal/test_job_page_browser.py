"""Whole tasks on the job page, in Chromium."""

import re

from playwright.sync_api import expect

from tests.support.axe import serious_faults
from tests.support.waiting import until


def test_run_out_of_memory_read_why_and_resubmit_at_the_suggested_size(page, sh):
    program = "import time; x = b'x' * 130 * 2**20; time.sleep(3.5); print('fitted')"
    job_id = sh.submit("sbatch --mem 100M", f'#!/bin/sh\npython3 -c "{program}"\n')
    page.goto(f"{sh.site.url}/jobs/{job_id}/")
    expect(page.locator("#diagnosis")).to_contain_text("more than its 100 MB of memory")
    page.get_by_role("button", name="Resubmit with 200 MB").dblclick()
    expect(page.locator("#stdout")).to_have_text("fitted")
    expect(page.locator("#state")).to_have_text("completed")
    new_id = int(page.url.split("/")[-2])
    assert sh.site.api("GET", "jobs/?limit=1").json()[0]["id"] == new_id == job_id + 1
    expect(page.get_by_role("img", name=re.compile("MB of 200 MB at the peak"))).to_be_visible()
    used, asked = page.evaluate(
        "Chart.getChart(document.querySelector('[data-chart=memory-chart]'))"
        ".data.datasets.map((line) => Math.max(...line.data.map((point) => point.y)))"
    )
    assert 130 <= used < asked == 200


def test_rerun_the_failed_tasks_of_a_grid_engine_array(page, sh):
    script = """#!/bin/sh
#$ -cwd -t 1-4 -j y
echo $SGE_TASK_ID >> runs
[ $((SGE_TASK_ID % 2)) = 1 ] || [ -e mended ] || no-such-$SGE_TASK_ID || exit
echo "done $SGE_TASK_ID"
"""
    sh.site.wait(job_id := sh.submit("qsub", script))
    page.goto(f"{sh.site.url}/jobs/{job_id}/")
    expect(page.locator("#diagnosis")).to_contain_text("A command was not found")
    page.get_by_role("link", name="Task 1: completed").press("End")
    page.keyboard.press("Enter")
    expect(page.locator("#stdout")).to_contain_text("no-such-4")
    assert serious_faults(page) == []
    sh.write("mended", "")
    page.get_by_role("button", name="Rerun the 2 failed ones").click()
    expect(page.locator("#state")).to_have_text("completed")
    page.get_by_role("link", name="Task 2: completed").click()
    expect(page.locator("#stdout")).to_contain_text("done 2")
    assert sorted(sh.wait_for("runs").split()) == list("122344")


def test_the_graph_follows_a_workflow_of_three_steps(page, sh):
    first = sh.begin("sbatch -J '<img src=x>'", f"#!/bin/sh\n{sh.barrier}")
    second = sh.submit(f"sbatch -J solve -d afterok:{first} --wrap false")
    third = sh.submit(f"sbatch -J plot -d afterok:{second} --kill-on-invalid-dep=yes --wrap true")
    page.goto(f"{sh.site.url}/jobs/{first}/")
    steps = page.locator(".graph a")
    expect(steps.locator(".name")).to_have_text(["<img src=x>", "solve", "plot"])
    left, middle, right = (step.bounding_box()["x"] for step in steps.all())
    assert left < middle < right and page.locator(".arrow").count() == 2
    sh.open_barrier()
    expect(steps).to_contain_text(["completed", "failed", "cancelled"])
    steps.last.click()
    expect(page).to_have_url(f"{sh.site.url}/jobs/{third}/")
    expect(page.locator("#diagnosis")).to_contain_text(f"job {second} did not succeed")


def test_output_stays_text_and_looks_as_it_would_in_a_terminal(page, sh):
    before = r"<script>alert(1)</script>\r\n10%%\r50%%\033[3"
    after = r"1m\r100%%\033[0m\n\033]0;title\007a 1\nb 1\n\033[2Aa 2\nb 2\nx\by\n"
    script = f"#!/bin/sh\nprintf '{before}'\n{sh.barrier}printf '{after}'\necho '<b>bad</b>' >&2\n"
    page.goto(f"{sh.site.url}/jobs/{sh.begin('sbatch -e errors', script)}/")
    log = page.locator("#stdout")
    expect(log).to_contain_text("50%")
    sh.open_barrier()
    expect(page.locator("#stderr")).to_have_text("<b>bad</b>")
    wanted = "<script>alert(1)</script>\n100%\na 2\nb 2\ny\n"
    until(lambda: log.text_content() == wanted, log.text_content)
    expect(log.locator(".ink-1")).to_have_text("100%")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the errors").click()
    assert download.value.path().read_text() == "<b>bad</b>\n"

    sizes = page.evaluate("""async () => {
        const { Log } = await import("/static/fairway/log.js");
        return ["line\\n", "x", "bar\\r"].map((text) => {
            const log = new Log(document.createElement("pre"));
            for (let round = 0; round < 20; round++) log.write(text.repeat(text[1] ? 2000 : 65536));
            return [log.element.children.length, log.element.textContent.length];
        });
    }""")
    assert all(lines <= 10_001 and length < 1_001_000 for lines, length in sizes)
    assert sizes[2] == [1, 3]


def test_running_a_job_again_keeps_the_output_of_its_first_run(page, sh):
    job_id = sh.submit("sbatch -o out", "#!/bin/sh\ncat word\nexit 1\n")
    sh.site.wait(job_id, "failed")
    first = sh.read("out")
    sh.write("word", "second")
    page.goto(f"{sh.site.url}/jobs/{job_id}/")
    page.get_by_role("button", name="Run again").first.click()
    sh.wait_for("out", "second")
    assert "word" in first and sh.read("out").startswith(first)
