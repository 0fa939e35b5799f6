"""The schedule that reads matrices of a few columns as flat arrays: its kernels, and its folds."""

import itertools
import math
import random

import pytest
import torch
from slab_checks import (
    check_logsumexp_past_32_bit_offsets,
    check_permuted_reductions,
    check_reductions,
    check_softmaxes,
    draw_planned_shape,
    geometry_of,
    pose_as_nvidia,
    seeded_gpu_case,
)

from conftest import DEVICE, needs_gpu

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def use_small_folds(ops, monkeypatch, splits):
    def fold_for(geometry, target):
        vector = 16 // geometry.element_bytes
        period = 32 * vector - 32 * vector % math.lcm(geometry.inner, vector)
        return ops.slab_plans.Fold(1, 1, 32 * vector, period, lines=2, splits=splits)

    monkeypatch.setattr(ops.slab_plans, "fold_for", fold_for)
    pose_as_nvidia(ops, monkeypatch, cores=2)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 301, 3), torch.float32),
        ((2, 131, 13), torch.bfloat16),
        ((3, 35, 40), torch.float16),  # An edge has fewer elements than there are rows.
        ((2, 64, 8), torch.float32),  # with no edges and no padding
    ],
)
def test_flat_slabs_are_right(ops, monkeypatch, shape, dtype, splits):
    use_small_folds(ops, monkeypatch, splits)
    check_reductions(ops, shape, dtype)
    check_softmaxes(ops, shape, dtype)


@pytest.mark.parametrize("splits", [1, 2])
def test_a_permuted_inputs_results_are_in_their_places(ops, monkeypatch, splits):
    use_small_folds(ops, monkeypatch, splits)
    check_permuted_reductions(ops, (3, 66, 7), torch.float16)


def test_a_flat_product_is_cast_first(ops, monkeypatch):
    use_small_folds(ops, monkeypatch, splits=1)
    x = torch.full((2, 333, 3), 1 + 2**-12, device=DEVICE)  # In float16, each factor is 1.
    with ops.tuning.trying(trial := ops.tuning.TileTrial(0)):
        assert ops.prod_dim(x, 1, dtype=torch.float16).eq(1).all()
    assert not trial.kind


def random_slabs(draw):
    length, inner = (round(math.exp(draw.uniform(0.5, math.log(n)))) for n in (10**6, 300))
    return max(1, draw.randint(2 * 10**7, 5 * 10**7) // (length * inner)), length, inner


@pytest.mark.parametrize("cores", [20, 132])
def test_the_chosen_folds_keep_within_the_kernels_limits(ops, cores):
    target, draw, ways = ops.targets.Target("nvidia", cores), random.Random(0), set()
    for family, size, _ in itertools.product(("reduce", "normalise"), (2, 4), range(500)):
        is_product = family == "reduce" and size == 2
        geometry = geometry_of(ops, family, random_slabs(draw), size, is_product)
        if not (fold := ops.slab_plans.fold_for(geometry, target)):
            continue
        ways.add((family, fold.splits > 1))
        assert 0 < fold.period <= fold.positions == 32 * fold.warps * 16 // size
        assert fold.period % geometry.inner == fold.period * size % 16 == 0
        assert geometry.slab_size >= 64  # Its two edges do not overlap.
        if fold.splits > 1:
            block_rows = ops.integers.next_power_of_2(geometry.inner)
            assert geometry.slabs * (1 + fold.splits) * 8 * block_rows <= geometry.max_scratch_bytes
    assert ways == {("reduce", False), ("reduce", True), ("normalise", True)}


@needs_gpu
@pytest.mark.parametrize("seed", range(36))
def test_random_shapes_are_reduced_right_as_flat_arrays(ops, seed):
    draw, dtype, target = seeded_gpu_case(ops, seed, "has_gather")
    shape = draw_planned_shape(
        ops, lambda: random_slabs(draw), ops.slab_plans.fold_for, ["reduce"], dtype, target
    )
    check_reductions(ops, shape, dtype, may_use_tiles=True)


@needs_gpu
def test_flat_slabs_reach_past_32_bit_offsets(ops):
    x = check_logsumexp_past_32_bit_offsets(ops, 3001, 11)
    x[-1, -1] = 99  # As one slab, only its last line counts.
    assert ops.logsumexp(x.view(-1, 11), 0).eq(99).all()


@needs_gpu
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 900_001, 7), torch.bfloat16),
        ((1, 300_007, 61), torch.float16),
        ((2, 1_400_001, 3), torch.float32),
        ((1, 900_001, 20), torch.bfloat16),
    ],
)
def test_a_few_huge_rows_are_right(ops, shape, dtype):
    x, g = (torch.randn(shape, dtype=dtype, device="cuda") for _ in range(2))
    g = g.abs() / 64  # Its sums neither cancel nor overflow float16.
    x[0, :-1, 0], x[-1, -1, -1], x[-1, 0, 1] = -torch.inf, torch.nan, 20
    y = ops.log_softmax(x, 1)
    actual = (y, ops.logsumexp(x, 1), ops.log_softmax_backward(g, y, 1, dtype))
    x, g = x.double(), g.double()
    total = x.logsumexp(1, keepdim=True)
    expected = (x - total, total[:, 0], g - y.double().exp() * g.sum(1, True))
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    for result, exact in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            result, exact.to(dtype), rtol=tolerance, atol=tolerance, equal_nan=True
        )
