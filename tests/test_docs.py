"""The manual's pages. tests/manual runs their examples."""

import re
from pathlib import Path

from tests.support import reference

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}


def test_the_reference_of_commands_is_current():
    assert reference.PAGE.read_text() == reference.text(), "run `make docs`"


def test_links_lead_to_a_page_and_a_heading_that_exist():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]*))?\)", prose(page)):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"


def test_the_readme_lists_every_page():
    text = (ROOT / "README.md").read_text()
    unlisted = [page.name for page in PAGES if f"]({page.relative_to(ROOT)})" not in text]
    assert unlisted == ["README.md"]
