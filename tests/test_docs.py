import re
from pathlib import Path

from tests.support import reference

ROOT = Path(__file__).parents[1]


def test_the_reference_of_commands_is_current():
    assert reference.PAGE.read_text() == reference.text(), "run `make docs`"


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    pages = sorted(ROOT.glob("docs/*.md"))
    for page in (ROOT / "README.md", *pages):
        for target in re.findall(r"\]\(([\w./-]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert all(f"(docs/{page.name})" in (ROOT / "README.md").read_text() for page in pages)
