"""A correct kernel may round otherwise than its reference, and a fault of that size still fails."""

import sys

import pytest
import torch

import harness
from conftest import KERNELS
from harness import Op
from harness.devices.triton_internals.precisions import precisions_in
from harness.devices.vendors.adapters import adapter_for
from harness.judging.checks.calls import FunctionUnderTest
from harness.judging.checks.judge import judge

sys.path.insert(0, str(KERNELS))
import other_algorithms as kernels
from other_algorithms import CORRECT, FAULTY

_SIZES = {"M": 9, "N": 300, "K": 24, "L": 9, "S": 33, "D": 32, "T": 9, "V": 16}
_LONG = {"K": 4097, "M": 8, "N": 8}
_SHOWS_THE_FAULT = {
    "a matmul with a half accumulator": _LONG,
    "a sum with a half accumulator": {"N": 8193, "M": 33},
    "a matmul that drops its last term": _LONG | {"values": "whole"},
    "variance as a difference of squares": {"values": "offset"},
    "tanh from a sigmoid": {"values": "tiny", "M": 1},
}


def verdict(spec, function, dtype="float32", values="normal", scenario="", **sizes):
    case = spec.inputs.signatures[0].case(dtype, _SIZES | sizes)
    under_test = FunctionUnderTest(spec, function, adapter_for("cpu"))
    return judge(under_test, case.replace(values=values, scenario=scenario))


@pytest.mark.parametrize("name", CORRECT)
def test_another_algorithm_passes_forward_and_backward(name):
    spec, function, _ = CORRECT[name]
    for dtype in ("float32", "bfloat16"):
        assert verdict(spec, function, dtype, scenario="gradient").status == "pass"


@pytest.mark.parametrize("values", ["q:tiny", "q:offset", "v:nan"])
def test_a_chunked_kernel_may_underflow_overflow_and_spread_nan_in_its_sequence(values):
    outcome = verdict(kernels.RECURRENCE, kernels.chunked_recurrence, "float16", values)
    assert outcome.status == "pass"


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_of_about_that_size_fails(name):
    spec, function, dtypes = FAULTY[name]
    outcome = verdict(spec, function, dtypes[-1], **_SHOWS_THE_FAULT.get(name, {}))
    assert outcome.status == "fault"
    assert outcome.fault("wrong_value").relative_error > 0.005


def test_nan_must_not_reach_another_row():
    def leaky(x):
        return x.softmax(-1) + 0 * x.sum(0)

    assert verdict(kernels.SOFTMAX, leaky, values="nan").fault("non_finite")


def test_a_small_loss_of_digits_is_imprecise_and_has_its_size():
    op = Op("log_softmax", lambda x: x.log_softmax(-1), {"x": "M N"})
    outcome = verdict(op, lambda x: x - x.logsumexp(-1, keepdim=True), values="wide")
    assert outcome.status == "pass"
    assert 1e-8 < outcome.fault("imprecise").relative_error < 1e-5


def _added_in_any_order(x, rows, new):
    order = torch.randperm(len(rows))
    for index in order.tolist():
        x = x.index_add(0, rows[index : index + 1], new[index : index + 1])
    return x


def test_a_reference_with_atomics_may_add_in_any_order():
    example = (torch.randn(2, 16), torch.randint(2, (300,)), torch.randn(300, 16))
    op = Op("add", lambda x, rows, new: x.index_add(0, rows, new), example=example)
    case = op.inputs.signatures[0].case(
        "bfloat16", {s.name: s.example for s in op.inputs.signatures[0].sizes}
    )
    assert (
        judge(FunctionUnderTest(op, _added_in_any_order, adapter_for("cpu")), case).status == "pass"
    )


def _moe(x, logits, weights, last_of_ties=False):
    """Sends each token to two experts. The shapes of its steps depend on the routing."""
    scores = logits.softmax(-1)
    experts = scores.flip(-1).topk(2).indices if last_of_ties else scores.topk(2).indices
    experts = scores.shape[-1] - 1 - experts if last_of_ties else experts
    out = torch.zeros_like(x)
    for expert, weight in enumerate(weights):
        (tokens,) = torch.where((experts == expert).any(-1))
        out[tokens] += x[tokens] * weight * scores[tokens, expert, None]
    return out


def test_a_tie_in_a_router_leaves_only_its_token_open():
    def make(T, dtype):
        logits = torch.randn(T, 6, dtype=dtype)
        logits[:1] = 0  # a padding token, for which all experts tie
        return torch.randn(T, 8, dtype=dtype), logits, torch.randn(6, 8, dtype=dtype)

    def wrong_in_the_last_token(*args):
        out = _moe(*args, last_of_ties=True)
        out[-1] *= 1.1
        return out

    op = Op("moe", lambda x, logits, weights: _moe(x, logits, weights), make=make)
    assert verdict(op, lambda *args: _moe(*args, last_of_ties=True)).status == "pass"
    assert "at [8," in verdict(op, wrong_in_the_last_token).fault("wrong_value").actual


@pytest.mark.parametrize(
    ("ir", "precisions"),
    [
        ("%c = tt.dot %a, %b, %z, inputPrecision = tf32 : tensor<8x8xf32> * tensor<8x8xf32> -> tensor<8x8xf32>", ["tf32"]),  # noqa: E501
        ("%c = tt.dot %a, %b, %z, inputPrecision = tf32 : tensor<8x8xf16> * tensor<8x8xf16> -> tensor<8x8xf32>", []),  # noqa: E501
        ("%c = arith.addf %a, %b : tensor<64xbf16>", ["half_accumulator"]),
        ("%h = arith.truncf %a : f32\n%w = arith.extf %h : f16", ["half_accumulator"]),
        ("%w = arith.extf %x : f16 to f32\n%h = arith.truncf %w : f32 to f16", []),
    ],
)  # fmt: skip
def test_the_ir_shows_a_lower_precision(ir, precisions):
    assert precisions_in(ir) == precisions


def _adam(p, gradient, m):
    m = 0.9 * m + 0.1 * gradient.float()
    return p - 1e-3 * m / (gradient.float().abs() + 1), m


def _loss(logits, targets):
    return torch.nn.functional.cross_entropy(logits.float(), targets)


def _with_nan_at(tensor, index):
    tensor[index] = torch.nan
    return tensor


class _LastRowLost(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return torch.cat([gradient[:-1], 0 * gradient[-1:]])


def _real_faults():
    """Yield a faulty function, its reference and a call, whose error is small for its inputs."""
    torch.manual_seed(0)
    x, weights = torch.randn(129, 64).bfloat16(), 0.02 * torch.randn(64, 256).bfloat16()
    p, m = torch.randn(2, 129, 64)
    yield lambda p, gradient, m: (p.clone(), _adam(p, gradient, m)[1]), _adam, (p, x, m)
    yield lambda x, t: _loss(x, t) * 129 / 130, _loss, (x, torch.arange(129) % 64)
    with_outlier = torch.cat([1e5 * x[:1].float().sign() / 2, x[1:].float()]).half()
    yield lambda a, b: _with_nan_at(a @ b, -1), torch.mm, (with_outlier, 4 * weights.half())
    leaves = (x.clone().requires_grad_(), weights.clone().requires_grad_())
    yield lambda a, b: _LastRowLost.apply(a) @ b, torch.mm, leaves
    with_nan = _with_nan_at(x.float(), (0, 0))
    yield lambda x: (2 * x + 0 * x.sum(), x.mean()), lambda x: (2 * x, x.mean()), (with_nan,)


@pytest.mark.parametrize("number", range(5))
def test_half_precision_outliers_and_other_results_excuse_no_real_fault(number):
    function, reference, args = list(_real_faults())[number]
    with pytest.raises(AssertionError, match=r"wrong_value|non_finite|unwritten"):
        harness.assert_matches(function, reference, *args)


def test_a_backward_pass_may_start_from_the_rounded_result():
    outcome = verdict(kernels.TANH, torch.tanh, "bfloat16", "wide", "gradient")
    assert outcome.status == "pass"
