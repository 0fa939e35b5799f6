"""The memory guards leave a correct function correct, and blame the right line."""

import pytest
import torch

import harness
from harness.devices.vendors.adapters import adapter_for
from harness.judging.checks.calls import FunctionUnderTest
from harness.judging.checks.guards import AllowingGrowth
from harness.judging.checks.judge import judge
from harness.model.faults import Kind, Status

DOUBLE = harness.Op("double", lambda x: x * 2, {"x": "N"}, dtypes=["float32"])


def judged(function, size=33):
    case = DOUBLE.inputs.signatures[0].case("float32", {"N": size})
    return judge(FunctionUnderTest(DOUBLE, function, adapter_for("cpu")), case)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.empty(1).resize_(x.shape).copy_(x * 2),
        lambda x: torch.mul(x, 2, out=torch.empty(1)),
        lambda x: x + x * torch.ones(1).resize_(99)[0],
    ],
)
def test_a_new_tensor_may_be_enlarged(function):
    assert judged(function).status is Status.PASS


def doubling_in_a_workspace():
    """Return a function that keeps the tensor of its first call, and resizes it in later ones."""
    kept = []

    def double(x):
        if not kept:
            kept.append(torch.empty_like(x))
        return kept[0].resize_(x.shape).copy_(x) * 2

    return double


def test_a_workspace_from_an_earlier_call_may_be_enlarged():
    double = doubling_in_a_workspace()
    assert [judged(double, size).status for size in (3, 33)] == [Status.PASS] * 2


def test_an_input_may_not_be_enlarged():
    assert judged(lambda x: x.resize_(99)[:33] * 2).fault(Kind.RAISED)


def test_an_operator_that_only_reads_an_input_is_not_blamed_for_changing_it():
    def shifted(x):
        result = x >> 4
        x.add_(1)
        return result

    spec = harness.Op("shift", lambda x: x >> 4, example=(torch.arange(33, dtype=torch.int32),))
    case = spec.inputs.signatures[0].case()
    outcome = judge(FunctionUnderTest(spec, shifted, adapter_for("cpu")), case)
    assert outcome.fault(Kind.INPUT_CHANGED).where[0].source == "x.add_(1)"


def test_a_workspace_from_a_guarded_call_may_be_enlarged_in_an_unguarded_one():
    double = doubling_in_a_workspace()
    assert judged(double).status is Status.PASS
    with AllowingGrowth():
        assert torch.equal(double(torch.ones(999)), torch.full((999,), 2.0))
