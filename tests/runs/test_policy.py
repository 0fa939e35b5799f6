"""What a library declares for its CI."""

import shutil

import pytest
import torch

import harness
from conftest import KERNELS, kinds_of
from harness.model.case import Case
from harness.model.errors import HarnessError
from harness.model.faults import Outcome, Status, failed
from harness.model.record import Record
from harness.runs.planning.known_failures import entries_of, read

QUICK = ("--profile", "quick", "--op", "log_softmax", "--dtype", "float32")
FAULTY = KERNELS / "faulty_torch.py"


def test_fail_on_chooses_what_gates(project):
    project.configure("names.log_softmax = 'asserts_on_dim'")
    answer = project.check(FAULTY, *QUICK, "--fail-on", "value,memory,crash")
    assert (answer["exit_status"], kinds_of(answer)) == (0, {"wrong_exception"})
    assert project.check(FAULTY, *QUICK, "--fail-on", "contract")["exit_status"] == 1


def test_a_silent_wrong_answer_outside_the_declarations_is_reported_and_does_not_gate(project):
    project.configure("names.log_softmax = 'dim_ignored'\nsupports.log_softmax.dims = [-1]")
    answer = project.check(FAULTY, "--op=log_softmax", "--dtype=fp32", "--shape=3x4", "--dim=0")
    assert answer["faults"] == []
    assert "wrong with no exception, outside the declared dims" in answer["unsupported"]


def test_known_failures_do_not_gate_and_fixed_ones_are_reported(project):
    project.configure(
        "names.log_softmax = 'refuses_empty'\nknown-failures = [\n"
        "{op = 'log_softmax', kind = 'raised', dtype = 'fp32', reason = 'no empty input yet'},\n"
        "{op = 'log_softmax', kind = 'hang', reason = 'long gone'}]"
    )
    answer = project.check(FAULTY, *QUICK)
    assert (answer["exit_status"], answer["faults"]) == (0, [])
    assert list(answer["known_failures"]) == ["no empty input yet"]
    assert answer["now_passing"] == ["log_softmax hang (long gone)"]
    assert project.check(FAULTY, "--shape", "0x4", "--dtype", "float16")["exit_status"] == 1


@pytest.mark.parametrize(("written", "kept"), [({}, {}), ({"dtype": "fp16"}, {"dtype": "float16"})])
def test_a_rewritten_known_failure_keeps_its_reason_until_it_passes(written, kept):
    entry = {"op": "prod", "kind": "wrong_value", "reason": "mine"}

    def entries_after(outcome):
        record = Record.of("accuracy", "mine", Case("prod", (5,), "float16"), "emulated", outcome)
        return entries_of([record], [entry | written])

    assert entries_after(failed("wrong_value", "0")) == [entry | kept]
    assert entries_after(Outcome(Status.PASS)) == []


def test_the_api_refuses_supports_that_is_no_dict(project, monkeypatch):
    monkeypatch.setitem(globals(), "SUPPORTS", ["float16"])
    with pytest.raises(HarnessError, match="must be a dict"):
        harness.assert_matches(lambda x: x * 2, lambda x: x + x, torch.ones(4))


def test_a_scaled_bound_is_named_in_every_report(project):
    project.configure(
        "names.log_softmax = 'adds_maximum_first'\nbound-scale.log_softmax.fp32 = 1e7"
    )
    answer = project.check(FAULTY, *QUICK)
    assert "wrong_value" not in kinds_of(answer)
    assert "scaled by 1e+07" in answer["notes"][0]
    project.run("report")
    for name in ("index.html", "cpu/index.html", "cpu/accuracy.csv"):
        assert "scaled by 1e+07" in (project.folder / "results/report" / name).read_text()
    sides = ("--baseline", answer["run"], "--target", answer["run"])
    assert "scaled by 1e+07" in project.run("compare", *sides).stdout


@pytest.mark.parametrize("init", [True, False])
def test_the_users_ops_folder_is_not_ours(project, init):
    (folder := project.folder / "ops").mkdir()
    shutil.copy(KERNELS / "plain_torch.py", folder / "theirs.py")
    if init:
        (folder / "__init__.py").write_text("from ops.theirs import prod\n")
    (project.folder / "mine.py").write_text("from ops.theirs import prod\n")
    others = ("--impl", "./ops", "--impl", "mine.py")
    answer = project.check("ops", *others, "--op", "prod", "--shape", "5", "--dtype", "int8")
    by_aten = {row["impl"]: bool(row["dispatches"]) for row in answer["accuracy"]}
    assert by_aten == {"ops": False, "./ops": True, "mine": True}


@pytest.mark.parametrize("reason", ["2025-02-30", "!!bool x", "!!timestamp x", "[" * 2000])
def test_known_failures_that_yaml_cannot_read_are_refused_by_name(tmp_path, reason):
    (file := tmp_path / "known.yaml").write_text(f"- op: prod\n  reason: {reason}\n")
    with pytest.raises(HarnessError, match=r"known\.yaml is no list of known failures"):
        read(file)


def test_a_check_of_one_shape_removes_no_known_failure(project):
    project.configure("names.log_softmax = 'refuses_empty'")
    file = project.folder / "known-failures.yaml"
    file.write_text("- {op: log_softmax, kind: raised, reason: no empty input yet}\n")
    assert project.check(FAULTY, "--op=log_softmax", "--dtype=fp32", "--shape=3x4")["faults"] == []
    assert project.json("known-failures")["entries"] == 1
    assert "no empty input yet" in file.read_text()
