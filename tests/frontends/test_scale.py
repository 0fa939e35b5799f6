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
