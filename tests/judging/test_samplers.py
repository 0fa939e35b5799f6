"""The tests of distribution, independence and seeding, as they apply to the random ops of aten."""

import pytest
import torch

from harness.devices.vendors.adapters import adapter_for
from harness.frontends.aten.op import AtenOp
from harness.frontends.aten.sampling import distribution_of
from harness.judging.checks.calls import FunctionUnderTest
from harness.judging.checks.judge import judge
from harness.judging.oracles.draws import judge_samples
from harness.model.settings import Settings
from harness.runs.planning import selection


def fault_kinds(op, arguments, draw, calls=2):
    """Return the kinds of fault in the draws of so many `calls` of `draw`."""
    torch.manual_seed(0)
    distribution = distribution_of(f"aten::{op}", arguments)
    samples = [distribution.sample({"result": draw()}) for _ in range(calls)]
    return {kind for kind, _, _ in judge_samples(samples, distribution)}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("uniform_", {"from": -3.0, "to": 5.0}),
        ("uniform_", {"from": 1000.0, "to": 1001.0}),
        ("uniform_", {"from": 2.0, "to": 2.0}),
        ("normal_", {"mean": 10.0, "std": 1.0}),
        ("normal_", {"mean": 0.0, "std": 0.0}),
        ("bernoulli_.float", {"p": 0.3}),
        ("exponential_", {"lambd": 1e4}),
    ],
)
def test_correct_draws_raise_no_alarm(op, arguments, dtype):
    def draw():
        return getattr(torch.empty(5003, dtype=dtype), op.split(".")[0])(*arguments.values())

    assert fault_kinds(op, arguments, draw, calls=4) == set()


def one_zero():
    return torch.empty(100).exponential_().index_fill(0, torch.tensor(7), 0)


def one_biased_lane():
    return (torch.rand(2000, 4) < torch.tensor([0.5, 0.5, 0.65, 0.5])).view(-1)


def test_a_mask_that_returns_after_two_calls_is_found():
    masks = iter((torch.rand(2, 1000, generator=torch.Generator()) < 0.5).repeat(2, 1))
    assert fault_kinds("bernoulli_.float", {"p": 0.5}, masks.__next__, calls=4) == {"repeats"}


@pytest.mark.parametrize(
    ("op", "draw", "kind"),
    [
        ("exponential_", one_zero, "zero_draw"),
        ("normal_", lambda: torch.randn(2**17).clamp(max=3.7), "distribution"),
        ("normal_", lambda: torch.randn(64).double(), "distribution"),
        ("uniform_", lambda: torch.rand(8).repeat(2), "repeats"),
        ("bernoulli_.float", one_biased_lane, "distribution"),
    ],
)
def test_a_subtle_fault_is_found(op, draw, kind):
    assert fault_kinds(op, {}, draw) == {kind}


@pytest.mark.parametrize("op", ["normal_", "cauchy_"])  # one for each oracle
def test_an_ignored_generator_is_found(op):
    spec = AtenOp(f"aten::{op}")
    case = next(c for c in selection.fixed_cases(Settings(), spec) if c.arg("generator"))

    def ignores_the_generator(*args, generator=None, **kwargs):
        return spec.op(*args, **kwargs)

    assert not judge(FunctionUnderTest(spec, spec.op, adapter_for("cpu")), case).faults
    assert judge(FunctionUnderTest(spec, ignores_the_generator, adapter_for("cpu")), case).fault(
        "seeding"
    )
