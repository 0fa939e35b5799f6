"""Arguments are pytrees, and a tensor's values may be stored as well as generated."""

import dataclasses
from typing import NamedTuple

import pytest
import torch

from harness import Op, judge
from harness.inputs.generator.fixed import fixed_cases
from harness.inputs.shrinker import shrink
from harness.model.case import LAYOUTS, STORED
from harness.model.errors import HarnessError

CPU = torch.device("cpu")


class Affine(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    affine: Affine
    scale: float = 2.0

    def __post_init__(self):
        if self.x.shape[-1] % 2:
            raise ValueError("the width must be even")


def reference(batch):
    return (batch.x * batch.affine.weight + batch.affine.bias) * batch.scale


@pytest.fixture(scope="module")
def nested():
    batch = Batch(torch.randn(3, 8), Affine(torch.randn(8), torch.randn(8)))
    return Op("affine", reference, example=batch)


def test_tensors_in_dataclasses_and_named_tuples_are_varied(nested):
    described = nested.inputs.describe()
    assert described["signatures"] == [
        "affine(batch.x: T[M, N], batch.affine.weight: T[N], batch.affine.bias: T[N], "
        "batch.scale=2.0 or 1.5)"
    ]
    assert "N: a multiple of 2" in described["sizes"][0]
    cases = fixed_cases(nested.inputs)
    assert {case.layout(2) for case in cases} == set(LAYOUTS)
    assert "batch.affine.bias:wide" in {case.values for case in cases}


def test_tensors_in_dataclasses_are_guarded_and_differentiated(nested):
    def overwrites_the_bias(batch):
        result = reference(batch)
        batch.affine.bias.zero_()
        return result

    def drops_a_gradient(batch):
        weight, bias = batch.affine
        return _Identity.apply((batch.x * weight + bias.detach() + 0 * bias) * batch.scale)

    assert judge(nested, reference, M=5, N=6, gradient=True)
    (fault,) = judge(nested, overwrites_the_bias, M=5, N=6).faults
    assert fault.kind == "input_changed"
    assert "batch.affine.bias" in fault.actual
    (fault,) = judge(nested, drops_a_gradient, M=5, N=6, gradient=True).faults
    assert "the gradient of batch.affine.bias" in fault.actual


class _Identity(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad)


def test_a_users_dataclass_is_not_registered_with_torch(nested):
    nested.inputs.describe()
    assert Batch not in torch.utils._pytree.SUPPORTED_NODES


def test_the_examples_own_values_are_a_case_and_shrink():
    x = torch.randn(8, 6).half().T
    x[1, 2] = 1234.0
    op = Op("gather", lambda x, rows: x[rows], example=(x, torch.tensor([5, 1, 1])))
    (case,) = (case for case in fixed_cases(op.inputs) if case.values == STORED)
    assert (case.dtype, case.layouts) == ("float16", ("order=1:0",))
    values, rows = op.inputs.make_tensors(case, CPU)
    assert torch.equal(values, x)
    assert rows.tolist() == [5, 1, 1]

    def has_the_value(candidate):
        return (op.inputs.make_tensors(candidate, CPU)[0] == 1234).any()

    shrunk = shrink(op.inputs, case, has_the_value, 60)
    assert shrunk.id == "gather/float32/M=2,N=3,K=1/example"
    assert op.inputs.make_tensors(shrunk, CPU)[1].tolist() == [1]  # still in range


def test_a_fault_that_only_the_examples_values_show_is_found(project):
    (project.folder / "mine.py").write_text(
        "import torch, harness\n"
        "def double(x, out):\n"
        "    return out.copy_(torch.where(x == 77.25, 0, 2 * x))\n"
        "def reference(x, out):\n"
        "    return out.copy_(2 * x)\n"
        "example = (torch.tensor([1.0, 77.25, 3.0, -1.0]), torch.empty(4))\n"
        "op = harness.Op('double', reference, example=example)\n"
    )
    answer = project.check("mine.py", "--spec", "mine.py", "--profile", "quick", "--dtype", "fp32")
    (finding,) = answer["faults"]
    assert "the example's values" in finding["suggests"]
    assert finding["repro_status"] == 1


def test_a_bug_of_ours_is_not_taken_for_a_refusal(monkeypatch):
    def broken(*args):
        raise RuntimeError("planted")

    monkeypatch.setattr("harness.inputs.domains.generate", broken)
    with pytest.raises(HarnessError, match=r"the harness has a bug: .* RuntimeError: planted"):
        Op("negate", torch.neg, example=(torch.randn(3),)).inferred()
