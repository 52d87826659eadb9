"""Whole tasks with files, in Chromium."""

import os

from playwright.sync_api import expect

from tests.support.axe import serious_faults

MARKUP = "<img src=x onerror=alert(1)> & é.txt"


def upload(page, **files):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Upload").click()
    wanted = [{"name": n, "mimeType": "text/plain", "buffer": data} for n, data in files.items()]
    chooser.value.set_files(wanted)


def test_from_a_file_on_the_laptop_to_its_result(page, sh):
    page.goto(here := f"{sh.site.url}/files/?path={sh.directory}")
    data = os.urandom(1_500_000)
    upload(page, **{MARKUP: b"3\n1\n2\n", "big.bin": data})
    expect(page.get_by_role("link", name=MARKUP, exact=True)).to_be_visible()
    expect(page.get_by_text("Uploaded 2 files")).to_be_visible()
    expect(page.locator("main img")).to_have_count(0)
    assert (sh.directory / "big.bin").read_bytes() == data

    page.get_by_role("link", name="New job here").click()
    script = f"#!/bin/sh\ncd {sh.directory}\nsort '{MARKUP}' > sorted.txt\n"
    page.get_by_label("Script", exact=True).fill(script)
    page.get_by_role("button", name="Submit job").click()
    expect(page.locator("#state")).to_have_text("completed")

    page.goto(here)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download sorted.txt").click()
    assert download.value.suggested_filename == "sorted.txt"
    assert download.value.path().read_text() == "1\n2\n3\n"


def test_tidying_a_directory_and_editing_a_script(page, sh):
    def press(name):
        page.get_by_role("button", name=name, exact=True).click()

    (script := sh.directory / "job.sh").write_bytes(b"\r\n</textarea>\r\n")
    sh.write("old.txt", "old")
    page.goto(f"{sh.site.url}/files/?path={sh.directory}")
    for answer, text in (("Keep the old one", "old"), ("Replace", "new")):
        upload(page, **{"old.txt": b"new"})
        press(answer)
        expect(page.locator("#uploads h2")).to_contain_text("Uploaded")
        assert sh.read("old.txt") == text
    dropped = "() => { const t = new DataTransfer(); t.items.add(new File(['x'], 'x')); return t }"
    page.dispatch_event("#listing", "drop", {"dataTransfer": page.evaluate_handle(dropped)})
    expect(page.get_by_label("Tick x")).to_be_visible()

    press("New directory")
    page.get_by_label("Name", exact=True).fill("x")
    press("Create")
    expect(page.get_by_role("alert")).to_contain_text("that name is taken")
    page.get_by_label("Name", exact=True).fill("box")
    press("Create")
    expect(page.get_by_label("Tick box")).to_be_visible()
    assert serious_faults(page) == []
    page.get_by_label("Tick x").check()
    page.get_by_label("Tick old.txt").check()
    press("Move ticked")
    page.get_by_label("New name or place").fill("box")
    press("Rename or move")
    expect(page.get_by_label("Tick x")).to_have_count(0)
    assert sorted(os.listdir(sh.directory / "box")) == ["old.txt", "x"]
    press("Delete box")
    press("Delete")
    expect(page.get_by_label("Tick box")).to_have_count(0)

    page.get_by_role("link", name="job.sh", exact=True).click()
    editor = page.get_by_label("Text of job.sh")
    expect(editor).to_have_value("\n</textarea>\n")
    editor.fill("one\n")
    editor.press("Control+s")
    expect(page.get_by_text("Saved", exact=True)).to_be_visible()
    assert script.read_bytes() == b"one\r\n"
    script.write_text("theirs\n")
    editor.fill("mine\n")
    press("Save")
    expect(page.get_by_role("alert")).to_contain_text("changed since you opened it")
    assert script.read_text() == "theirs\n"
    press("Replace it with mine")
    expect(page.get_by_text("Saved", exact=True)).to_be_visible()
    assert script.read_text() == "mine\n"
