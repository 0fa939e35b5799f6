"""The schedule for small matrices: its kernel, and the groups that it gets for large tensors."""

import itertools
import math
import random

import pytest
import torch
from slab_checks import (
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
FAMILIES = ("normalise", "backward", "reduce")


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((101, 13, 3), torch.bfloat16),  # The last group ends within a vector.
        ((44, 16, 6), torch.float16),  # swizzled
        ((77, 12, 6), torch.float32),  # swizzled, with padded lines
        ((700, 2, 3), torch.float32),
        ((5, 127, 15), torch.float32),  # in vectors of two elements
        ((3, 65, 3), torch.float32),  # one group, which is mostly empty
    ],
)
def test_groups_are_right(ops, monkeypatch, shape, dtype):
    pose_as_nvidia(ops, monkeypatch, cores=132)
    groups_of = ops.small_slab_plans._groups
    monkeypatch.setattr(ops.small_slab_plans, "group_for", lambda *call: max(groups_of(*call)))
    check_softmaxes(ops, shape, dtype)
    check_reductions(ops, shape, dtype)


def test_a_permuted_inputs_results_are_in_their_places(ops, monkeypatch):
    pose_as_nvidia(ops, monkeypatch, cores=2)
    check_permuted_reductions(ops, (170, 16, 3), torch.float32)


def test_a_magic_number_is_exact_and_stays_within_32_bits(ops):
    numbers = torch.arange(2**14)
    for divisor in (*range(2, 300), *range(301, 2**13, 37), 2**13 - 1, 2**13):
        multiplier, shift = divmod(ops.small_slab_plans.magic_number(divisor), 32)
        assert numbers[-1] * multiplier < 2**31
        assert torch.equal(numbers * multiplier >> shift, numbers // divisor)


def random_small_slabs(draw):
    length, inner = (round(math.exp(draw.uniform(0.5, math.log(n)))) for n in (1000, 600))
    return max(1, draw.randint(2 * 10**6, 9 * 10**6) // (length * inner)), length, inner


def test_a_chosen_group_fits_its_tile(ops):
    target, draw, chosen = ops.targets.Target("nvidia", 132), random.Random(0), 0
    for family, size, _ in itertools.product(FAMILIES, (2, 4), range(300)):
        _, length, inner = shape = random_small_slabs(draw)
        if group := ops.small_slab_plans.group_for(geometry_of(ops, family, shape, size), target):
            chosen += 1
            assert 0 < group.slabs * inner <= group.block_rows
            assert group.block_rows * length <= 2**13  # as `magic_number` needs
    assert chosen > 500


@needs_gpu
@pytest.mark.parametrize("seed", range(60))
def test_random_shapes_are_right_in_groups(ops, seed):
    draw, dtype, target = seeded_gpu_case(ops, seed, "has_gather")
    for families, check in ((FAMILIES[:2], check_softmaxes), (FAMILIES[2:], check_reductions)):
        shape = draw_planned_shape(
            ops,
            lambda: random_small_slabs(draw),
            ops.small_slab_plans.group_for,
            families,
            dtype,
            target,
        )
        check(ops, shape, dtype)


@needs_gpu
def test_groups_reach_past_32_bit_offsets(ops):
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB of free GPU memory")
    slabs = torch.randn(999, 13, 3, device=DEVICE).bfloat16()
    x, total = slabs.repeat(2**31 // slabs.numel() + 2, 1, 1), slabs.double().logsumexp(1, True)
    torch.testing.assert_close(ops.log_softmax(x, 1)[-999:], (slabs - total).bfloat16())
    torch.testing.assert_close(ops.logsumexp(x, 1, True)[-999:], total.bfloat16())
