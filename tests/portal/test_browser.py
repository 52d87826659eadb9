"""The portal in Chromium."""

from playwright.sync_api import expect


def test_a_job_from_the_form_shows_its_output_as_it_runs_and_sends_mail(page, sh):
    page.get_by_role("link", name="New job").click()
    page.get_by_label("Script").fill(
        f"#!/bin/bash\necho 'first <b>é</b>'\n{sh.barrier}echo second\n"
    )
    fields = {"Name": "tide", "Cores": "2", "Memory": "1GB", "Walltime": "00:10:00"}
    fields |= {"Directory": str(sh.directory), "Send to": "form@example.org"}
    for label, text in fields.items():
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_label("Project").select_option("local")
    page.get_by_label("Queue").select_option("short")
    page.get_by_label("begins").check()
    page.get_by_label("ends").check()
    page.get_by_role("button", name="Submit job").click()

    expect(page.locator("#stdout")).to_have_text("first <b>é</b>\n")
    expect(page.locator("#state")).to_have_text("running")
    assert sh.site.smtp.to("form@example.org", 1)[0].lines[1:] == [
        "Job Name:   tide",
        "Begun execution",
    ]
    sh.open_barrier()
    expect(page.locator("#stdout")).to_have_text("first <b>é</b>\nsecond\n")
    expect(page.locator("#state")).to_have_text("completed")
    expect(page.get_by_role("button", name="Cancel job")).to_have_count(0)
    ended = sh.site.smtp.to("form@example.org", 2)[1]
    assert {"Exit_status=0", "resources_used.ncpus=2"} <= set(ended.lines)
    job = sh.site.job(page.url.split("/")[-2])
    wanted = {"project": "local", "queue": "short", "mem_bytes": 1 << 30, "walltime_seconds": 600}
    assert wanted.items() <= job.items()


def test_the_list_follows_a_job_and_the_button_cancels_it(page, sh):
    job_id = sh.begin("sbatch -J '<i>mine</i>'", f"#!/bin/sh\n{sh.barrier}")
    row = page.get_by_role("row").filter(has=page.get_by_role("link", name=str(job_id), exact=True))
    expect(row).to_contain_text("running")
    row.get_by_role("link", name="<i>mine</i>").click()
    page.get_by_role("button", name="Cancel job").click()
    expect(page.locator("#state")).to_have_text("cancelled")
    assert sh.site.job(job_id)["reason"] == f"Cancelled by {sh.account}"


def test_a_refused_form_names_the_line_and_keeps_what_was_typed(page, sh):
    page.goto(f"{sh.site.url}/jobs/new/")
    script = "#!/bin/bash\n#SBATCH --cpu-per-task=4\ntrue\n"
    page.get_by_label("Script").fill(script)
    page.get_by_role("button", name="Submit job").click()
    expect(page.get_by_role("alert")).to_contain_text(
        "line 2: unknown option --cpu-per-task; did you"
    )
    expect(page.get_by_label("Script")).to_have_value(script)
    assert sh("qstat") == ""


def test_a_long_log_shows_its_end(page, sh):
    job_id = sh.finish("sbatch -o log --wrap 'truncate -s 5G log; seq 2000000'")
    page.goto(f"{sh.site.url}/jobs/{job_id}/")
    expect(page.locator("#stdout")).to_contain_text("5 GB not shown")
    expect(page.locator("#stdout")).to_contain_text("1999999\n2000000\n")
