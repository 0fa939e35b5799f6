"""Verdicts from night to night, on stored runs of a mock card; and the commands round them."""

import random

import pytest
from nights import store_night

from conftest import records_of
from harness.model.settings import Settings
from harness.regression import reviews
from harness.runner.executor import Executor

CASE = "prod/float32/1/normal"


@pytest.fixture
def night(project):
    days = iter(range(1000))

    def run(measure="latency", **how):
        run = store_night(project.folder / "results", next(days), **how)
        (review,) = reviews.reviews_in(project.folder / "results", [], [run])
        return next(r for r in review.rows if (r["measure"], r["case_id"]) == (measure, CASE))

    return run


@pytest.mark.parametrize(
    ("second", "verdict", "words"),
    [
        ({"us": 51.0}, "same", ""),
        ({"us": 52.5}, "slower", "measured twice"),
        ({"us": 47.0}, "faster", ""),
        ({"us": 55.0, "again": 50.2}, "unsure", "measured again"),
        ({"us": 55.0, "aten": 110.0}, "unsure", "aten moved too"),
        ({"us": 75.0, "aten": 110.0}, "slower", ""),
        ({"us": 55.0, "spread": 0.2}, "unsure", "scatter"),
        ({"us": None}, "missing", ""),
        ({"us": 99.0, "device": "another"}, "new", ""),
        ({"us": 99.0, "impl": "another"}, "new", ""),
    ],
)
def test_the_second_night(night, second, verdict, words):
    assert night()["verdict"] == "new"
    row = night(**second)
    assert (row["verdict"], row["gates"]) == (verdict, verdict == "slower")
    assert words in row["reason"]


def test_interpreter_times_raise_no_alarm(night):
    night(evidence="emulated")
    assert night(evidence="emulated", us=500.0)["verdict"] == "same"


def test_a_regression_stands_until_it_is_accepted(project, night):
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


def test_a_change_of_version_stands_beside_an_unsure_case(night):
    night(), night(us=60.0, aten=120.0, torch="2.12")
    row = night(us=60.0, aten=120.0, torch="2.12")
    assert (row["verdict"], row["with"]) == ("unsure", "torch 2.11 to 2.12")


def test_a_shrunk_case_blames_no_later_commit(tmp_path):
    for day, how in enumerate([{}, {"wrong": "0"}, {"wrong": "0", "shrunk": True}]):
        store_night(tmp_path, day, **how)
    (review,) = reviews.reviews_in(tmp_path, [])
    assert "2 cases wrong, since commit1." in review.headline()
    assert [step["commit"] for step in review.steps] == ["commit1"]


def test_a_fault_that_does_not_gate_is_still_in_the_headline(tmp_path):
    store_night(tmp_path, 0)
    store_night(tmp_path, 1, wrong="0", settings=Settings(fail_on=("crash",)))
    (review,) = reviews.reviews_in(tmp_path, [])
    assert (review.failing, "1 newly failing" in review.headline()) == ([], True)


def test_no_page_looks_quiet_after_a_bad_night(project, night):
    night(), night(us=65.0)
    report, chosen = project.folder / "results" / "report", ("--vendor", "cpu", *SMALL, "--impl")
    (project.folder / "mine.py").write_text("from torch import log_softmax")
    assert project.json("run", *chosen, "mine.py")["exit_status"] == 0
    for name in ("index.html", "summary.md", "cuda/index.html"):
        assert "1 case slower" in (report / name).read_text()
    assert project.json("nightly", *chosen, "gone.py")["exit_status"] == 2
    for name in ("index.html", "summary.md", "junit.xml"):
        assert "failed: --impl gone.py" in (report / name).read_text()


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


def test_two_runs_of_one_device_get_the_same_verdicts(project):
    first, second = (
        store_night(project.folder / "results", d, us) for d, us in enumerate((50, 56))
    )
    answer = project.json("compare", "--baseline", first.id, "--target", second.id)
    assert (answer["exit_status"], answer["reviews"][0]["counts"]["slower"]) == (1, 1)


SLEEPER = """import time
def log_softmax(x, dim):
    from kernels.pause import PAUSE
    time.sleep(PAUSE)
    return x.log_softmax(dim) + (x.shape[0] in {})
"""
SMALL = ("--op", "log_softmax", "--dtype", "fp32", "--shape", "2x3", "--shape", "3x3", "--jobs", 1)


def checkout(project, name, pause, wrong_rows):
    (folder := project.folder / name / "kernels").mkdir(parents=True, exist_ok=True)
    (folder / "__init__.py").write_text(SLEEPER.format(wrong_rows))
    (folder / "pause.py").write_text(f"PAUSE = {pause}")
    return folder


@pytest.fixture
def as_if_on_a_card(monkeypatch):
    begin = Executor.__init__

    def mocked(self, *args, **kwargs):
        begin(self, *args, **kwargs)
        self.on_card, self.evidence = True, "measured"

    monkeypatch.setattr(Executor, "__init__", mocked)


def test_nightly_measures_a_suspect_again_and_exits_1(project, as_if_on_a_card):
    nightly = ("nightly", "--vendor", "cpu", *SMALL, "--impl")
    first = project.json(*nightly, checkout(project, "a", 0.002, ()))
    assert (first["exit_status"], first["reviews"][0]["earlier_runs"]) == (0, 0)
    assert "no history" in first["reviews"][0]["headline"]
    second = project.json(*nightly, checkout(project, "a", 0.25, ()), "--require-history")
    assert (second["exit_status"], second["reviews"][0]["counts"]["slower"]) == (1, 2)
    assert [record["measure"] for record in records_of(second)].count("confirmation") == 2


def test_a_known_failure_beside_one_that_does_not_gate_is_a_quiet_night(project):
    (project.folder / "mine.py").write_text("log_softmax = lambda x, dim: x.t().contiguous().t()")
    known = "[{op = 'log_softmax', kind = 'wrong_value', reason = 'a stub'}]"
    project.configure(f"fail-on = 'value'\nknown-failures = {known}")
    answer = project.json("nightly", "--vendor", "cpu", *SMALL, "--impl", "mine.py")
    assert (answer["exit_status"], answer["other_faults"]) == (0, [])
    assert [fault["kind"] for fault in answer["faults"]] == ["wrong_layout"]


@pytest.mark.parametrize(
    "instead", ["", "SUPPORTS = {'log_softmax': {'dims': [0]}}\nlog_softmax = lambda *_: 1 / 0"]
)
def test_a_change_that_takes_a_working_call_away_fails(project, instead):
    (project.folder / "head.py").write_text(f"from torch import prod\n{instead}")
    (project.folder / "base.py").write_text("from torch import log_softmax, prod")
    sides = ("--impl", "head.py", "--against", "base.py")
    answer = project.json("check", "--vendor", "cpu", *SMALL, "--op", "prod", *sides)
    assert (answer["exit_status"], answer["reviews"][0]["counts"]["missing"]) == (1, 2)


@pytest.mark.parametrize(("wrong_rows", "status"), [((2,), 0), ((2, 3), 1)])
def test_a_change_fails_only_on_what_it_made_wrong(project, wrong_rows, status):
    head, base = checkout(project, "head", 0.02, wrong_rows), checkout(project, "base", 0, (2,))
    answer = project.json("run", "--vendor", "cpu", *SMALL, "--impl", head, "--against", base)
    assert answer["exit_status"] == status
    changed = [row["case_id"].split("/")[2] for row in answer["reviews"][0]["changes"]]
    assert changed == ["3x3"] * status  # once, though it fails in the check and in the timing
    # Each side ran its own modules, even those imported late, in the one timing process.
    times = {r["impl"]: r["time_us"] for r in records_of(answer) if "time_us" in r}
    assert status or times["kernels"] > 20_000 > times["kernels (base)"]


def test_a_change_that_is_slower_fails(project, as_if_on_a_card):
    head, base = checkout(project, "head", 0.25, ()), checkout(project, "base", 0.002, ())
    answer = project.json("bench", "--vendor", "cpu", *SMALL, "--impl", head, "--against", base)
    assert (answer["exit_status"], answer["reviews"][0]["counts"]["slower"]) == (1, 2)


def test_sides_that_append_to_the_path_keep_their_helpers_and_the_standard_library(project):
    for name, pause in (("head", 0.03), ("base", 0)):
        (helpers := project.folder / name / "helpers").mkdir(parents=True)
        (helpers / "pause.py").write_text(f"PAUSE = {pause}")
        (helpers.parent / "mine.py").write_text(
            "import sys, time\n"
            f"sys.path += [{str(helpers)!r}, *'abcdefgh']\n"
            "def log_softmax(x, dim):\n"
            "    import colorsys, pause\n"
            "    time.sleep(pause.PAUSE)\n"
            "    return x.log_softmax(dim)\n"
        )
    sides = ("--impl", "head/mine.py", "--impl", "base/mine.py")
    answer = project.json("bench", "--vendor", "cpu", *SMALL, *sides)
    assert answer["exit_status"] == 0
    slow = {(r["impl"], r["time_us"] > 30_000) for r in records_of(answer)}
    assert slow == {("head/mine.py", True), ("base/mine.py", False)}
