"""The nightly report: its page in a real browser, its Markdown and its JUnit XML."""

import json
import re
from xml.etree import ElementTree

import browsing
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from nights import store_night, store_sweep

from harness.cli.reporting import write_report
from harness.runs.regression.culprits import Culprit, save
from reports.page import Section, write_page
from reports.plots import Plot, _figure

browser, page, downloaded = browsing.browser, browsing.page, browsing.downloaded

NAME = "<img src=x onerror=document.title='run'>|**[a](http://b)"
GUILTY = "ab12cd34ef"
MESSAGE = "</td><script>document.title='run'</script>\n# \x1b`"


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
def slower(tmp_path_factory):
    """The report of a slowdown that began, and was bisected, on the night before the last."""
    store = tmp_path_factory.mktemp("store")
    nights = [store_sweep(store, day, kernel) for day, kernel in enumerate((1, 1, 1, 1.14, 1.14))]
    cases = tuple({record.case_id for record in nights[3].records([]) if record.op == "prod"})
    culprit = Culprit(impl="ops", commit=GUILTY, subject="Retile", verdict="slower", cases=cases)
    save(nights[3], [culprit])
    write_report(store, None)
    return store / "report"


def uri(report):
    return (report / "index.html").as_uri()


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
    page.goto(uri(slower))
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 20, 20)"
    page.locator(".verdict a", has_text="14% slower").click()
    box = page.locator("tr:target td", has_text="1.14x").bounding_box()
    assert (box["x"] + box["width"] <= 375, 0 <= box["y"] < 700) == (True, True)


def test_a_table_is_filtered_kept_on_back_and_downloaded(slower, page):
    page.goto(uri(slower))
    timed = page.locator("section", has_text="Each timed case")
    timed.locator("input").fill("prod float16")
    assert timed.locator("output").inner_text() == "3 of 10 rows"
    timed.locator("input").fill("")
    timed.locator("[name=dtype]").select_option("bfloat16")
    page.goto("about:blank")
    page.go_back()
    assert timed.locator("output").inner_text() == "4 of 10 rows"
    rows = downloaded(page, timed)
    assert ["/bfloat16/" in row["case_id"] for row in rows] == [True] * 4


def test_pickers_and_rows_stay_in_step_through_the_history(slower, page):
    page.goto(uri(slower))
    timed = page.locator("section", has_text="Each timed case")

    def state():
        dtype, shown = (
            timed.locator("[name=dtype]").input_value(),
            timed.locator("tbody tr:visible"),
        )
        return dtype, shown.count()

    timed.locator("[name=dtype]").select_option("bfloat16")
    page.locator("nav a", has_text="History").click()
    timed.locator("[name=dtype]").select_option("float16")
    assert state() == ("float16", 6)
    page.go_back()
    timed.locator("output", has_text="4 of 10").wait_for(timeout=5000)
    assert state() == ("bfloat16", 4)
    page.go_forward()
    page.goto((slower / "cuda" / "index.html").as_uri())
    page.go_back()
    timed.locator("output", has_text="6 of 10").wait_for(timeout=5000)
    assert state() == ("float16", 6)


def test_numbers_stay_numbers_in_a_download(slower, page):
    page.goto(uri(slower))
    rows = downloaded(page, page.locator("section", has_text="Each timed case"))
    assert {type(row["time_us"]) for row in rows} == {float}
    assert {row["host_us"] for row in rows} == {""}  # the page says "not measured"
    rows = downloaded(page, page.locator("section", has_text="Speed by dtype"))
    assert [row["float16 speedup"] for row in rows] == pytest.approx([2, 2 / 1.14], rel=1e-3)


def test_the_bisected_commit_leads_everywhere_on_later_nights_too(slower, page):
    for name in ("verdicts", "history_steps"):
        _, first, *_ = (slower / "cuda" / f"{name}.csv").read_text().splitlines()
        assert first.startswith(f"{GUILTY},Retile,")
    assert set(pd.read_csv(slower / "cuda" / "verdicts.csv")["since"].dropna()) == {GUILTY}
    failures = ElementTree.parse(slower / "junit.xml").iter("failure")
    assert {failure.get("message").split(";")[0] for failure in failures} == {
        f"bisected to {GUILTY} (Retile)"
    }
    page.goto(uri(slower))
    assert f"5 cases slower, bisected to {GUILTY} (Retile)" in page.inner_text(".verdict")
    for title in ("Verdicts:", "History of"):
        assert page.locator("section", has_text=title).locator("td").first.inner_text() == GUILTY
    for text in (page.inner_text("body"), (slower / "summary.md").read_text()):
        assert not re.search(r"commit\d", text)  # no night's own commit


def test_the_contents_lead_to_every_section(slower, page):
    page.goto(uri(slower))
    targets = page.eval_on_selector_all("nav a", "links => links.map(a => a.hash.slice(1))")
    assert targets == page.eval_on_selector_all("section", "parts => parts.map(part => part.id)")
    page.locator("nav a", has_text="History").click()
    assert 0 <= page.locator("h2", has_text="History of").bounding_box()["y"] < 100


def test_tables_and_the_history_fit_a_phone(slower, page):
    page.goto(uri(slower))
    overflows = "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth).length"
    assert page.eval_on_selector_all(".scroll, .plot.fits", overflows) == 0
    cell = page.locator("td", has_text="1.14x").first
    assert cell.evaluate("td => getComputedStyle(td, '::before').content") == '"time factor"'
    # Its text is drawn at 9 points, so at 90 CSS pixels an inch it is over 11 pixels high.
    image = page.locator("section", has_text="History of").locator("img")
    source, width = image.evaluate("img => [img.currentSrc, img.width]")
    assert source.endswith("history_plot_narrow.png")
    assert width / 3.7 > 90


@pytest.mark.parametrize("width", [375, 1200])
def test_a_point_of_the_history_tells_its_case_and_its_commit(slower, page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(uri(slower))
    history = page.locator("section", has_text="History of")
    wide = history.locator("script").text_content()
    narrow = history.locator("source").get_attribute("data-points")
    x, y, _ = next(
        spot for spot in json.loads(wide if width > 800 else narrow) if GUILTY in spot[2]
    )
    box = history.locator("img").bounding_box()
    history.locator("img").hover(position={"x": x * box["width"], "y": y * box["height"]})
    text = history.locator(".spot").inner_text()
    assert re.match(rf"prod/\S+ on .*bisected to {GUILTY}: 1.14", text)


@pytest.mark.parametrize(("ops", "rows"), [(4, 1), (5, 2), (8, 2)])
def test_a_legend_takes_no_row_of_panels(ops, rows):
    points = pd.DataFrame({"op": list("abcdefgh"[:ops]), "series": "mine", "dtype": "float32"})
    plot = Plot("name", "title", points.assign(x=1, y=1), "x", "y", "x", "y")
    figure = _figure(plot, plot.points)
    assert figure.axes[0].get_gridspec().nrows == rows
    assert [text.get_text() for text in figure.legends[0].texts] == ["mine", "float32"]


def test_a_long_case_id_does_not_push_the_last_column_out_of_sight(tmp_path, page):
    table = pd.DataFrame({"case_id": ["loss/" + "contiguous+" * 20], "detail": ["it is off " * 9]})
    file = write_page(tmp_path / "page.html", "", [], [], [Section("Cases", [], table)])
    page.set_viewport_size({"width": 1200, "height": 800})
    page.goto(file.as_uri())
    assert page.locator(".scroll").evaluate("box => box.scrollWidth <= box.clientWidth")
