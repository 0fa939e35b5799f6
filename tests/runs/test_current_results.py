"""No report is green by mistake, and every format of it shows the same verdict."""

import html
import re
from xml.etree import ElementTree

import pytest
from nights import store_night, store_sweep

from harness.model.case import Case
from harness.model.faults import Flag, Outcome, Status
from harness.model.record import Record
from harness.model.settings import Settings
from harness.runs.results.coverage import gaps_in

RIGHT = "from torch import log_softmax, logsumexp\n"
WRONG = (
    RIGHT
    + "log_softmax = lambda x, dim: x.log_softmax(dim) + (x.shape == (3, 3) and x.itemsize == 4)\n"
)
CASES = ("--vendor", "cpu", "--jobs", 1, "--impl", "mine.py", "--op", "log_softmax,logsumexp")
BOTH = (*CASES, "--shape", "2x3", "--shape", "3x3", "--dtype", "fp32,fp64")


def shown(project):
    """Return the page's red banners. The Markdown and the JUnit XML must agree with them."""
    report = project.folder / "results" / "report"
    banners = re.findall(r'class="verdict bad">([^<]*)', (report / "index.html").read_text())
    junit = ElementTree.parse(report / "junit.xml").getroot()
    assert bool(banners) == bool([*junit.iter("failure"), *junit.iter("error")])
    markdown = html.unescape((report / "summary.md").read_text()).replace("\\", "")
    assert all(html.unescape(banner).strip() in markdown for banner in banners)
    return html.unescape(" ".join(banners))


def reported(project):
    status = project.json("report", "--gate")["exit_status"]
    banners = shown(project)
    assert bool(status) == bool(banners)
    return status, banners


@pytest.fixture
def mine(project):
    return project.folder / "mine.py"


def test_a_failing_function_that_is_removed_stays_reported_until_accepted(project, mine):
    mine.write_text(WRONG)
    assert project.json("nightly", *BOTH)["exit_status"] == 1
    mine.write_text("from torch import logsumexp")
    for _ in range(2):
        assert project.json("nightly", *BOTH)["exit_status"] == 1
        assert "missing" in shown(project)
    assert project.json("accept")["accepted"]
    still_asked_for = project.json("nightly", *BOTH)
    assert (still_asked_for["exit_status"], still_asked_for["reviews"][0]["failing"]) == (2, 0)


def test_a_narrow_run_of_the_same_code_clears_no_fault(project, mine):
    mine.write_text(RIGHT)
    good = project.json("check", *BOTH)
    assert reported(project) == (0, "")
    mine.write_text(WRONG)
    assert project.json("check", *BOTH)["exit_status"] == 1
    assert "has found a new fault" in shown(project)
    for narrow in (("--shape", "2x3", "--dtype", "fp32"), ("--shape", "3x3", "--dtype", "fp64")):
        assert project.json("check", *CASES, *narrow)["exit_status"] == 0
        status, banners = reported(project)
        assert (status, "mine on cpu (emulated, chosen cases, 20" in banners) == (1, True)
    sides = ("--baseline", good["run"], "--target", "cpu", "--impl", "mine")
    assert project.json("compare", *sides)["exit_status"] == 1

    mine.write_text(RIGHT + "# fixed")
    project.json("check", *CASES, "--shape", "2x3", "--dtype", "fp32")
    status, banners = reported(project)
    assert (status, "failed in an earlier version" in banners) == (2, True)
    project.json("check", *BOTH)
    assert reported(project) == (0, "")


def test_a_night_that_dies_is_red_until_a_newer_one_ends(project, mine):
    mine.write_text(RIGHT)
    assert project.json("nightly", *BOTH)["exit_status"] == 0
    mine.write_text("import nothing_of_the_kind")
    assert project.json("nightly", *BOTH)["exit_status"] == 2
    mine.write_text(RIGHT)
    project.json("run", *BOTH)
    assert "cannot import mine" in shown(project)
    assert reported(project)[0] == 2
    assert project.json("nightly", *BOTH)["exit_status"] == 0
    assert reported(project) == (0, "")


def test_records_cut_at_the_end_of_a_line_are_damaged_and_no_baseline(project):
    store = project.folder / "results"
    store_sweep(store, 0)
    records = store_sweep(store, 1, kernel=0.5).folder / "records.jsonl"
    records.write_text("".join(records.read_text().splitlines(keepends=True)[:-2]))
    status, banners = reported(project)
    assert (status, "is damaged: it has 18 of its 20 records" in banners) == (2, True)
    store_sweep(store, 2)
    assert reported(project) == (0, "")


@pytest.mark.parametrize("command", ["nightly", "bench"])
def test_a_side_of_errors_is_not_green(project, command):
    store = project.folder / "results"
    runs = [store_sweep(store, day, errors=9 * day, command=command) for day in range(2)]
    status, banners = reported(project)
    assert (status, "ended in an error of the harness or a spec: no room" in banners) == (2, True)
    answer = project.json("compare", "--baseline", runs[0].id, "--target", runs[1].id)
    assert (answer["exit_status"], "no room" in answer["verdict"]) == (2, True)


@pytest.mark.parametrize("command", ["nightly", "check"])
def test_two_models_of_gpu_are_both_shown(project, command):
    store_night(project.folder / "results", 0, wrong="0", device="chip A", command=command)
    store_night(project.folder / "results", 1, device="chip B", command=command)
    verdicts = project.json("report")["verdicts"]
    assert {(entry["verdict"][:13], entry["status"]) for entry in verdicts} == {
        ("ops on chip A", 1),
        ("ops on chip B", 0),
    }
    assert "chip A" in shown(project)


def test_an_op_that_both_sides_refuse_has_a_reason_for_comparing_nothing():
    outcome = Outcome(Status.PASS, flags=(Flag.BOTH_RAISE,))
    record = Record.of("accuracy", "aten", Case("aten::histogramdd", (5,)), "measured", outcome)
    (gap,) = gaps_in([record], Settings())
    assert gap.reason == "it refuses the call, as the reference does"
