"""The bound that is derived from any reference passes correct kernels and fails faulty ones."""

import collections
import dataclasses
import sys

import pytest
import torch
from torch.nn import functional as F

from conftest import KERNELS
from harness import Op
from harness.devices.vendors.adapters import adapter_for
from harness.judging.checks.calls import FunctionUnderTest
from harness.judging.checks.judge import judge
from harness.judging.contract import observe
from harness.judging.oracles.bound import flatten
from harness.judging.oracles.oracle import Tolerance
from harness.judging.oracles.two_sample import TwoSampleOracle
from harness.model.settings import Settings
from harness.runs.planning import selection

sys.path.insert(0, str(KERNELS))
from references import SPECS, to_float8

MATMUL = SPECS["square_matmul"]


def verdict(spec, function, dtype="float32", precision=(), values="normal", **sizes):
    """Return the outcome of `function` on one case of `spec` with these sizes.

    Asking only for the verdict, which runs fewer shadows, must give the same one.
    """
    case = spec.inputs.signatures[0].case(dtype, sizes).replace(values=values)
    tolerances = (Tolerance(1.0, precision, verdict_only=only) for only in (False, True))
    full, quick = (
        judge(FunctionUnderTest(spec, function, adapter_for("cpu"), each), case)
        for each in tolerances
    )
    assert (quick.status, quick.faults) == (full.status, full.faults)
    return full


def quick_outcomes(spec, function):
    """Return the outcomes of `function` on the small cases of the quick profile."""
    settings, under_test = (
        Settings(profile="quick"),
        FunctionUnderTest(spec, function, adapter_for("cpu")),
    )
    cases = selection.fixed_cases(settings, spec) + selection.gradient_cases(settings, spec)
    small = (c for c in cases if c.scenario != "streams" and spec.inputs.work(c) < 2**14)
    return (judge(under_test, case) for case in small)


@pytest.mark.parametrize("op", SPECS)
def test_a_reference_never_fails_against_itself(op):
    statuses = [outcome.status for outcome in quick_outcomes(SPECS[op], SPECS[op].reference)]
    assert set(statuses) <= {"pass", "not_checked"}
    assert statuses.count("pass") > 0.75 * len(statuses)


def test_results_are_named_alike_in_any_container():
    pair = collections.namedtuple("pair", "values indices")
    record = dataclasses.make_dataclass("record", ["a", "b"])
    x = torch.ones(2)
    assert flatten(x) == {"result": x}
    for sequence in ((x, x), [x, None], pair(x, x), x.max(0), torch.Size([1, 2])):
        assert list(flatten(sequence)) == ["result[0]", "result[1]"]
    for mapping in ({"a": x, "b": [x]}, collections.OrderedDict(a=x, b=[x]), record(x, (x,))):
        assert list(flatten([mapping])) == ["result[0]['a']", "result[0]['b'][0]"]


def last_of_equal_maxima(x):
    return x.shape[-1] - 1 - x.flip(-1).argmax(-1)


def one_scale_too_many(x):
    return {**to_float8(x), "values": to_float8(x * x.abs().pow(0.1))["values"]}


@pytest.mark.parametrize(
    ("spec", "wrong", "kind"),
    [
        (SPECS["gelu"], lambda x: F.gelu(x, approximate="tanh"), "wrong_value"),
        (SPECS["variance"], lambda x: torch.var_mean(x, -1, correction=0), "wrong_value"),
        (SPECS["loss"], lambda x, t: F.cross_entropy(x, t.clamp(min=0)), "wrong_value"),
        (SPECS["rows_at"], lambda x, rows: x[rows.clamp(min=0)], "wrong_value"),
        (SPECS["index_add"], lambda x, i, new: x.index_put((i,), x[i] + new), "wrong_value"),
        (SPECS["llama_norm"], lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), "wrong_value"),
        (SPECS["to_float8"], one_scale_too_many, "wrong_value"),
        (SPECS["int_matmul"], lambda a, b: (a.int() @ b.int()).char().int(), "wrong_value"),
        (SPECS["transpose"], lambda x: x.mT.clone(), "not_a_view"),
        (SPECS["adam_"], lambda *tensors: None, "wrong_value"),
        (SPECS["sort"], lambda x: x.sort().values, "wrong_shape"),
        (SPECS["cumsum"], lambda x: x.detach().cumsum_(-1), "input_changed"),
        (Op("argmax", lambda x: x.argmax(-1)), last_of_equal_maxima, "wrong_value"),
    ],
    ids=lambda value: value.name if isinstance(value, Op) else "",
)
def test_the_quick_profile_finds_a_fault(spec, wrong, kind):
    assert any(outcome.fault(kind) for outcome in quick_outcomes(spec, wrong))


def in_tf32(a, b):
    return torch.mm(*((x.view(torch.int32) & -(2**13)).view(torch.float32) for x in (a, b)))


def with_a_half_accumulator(a, b):
    return sum(a[:, k : k + 16] @ b[k : k + 16] for k in range(0, len(b), 16))


@pytest.mark.parametrize(
    ("function", "dtype", "precision"),
    [(in_tf32, "float32", "tf32"), (with_a_half_accumulator, "float16", "half_accumulator")],
)
def test_a_lower_precision_fails_unless_it_is_declared(function, dtype, precision):
    assert verdict(MATMUL, function, dtype, K=1025).status == "fault"
    assert verdict(MATMUL, function, dtype, (precision,), K=1025).status == "pass"
    assert verdict(MATMUL, lambda a, b: function(a, b) * 1.2, dtype, (precision,), K=1025).faults


def test_a_lower_precision_is_named_only_if_the_function_computes_in_it():
    def precision_of(function):
        (fault,) = verdict(MATMUL, function, "bfloat16", K=1025).faults
        return fault.precision or None

    assert precision_of(with_a_half_accumulator) == "half_accumulator"
    assert precision_of(lambda a, b: (a @ b) * 1.05) is None
    assert precision_of(lambda a, b: a[:, 1:] @ b[1:]) is None


def test_truncation_is_found_though_no_element_is_outside_the_bound():
    def truncated(x):
        return (F.gelu(x.float()).view(torch.int32) >> 16).short().view(torch.bfloat16)

    (fault,) = verdict(SPECS["gelu"], truncated, "bfloat16", M=16, N=64).faults
    assert "biased towards zero" in fault.actual


def test_a_term_dropped_from_a_long_sum_shows_in_whole_numbers():
    def short(a, b):
        return (a[:, :-1].float() @ b[:-1].float()).to(a.dtype)

    assert verdict(MATMUL, short, "float16", values="whole", K=4097).faults


def test_a_quantiser_may_round_either_way_only_where_noise_reaches():
    op = Op("quantise", lambda x: (x / 0.1).round().int(), {"x": "M N"})
    assert verdict(op, lambda x: (x * 10).round().int(), values="halves").status == "pass"
    assert verdict(op, lambda x: (x * 10 + 0.01).round().int(), M=64, N=64).faults


def test_a_reference_may_clamp_a_count_that_depends_on_rounded_values():
    def reference(x):
        return x / (x.cumsum(-1) > 0.5).sum(-1, keepdim=True).clamp(min=1)

    op = Op("f", reference, {"x": "M N"})
    case = op.inputs.signatures[0].case()
    assert judge(FunctionUnderTest(op, reference, adapter_for("cpu")), case).status == "pass"


def test_the_flat_side_of_a_relu_allows_for_its_operands_noise():
    op = Op("f", lambda a, b: F.layer_norm(a @ b, b.shape[1:]).relu(), {"a": "M K", "b": "K N"})

    def right(a, b):
        halves = (a[:, k::2] @ b[k::2] for k in range(2))
        return F.layer_norm(sum(halves), b.shape[1:]).relu()

    assert verdict(op, right, M=512, K=64, N=512).status == "pass"


def shifted(x, first=None):
    y = torch.empty_like(x)
    y[:, 1:] = x[:, :-1]
    if first is not None:
        y[:, 0] = first
    return y


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.bool])
def test_what_the_reference_leaves_unwritten_may_hold_anything(dtype):
    def signs(x):
        return (x > 0).to(dtype)

    spec = Op("shifted", lambda x: shifted(signs(x)), {"x": "M N"})
    for first in (None, 0, 7):
        right = verdict(spec, lambda x, first=first: shifted(signs(x), first), M=9, N=33)
        assert right.status == "pass"
    assert verdict(spec, lambda x: signs(x).roll(2, 1), M=9, N=33).fault("wrong_value")


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.uint8, torch.bool])
def test_a_result_that_is_unspecified_throughout_is_not_checked(dtype):
    def overwritten(x):
        rows = torch.zeros_like(x, dtype=torch.int64)
        return x[:1].to(dtype).scatter(0, rows, (x > 0).to(dtype))

    for reference in (overwritten, lambda x: torch.empty_like(x, dtype=dtype)):
        spec = Op("open", reference, {"x": "M N"})
        assert verdict(spec, reference, M=9, N=333).status == "not_checked"


def test_integers_cast_from_nan_are_not_checked():
    def cast(x):
        return (x * torch.nan).int()

    assert verdict(Op("cast", cast, {"x": "M N"}), cast, M=9, N=333).status == "not_checked"


def test_new_memory_that_the_reference_ignores_does_not_widen_the_bound():
    def product(a, b):
        return torch.baddbmm(a.new_empty(1, len(a), b.shape[1]), a[None], b[None], beta=0)[0]

    spec = Op("product", product, {"a": "M K", "b": "K N"})
    assert verdict(spec, torch.mm, M=9, K=5, N=33).status == "pass"
    assert verdict(spec, lambda a, b: a @ b * 1.001, M=9, K=5, N=33).fault("wrong_value")


def test_a_reference_outside_its_own_bound_sets_the_bound_and_says_so():
    op = SPECS["embedding"]  # on the CPU, its backward pass adds in half precision
    case = (
        op.inputs.signatures[0]
        .case("bfloat16", {"M": 64, "N": 64, "K": 4})
        .replace(scenario="gradient")
    )
    outcome = judge(FunctionUnderTest(op, op.reference, adapter_for("cpu")), case)
    assert (outcome.status, outcome.flags) == ("pass", ("no_worse_than_reference",))


class NewDraws(torch.autograd.Function):
    """A faulty dropout, whose backward pass draws another mask."""

    @staticmethod
    def forward(ctx, x):
        return F.dropout(x, 0.25)

    @staticmethod
    def backward(ctx, gradient):
        return F.dropout(gradient, 0.25)


def dropout(x, shape=None, share=0.75):
    return x * (torch.rand(x.shape if shape is None else shape) < share) / 0.75


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: dropout(x.float() if x.itemsize == 2 else x).to(x.dtype), None),
        (lambda x: x / 0.75, "distribution"),
        (lambda x: dropout(x, share=0.72), "distribution"),
        (lambda x: dropout(x) * 0.75, "wrong_value"),
        (lambda x: dropout(x, x.shape[1:]), "repeats"),
        (lambda x: (torch.manual_seed(1), dropout(x))[1], "distribution"),
        (NewDraws.apply, "wrong_value"),
    ],
)
def test_dropout_is_judged_by_its_draws(function, kind):
    outcomes = quick_outcomes(SPECS["dropout"], function)
    kinds = (fault.kind for outcome in outcomes for fault in outcome.faults)
    assert kind in kinds if kind else list(kinds) == []


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_unsorted_result_in_another_order_is_not_a_rounding_bias(dtype):
    def reference(x):
        return x.topk(x.shape[1] * 15 // 16, sorted=False).values

    def ascending(x):
        return reference(x).sort().values

    spec = Op("largest", reference, {"x": "M N"}, dtypes=[dtype])
    assert verdict(spec, ascending, dtype, M=64, N=256).status == "pass"


@torch.library.custom_op("shadow_tests::step", mutates_args=["a", "b"])
def custom_step(a: torch.Tensor, b: torch.Tensor, gradient: torch.Tensor) -> None:
    a.add_(gradient, alpha=-0.1)
    b.add_(gradient, alpha=-0.1)


def foreach_step(a, b, gradient):
    torch._foreach_add_([a, b], [gradient] * 2, alpha=-0.1)


def step_into_views(a, b, gradient):
    a.add_(gradient, alpha=-0.1)
    for rows in (slice(1), slice(1, None)):
        torch.addcmul(b[rows], gradient[rows], torch.tensor(1.0), value=-0.1, out=b[rows])


def step_through_a_view(a, b, gradient):
    a.add_(gradient, alpha=-0.1)
    change = torch.zeros_like(b)
    torch.asinh(gradient.sinh().flatten(), out=change.view(-1))
    b.add_(change, alpha=-0.1)


@pytest.mark.parametrize(
    "step",
    [
        foreach_step,
        lambda a, b, gradient: custom_step(a, b, gradient),
        step_into_views,
        step_through_a_view,
    ],
)
def test_every_tensor_that_a_step_writes_is_held_to_its_rounding(step):
    def stepping_b_by(rate):
        def function(a, b, gradient):
            a.copy_(a.double() - 0.1 * gradient.double())
            b.copy_(b.double() - rate * gradient.double())

        return function

    spec = Op("step", step, dict.fromkeys(["a", "b", "gradient"], "M N"), dtypes=["float32"])
    assert verdict(spec, stepping_b_by(0.1), M=8, N=33).status == "pass"
    assert verdict(spec, stepping_b_by(0.101), M=8, N=33).fault("wrong_value")


def test_a_reference_may_change_an_input_through_data():
    def sgd(p, gradient):
        p.data.add_(gradient, alpha=-0.1)

    def kernel(p, gradient):
        p.sub_(0.1 * gradient)

    spec = Op("sgd", sgd, {"p": "M N", "gradient": "M N"}, dtypes=["float32"])
    assert verdict(spec, kernel, M=8, N=33).status == "pass"
    assert verdict(spec, lambda p, gradient: None, M=8, N=33).fault("wrong_value")
    large = [torch.empty(2**12, 2**12, device="meta") for _ in range(2)]
    assert observe(lambda tensors: sgd(*tensors), large)[0].effects.changes == (0,)


@pytest.mark.parametrize(
    "finish",
    [
        lambda x, values, indices: (values / values.sum(-1, True)).half(),
        lambda x, values, indices: x.gather(1, indices).softmax(-1),
        lambda x, values, indices: (values * 2**10).long(),
    ],
)
def test_what_follows_an_unsorted_topk_may_come_in_any_order(finish):
    def router(x, is_sorted=False, largest=True):
        values, indices = x.topk(x.shape[1] // 4, largest=largest, sorted=is_sorted)
        return finish(x, values, indices), indices

    spec = Op("router", lambda x: router(x), {"x": "M N"}, dtypes=["float32"])
    assert verdict(spec, lambda x: router(x, True), M=8, N=33).status == "pass"
    wrong = verdict(spec, lambda x: (router(x, True, False)[0], router(x)[1]), M=8, N=33)
    assert wrong.fault("wrong_value")


def test_a_kept_element_that_rounding_absorbs_is_not_read_as_dropped():
    # x / 0.9 is just above half an ulp of 1, and rounds to that half, which the sum then loses.
    x = torch.full((64,), 0.9 * 2.0**-8).bfloat16() + 2.0**-16
    p = 1 - float(x[0]) / (2.0**-8 * 1.002)

    def reference(tensors, factor=1.0):
        x = tensors[0].detach().requires_grad_()
        result = x * torch.empty_like(x).bernoulli_(1 - p) / (1 - p) + tensors[1]
        (gradient,) = torch.autograd.grad(result, x, torch.full_like(x, factor))
        return {"result": result.detach(), "gradient": gradient}

    values = [torch.cat([x, torch.ones_like(x)]), torch.ones(128).bfloat16()]
    oracle = TwoSampleOracle(reference, values, Tolerance(), False, [("gradient", 0)])
    right, wrong = oracle.check([reference(values), reference(values, 1.1)])
    assert not right.faults and wrong.faults


def noisy_square(x, rows_with_gradient=None):
    rows = torch.arange(len(x))[:, None] < (rows_with_gradient or len(x))
    return x.where(rows, x.detach()).relu().square() + torch.randn_like(x)


def hard_gumbel(x):
    return F.gumbel_softmax(x, hard=True)


@pytest.mark.parametrize(
    ("reference", "function", "status"),
    [
        (noisy_square, noisy_square, "pass"),
        (noisy_square, lambda x: noisy_square(x, 6), "fault"),
        (noisy_square, lambda x: noisy_square(x.detach()) + 0 * x, "fault"),
        (hard_gumbel, hard_gumbel, "not_checked"),
    ],
)
def test_the_gradient_of_a_random_op_is_judged_by_finite_differences(reference, function, status):
    spec = Op("noisy", lambda x: reference(x), {"x": "M N"}, dtypes=["float32"])
    case = spec.inputs.signatures[0].case("float32", {"M": 8, "N": 33}).replace(scenario="gradient")
    assert judge(FunctionUnderTest(spec, function, adapter_for("cpu")), case).status == status


def test_a_dropout_that_is_switched_off_keeps_every_element_even_with_a_rate_of_1():
    def dropout(x):
        return torch.native_dropout(x, 1.0, False)

    spec = Op("dropout", dropout, {"x": "M N"}, dtypes=["float32"])
    assert verdict(spec, dropout, M=4, N=8).status == "pass"
    dropped = verdict(spec, lambda x: (x.clone(), torch.zeros_like(x).bool()), M=4, N=8)
    assert dropped.fault("wrong_value")
