"""What an example has only by chance, or because `arange` filled it, is no rule for its cases.

What it has on purpose is kept, so that a kernel which relies on it passes.
"""

import pytest
import torch
from test_structured_inputs import CPU, cases_of, first_failure
from torch import arange, eye, linspace, ones, randn, tensor, zeros
from torch.nn import functional as F

from harness import Op


def op_of(reference, *example):
    return Op("op", reference, example=example, dtypes=["float32"])


def last_inputs(op):
    """Return the last tensor of each of the op's quick cases that has elements."""
    small = (case for case in cases_of(op) if op.inputs.work(case) < 2**16)
    tensors = [op.inputs.make_tensors(case, CPU)[-1] for case in small]
    return [each for each in tensors if each.numel()]


def maximum(x):
    return x.amax(-1)


def ignores_nothing(logits, target):
    return F.cross_entropy(logits, target.clamp(min=0))


def adds_once(x, new, index):
    return x.index_put((index,), x[index] + new)


def group_sums(x, groups):
    return torch.stack([x.where((groups == group)[:, None], 0).sum(0) for group in range(4)])


def decayed_sums(x, log_decay):
    return (x * log_decay.cumsum(1).exp()).cumsum(1)


RAMP = arange(32.0).view(4, 8)
RIGHT_ON_THE_EXAMPLE_ALONE = {
    "arange": (maximum, lambda x: x[:, -1] + 0 * maximum(x), (RAMP,)),
    "linspace": (maximum, lambda x: x[:, -1] + 0 * maximum(x), (linspace(-1, 1, 32).view(4, 8),)),
    "negative arange": (torch.abs, torch.neg, (-RAMP,)),
    "negative ones": (torch.abs, torch.neg, (-ones(4, 8),)),
    "identity": (torch.mm, lambda a, b: a @ b.abs(), (randn(4, 8), eye(8))),
    "arange of labels": (F.cross_entropy, ignores_nothing, (randn(8, 8), arange(8))),
    "sorted labels": (
        F.cross_entropy,
        ignores_nothing,
        (randn(8, 16), tensor([0, 1, 1, 4, 7, 9, 9, 14])),
    ),
    "arange of indices": (
        lambda x, index: x[index],
        lambda x, index: x[index.sort().values],
        (randn(8, 16), arange(8)),
    ),
    "arange of every row": (
        lambda x, new, index: x.index_add(0, index, new),
        adds_once,
        (randn(8, 16), randn(8, 16), arange(8)),
    ),
}


@pytest.mark.parametrize("name", RIGHT_ON_THE_EXAMPLE_ALONE)
def test_a_function_that_relies_on_a_coincidence_fails(name):
    reference, wrong, example = RIGHT_ON_THE_EXAMPLE_ALONE[name]
    torch.testing.assert_close(wrong(*example), reference(*example))
    failure = first_failure(op_of(reference, *example), wrong)
    assert failure and min(failure.shape) > 0


SORTED_ON_PURPOSE = {
    "three boundaries": (torch.bucketize, (randn(4, 8), tensor([-1.0, 0, 2]))),
    "integer boundaries": (torch.bucketize, (torch.randint(20, (4, 8)), tensor([1, 5, 9]))),
    "even edges": (lambda x, edges: (x[..., None] >= edges).sum(-1), (RAMP, linspace(0, 30, 9))),
    "merge": (
        lambda a, b: torch.cat([a, b]).sort().values,
        (randn(12).sort().values, randn(9).sort().values),
    ),
    "groups": (group_sums, (randn(8, 16), tensor([0, 0, 1, 1, 1, 2, 3, 3]))),
}


@pytest.mark.parametrize("name", SORTED_ON_PURPOSE)
def test_what_is_sorted_on_purpose_stays_sorted(name):
    reference, example = SORTED_ON_PURPOSE[name]
    inputs = last_inputs(op_of(reference, *example))
    assert any(len(values.unique()) > 2 for values in inputs)
    assert all(torch.equal(values, values.sort().values) for values in inputs)


def test_sorted_groups_keep_their_padding_last():
    inputs = last_inputs(op_of(group_sums, randn(10, 16), tensor([0, 0, 1, 1, 1, 2, 3, 3, -1, -1])))
    assert any((groups == -1).any() for groups in inputs)
    assert all((groups.where(groups >= 0, 4).diff() >= 0).all() for groups in inputs)


@pytest.mark.parametrize("slots", [arange(6), tensor([0, 1, 3, 4, 8, 9])], ids=["arange", "sorted"])
def test_rising_slots_that_are_written_never_repeat(slots):
    op = op_of(lambda x, new, at: x.index_copy(0, at, new), randn(12, 16), randn(6, 16), slots)
    inputs = last_inputs(op)
    assert inputs and all(len(at.unique()) == len(at) for at in inputs)


@pytest.mark.parametrize("log_decay", [zeros(4, 16), -0.1 * ones(4, 16)], ids=["zeros", "full"])
def test_a_constant_that_must_be_a_log_decay_is_one(log_decay):
    inputs = last_inputs(op_of(decayed_sums, randn(4, 16), log_decay))
    assert any(values.min() < 0 for values in inputs)
    assert all(values.max() <= 0 for values in inputs)


@pytest.mark.parametrize(
    ("reference", "example"),
    [
        (lambda x, c: (x[..., None] - c).abs().argmin(-1), (RAMP / 16 - 1, linspace(-1, 1, 8))),
        (lambda x: x.median(-1).values, (randn(4, 15),)),
    ],
    ids=["codebook", "median"],
)
def test_a_size_varies_although_a_repeated_value_changes_no_result(reference, example):
    assert len({values.shape[-1] for values in last_inputs(op_of(reference, *example))}) > 3


@pytest.mark.parametrize("mask", [ones(4, 8), RAMP % 2], ids=["ones", "mixed"])
def test_integers_that_are_compared_with_zero_are_not_all_zero(mask):
    op = op_of(lambda x, mask: x.masked_fill(mask == 0, 0), randn(4, 8), mask.long())
    values = torch.cat([each.flatten() for each in last_inputs(op)])
    assert set(values.tolist()) == {0, 1}
    assert 0.3 < values.float().mean() < 0.7


@pytest.mark.parametrize(
    ("reference", "integers"),
    [
        (lambda x, counts: x.repeat_interleave(counts, 0), ones(4).long()),
        (lambda x, weights: x @ weights.to(x.dtype), zeros(8, 6).char()),
    ],
    ids=["repeats", "weights"],
)
def test_integers_that_are_all_equal_in_the_example_differ_at_other_sizes(reference, integers):
    inputs = last_inputs(op_of(reference, randn(4, 8), integers))
    long = [values for values in inputs if len(values) > 1000]
    assert long and all(len(values.unique()) > 1 for values in long)


def scaled_by_group(x, group_size):
    groups = x.reshape(-1, group_size)
    return (groups / groups.abs().amax(-1, keepdim=True)).view_as(x)


@pytest.mark.parametrize("rows", [4, 32])
def test_a_row_holds_whole_groups_however_round_the_examples_row_count_is(rows):
    op = op_of(scaled_by_group, randn(rows, 128), 32)
    assert op.inputs.describe()["sizes"] == [["M: any", "N: a multiple of 32"]]


@pytest.mark.parametrize(("group_size", "values"), [(32, "32 or 16 or 8"), (6, "6 or 3 or 2")])
def test_a_number_that_must_divide_a_size_gets_values_that_always_do(group_size, values):
    op = op_of(scaled_by_group, randn(5, 192), group_size)
    assert f"group_size={values})" in op.inputs.describe()["signatures"][0]


@pytest.mark.parametrize(
    "reference",
    [
        lambda ids, experts: torch.bincount(ids, minlength=experts),
        lambda ids, experts: torch.stack([(ids == n).sum() for n in range(experts)]),
    ],
    ids=["bincount", "loop"],
)
def test_ids_stay_below_the_number_of_experts(reference):
    op = op_of(reference, tensor([3, 0, 7, 7, 2, 5, 1, 0, 3]), 8)
    for case in cases_of(op):
        (ids,) = op.inputs.make_tensors(case, CPU)
        assert ((ids >= 0) & (ids < (case.arg("experts") or 8))).all(), case.id


@pytest.mark.parametrize(
    "bias",
    [torch.full((8, 8), -1e9).triu(1), arange(4096.0).view(64, 64)],
    ids=["mask", "arange"],
)
def test_a_filling_with_large_values_does_not_saturate_every_softmax(bias):
    op = op_of(lambda x, bias: (x + bias).softmax(-1), torch.randn_like(bias), bias)
    x, bias = op.inputs.make_tensors(op.inputs.signatures[0].case(sizes={"N": 65}), CPU)
    assert (x + bias).softmax(-1).max() < 0.9


@pytest.mark.parametrize(
    "fill", [lambda: randn(64).sort().values, lambda: 1.2 * torch.rand(32)], ids=["sorted", "rand"]
)
def test_what_make_has_sorted_or_kept_positive_is_not_taken_for_randn(fill):
    op = Op("op", lambda x, y: x[:, None] * y, make=lambda N: (randn(N), fill()))
    assert not any(case.values.startswith("y:") for case in cases_of(op))


def test_a_short_vector_that_make_takes_from_randn_gets_special_values():
    op = Op("op", torch.relu, make=lambda N: (randn(N),), dtypes=["float32"])
    assert {"nan", "wide", "ties"} <= {case.values for case in cases_of(op)}
