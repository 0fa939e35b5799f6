"""Users' ops that are described by `full`, `last` and `rows`."""

import pytest
import torch

from conftest import EXAMPLE, ON_THE_EXAMPLE
from harness import Op
from harness.devices.vendors.adapters import adapter_for
from harness.inputs.generator.fixed import fixed_cases
from harness.judging.checks.calls import FunctionUnderTest
from harness.judging.checks.judge import judge


def test_the_worked_example_is_checked_timed_and_reported(project):
    answer = project.json("run", *ON_THE_EXAMPLE, "--profile", "quick", "--dtype", "fp16")
    assert (answer["exit_status"], answer["faults"]) == (0, [])
    assert answer["accuracy"][0]["pass"] > 5
    assert answer["latency"][0]["pass"] > 0


def test_a_fault_in_the_users_own_op_is_found(project):
    source = EXAMPLE.read_text()
    (project.folder / "mine.py").write_text(source.replace("x.contiguous()", "x"))
    (project.folder / "c.csv").write_text("op,shape,dtype,strides\nrms_norm,3x5,fp32,1x3\n")
    answer = project.check("mine.py", "--spec", "mine.py", "--op", "rms_norm", "--cases", "c.csv")
    assert "a strided x" in answer["faults"][0]["suggests"]


@pytest.mark.parametrize(
    ("variance", "shape", "values", "right"),
    [
        (lambda x, mean: (x - mean).square().mean(-1, True), (70000, 3), "positive", True),
        (lambda x, mean: (x - mean).square().mean(-1, True), (5, 37), "offset", True),
        (lambda x, mean: x.square().mean(-1, True) - mean * mean, (5, 37), "offset", False),
    ],
)
def test_the_bound_of_a_users_op_follows_its_conditioning(variance, shape, values, right):
    def layer_norm(x):
        mean = x.mean(-1, True)
        return (x - mean) * (variance(x, mean) + 1e-5).rsqrt()

    op = Op("layer_norm", lambda x: torch.layer_norm(x, x.shape[-1:]))
    outcome = judge(
        FunctionUnderTest(op, layer_norm, adapter_for("cpu")),
        op.inputs.case(shape).replace(values=values),
    )
    assert values in op.inputs.distributions
    assert (outcome.status == "pass") == right


def test_a_serial_sum_is_right_in_a_users_op():
    op = Op("cumsum", lambda x: x.cumsum(-1))
    serial = FunctionUnderTest(
        op, lambda x: torch.from_numpy(x.numpy().cumsum(-1)), adapter_for("cpu")
    )
    assert judge(serial, op.inputs.case((2, 70001)).replace(values="offset")).status == "pass"


def test_an_op_that_sums_nothing_gets_no_slack_for_a_sum():
    op = Op("silu", torch.nn.functional.silu)
    case = op.inputs.case((3, 66000)).replace(values="offset")
    for factor, status in ((1, "pass"), (1.00005, "fault")):
        under_test = FunctionUnderTest(
            op, lambda x, f=factor: x * x.sigmoid() * f, adapter_for("cpu")
        )
        assert judge(under_test, case).status == status


def test_one_element_dropped_from_a_very_long_row_of_a_users_op_shows():
    def normalised(x, most=None):
        return x * (x[..., :most].square().sum(-1, True) / x.shape[-1] + 1e-6).rsqrt()

    op = Op("rms_norm", normalised)
    under_test = FunctionUnderTest(op, lambda x: normalised(x, 2**20), adapter_for("cpu"))
    cases = [case for case in fixed_cases(op.inputs) if case.shape == (1, 2**20 + 1)]
    assert "fault" in {judge(under_test, case).status for case in cases}
