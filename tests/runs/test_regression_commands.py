"""`nightly` and `--against`, run on kernels that change."""

import shutil

import pytest
from nights import store_night

from conftest import ROOT, records_of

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


def test_nightly_measures_a_suspect_again_and_exits_1(project, as_if_on_a_gpu):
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
    assert (answer["exit_status"], answer["reviews"][0]["counts"]["missing"]) == (1, 4)


@pytest.mark.parametrize(("wrong_rows", "status"), [((2,), 0), ((2, 3), 1)])
def test_a_change_fails_only_on_what_it_made_wrong(project, wrong_rows, status):
    head, base = checkout(project, "head", 0.02, wrong_rows), checkout(project, "base", 0, (2,))
    answer = project.json("run", "--vendor", "cpu", *SMALL, "--impl", head, "--against", base)
    assert answer["exit_status"] == status
    changed = [row["case_id"].split("/")[2] for row in answer["reviews"][0]["changes"]]
    assert changed == ["3x3"] * status  # once, though it fails in the check and in the timing
    # Each side ran its own modules, even those imported late.
    times = {r["impl"]: r["time_us"] for r in records_of(answer) if "time_us" in r}
    assert status or times["kernels"] > 20_000 > times["kernels (base)"]


def test_a_change_that_is_slower_fails(project, as_if_on_a_gpu):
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


def test_no_page_looks_quiet_after_a_bad_night(project):
    for day, us in enumerate((50.0, 65.0)):
        store_night(project.folder / "results", day, us)
    report, chosen = project.folder / "results" / "report", ("--vendor", "cpu", *SMALL, "--impl")
    (project.folder / "mine.py").write_text("from torch import log_softmax")
    assert project.json("run", *chosen, "mine.py")["exit_status"] == 0
    for name in ("index.html", "summary.md", "cuda/index.html"):
        assert "1 case slower" in (report / name).read_text()
    assert project.json("nightly", *chosen, "gone.py")["exit_status"] == 2
    for name in ("index.html", "summary.md", "junit.xml"):
        assert "failed: --impl gone.py" in (report / name).read_text()


def test_a_copy_of_ops_is_judged_against_ops(project):
    shutil.copytree(ROOT / "ops", project.folder / "copy" / "ops")
    answer = project.json("run", "--vendor", "cpu", *SMALL, "--against", "copy/ops")
    assert (answer["exit_status"], set(answer["reviews"][0]["counts"])) == (0, {"same"})


REGISTERS = """import torch
from pathlib import Path
library = torch.library.Library("mine", "DEF")
library.define("double(Tensor x) -> Tensor")
def kernel(x):
    with open("calls", "a") as log:
        log.write(Path(__file__).parent.name[0])
    return x * 2
library.impl("double", kernel, "CPU")
double = torch.ops.mine.double
"""


def test_sides_that_register_one_op_are_kept_apart_and_take_turns(project):
    for name in ("head", "base"):
        (project.folder / name).mkdir()
        (project.folder / name / "mine.py").write_text(REGISTERS)
    (project.folder / "spec.py").write_text(
        "import harness\nop = harness.Op('double', lambda x: x + x)"
    )
    sides = ("--impl", "head/mine.py", "--against", "base/mine.py", "--spec", "spec.py")
    cases = ("--vendor", "cpu", "--op", "double", "--shape", "2x3", "--dtype", "fp32")
    assert project.json("bench", *sides, *cases)["exit_status"] == 0
    assert "hbbhhb" in (project.folder / "calls").read_text()


def test_a_side_that_dies_while_it_is_timed_costs_the_other_nothing(project):
    (project.folder / "head.py").write_text("import os\nlog_softmax = lambda *_: os.abort()")
    (project.folder / "base.py").write_text("from torch import log_softmax")
    answer = project.json(
        "bench", "--vendor", "cpu", *SMALL, "--impl", "head.py", "--against", "base.py"
    )
    assert {(r["impl"], r["status"]) for r in records_of(answer)} == {
        ("head", "fault"),
        ("base (base)", "pass"),
    }
    assert "SIGABRT" in answer["faults"][0]["came"]
