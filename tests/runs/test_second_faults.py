"""Faults that a night meets in a case for which it has another result already."""

import contextlib

from nights import timing

from harness.model.case import Case
from harness.model.faults import Kind, Outcome, Status, failed
from harness.model.header import Version
from harness.model.record import Record
from harness.runs.regression import reviews
from harness.store.folder import RunWriter, new_run

PASS = Outcome(Status.PASS)
WRONG = failed(Kind.WRONG_VALUE, "0")


def night(store, day, us=50.0, **outcomes):
    """Store a night with these outcomes of one case, by measure, and return its review."""
    facts = {"command": "nightly", "device": "mock", "evidence": "measured"}
    facts |= {"started": f"2026-01-0{day}T00:00:00"}
    facts |= {"implementations": {"mine": Version(commit=f"commit{day}")}}
    with contextlib.closing(RunWriter(new_run(store, "cuda", **facts))) as writer:
        for measure, outcome in outcomes.items():
            figures = timing(us) if outcome is PASS else {}
            case = Case("prod", (2,))
            writer.append(Record.of(measure, "mine", case, "measured", outcome, **figures))
        writer.finish()
    (review,) = reviews.reviews_in(store, [])
    return review


def test_a_wrong_result_in_the_second_timing_fails_the_night(tmp_path):
    night(tmp_path, 1, latency=PASS)
    review = night(tmp_path, 2, us=40.0, latency=PASS, confirmation=WRONG)
    (row,) = review.rows
    assert (review.verdict.status, row["verdict"]) == (1, "newly failing")
    assert (row["measure"], row["reason"]) == ("latency", "wrong_value: 0")


def test_a_new_fault_in_a_known_failure_is_dated_from_its_own_night(tmp_path):
    known = failed(Kind.WRONG_LAYOUT, "other strides").faults[0].replace(known=True)
    listed = Outcome(Status.KNOWN_FAILURE, (known,), "harmless")
    both = Outcome(Status.FAULT, (known, *WRONG.faults))
    crashes = failed(Kind.CRASH, "SIGSEGV")
    nights = enumerate([listed, listed, both, both, crashes], 1)
    rows = [night(tmp_path, day, accuracy=outcome).rows[0] for day, outcome in nights]
    assert [(row["verdict"], row["since"], row["last_good"]) for row in rows if row["gates"]] == [
        ("newly failing", "commit3", "commit2")
    ] * 3
