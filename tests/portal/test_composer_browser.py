"""The composer in Chromium."""

import re

from playwright.sync_api import expect

from tests.support.axe import serious_faults


def test_form_and_script_stay_in_step_and_the_job_is_what_they_say(page, sh):
    page.goto(f"{sh.site.url}/jobs/new/?workdir={sh.directory}")
    script, preview = page.get_by_label("Script"), page.locator("#preview")
    text = "#!/bin/bash\n#SBATCH -J tide -c 2  # keep me\n#SBATCH --tiem=5\necho $PWD\n"
    upload = {"name": "a.sh", "mimeType": "text/plain", "buffer": text.encode("utf-8-sig")}
    page.get_by_label("Open a file").set_input_files(upload)
    expect(page.get_by_label("Name", exact=True)).to_have_value("tide")
    expect(preview).to_contain_text("Line 3: unknown option --tiem")
    preview.get_by_role("link", name="Line 3").click()
    page.keyboard.type("#SBATCH -t 90")
    expect(page.get_by_label("Walltime")).to_have_value("01:30:00")
    page.get_by_label("Cores").fill("4")
    expect(script).to_have_value(text.replace("-c 2", "-c 4").replace("--tiem=5", "-t 90"))
    expect(preview).to_contain_text(re.compile(r"Runs in\s*cpu.*Now.*6 core-hours", re.S))
    assert serious_faults(page) == []

    # An answer that comes after more typing is dropped.
    held = []
    page.route("**/check/", lambda route: held.append(route), times=1)
    with page.expect_request("**/check/"):
        page.get_by_label("Memory").fill("1gb")
    script.fill(f"{script.input_value()}echo typed meanwhile\n")
    held[0].continue_()
    expect(script).to_have_value(re.compile(r"--mem=1G\n.*typed meanwhile", re.S))

    page.get_by_label("Dialect").select_option("PBS")
    expect(script).to_have_value(re.compile("#PBS -l select=1:ncpus=4:mem=1GB"))
    page.get_by_label("Name", exact=True).fill("last moment")
    page.get_by_role("button", name="Submit job").click()
    expect(page.locator("#stdout")).to_have_text(f"{sh.directory}\ntyped meanwhile\n")
    wanted = {"name": "last moment", "dialect": "pbs", "ncpus": 4, "walltime_seconds": 5400}
    assert wanted.items() <= sh.site.job(page.url.split("/")[-2]).items()


def test_a_workflow_of_three_steps(page, sh):
    def submit():
        page.get_by_role("button", name="Submit job").click()
        page.wait_for_url(re.compile(r"/jobs/\d+/"))
        return page.url.split("/")[-2]

    def follow(job):
        page.get_by_label("Add a recent job").select_option(job)
        page.get_by_role("button", name="Wait for it").click()
        expect(page.locator("#preview")).to_contain_text(f"After job {job}")

    page.goto(f"{sh.site.url}/jobs/new/?workdir={sh.directory}")
    page.get_by_label("Script").fill(f"{sh.barrier}seq 3 4 > list\n")
    first = submit()

    square = sh.directory / "square"
    square.write_text('#!/bin/sh\necho $(($1 * $1)) > "part$1"\n')
    square.chmod(0o755)
    page.get_by_role("link", name="Templates").click()
    page.get_by_role("link", name="Array over a list of files").click()
    page.get_by_label("The program to run").fill("./square")
    page.get_by_label("A file with a path a line").fill("list")
    page.get_by_role("button", name="Use this template").click()
    page.get_by_label("Directory").fill(str(sh.directory))
    page.get_by_label("Array", exact=True).fill("1-2")
    follow(first)
    second = submit()

    (sh.directory / "gather.sh").write_text("#!/bin/sh\n#SBATCH -J gather\ncat part3 part4\n")
    page.goto(f"{sh.site.url}/jobs/new/?script={sh.directory}/gather.sh")
    page.get_by_text("Array and dependencies").click()
    follow(second)
    submit()
    expect(page.locator("#state")).to_have_text(re.compile("held|blocked"))
    sh.open_barrier()
    expect(page.locator("#stdout")).to_have_text("9\n16\n")


def test_typing_outlasts_a_reload_back_an_outage_and_the_end_of_a_session(page, sh):
    page.goto(f"{sh.site.url}/jobs/new/?workdir={sh.directory}")
    script, send = page.get_by_label("Script"), page.get_by_role("button", name="Submit job")
    script.fill("#!/bin/sh\necho precious\n")
    page.get_by_label("Cores").fill("2")
    page.reload()
    expect(script).to_have_value(kept := re.compile(r"(ncpus|task)=2.*echo precious", re.S))
    page.get_by_role("link", name="Dashboard").click()
    page.go_back()
    expect(script).to_have_value(kept)

    page.route("**/signed-in/", lambda route: route.abort(), times=1)
    send.click()
    expect(page.get_by_text("Nothing was sent, as Fairway does not answer")).to_be_visible()
    page.context.clear_cookies()
    send.click()
    expect(page.get_by_text("Nothing was sent, as you are signed out")).to_be_visible()
    # Signing in brings a new CSRF cookie.
    token = {"name": "csrftoken", "value": "n" * 32, "url": sh.site.url}
    page.context.add_cookies([c for c in sh.site.cookies if c["name"] != "csrftoken"] + [token])
    send.click()
    expect(page.locator("#stdout")).to_have_text("precious\n")
