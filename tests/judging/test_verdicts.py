"""Each faulty kernel is found by the fixed cases alone, and each right one passes everything."""

import functools
import sys

import pytest

from conftest import KERNELS, golden, kinds_of, needs_gpu, outcomes
from harness.devices.vendors.adapters import adapter_for
from harness.frontends.loading import load_specs
from harness.judging.checks.calls import FunctionUnderTest
from harness.judging.checks.judge import judge
from harness.model.faults import NO_ROOM
from harness.model.settings import Settings
from harness.runs.planning import selection

sys.path.insert(0, str(KERNELS))
import faulty_torch


@functools.cache
def fixed_cases(op):
    return {case.id: case for case in selection.fixed_cases(Settings(), load_specs()[op])}


@pytest.mark.parametrize("name", faulty_torch.FAULTY)
def test_fault_in_pytorch_code_is_found(name):
    (op, kind), (case_id, kinds) = faulty_torch.FAULTY[name], golden("verdicts")[name]
    under_test = FunctionUnderTest(
        load_specs()[op], getattr(faulty_torch, name), adapter_for("cpu")
    )
    tries = (
        judge(under_test, fixed_cases(op)[case_id]) for _ in range(11)
    )  # one errs now and then
    assert sorted(f.kind for f in next(each for each in tries if each.faults).faults) == kinds
    assert kind in kinds


@pytest.mark.parametrize("name", golden("triton_verdicts"))
def test_fault_in_a_triton_kernel_is_found(name):
    (function, vendor), (case_id, kind, words) = name.split(" on "), golden("triton_verdicts")[name]
    op = case_id.split("/")[0]
    where = (KERNELS / "faulty_triton.py", [fixed_cases(op)[case_id]], vendor, vendor != "cpu")
    (outcome,) = outcomes(*where, **{op: function})
    assert words in outcome.fault(kind).actual


@needs_gpu
@pytest.mark.parametrize(
    ("function", "kinds", "wanted"),
    [
        ("offsets_in_int32", ["crash", "unwritten"], lambda case: case.numel > 2**31),
        ("on_default_stream", ["stream"], lambda case: case.scenario == "streams"),
        ("scratch_shared_between_streams", ["stream"], lambda case: case.scenario == "streams"),
        ("rows_on_second_axis", ["launch_limit"], lambda case: 70000 in case.shape),
        ("store_without_mask", ["stray_write"], lambda case: case.shape == (5, 37)),
        ("loses_the_context", ["crash"], lambda case: case.shape == (8, 16)),
    ],
)
def test_fault_that_needs_a_card_is_found(function, kinds, wanted):
    cases = list(filter(wanted, selection.fixed_cases(Settings(), load_specs()["log_softmax"])))
    judged = list(outcomes(KERNELS / "faulty_triton.py", cases[:2], "cuda", log_softmax=function))
    if all(outcome.reason.startswith(NO_ROOM) for outcome in judged):
        pytest.skip(judged[0].reason)
    assert any(outcome.fault(kind) for outcome in judged for kind in kinds), judged


@pytest.mark.parametrize("impl", ["plain_torch", "serial_sums", "written_for_cuda"])
def test_right_implementation_passes(project, impl):
    profile = "quick" if impl == "plain_torch" else "default"  # it has all the built-in ops
    answer = project.check(KERNELS / f"{impl}.py", "--seed", 1, "--profile", profile)
    assert answer["faults"] == []
    assert answer["exit_status"] == 0
    assert all(row["pass"] > 50 for row in answer["accuracy"] if row["provided"])
    by_aten = {row["op"] for row in answer["accuracy"] if row["dispatches"]}
    assert ("log_softmax" in by_aten) == (impl != "written_for_cuda")


def test_what_needs_a_card_is_listed_as_not_checked(project):
    answer = project.check(KERNELS / "plain_torch.py", "--op", "prod", "--dtype", "bf16,fp32")
    reasons = " ".join(answer["not_checked"])
    assert all(words in reasons for words in ("2^31", "grids", "streams"))
    assert kinds_of(answer) == set()
