"""The nightly report: its page in a real browser, its Markdown and its JUnit XML."""

import json
import re
import shutil
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from nights import store_night, store_sweep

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


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("needs chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def page(browser):
    page, problems = browser.new_page(viewport={"width": 375, "height": 700}, offline=True), []
    page.on("pageerror", problems.append)
    page.on("requestfailed", problems.append)
    yield page
    assert problems == []


@pytest.fixture(scope="module")
def slower(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    for day, kernel in enumerate((1, 1, 1, 1.14)):
        store_sweep(store, day, kernel)
    write_report(store, None)
    return (store / "report" / "index.html").as_uri()


def test_the_page_in_a_browser(report, page):
    page.goto((report / "index.html").as_uri())
    assert page.title() == "Triton kernels"
    assert NAME in page.locator(".verdict.bad").inner_text()
    assert page.locator(".verdict").bounding_box()["y"] < 100
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    links = page.evaluate("[...document.links].map(a => decodeURI(a.getAttribute('href')))")
    assert all((report / link).is_file() for link in links if link[0] != "#")
    assert all(page.locator(link).count() == 1 for link in links if link[0] == "#")
    assert "cuda/history_plot.csv" in links
    assert page.locator("td.bad").count() == page.locator("td.bad a").count() > 0
    timed = page.locator("section", has_text="Each timed case")
    for first in ("60", "770"):
        timed.locator("th", has_text="time (us)").first.click()
        assert timed.locator("tbody td").nth(3).inner_text() == first


def test_the_banner_leads_to_the_slowdown_whose_size_is_in_view(slower, page):
    page.emulate_media(color_scheme="dark")
    page.goto(slower)
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 20, 20)"
    page.locator(".verdict a", has_text="14% slower").click()
    box = page.locator("tr:target td", has_text="1.14x").bounding_box()
    assert (box["x"] + box["width"] <= 375, 0 <= box["y"] < 700) == (True, True)


def test_a_table_is_filtered_kept_on_back_and_downloaded(slower, page):
    page.goto(slower)
    timed = page.locator("section", has_text="Each timed case")
    timed.locator("input").fill("prod float16")
    assert timed.locator("output").inner_text() == "3 of 10 rows"
    timed.locator("input").fill("")
    timed.locator("[name=dtype]").select_option("bfloat16")
    page.goto("about:blank")
    page.go_back()
    assert timed.locator("output").inner_text() == "4 of 10 rows"
    with page.expect_download() as download:
        timed.locator("button").click()
    head, *rows = download.value.path().read_text().splitlines()
    assert ("time_us" in head, ["/bfloat16/" in row for row in rows]) == (True, [True] * 4)


def test_a_point_of_the_history_tells_its_case_and_its_step(slower, page):
    page.set_viewport_size({"width": 1200, "height": 800})
    page.goto(slower)
    history = page.locator("section", has_text="History of")
    spots = json.loads(history.locator("script").text_content())
    x, y, _ = max(spots)
    box = history.locator("img").bounding_box()
    history.locator("img").hover(position={"x": x * box["width"], "y": y * box["height"]})
    assert re.match(r"prod/\S+ on .*commit3: 1.14", history.locator(".spot").inner_text())
