"""The manual's generated page is current, and its links hold."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_operators_page_is_current():
    script = runpy.run_path(str(ROOT / "docs/make_operators.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run docs/make_operators.py"


def anchors_in(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    link = re.compile(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)")
    links = [(page, *found) for page in pages for found in link.findall(page.read_text(encoding="utf-8"))]
    assert len(links) > len(pages)
    for page, name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), f"{page} links to {name}"
        assert not anchor or anchor in anchors_in(target), f"{page} links to {name}#{anchor}"
