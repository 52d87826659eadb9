import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import needs

expect.set_options(timeout=30_000)


@pytest.fixture
def browser():
    """A page in Chromium, which must end with no script error and nothing blocked."""
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=needs.chromium(), args=["--no-proxy-server"]
        )
        page, problems = chromium.new_page(), []
        page.on("pageerror", problems.append)
        page.on(
            "console", lambda line: "Security Policy" in line.text and problems.append(line.text)
        )
        yield page
        chromium.close()
    assert problems == []
