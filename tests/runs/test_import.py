"""FlagGems' three formats, in small files of our own."""

import json

import pytest

from conftest import ROOT, records_of
from harness.model.errors import HarnessError
from harness.runs.results.flaggems import import_file

PUBLISHED = ROOT.parent / "shared" / "data" / "flaggems-published"
DETAIL = {
    "op_name": "log_softmax",
    "dtype": "torch.float16",
    "mode": "kernel",
    "result": [{"shape_detail": [[64, 32]], "latency_base": 0.01, "latency": 0.004}],
}
RAW = {"log_softmax": {"details": [DETAIL]}}
SUMMARY = {
    "env": {"flag_gems": {"vendor": "ascend"}},
    "result": {
        "log_softmax": {
            "accuracy": {"status": "Passed", "passed": 3, "failed": 0},
            "performance": {
                "data": {"fp16": {"details": {"[[64,32],-1,None]": {"base": 0.01, "gems": 0.004}}}}
            },
        }
    },
}


def raw_with(**row):
    return {"log_softmax": {"details": [{**DETAIL, "result": [{**DETAIL["result"][0], **row}]}]}}


def published(platform, failed, fp32):
    entry = {"accuracy": "Failed" if failed else "Passed", "acc_passed": 6, "acc_failed": failed}
    operators = [{"id": op, **entry, "fp16": 1.5, "fp32": fp32} for op in ("prod_dim_int", "abs")]
    return {"platform": platform, "operators": operators}


def imported(tmp_path, content, vendor=None, encoding="utf-8"):
    (file := tmp_path / "in.json").write_text(
        content if isinstance(content, str) else json.dumps(content), encoding
    )
    return import_file(file, tmp_path / "results", vendor, "flag_gems")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content", [RAW, SUMMARY, f"started\n[INFO] {json.dumps(DETAIL)}\n"])
def test_a_timing_arrives_in_microseconds(tmp_path, content, encoding):
    writer = imported(tmp_path, content, "ascend", encoding)
    (record,) = (record for record in writer.records if record.measure == "latency")
    assert record.case_id == "log_softmax/float16/64x32/dim=1/imported"
    assert (record.time_us, record.aten_time_us, record.speedup) == (4, 10, 2.5)
    assert (record.evidence, record.impl) == ("imported", "flag_gems")
    assert ("do_bench_npu" in record.method) == (content is not SUMMARY)
    assert writer.header.source["file"] == "in.json"


@pytest.mark.parametrize(
    ("content", "ending", "status"),
    [
        (RAW, "inconclusive. Imported timings say nothing of accuracy.", 2),
        (SUMMARY, "1 judged case passes (imported timings: 1).", 0),
    ],
)
def test_an_imported_timing_is_no_judged_case(project, tmp_path, content, ending, status):
    (file := tmp_path / "in.json").write_text(json.dumps(content))
    project.json("import", file, "--vendor", "ascend")
    answer = project.json("report", "--gate")
    (verdict,) = answer["other_verdicts"]
    assert verdict.startswith("flag_gems on ascend, chip not named (imported")
    assert verdict.endswith(ending)
    assert answer["exit_status"] == status


def test_doubtful_figures_are_flagged_and_lose_their_speedup(tmp_path):
    passing = imported(tmp_path, published("hopper", 0, 9000.0))
    assert passing.run.vendor == "cuda"
    assert [(r.flags, r.speedup) for r in passing.records[1:3]] == [
        ((), 1.5),
        (("not_credible",), None),
    ]
    for row in ({"accuracy": False}, {"error_msg": "boom"}):
        writer = imported(tmp_path, raw_with(**row), "Ascend")
        assert (writer.run.vendor, writer.records[0].flags) == ("ascend", ("failing_kernel",))
    failing = imported(tmp_path, published("ascend", 2, None))
    timed = [(r.op, r.flags, r.speedup) for r in failing.records if r.measure == "latency"]
    assert timed == [(op, ("failing_kernel",), None) for op in ("prod_dim", "aten::abs")]


@pytest.mark.parametrize(
    ("content", "vendor", "words"),
    [
        (RAW, None, "names no vendor"),
        (SUMMARY, "cuda", "is from ascend"),
        ({}, "cuda", "holds no result"),
        ([1], "cuda", "none of the three formats"),
        ("{", "cuda", "line 1"),
        ('x\n[INFO] {"op', "cuda", "line 2"),
        ({"platform": "hopper", "operators": [{"id": "prod"}]}, None, "lacks the key"),
        (published("hopper", 0, -1), None, "at prod_dim_int: -1 is no time or speedup"),
        (raw_with(latency="0,5"), "cuda", r"float16, \[\[64, 32\]\]: '0,5' is no time"),
        (RAW, "Ascnd", "no vendor 'ascnd'"),
        (published("hopper", float("inf"), 1.5), None, "infinity"),
    ],
)
def test_a_bad_file_is_refused_and_stores_nothing(tmp_path, content, vendor, words):
    with pytest.raises(HarnessError, match=words):
        imported(tmp_path, content, vendor)
    assert not (tmp_path / "results").exists()


@pytest.mark.skipif(
    not PUBLISHED.is_dir(), reason="FlagGems' published files are not beside the checkout"
)
def test_the_published_files_compare(project):
    hopper = project.json("import", PUBLISHED / "hopper.json")
    assert {"case_id": "safe_softmax/float32/mean", "flags": ["not_credible"]} in hopper["flagged"]
    listed = json.loads((PUBLISHED / "hopper.json").read_text())["operators"]
    assert len({record["op"] for record in records_of(hopper)}) == len(listed)
    assert {record["evidence"] for record in records_of(hopper)} == {"imported"}
    project.json("import", PUBLISHED / "ascend.json")
    sides = ("compare", "--baseline", "cuda", "--target", "ascend", "--impl", "flag_gems")
    assert len(project.json(*sides)["breaks"]) > 100
    answer = project.json(
        *sides,
        "--op",
        "log_softmax,log_softmax_backward,safe_softmax,logsumexp,prod,prod_dim,exponential_",
    )
    assert answer["exit_status"] == 1
    assert len(answer["breaks"]) == 5
    assert {row["op"] for row in answer["latency"] if row["target_speedup"]} == {"prod"}


def test_a_product_over_a_dim_and_a_skipped_op_arrive_as_such(tmp_path):
    rows = [{**DETAIL["result"][0], "shape_detail": [shape]} for shape in ([64], [64, 32])]
    skipped = {"result": "skipped", "reason": "no kernel"}
    content = {"prod": {"details": [{**DETAIL, "result": rows}]}, "logsumexp": skipped}
    whole, along, absent = imported(tmp_path, content, "ascend").records
    assert (whole.op, along.case_id) == ("prod", "prod_dim/float16/64x32/dim=1/imported")
    assert (absent.op, absent.status) == ("logsumexp", "not_checked")
    assert "skipped: no kernel" in absent.reason
