"""Every relative link in the README, the changelog and docs/ leads to a file and a heading."""

import re

import pytest

from conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose_of(page):
    """Return the page's text without its code blocks."""
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """Return the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links_of(page):
    """Return each link as it is written, with the file and the anchor that it names."""
    links = []
    for link in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            links.append((link, (page.parent / path).resolve() if path else page, anchor))
    return links


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    broken = [
        link
        for link, file, anchor in relative_links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    linked = {file for _, file, _ in relative_links_of(ROOT / "README.md")}
    assert not set(PAGES[1:]) - linked
