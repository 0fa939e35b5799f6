"""The report and the comparison of many ops."""

import sys

from bs4 import BeautifulSoup

from conftest import ROOT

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


def test_a_comparison_leads_with_the_ops_that_break(project):
    for vendor in ("cuda", "ascend"):
        fill(project.folder / "results", vendor, ops=40, cases=50)
    sides = ("compare", "--baseline", "cuda", "--target", "ascend", "--impl", "library")
    broken = {row["op"] for row in project.json(*sides)["breaks"]}
    verdict, _, title, *rest = project.run(*sides).stdout.splitlines()
    assert "break on ascend" in verdict
    assert "ops" in title.lower()
    assert any(op in "".join(rest[:5]) for op in broken)
