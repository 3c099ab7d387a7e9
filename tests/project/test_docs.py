"""The manual's generated page is current, and its links hold."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_operators_page_is_current():
    script = runpy.run_path(str(ROOT / "docs/make_operators.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run docs/make_operators.py"


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page} links to {target}"
