"""Verdicts from night to night, on stored runs of a mock GPU."""

import random
from types import SimpleNamespace

import pytest
from nights import store_night

from harness.model.settings import Settings
from harness.runs.regression import reviews
from reports import summaries

CASE = "prod/float32/1/normal"


@pytest.fixture
def night(project):
    days = iter(range(1000))

    def run(measure="latency", **how):
        run = store_night(project.folder / "results", next(days), **how)
        (review,) = (r for r in reviews.reviews_in(run.folder.parent, []) if r.run == run.id)
        return next(r for r in review.rows if (r["measure"], r["case_id"]) == (measure, CASE))

    return run


@pytest.mark.parametrize(
    ("second", "verdict", "words"),
    [
        ({"us": 51.0}, "same", ""),
        ({"us": 52.5}, "slower", "measured twice"),
        ({"us": 47.0}, "faster", "measured"),
        ({"us": 55.0, "again": 50.2}, "unsure", "measured again"),
        ({"us": 55.0, "aten": 110.0}, "unsure", "aten moved too"),
        ({"us": 75.0, "aten": 110.0}, "slower", "measured twice"),
        ({"us": 55.0, "spread": 0.2}, "unsure", "scatter"),
        ({"us": None}, "missing", "no verdict"),
        ({"us": 99.0, "device": "another"}, "new", ""),
        ({"us": 99.0, "impl": "another"}, "new", ""),
    ],
)
def test_the_second_night(night, second, verdict, words):
    assert night()["verdict"] == "new"
    row = night(**second)
    assert (row["verdict"], row["gates"]) == (verdict, verdict == "slower")
    assert words in row["reason"] if words else not row["reason"]


def test_interpreter_times_raise_no_alarm(night):
    night(evidence="emulated")
    assert night(evidence="emulated", us=500.0)["verdict"] == "same"


def test_a_regression_stays_open_until_it_is_accepted(project, night):
    night(), night()
    for _ in range(8):
        row = night(us=56.0, torch="2.12")
    assert (row["verdict"], row["since"], row["last_good"]) == ("slower", "commit2", "commit1")
    assert row["with"] == "torch 2.11 to 2.12"
    assert project.json("accept", "--op", "logsumexp")["exit_status"] == 2
    assert len(project.json("accept", "--reason", "the price of a fix")["accepted"]) == 1
    assert [night(us=us)["verdict"] for us in (56.0, 60.0, 56.0)] == ["same", "slower", "same"]


def test_a_slower_machine_does_not_clear_a_regression(night):
    night(), night(us=65.0)
    row = night(us=65.0, aten=130.0)
    assert (row["verdict"], row["gates"], row["since"]) == ("slower", True, "commit1")
    assert night(us=50.0, aten=130.0)["verdict"] == "same"


def test_a_change_of_version_is_shown_beside_an_unsure_case(night):
    night(), night(us=60.0, aten=120.0, torch="2.12")
    row = night(us=60.0, aten=120.0, torch="2.12")
    assert (row["verdict"], row["with"]) == ("unsure", "torch 2.11 to 2.12")


def test_a_shrunk_case_blames_no_later_commit(tmp_path):
    for day, how in enumerate([{}, {"wrong": "0"}, {"wrong": "0", "shrunk": True}]):
        store_night(tmp_path, day, **how)
    (review,) = reviews.reviews_in(tmp_path, [])
    assert "2 cases wrong, since commit1." in str(review.verdict)
    assert [step["commit"] for step in review.steps] == ["commit1"]


def test_a_fault_that_does_not_gate_is_still_in_the_headline(tmp_path):
    store_night(tmp_path, 0)
    store_night(tmp_path, 1, wrong="0", settings=Settings(fail_on=("crash",)))
    (review,) = reviews.reviews_in(tmp_path, [])
    assert (review.failing, "1 newly failing" in str(review.verdict)) == ([], True)


def test_slow_drift_is_caught(night):
    rows = [night(us=50 * 1.004**day) for day in range(14)]
    assert rows[5]["verdict"] == "same"
    assert rows[-1]["verdict"] == "slower"
    assert "drift" in rows[-1]["reason"]


def test_a_gain_is_kept_only_if_code_explains_it_or_it_lasts(night):
    verdicts = [night(us=us, source="a")["verdict"] for us in (50.0, 45.0, 50.0)]
    assert verdicts == ["new", "faster", "same"]
    assert [night(us=us)["verdict"] for us in (45.0, 50.0)] == ["faster", "slower"]


def test_a_lucky_night_long_after_an_edit_is_no_baseline(night):
    nights = [(50.0, "a"), (50.0, "b"), (47.0, "b"), (50.0, "b")]
    assert [night(us=us, source=source)["verdict"] for us, source in nights][-1] == "same"


def test_a_lasting_change_of_aten_hides_no_later_regression(night):
    night(), night(aten=150.0)
    assert night(us=70.0, aten=150.0)["verdict"] == "slower"


def test_a_quiet_night_does_not_speak_for_a_later_check(project, night):
    night()
    store_night(project.folder / "results", 5, wrong="0", command="check")
    assert "cases fail" in project.json("report")["other_verdicts"][0]


def test_noise_raises_no_alarm(night):
    draw = random.Random(0)
    rows = [night(us=draw.gauss(50, 0.5), again=draw.gauss(50, 0.5)) for _ in range(40)]
    assert not any(row["gates"] for row in rows)


def test_faults_and_errors(night):
    nights = [{}, {"wrong": "0"}, {"wrong": "0"}, {}, {"error": 0.6}, {"error": 0.6}, {}]
    rows = [night("accuracy", **how) for how in nights]
    assert [(row["verdict"], row["gates"], row["since"]) for row in rows[1:]] == [
        *[("newly failing", True, "commit1")] * 2,
        ("fixed", False, ""),
        *[("error grown", False, "commit4")] * 2,
        ("same", False, ""),
    ]


def test_junit_shows_a_fault_that_does_not_gate_as_skipped(night):
    passing, failing = night("accuracy"), night("accuracy", wrong="0")
    rows = [passing, failing, failing | {"gates": False}]
    tests = summaries.tests_of_review(SimpleNamespace(rows=rows))
    assert [test.outcome for test in tests] == ["", "failure", "skipped"]


def test_two_runs_of_one_device_get_the_same_verdicts(project):
    first, second = (
        store_night(project.folder / "results", d, us) for d, us in enumerate((50, 56))
    )
    answer = project.json("compare", "--baseline", first.id, "--target", second.id)
    assert (answer["exit_status"], answer["reviews"][0]["counts"]["slower"]) == (1, 1)
