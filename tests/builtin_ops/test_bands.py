"""The schedule that reduces unaligned rows in whole vectors: its kernel, and the bands it gets."""

import itertools
import math
import random

import pytest
import torch
from slab_checks import (
    check_logsumexp_past_32_bit_offsets,
    check_permuted_reductions,
    check_reductions,
    geometry_of,
    pose_as_nvidia,
    seeded_gpu_case,
)
from triton.runtime.interpreter import InterpreterBuilder

from conftest import DEVICE, needs_gpu

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def use_small_bands(ops, monkeypatch, per_slab, cores):
    bands = ops.band_plans.Bands(per_slab, positions=32, lines=8, vectors=2)
    monkeypatch.setattr(ops.band_plans, "bands_for", lambda *_: bands)
    monkeypatch.setattr(ops.band_plans, "BYTES_IN_FLIGHT", 1024)
    monkeypatch.setattr(ops.small_slab_plans, "group_for", lambda *_: None)
    pose_as_nvidia(ops, monkeypatch, cores)


@pytest.mark.parametrize("cores", [1, 40])  # With many cores, programs share a band.
@pytest.mark.parametrize(
    ("shape", "dtype", "per_slab"),
    [
        ((3, 97, 49), torch.bfloat16, 2),  # The steps end just before the last line.
        ((2, 77, 26), torch.float16, 1),  # as wide as a band can be, with even shifts
        ((2, 66, 87), torch.float32, 3),  # as wide as a band can be
    ],
)
def test_bands_are_right(ops, monkeypatch, shape, dtype, per_slab, cores):
    use_small_bands(ops, monkeypatch, per_slab, cores)
    check_reductions(ops, shape, dtype)


def test_a_permuted_inputs_results_are_in_their_places(ops, monkeypatch):
    use_small_bands(ops, monkeypatch, per_slab=1, cores=8)
    check_permuted_reductions(ops, (3, 66, 21), torch.float16)


@pytest.mark.skipif(DEVICE != "cpu", reason="only the interpreter shows each load")
def test_no_vector_reaches_outside_the_tensor(ops, monkeypatch):
    def recording_load(builder, pointers, mask, *others):
        addresses.update(pointers.data[mask.data.astype(bool)].tolist())
        return load(builder, pointers, mask, *others)

    addresses, load = set(), InterpreterBuilder.create_masked_load
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", recording_load)
    use_small_bands(ops, monkeypatch, per_slab=2, cores=1)
    x = torch.ones(3, 35, 37, dtype=torch.float16)
    with ops.tuning.trying(ops.tuning.TileTrial(0)):
        ops.logsumexp(x, 1)
    assert addresses == set(range(x.data_ptr(), x.data_ptr() + x.nbytes, x.itemsize))


def random_slabs(draw):
    length, inner = (round(math.exp(draw.uniform(3, math.log(n)))) for n in (40_000, 3000))
    return max(1, draw.randint(9 * 10**6, 4 * 10**7) // (length * inner)), length, inner


def bands_of(ops, shape, size, is_product, target):
    return ops.band_plans.bands_for(geometry_of(ops, "reduce", shape, size, is_product), target)


def test_the_chosen_bands_hold_every_row_at_any_shift(ops):
    target, draw, chosen = ops.targets.Target("nvidia", 132), random.Random(0), 0
    for size, is_product, _ in itertools.product((2, 4), (False, True), range(300)):
        shape = random_slabs(draw)
        if bands := bands_of(ops, shape, size, is_product, target):
            chosen, vector = chosen + 1, 16 // size
            largest_shift = vector - math.gcd(vector, shape[2])
            assert bands.per_slab * (bands.positions - largest_shift) >= shape[2] >= vector
            assert bands.lines % vector == 0
    assert chosen > 200


@needs_gpu
@pytest.mark.parametrize("seed", range(36))
def test_random_shapes_are_right_in_bands(ops, monkeypatch, seed):
    draw, dtype, target = seeded_gpu_case(ops, seed, "has_gather")
    is_product = dtype == torch.float32 or seed % 2 == 0
    monkeypatch.setattr(ops.slab_plans, "fold_for", lambda *_: None)
    shapes = (random_slabs(draw) for _ in itertools.count())
    shape = next(s for s in shapes if bands_of(ops, s, dtype.itemsize, is_product, target))
    check_reductions(ops, shape, dtype, may_use_tiles=True)


@needs_gpu
def test_bands_reach_past_32_bit_offsets(ops):
    check_logsumexp_past_32_bit_offsets(ops, 3001, 301)
