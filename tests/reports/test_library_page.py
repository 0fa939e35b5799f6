"""The report of a library's audit, in a real browser. Its store is made up."""

import contextlib
from xml.etree import ElementTree

import browsing
import pandas as pd
import pytest

from harness.cli.reporting import write_report
from harness.model.case import Case
from harness.model.faults import (
    Fault,
    Kind,
    Obstacle,
    Outcome,
    Severity,
    Status,
    failed,
    outcome_of,
    skipped,
)
from harness.model.header import Finding, Place, Version
from harness.model.record import Record
from harness.store.folder import RunWriter, new_run

browser, page, downloaded = browsing.browser, browsing.page, browsing.downloaded

PASS = Outcome(Status.PASS, own_kernel=True)
CUT = skipped(Obstacle.BUDGET, "the op's budget of 10 s was spent")
REFUSING = [f"aten::refuses{letter}" for letter in "ABCDEFGHIJ"]
LEFT_OUT = {"the catalogue leaves it out: complex numbers are not judged": ["aten::polar"]}
HOST_NOTE = "not found: the host code never passes `out` to a kernel"


def cases_of(op, dtype="float32"):
    plain = Case(op, (5, 37), dtype)
    changes = ({}, {"shape": (67, 131)}, {"layouts": ("stepped",)}, {"values": "nan"})
    return [plain.replace(**change) for change in changes]


def store_audit(store, rated=True):
    """Store an audit whose commonest failure is harmless, and whose worst comes last."""
    facts = {"command": "check", "device": "made up", "evidence": "measured", "profile": "quick"}
    run, findings = new_run(store, "cuda", implementations={"lib": Version()}, **facts), []
    with contextlib.closing(RunWriter(run)) as writer:

        def add(cases, outcomes):
            for case, outcome in zip(cases, outcomes, strict=False):
                writer.append(Record.of("accuracy", "lib", case, "measured", outcome))

        def find(case, kind, severity, **fields):
            fields |= {"severity": Severity(severity)} if rated else {"size": ""}
            about = {"case_id": case.id, "case": case.to_json(), "dtypes": (case.dtype,)}
            names = {"impl": "lib", "op": case.op, "kind": kind, "category": kind.fault_class}
            findings.append(Finding(**names, **about, **fields, repro=f"{len(findings)}.py"))

        for op in REFUSING:
            add(cases_of(op), [failed("raised", "CompilationError")] * 4)
            find(cases_of(op)[0], Kind.RAISED, "major", cause="it does not compile", cases=4)
        topk, wrong = cases_of("aten::topk"), failed("non_finite", "0", "nan")
        add(topk, [PASS, PASS, PASS, wrong])
        add(cases_of("aten::topk", "bfloat16"), [PASS])
        add(cases_of("aten::topk", "float16"), [PASS] * 3)
        add(cases_of("aten::topk", "float64"), [PASS] * 4)
        find(topk[3], Kind.NON_FINITE, "major", where_note=HOST_NOTE)
        add(cases_of("aten::abs"), [PASS] * 4)
        add(cases_of("aten::abs", "bfloat16"), [PASS])
        add(cases_of("aten::mm"), [PASS, CUT, CUT, CUT])
        add(
            cases_of("aten::sum"), [Outcome(Status.PASS, dispatches=("sum",), own_kernel=False)] * 4
        )
        add(
            cases_of("aten::elu"),
            [outcome_of([Fault(Kind.IMPRECISE, "1.001")], own_kernel=True)] * 4,
        )
        find(cases_of("aten::elu")[0], Kind.IMPRECISE, "info", size="0.1% of the result's RMS")
        refusal = Fault(Kind.RAISED, "AssertionError", excused=True)
        add(
            cases_of("aten::elu", "float64"),
            [Outcome(Status.UNSUPPORTED, (refusal,), "never shown")],
        )
        find(cases_of("aten::elu", "float64")[0], Kind.RAISED, "info")
        mul = cases_of("aten::mul.Tensor")
        add(mul, [failed("wrong_value", "7", "2"), PASS, PASS, PASS])
        place = Place("/lib/mul.py", 42, "kernel", "it loads past the end")
        find(mul[0], Kind.WRONG_VALUE, "critical", size="40% of the result's RMS", where=(place,))
        writer.update(findings=tuple(findings), left_out={"lib": LEFT_OUT})
        writer.finish()
    write_report(store, None)
    return store / "report"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return store_audit(tmp_path_factory.mktemp("store"))


@pytest.fixture
def first_page(report, page):
    page.goto((report / "index.html").as_uri())
    return page


def section(page, title):
    return page.locator("section", has=page.locator("h2", has_text=title))


def shown_rows(part):
    return [row.locator("td").all_text_contents() for row in part.locator("tbody tr:visible").all()]


def test_the_page_opens_on_the_worst_finding_and_leads_to_it(first_page):
    titles = first_page.locator("h2").all_inner_texts()
    assert titles[0].startswith("Findings")
    assert titles[1].startswith("Ops that are safe to use")
    assert "Worst: aten::mul.Tensor, wrong_value" in first_page.inner_text(".verdict")
    worst, *others = shown_rows(section(first_page, "Findings"))
    assert worst[:4] == ["critical", "aten::mul.Tensor", "wrong_value", "40% of the result's RMS"]
    assert (worst[-1], {row[0] for row in others}) == ("mul.py:42", {"major", "info"})
    assert first_page.evaluate("document.documentElement.scrollWidth") <= 375
    section(first_page, "Findings").locator("a", has_text="aten::topk").click()
    assert HOST_NOTE in first_page.inner_text(".finding:target")


def test_a_run_with_no_severities_still_leads_with_a_silent_fault(tmp_path):
    report = store_audit(tmp_path, rated=False)
    assert "Worst: aten::mul.Tensor, wrong_value" in (report / "index.html").read_text()
    findings = pd.read_csv(report / "cuda" / "findings.csv")
    assert list(findings["op"][:2]) == ["aten::mul.Tensor", "aten::topk"]
    assert set(findings["severity"]) == {"not rated"}
    assert (findings["where"].notna() | findings["where_note"].notna()).all()


def test_only_a_cell_that_can_be_relied_on_is_green(first_page):
    matrix = section(first_page, "Accuracy")
    describe = "cells => cells.map(td => `${td.parentElement.dataset.op} ${td.dataset.label}`)"
    assert set(matrix.locator("td.good").evaluate_all(describe)) == {
        "aten::topk float64",
        "aten::abs float32",
        "aten::elu float32",
    }
    assert set(matrix.locator("td.doubtful").evaluate_all(describe)) == {
        *("aten::topk bfloat16", "aten::topk float16", "aten::abs bfloat16"),
        *("aten::mm float32", "aten::sum float32"),
    }
    topk = next(row for row in downloaded(first_page, matrix) if row["op"] == "aten::topk")
    assert (topk["float32 passed"], topk["float32 failed"]) == (3, 1)
    assert topk["bfloat16 state"] == "barely checked"
    assert "4 fall back" in matrix.locator("[data-op='aten::sum']").inner_text()
    matrix.locator("[data-op='aten::topk'] [data-label=float16] a").click()
    why = {row[2]: row[-1] for row in shown_rows(section(first_page, "Passes that prove little"))}
    assert why["bfloat16"].startswith("only 1 case")
    assert why["float16"].startswith("the op fails in another dtype with NaN in the input")


def test_an_op_is_safe_only_where_its_own_kernel_was_well_checked(first_page):
    rows = shown_rows(section(first_page, "safe to use"))
    assert rows == [
        ["aten::abs", "float32", "bfloat16", "5", ""],
        ["aten::elu", "float32", "", "4", "4 imprecise"],
    ]


def test_findings_of_severity_info_look_like_no_failure(report, first_page):
    assert [row[:2] for row in shown_rows(section(first_page, "Findings"))[-2:]] == [
        ["info", "aten::elu"]
    ] * 2
    assert first_page.locator("tr[data-op*='aten::elu'] td.bad").count() == 0
    assert first_page.locator("tr[data-op*='aten::elu']", has_text="4 pass, 4 imprecise").count()
    assert "aten::elu" not in section(first_page, "by cause").inner_html()
    section(first_page, "Findings").locator("a", has_text="aten::elu").first.click()
    assert first_page.locator(".bad, .finding:not(.info)").count() == 0
    assert not any("fail" in x or "Fault" in x for x in first_page.locator("h2").all_inner_texts())
    cases = pd.read_csv(report / "cuda" / "accuracy.csv").query("op == 'aten::elu'")
    assert set(cases["status"]) == {"pass", "unsupported"}
    tests = ElementTree.parse(report / "junit.xml").iter("testcase")
    assert not any("elu" in test.get("name") and test.findall("failure") for test in tests)


def test_coverage_names_each_cut_case_and_each_op_that_was_left_out(report, first_page):
    coverage = section(first_page, "Coverage")
    titles = coverage.locator("th").all_text_contents()
    counts = dict(zip(titles, *shown_rows(coverage), strict=True))
    names = ("safe", "barely checked", "only fall back", "cases not checked")
    assert [counts[name] for name in (*names, "registered but left out")] == list("21141")
    assert shown_rows(section(first_page, "left out")) == [["aten::polar", *LEFT_OUT]]
    unchecked = section(first_page, "Cases that were not checked")
    assert shown_rows(unchecked)[0] == ["aten::mm", "3", "4", CUT.reason]
    unchecked.locator("a", has_text="aten::mm").click()
    named = {row[1]: row[-1] for row in shown_rows(section(first_page, "Each case that was not"))}
    assert named == {case.id: CUT.reason for case in cases_of("aten::mm")[1:]}
    assert len(pd.read_csv(report / "cuda" / "not_checked.csv")) == 5


def test_a_filter_finds_an_op_that_its_row_abbreviates(first_page):
    causes, last = section(first_page, "by cause"), REFUSING[-1]
    assert last not in causes.locator("tbody").inner_text()
    for text in (last, "usesj"):
        causes.locator("input").fill(text)
        assert [row[0] for row in shown_rows(causes)] == ["it does not compile"]
    causes.locator("input").fill("")
    causes.locator("[name=op]").select_option(last)
    (row,) = downloaded(first_page, causes)
    assert (row["ops"], row["such_as"].split()) == (10, REFUSING)
