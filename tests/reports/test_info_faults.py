"""Faults of severity `info` are no failures in a nightly run or in a comparison."""

import contextlib

from harness.cli.reporting import write_report
from harness.model.case import Case
from harness.model.faults import Fault, Kind, Outcome, Status, failed, outcome_of
from harness.model.header import Version
from harness.model.record import Record
from harness.store.folder import RunWriter, new_run

PASS = Outcome(Status.PASS)
IMPRECISE = outcome_of([Fault(Kind.IMPRECISE, "1.001", "1")])
_COMPILE_ERROR = Fault(Kind.RAISED, "CompilationError", exception="CompilationError", excused=True)
REFUSED = Outcome(Status.UNSUPPORTED, (_COMPILE_ERROR,), "never shown")


def store_run(store, vendor, day, outcomes):
    facts = {"command": "nightly", "device": vendor, "evidence": "measured", "profile": "long"}
    facts |= {"started": f"2026-01-0{day}T00:00:00", "implementations": {"mine": Version()}}
    with contextlib.closing(RunWriter(new_run(store, vendor, **facts))) as writer:
        for size, outcome in enumerate(outcomes, 2):
            writer.append(Record.of("accuracy", "mine", Case("prod", (size,)), "measured", outcome))
        writer.finish()


def test_an_imprecise_case_is_neither_newly_failing_nor_fixed(tmp_path):
    for day, first in enumerate((PASS, IMPRECISE, IMPRECISE, PASS), 1):
        store_run(tmp_path, "cuda", day, [first, IMPRECISE, REFUSED])
        if day > 2:
            (review,) = write_report(tmp_path, None)["reviews"]
            assert (review["status"], review["counts"]) == (0, {"same": 2})
    assert 'class="bad"' not in (tmp_path / "report" / "index.html").read_text()


def test_a_failure_that_has_become_an_excused_refusal_stops_gating(tmp_path):
    store_run(tmp_path, "cuda", 1, [PASS, failed(Kind.RAISED, "CompilationError")])
    store_run(tmp_path, "cuda", 2, [PASS, REFUSED])
    (review,) = write_report(tmp_path, None)["reviews"]
    assert (review["status"], review["counts"]) == (0, {"same": 1})


def test_nothing_breaks_on_a_target_that_only_has_such_faults(project):
    store_run(project.folder / "results", "cuda", 1, [PASS, PASS, PASS])
    store_run(project.folder / "results", "ascend", 1, [PASS, IMPRECISE, REFUSED])
    answer = project.json("compare", "--baseline", "cuda", "--target", "ascend", "--impl", "mine")
    assert (answer["exit_status"], answer["breaks"], answer["causes"]) == (0, [], [])
    assert "never shown" in answer["verdict"]
