"""The nightly report: its page in a real browser, its Markdown and its JUnit XML."""

import shutil
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from nights import store_night

from harness.cli.reporting import write_report

NAME = "<img src=x onerror=document.title='run'>|**[a](http://b)"
MESSAGE = "</td><script>document.title='run'</script>\n# \x1b`"
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    for day in range(16):
        us = 50.0 * 1.2**day
        store_night(store, day, us, impl=NAME, wrong=MESSAGE * (day == 15), source=str(day))
    write_report(store, None)
    return store / "report"


def test_markdown_and_junit_hold_the_verdict_and_keep_text_as_text(report):
    html = MarkdownIt("commonmark").enable("table").render((report / "summary.md").read_text())
    assert "1 case wrong and 1 case slower" in html
    assert "<table>" in html
    assert not any(tag in html for tag in ("<img", "<script", "<a ", "<code"))
    suite = ElementTree.parse(report / "junit.xml").getroot()[0]
    assert (suite.get("tests"), suite.get("failures")) == ("3", "2")
    assert "since commit1;" in [f.get("message") for f in suite.iter("failure")][1]


@pytest.mark.skipif(not BROWSER, reason="needs chromium on the PATH")
def test_the_page_in_a_browser(report):
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        page = browser.new_page(viewport={"width": 375, "height": 700}, offline=True)
        problems = []
        page.on("pageerror", problems.append)
        page.on("requestfailed", problems.append)
        page.goto((report / "index.html").as_uri())
        assert page.title() == "Triton kernels"
        assert NAME in page.locator(".verdict.bad").inner_text()
        assert page.locator(".verdict").bounding_box()["y"] < 100
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        links = page.evaluate("[...document.links].map(a => decodeURI(a.getAttribute('href')))")
        assert all((report / link).is_file() for link in links if link[0] != "#")
        assert "cuda/history_plot.csv" in links

        timed = page.locator("section", has_text="Each timed case")
        for first in ("60", "770"):
            timed.locator("th", has_text="time (us)").first.click()
            assert timed.locator("tbody td").nth(3).inner_text() == first
        timed.locator("input").fill("float32/2")
        assert timed.locator("tbody tr:visible").count() == 1
        assert problems == []
