"""The strips schedule: its kernel on small tensors, and the sizes that it gets for large ones."""

import dataclasses
import itertools
import math
import random

import pytest
import torch
from slab_checks import (
    check_softmaxes,
    draw_planned_shape,
    geometry_of,
    pose_as_nvidia,
    seeded_gpu_case,
)

from conftest import DEVICE, needs_gpu

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


# The sizes are: is_narrow, parts, part_width, positions, lines, steps and vector.
@pytest.mark.parametrize(
    ("shape", "dtype", "sizes"),
    [
        ((6, 19, 9), torch.float32, (False, 4, 9, 16, 2, 3, 4)),  # with edges, and in batches
        ((3, 23, 13), torch.bfloat16, (False, 4, 13, 32, 2, 3, 4)),  # in vectors of 8 bytes
        ((2, 32, 11), torch.float16, (False, 8, 11, 32, 1, 4, 8)),  # with no edges
        ((3, 75, 3), torch.bfloat16, (True, 1, 48, 64, 1, 5, 8)),  # a slab for each program
        ((2, 99, 5), torch.float32, (True, 3, 40, 64, 1, 5, 4)),
        ((2, 7, 37), torch.bfloat16, (False, 1, 37, 32, 1, 7, 1)),  # whole rows for each thread
        ((2, 21, 22), torch.float32, (False, 1, 22, 16, 4, 6, 2)),
    ],
)
def test_strips_are_right_whether_or_not_a_wait_ends(ops, monkeypatch, shape, dtype, sizes):
    """The interpreter runs programs in turn, so only a slab's last program finds every word."""
    sizes = ops.strip_sizes.StripSizes(*sizes, warps=1, registers=0)
    monkeypatch.setattr(ops.strip_plans, "sizes_for", lambda *_: sizes)
    monkeypatch.setattr(ops.strip_plans, "MAX_POLLS", 1)
    monkeypatch.setattr(ops.geometry, "SCRATCH_BYTES", 720)
    pose_as_nvidia(ops, monkeypatch, cores=132)
    check_softmaxes(ops, shape, dtype)


def random_slabs(draw, most_bytes):
    """Return a slab count, a length and an inner size. `most_bytes` is for 2-byte elements."""
    length, inner = (round(math.exp(draw.uniform(1, math.log(n)))) for n in (40_000, 4000))
    return max(1, round(draw.uniform(9e6, most_bytes) / (2 * length * inner))), length, inner


@pytest.mark.parametrize("cores", [20, 132])
def test_the_chosen_strips_cover_a_slab_within_the_kernels_limits(ops, cores):
    target, draw, ways = ops.targets.Target("nvidia", cores), random.Random(0), set()
    for family, size, _ in itertools.product(("normalise", "backward"), (2, 4), range(500)):
        geometry = geometry_of(ops, family, random_slabs(draw, 3e8), size)
        if not (sizes := ops.strip_sizes.sizes_for(geometry, target)):
            continue
        ways.add((sizes.is_narrow, sizes.parts > 1, sizes.vector * size == 16))
        period, threads = sizes.parts * sizes.part_width, 32 * sizes.warps
        stride, slab_size = sizes.lines * period, geometry.length * geometry.inner
        assert (sizes.steps - 1) * stride < slab_size <= sizes.steps * stride
        assert period % sizes.vector == 0 and sizes.part_width % geometry.inner == 0
        assert sizes.lines * sizes.positions >= threads * sizes.vector
        assert sizes.registers < 256 and threads * sizes.registers <= 2**16
        if sizes.is_narrow or sizes.parts > 1:  # Such a slab may have edges.
            assert 2 * stride >= 64  # The steps with no mask end before them.
            assert 2 * sizes.parts * geometry.inner > sizes.entries(geometry.inner)
        if sizes.parts > 1:
            assert 2 * sizes.parts <= cores
            assert ops.strip_sizes.slabs_per_batch(sizes, geometry) > 0
    assert len(ways) == 6


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("normalise", (1, 50257, 1000)),  # It would need 33 parts.
        ("backward", (2, 24768, 1016)),
        ("normalise", (64, 1024, 1024)),  # An aligned tile holds its rows with no padding.
    ],
)
def test_half_precision_shapes_that_strips_would_slow_keep_their_tiles(ops, family, shape):
    geometry = geometry_of(ops, family, shape, 2)
    assert ops.strip_sizes.sizes_for(geometry, ops.targets.Target("nvidia", 132)) is None


def test_no_program_waits_if_pipelining_is_off(ops):
    geometry = geometry_of(ops, "normalise", (50, 3001, 301), 4)
    target = ops.targets.Target("nvidia", 132)
    assert ops.strip_sizes.sizes_for(geometry, target).parts > 1
    target = dataclasses.replace(target, pipelining=False)
    assert ops.strip_sizes.sizes_for(geometry, target) is None


@needs_gpu
@pytest.mark.parametrize("seed", range(48))
def test_random_shapes_are_right_in_strips(ops, monkeypatch, seed):
    draw, dtype, target = seeded_gpu_case(ops, seed, "has_packed_max")
    if seed % 8 == 0:  # Then a program does not wait, and so often reduces its rows alone.
        monkeypatch.setattr(ops.strip_plans, "MAX_POLLS", 0)
    families = "normalise", "backward"
    shape = draw_planned_shape(
        ops, lambda: random_slabs(draw, 8e7), ops.strip_sizes.sizes_for, families, dtype, target
    )
    check_softmaxes(ops, shape, dtype)


@needs_gpu
@pytest.mark.parametrize("shape", [(21, 3001, 301), (2001, 651, 11), (11, 37, 40_001)])
def test_strips_are_right_if_the_result_has_another_dtype(ops, shape):
    x, g = torch.randn(shape, device=DEVICE).half(), torch.rand(shape, device=DEVICE)
    y = ops.log_softmax(x, 1, half_to_float=True)
    torch.testing.assert_close(y, (x - x.double().logsumexp(1, True)).float())
    exact = g - y.double().exp() * g.double().sum(1, True)
    grad_input = ops.log_softmax_backward(g, y, 1, torch.half)
    torch.testing.assert_close(grad_input.double(), exact, rtol=1e-3, atol=1e-5)


@needs_gpu
@pytest.mark.parametrize(("length", "inner"), [(3001, 301), (651, 11), (37, 40_001)])
def test_strips_reach_past_32_bit_offsets(ops, length, inner):
    slab = torch.randn(length, inner, device=DEVICE).bfloat16()
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB of free GPU memory")
    y = ops.log_softmax(slab.repeat(2**31 // slab.numel() + 9, 1, 1), 1)
    exact = (slab - slab.double().logsumexp(0)).bfloat16()
    torch.testing.assert_close(y[-9:], exact.expand(9, -1, -1))
