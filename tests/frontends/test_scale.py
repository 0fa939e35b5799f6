"""`scale=` widens the bound of what an op returns, and of nothing else."""

import pytest
import torch

from harness import Op
from harness.devices.vendors.adapters import adapter_for
from harness.judging.checks.calls import FunctionUnderTest
from harness.judging.checks.judge import judge


def reference(x, total):
    total.add_(x.sum())
    return x * 2, x.sum(0)


@pytest.mark.parametrize(
    ("error_of_result", "error_of_total", "status"),
    [(0.01, 0, "pass"), (10, 0, "fault"), (0, 0.01, "fault")],
)
def test_it_takes_several_results_and_still_judges_a_changed_argument(
    error_of_result, error_of_total, status
):
    def function(x, total):
        total.add_(x.sum() + error_of_total)
        return x * 2 + error_of_result, x.sum(0)

    example = torch.randn(4, 8), torch.zeros(())
    spec = Op("f", reference, example=example, scale=lambda _, x, total: torch.full_like(x, 1e5))
    case = spec.inputs.signatures[0].case("float32")
    assert judge(FunctionUnderTest(spec, function, adapter_for("cpu")), case).status == status


@pytest.mark.parametrize(("factor", "status"), [(3, "pass"), (9, "fault")])
def test_a_reference_that_works_in_place_is_applied_once_in_float64(factor, status):
    spec = Op("f", lambda x: x.mul_(3), example=(torch.randn(4, 8),), scale=lambda _, x: x.abs())
    under_test = FunctionUnderTest(spec, lambda x: x.mul_(factor), adapter_for("cpu"))
    assert judge(under_test, spec.inputs.signatures[0].case("float64")).status == status
