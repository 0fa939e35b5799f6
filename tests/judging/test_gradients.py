"""The verdicts on gradients: the usual backward formulas pass, and wrong ones do not."""

import pytest
import torch

from harness import Op
from harness.devices.vendors.adapters import adapter_for
from harness.frontends.loading import load_specs
from harness.judging.checks.calls import FunctionUnderTest
from harness.judging.checks.judge import judge
from harness.model.settings import Settings
from harness.runs.planning.selection import gradient_cases


def statuses(spec, function, dtypes=None):
    under_test = FunctionUnderTest(spec, function, adapter_for("cpu"))
    cases = [c for c in gradient_cases(Settings(), spec) if not dtypes or c.dtype in dtypes]
    return {judge(under_test, case).status for case in cases}


def in_float32(function):
    def widened(*args, **kwargs):
        wide = [a.float() if torch.is_tensor(a) and a.itemsize == 2 else a for a in args]
        return function(*wide, **kwargs).to(args[0].dtype)

    return widened


def with_gradient_times(factor, function):
    def scaled(*args, **kwargs):
        result = function(*args, **kwargs)
        result.register_hook(lambda gradient: gradient * factor)
        return result.clone()

    return scaled


class ProductFromOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dim):
        output = x.float().prod(dim, keepdim=True).to(x.dtype)
        ctx.save_for_backward(x, output)
        return output

    @staticmethod
    def backward(ctx, gradient):
        x, output = ctx.saved_tensors
        return gradient * (output / x), None


def rms_norm(x, weight):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, 1e-6)


USERS_OPS = [
    Op("rms_norm", rms_norm, {"x": "full", "weight": "last"}),
    Op("row_sum", lambda x: x.sum(-1)),
    Op("softmax", lambda x: x.softmax(-1)),
    Op("scaled", lambda x, s: x * s[..., None], {"x": "full", "s": "rows"}),
    Op("layer_norm", lambda x: torch.layer_norm(x, x.shape[-1:])),
]
BUILT_IN = [load_specs()[op] for op in ("log_softmax", "safe_softmax", "logsumexp", "prod_dim")]


@pytest.mark.parametrize("spec", USERS_OPS + BUILT_IN, ids=lambda spec: spec.name)
def test_a_right_gradient_passes_and_a_slightly_wrong_one_does_not(spec):
    right = in_float32(spec.reference)
    assert statuses(spec, right) == {"pass"}
    assert "fault" in statuses(spec, with_gradient_times(1.0002, right), ["float32"])
    assert "fault" in statuses(spec, with_gradient_times(1.25, right), ["bfloat16"])


def test_a_gradient_made_from_the_rounded_output_is_right():
    specs, half = load_specs(), ["float16", "bfloat16"]
    assert statuses(specs["logsumexp"], torch.logsumexp, half) == {"pass"}
    product = lambda x, dim: ProductFromOutput.apply(x, dim).squeeze(dim)  # noqa: E731
    assert statuses(specs["prod_dim"], product, half) == {"pass"}
    assert statuses(USERS_OPS[2], USERS_OPS[2].reference, half) == {"pass"}


def test_a_gradient_that_is_left_out_is_a_fault():
    assert statuses(USERS_OPS[0], lambda x, weight: rms_norm(x, weight.detach())) >= {"fault"}


def test_an_op_with_no_gradient_is_not_checked():
    op = Op("place", lambda x: x.argmax(-1))
    assert gradient_cases(Settings(), op) == []
    assert statuses(USERS_OPS[1], lambda x: x.detach().sum(-1)) == {"not_checked"}


def test_a_softmax_may_subtract_its_maximum_under_autograd():
    def softmax(x, dim):
        exps = (x - x.amax(dim, keepdim=True)).exp()
        return exps / exps.sum(dim, keepdim=True)

    spec = load_specs()["safe_softmax"]
    for seed in range(4):
        case = spec.case((65757,), 0).replace(values="masked", scenario="gradient", seed=seed)
        assert judge(FunctionUnderTest(spec, softmax, adapter_for("cpu")), case).status == "pass"


@pytest.mark.parametrize(
    ("strides_of_second", "expected"),
    [
        (lambda first, second: second.stride(), {"pass"}),
        (lambda first, second: second.contiguous().stride(), {"pass", "fault"}),
        (lambda first, second: first.stride(), {"pass", "fault"}),
    ],
)
def test_a_later_results_grad_output_has_strides_of_its_own(strides_of_second, expected):
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x, 3 * x

        @staticmethod
        def backward(ctx, first, second):
            return 2 * first + 3 * second.as_strided(second.shape, strides_of_second(first, second))

    spec = Op("both", lambda x: (2 * x, 3 * x), {"x": "M N"}, dtypes=["float32"])
    assert statuses(spec, Both.apply) == expected
