"""Stored runs, their reports, and two of them side by side."""

import csv
import json
import shutil

import pytest

from conftest import ROOT
from harness.frontends.loading import BUILT_IN_SPECS
from harness.model.case import Case
from harness.model.faults import Outcome, failed
from harness.model.header import FORMAT, Version
from harness.model.record import Record
from harness.model.settings import Settings
from harness.project.implementations import resolve, source_hash
from harness.runs.results.sides import side_named
from harness.store.folder import REFERENCE_RUNS, Run, RunWriter, new_run
from harness.store.migrations import upgrade_records
from reports.comparison import compare

SIDES = ("compare", "--baseline", "cuda", "--target", "ascend")
PASS = Outcome("pass", error_ratio=0.25)
TODAYS = source_hash(ROOT / "ops")


def store_run(
    project,
    vendor,
    outcomes,
    impl="ops",
    evidence="measured",
    time_us=10.0,
    done=True,
    version="",
    **header,
):
    header |= {
        "evidence": evidence,
        "device": "mock",
        "implementations": {impl: Version(source_hash=version or TODAYS)},
    }
    writer = RunWriter(new_run(project.folder / "results", vendor, **header))
    for size, outcome in outcomes.items():
        case = Case("prod", (size,))
        writer.append(Record.of("accuracy", impl, case, evidence, outcome))
        if outcome is PASS:
            figures = {
                "time_us": time_us * size,
                "speedup": 20 / time_us,
                "share_of_copy": 1 / time_us / size,
            }
            writer.append(
                Record.of(
                    "latency",
                    impl,
                    case,
                    evidence,
                    outcome,
                    method=vendor,
                    bytes_moved=size,
                    **figures,
                )
            )
    if done:
        writer.finish()
    return writer.run


@pytest.mark.parametrize(("fail_on", "status"), [(("value",), 0), (("value", "contract"), 1)])
def test_a_break_counts_if_its_class_is_in_fail_on(project, fail_on, status):
    store_run(project, "cuda", {1: PASS, 2: PASS})
    outcomes = {1: PASS, 2: failed("wrong_layout", "other strides")}
    store_run(project, "ascend", outcomes, settings=Settings(fail_on=fail_on))
    answer = project.json(*SIDES)
    assert answer["exit_status"] == status
    assert [cause["kind"] for cause in answer["causes"]] == ["wrong_layout"]


def test_only_a_case_that_breaks_on_the_target_exits_1(project):
    wrong = failed("wrong_value", "0", "1")
    store_run(project, "cuda", {1: PASS, 2: PASS, 3: wrong, 4: PASS, 5: wrong})
    store_run(project, "ascend", {1: PASS, 3: PASS, 5: wrong, 6: wrong}, time_us=40.0)
    answer = project.json(*SIDES)
    assert (answer["exit_status"], answer["shared_cases"], len(answer["mended"])) == (0, 3, 1)
    assert (answer["latency"][0]["latency_ratio"], answer["latency"][0]["target_speedup"]) == (
        4,
        0.5,
    )
    assert {row["judged_on"]: row["cases"] for row in answer["one_sided"]} == {
        "baseline": 2,
        "target": 1,
    }
    assert "methods differ" in " ".join(answer["warnings"])
    assert "Not judged on ascend: 2 cases that passed on cuda" in answer["verdict"]

    store_run(project, "ascend", {1: PASS, 2: wrong})
    answer = project.json(*SIDES)
    assert (answer["exit_status"], [row["case_id"] for row in answer["breaks"]]) == (
        1,
        ["prod/float32/2/normal"],
    )


def test_measured_and_complete_runs_are_preferred_to_newer_ones(project):
    store_run(project, "cuda", {1: PASS})
    measured = store_run(project, "ascend", {1: PASS})
    store_run(project, "ascend", {1: PASS}, evidence="emulated")
    store_run(project, "ascend", {1: PASS}, done=False)
    assert [run["run"] for run in project.json(*SIDES)["target"]["runs"]] == [measured.id]


def test_an_interpreters_time_gets_no_ratio(project):
    store_run(project, "cuda", {1: PASS})
    store_run(project, "cpu", {1: PASS}, evidence="emulated")
    sides = ("compare", "--baseline", "cuda", "--target", "cpu")
    (row,) = project.json(*sides)["latency"]
    assert (row["latency_ratio"], row["target_time_us"]) == (None, None)
    assert "cpu: not measured" in project.run(*sides).stdout


def test_implementations_are_paired_only_when_asked(project):
    first = store_run(project, "cuda", {1: PASS}, impl="original")
    second = store_run(project, "ascend", {1: PASS}, impl="port")
    assert (
        "--baseline-impl"
        in project.json("compare", "--baseline", first.id, "--target", second.folder)["error"]
    )
    assert "port" in project.json(*SIDES, "--impl", "original")["error"]
    assert (
        project.json(*SIDES, "--baseline-impl", "original", "--target-impl", "port")["shared_cases"]
        == 1
    )


def test_the_configured_implementation_is_compared_if_the_store_has_it(project):
    project.configure("impl = 'port.py'")
    store_run(project, "cuda", {1: PASS}, impl="port")
    store_run(project, "ascend", {1: failed("wrong_value", "0")}, impl="port")
    assert project.json(*SIDES)["exit_status"] == 1


def test_means_stand_side_by_side_only_over_the_same_cases(project):
    store_run(project, "cuda", {1: PASS, 2: PASS})
    store_run(project, "ascend", {3: PASS})

    def means():
        sides = (side_named(project.folder / "results", v, None, (), []) for v in SIDES[2::2])
        table = compare(*sides).latency_by_op()
        both = table["baseline_speedup"].notna() & table["target_speedup"].notna()
        return sorted(zip(table["cases"], both, strict=True))

    assert means() == [(1, False), (2, False)]
    store_run(project, "ascend", {2: PASS, 3: PASS})
    assert means() == [(1, True)]


def test_a_compile_run_stands_beside_the_reference_runs(project):
    store_run(project, "ascend", {1: PASS}, evidence="compiled")
    assert project.json(*SIDES)["shared_cases"] > 500
    store_run(project, "ascend", {10**9: PASS}, evidence="emulated")
    assert "do not stand in" in project.json(*SIDES)["warnings"][-1]


def test_users_text_stays_text(project):
    name, message = "=cmd|$x^$", "<script>alert(1)</script>"
    store_run(project, "cuda", {1: PASS, 2: failed("raised", message)}, impl=name)
    assert project.run("report").returncode == 0
    folder = project.folder / "results" / "report" / "cuda"
    assert message not in (folder / "index.html").read_text()
    assert "&lt;script&gt;alert(1)" in (folder / "index.html").read_text()
    with (folder / "accuracy.csv").open() as file:
        assert {row["impl"] for row in csv.DictReader(file)} == {f"'{name}"}


def test_a_damaged_or_newer_run_hides_no_other(project):
    good, cut, newer = (
        store_run(project, vendor, {1: PASS}) for vendor in ("cuda", "ascend", "metax")
    )
    with (cut.folder / "records.jsonl").open("a") as file:
        file.write('{"measure": "acc')
    (newer.folder / "run.json").write_text(json.dumps({**newer.header.to_json(), "format": 99}))
    answer = project.json("report")
    assert answer["vendors"] == ["ascend", "cuda"]
    assert len(answer["warnings"]) == 2
    assert (
        "format 99" in project.json("compare", "--baseline", good.id, "--target", newer.id)["error"]
    )


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_run_of_each_format_opens_whole(project, version):
    fixture = ROOT / "tests" / "fixtures" / f"format-{version}"
    assert Run.open(fixture).header.format == version
    shutil.copytree(fixture, project.folder / "results" / "copied")
    assert project.json("report")["warnings"] == []
    rows = []
    for name in ("accuracy", "latency"):
        with (project.folder / "results" / "report" / "cpu" / f"{name}.csv").open() as file:
            rows += csv.DictReader(file)
    assert len(rows) == len((fixture / "records.jsonl").read_text().splitlines())
    assert {"fault", "pass"} <= {row["status"] for row in rows}


def test_reference_runs_stand_in_until_a_run_is_copied_in(project):
    done = project.run(*SIDES)
    assert done.returncode == 0
    assert done.stdout.startswith(
        "Reference runs shipped with the package stand in for cuda and ascend"
    )
    assert "ascend: not measured" in done.stdout

    shutil.copytree(REFERENCE_RUNS / "cuda-measured", project.folder / "results" / "from-elsewhere")
    answer = project.json(*SIDES)
    assert [run["reference"] for run in answer["baseline"]["runs"]] == [False]
    assert answer["shared_cases"] > 1000


@pytest.mark.parametrize("folder", sorted(REFERENCE_RUNS.iterdir()), ids=lambda path: path.name)
def test_a_reference_run_opens_whole(folder):
    run, warnings = Run.open(folder), []
    assert {record.op for record in run.records(warnings)} == set(BUILT_IN_SPECS)
    assert (run.complete, warnings) == (True, [])


def test_reference_runs_of_other_code_earn_no_green_verdict(project, monkeypatch):
    monkeypatch.setattr("harness.project.implementations.source_hash", lambda path: "other kernels")
    answer = project.json(*SIDES)
    assert answer["exit_status"] == 2
    assert "The reference run of ascend is of another version of ops" in answer["verdict"]


def test_the_headline_counts_what_the_target_never_judged(project):
    answer = project.json(*SIDES)
    left = sum(row["cases"] for row in answer["one_sided"] if row["judged_on"] == "baseline")
    assert f"Not judged on ascend: {left:,} cases that passed on cuda" in answer["verdict"]
    assert "x ascend has no float64" in answer["verdict"]


def test_runs_of_other_code_are_compared_only_by_their_ids(project):
    old, new = (store_run(project, v, {5: PASS}, version=v) for v in ("cuda", "ascend"))
    assert project.json(*SIDES)["exit_status"] == 2
    answer = project.json("compare", "--baseline", old.id, "--target", new.id)
    assert answer["exit_status"] == 0
    assert "versions differ" in " ".join(answer["warnings"])


@pytest.mark.parametrize("edited", ["port.py", "tiles.py"])
def test_an_edit_of_the_users_code_outdates_its_runs(project, edited):
    (project.folder / "port.py").write_text("import tiles")
    (project.folder / "tiles.py").write_text("SIZE = 64")
    version = resolve(["port.py"])[0].code_hash()
    for vendor in ("cuda", "ascend"):
        store_run(project, vendor, {5: PASS}, impl="port", version=version)
    (project.folder / "unrelated.py").touch()
    assert project.json(*SIDES, "--impl=port.py")["exit_status"] == 0
    (project.folder / edited).write_text("# another version")
    assert project.json(*SIDES, "--impl=port.py")["exit_status"] == 2


def test_a_group_that_only_the_baseline_has_is_inconclusive(project):
    store_run(project, "cuda", {5: PASS, 7: PASS, 5000: PASS})
    store_run(project, "ascend", {5: PASS})
    answer = project.json(*SIDES)
    assert answer["exit_status"] == 2
    assert "prod of ops with the last dim above 4,096" in answer["verdict"]
    store_run(project, "ascend", {5: PASS, 5000: PASS})
    assert project.json(*SIDES)["exit_status"] == 0


@pytest.mark.parametrize(
    ("version", "reason", "obstacle"),
    [
        (2, "the op's 35 s ran out; --budget gives more", "budget"),
        (1, "needs a card: streams and devices", "no_gpu"),
    ],
)
def test_a_case_that_an_earlier_format_left_unchecked_gets_its_obstacle(version, reason, obstacle):
    outcome = Outcome("not_checked", reason=reason)
    record = Record.of("accuracy", "ops", Case("prod", (5,)), "emulated", outcome)
    assert upgrade_records([record], version)[0].obstacle == obstacle


def test_lists_of_ops_and_dtypes_may_have_spaces(project):
    tight = project.json(*SIDES, "--op", "prod,prod_dim", "--dtype", "fp16,fp32")
    loose = project.json(*SIDES, "--op", "prod, prod_dim", "--dtype", "fp16, fp32")
    assert loose["shared_cases"] == tight["shared_cases"] > 0


def test_an_implementation_that_launches_no_kernel_is_compared_all_the_same(project):
    (project.folder / "plain.py").write_text("import torch\nprod = torch.prod")
    sides = ("--baseline", "cpu", "--target", "cuda", "--impl", "plain.py", "--run-missing")
    answer = project.json("compare", *sides, "--op=prod", "--dtype=fp16", "--profile=quick")
    assert (answer["exit_status"], answer["shared_cases"] > 5) == (0, True)
    assert "plain launches no Triton kernel" in " ".join(answer["warnings"])
