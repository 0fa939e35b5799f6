"""What the report's files show, and what writing them leaves alone."""

import contextlib
from pathlib import Path

from nights import store_night

from harness.model.case import Case
from harness.model.faults import Flag, Kind, Outcome, Status, failed
from harness.model.header import Version
from harness.model.record import Record
from harness.runs.regression.reviews import reviews_in
from harness.runs.results.invariants import INVARIANTS
from harness.runs.results.sides import vendor_sides
from harness.store.folder import RunWriter, new_run
from reports.grid import grid_of
from reports.invariants import invariants_section
from reports.verdict import title_of_invariant


def test_a_report_deletes_its_own_stale_files_and_no_others(project):
    first, second = (store_night(project.folder / "results", day) for day in range(2))
    users = ["loss_plot.py", "cuda/loss_plot.png", "cuda/repros/bug.py", "cuda/a/ops/add.html"]
    stale = ["error_plot.csv", "cuda/history_2_steps.csv", "cuda/device_2/error_plot.png"]
    stale += [f"cuda/repros/{first.id}-prod-1.py", "cuda/ops/prod-1a2b3c.html"]
    paths = {name: project.folder / name for name in users + stale}
    for path in paths.values():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("old")
    project.json("report", "--out", ".")
    project.json("compare", "--baseline", first.id, "--target", second.id, "--out", ".")
    assert [
        name for name, path in paths.items() if path.exists() and path.read_text() == "old"
    ] == users


def test_the_invariants_come_in_the_terminals_order_and_a_fault_is_red(tmp_path):
    facts = {"evidence": "measured", "implementations": {"mine": Version()}}
    only_reported = Outcome(Status.PASS, flags=(Flag.DOES_NOT_HOLD,))
    tested = [("a", "large_sizes", failed(Kind.OFFSET_OVERFLOW, "2^31"))]
    tested += [("b", name, only_reported) for name in INVARIANTS]
    with contextlib.closing(RunWriter(new_run(tmp_path, "cuda", **facts))) as writer:
        for op, name, outcome in tested:
            case = Case(op, (2,), invariant=name)
            writer.append(Record.of("accuracy", "mine", case, "measured", outcome))
        writer.finish()
    (section,) = invariants_section(*vendor_sides(tmp_path, []), [])
    grid = grid_of(section.table)
    assert grid.columns[2:] == list(map(title_of_invariant, INVARIANTS))
    assert [row.cells[-1].css_class for row in grid.rows] == ["bad", ""]


def test_a_regression_is_red_though_it_links_to_nothing(tmp_path):
    for day, extra_bytes in enumerate((0, 10**8)):
        store_night(tmp_path, day, more={"extra_bytes": extra_bytes})
    (review,) = reviews_in(tmp_path, [])
    cell = grid_of(review.changes({})).rows[0].cells[0]
    assert (cell.text, cell.css_class) == ("more memory", "bad")


def test_a_flag_counts_beside_another(project):
    facts = {"evidence": "measured", "implementations": {"mine": Version()}}
    outcome = Outcome(Status.PASS, flags=(Flag.NO_WORSE, Flag.OTHER_ROUNDING))
    with contextlib.closing(RunWriter(new_run(Path("results"), "cuda", **facts))) as writer:
        writer.append(Record.of("accuracy", "mine", Case("prod", (2,)), "measured", outcome))
        writer.finish()
    page = Path(project.json("report")["report"]).read_text()
    assert "prod of mine passes 1 case(s) as no worse than its reference" in page
