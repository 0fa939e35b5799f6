"""The report and the comparison of many ops."""

import contextlib
import sys

from bs4 import BeautifulSoup

from conftest import ROOT
from harness.model.case import Case
from harness.model.faults import Outcome, Status, failed
from harness.model.header import Version
from harness.model.record import Record
from harness.store.folder import RunWriter, new_run

sys.path.insert(0, str(ROOT / "benchmarks"))
from many_ops import fill


def test_the_first_page_is_a_matrix_that_leads_to_a_page_for_each_op(project):
    fill(project.folder / "results", "cuda", ops=20, cases=50)
    project.json("report")
    folder = project.folder / "results" / "report"
    page = BeautifulSoup((folder / "index.html").read_text(), "html.parser")
    tables = {part.h2.text.split()[0]: part.table for part in page.select("section")}
    coverage, matrix = tables["Coverage"], tables["Accuracy"]
    counts = dict(zip(coverage.select("th"), coverage.select("td"), strict=True))
    counts = {title.text: cell.text for title, cell in counts.items()}
    assert counts["ops judged"] == "20"
    assert 0 < int(counts["failing"]) < 20
    assert len(matrix.select("tbody tr")) == len(list(folder.glob("cuda/ops/*.html"))) == 20
    for link in page.select("table a"):
        path, _, anchor = link["href"].partition("#")
        assert f'id="{anchor}"' in (folder / path).read_text()


def test_an_op_that_fails_only_when_it_is_timed_counts_as_failing(project):
    facts = {"command": "run", "device": "made up", "evidence": "measured"}
    run = new_run(project.folder / "results", "cuda", implementations={"lib": Version()}, **facts)
    with contextlib.closing(RunWriter(run)) as writer:
        for number in range(13):
            for size in (1, 2, 3):
                case = Case(f"aten::op{number}", (size,))
                writer.append(Record.of("accuracy", "lib", case, "measured", Outcome(Status.PASS)))
        timed = Case("aten::op0", (2**20,))
        writer.append(Record.of("latency", "lib", timed, "measured", failed("wrong_value", "0")))
        writer.finish()
    project.json("report")
    page = BeautifulSoup((project.folder / "results/report/index.html").read_text(), "html.parser")
    (coverage,) = (part for part in page.select("section") if part.h2.text.startswith("Coverage"))
    cells = zip(coverage.select("th"), coverage.select("td"), strict=True)
    counts = {title.text: cell.text for title, cell in cells}
    assert [counts[name] for name in ("failing", "safe", "barely checked")] == ["1", "12", "0"]


def test_a_comparison_leads_with_the_ops_that_break(project):
    for vendor in ("cuda", "ascend"):
        fill(project.folder / "results", vendor, ops=40, cases=50)
    sides = ("compare", "--baseline", "cuda", "--target", "ascend", "--impl", "library")
    broken = {row["op"] for row in project.json(*sides)["breaks"]}
    verdict, _, title, *rest = project.run(*sides).stdout.splitlines()
    assert "break on ascend" in verdict
    assert "ops" in title.lower()
    assert any(op in "".join(rest[:5]) for op in broken)
