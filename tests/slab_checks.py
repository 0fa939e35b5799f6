"""Checks of the schedules that read a middle dim with no tile from the tuning table."""

import itertools
import math
import random

import pytest
import torch

from conftest import DEVICE


def pose_as_nvidia(ops, monkeypatch, cores):
    target = ops.targets.Target("nvidia", cores, nvidia=True, has_gather=True)
    monkeypatch.setattr(ops.rowwise, "target_of", lambda device: target)


def seeded_gpu_case(ops, seed, feature):
    """Return a random generator, a dtype and the GPU's target. Skip if that lacks `feature`."""
    target = ops.targets.target_of(torch.device("cuda", 0))
    if not getattr(target, feature):
        pytest.skip(f"this schedule needs an NVIDIA GPU and a Triton with `Target.{feature}`")
    return random.Random(seed), (torch.bfloat16, torch.float16, torch.float32)[seed % 3], target


def draw_planned_shape(ops, draw_shape, planner, families, dtype, target):
    """Draw shapes until `planner` takes one in each of `families`, and return that shape."""
    while True:
        shape = draw_shape()
        geometries = (geometry_of(ops, family, shape, dtype.itemsize) for family in families)
        if all(planner(geometry, target) for geometry in geometries):
            return shape


def geometry_of(ops, family, shape, size, is_product=False):
    slabs, length, inner = shape
    sizes = family, slabs * inner, inner, length, size, 4
    return ops.geometry.RowGeometry(
        *sizes, True, False, False, is_product=is_product, divisor=math.gcd(16, inner)
    )


def check_logsumexp_past_32_bit_offsets(ops, length, inner):
    """Reduce over 2^31 elements of repeated slabs, check the last, and return the input."""
    if torch.cuda.mem_get_info()[0] < 6e9:
        pytest.skip("needs 6 GB of free GPU memory")
    slab = torch.randn(length, inner, device=DEVICE).bfloat16()
    x, exact = slab.repeat(2**31 // slab.numel() + 9, 1, 1), slab.double().logsumexp(0)
    torch.testing.assert_close(ops.logsumexp(x, 1)[-9:], exact.bfloat16().expand(9, -1))
    return x


def check_softmaxes(ops, shape, dtype):
    """Compare both softmaxes and their gradients with float64, and see that no tile is used."""
    x, g = (torch.randn(shape, device=DEVICE).to(dtype) for _ in range(2))
    g = g.abs() / 8  # Its sums neither cancel nor overflow float16.
    x[0, :-1, 0], x[0, :, 1], x[-1, -1, -1], x[-1, 0, 0] = -torch.inf, -torch.inf, torch.nan, 9
    with ops.tuning.trying(trial := ops.tuning.TileTrial(0)):
        y, p = ops.log_softmax(x, 1), ops.safe_softmax(x.requires_grad_(), 1)
        gradients = ops.log_softmax_backward(g, y, 1, dtype), *torch.autograd.grad(p, x, g)
    assert not trial.kind
    results, (x, g, y, p) = (y, p, *gradients), (t.detach().double() for t in (x, g, y, p))
    log_p = x - x.logsumexp(1, keepdim=True)
    is_masked = x.isneginf().all(1, keepdim=True)
    expected = (
        *(log_p, log_p.exp().masked_fill(is_masked, 0)),
        *(g - y.exp() * g.sum(1, True), p * (g - (g * p).sum(1, True))),
    )
    # A probability has a small relative error. The others are differences, which may cancel.
    tiny, rtol = torch.finfo(dtype).tiny, max(torch.finfo(dtype).eps, 1e-5)
    for result, exact, atol in zip(results, expected, (1e-5, tiny, 1e-4, 1e-6), strict=True):
        torch.testing.assert_close(result.double(), exact, rtol=rtol, atol=atol, equal_nan=True)


def check_permuted_reductions(ops, shape, dtype):
    """Reduce the middle dim of `shape` in each order of the dims. Some reorder the results."""
    x = torch.randn(shape, device=DEVICE).to(dtype)
    for order in itertools.permutations(range(3)):
        view, dim = x.permute(order), order.index(1)
        with ops.tuning.trying(ops.tuning.TileTrial(0)):
            total, product = ops.logsumexp(view, dim), ops.prod_dim(view.sign(), dim)
        exact = view.double().logsumexp(dim)
        torch.testing.assert_close(total.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-5)
        assert torch.equal(product, view.sign().prod(dim))


def check_reductions(ops, shape, dtype, may_use_tiles=False):
    """Compare logsumexp and prod with float64, and see that no tile is used."""
    x = torch.randn(shape, device=DEVICE).to(dtype)
    # These products are exact, and a factor that is lost or taken twice changes half of them.
    factors = torch.where(x < 0, -1.0, 1.0).to(dtype)
    factors[:, 0] *= 2
    factors[:, -1] *= 4
    factors[0, 0, 0], factors[-1, -1, -1] = 0, torch.nan
    x[0, :-1, 0], x[0, :, 1], x[-1, -1, -1], x[-1, 0, 0] = -torch.inf, -torch.inf, torch.nan, 9
    with ops.tuning.trying(trial := ops.tuning.TileTrial(0)):
        total, product = ops.logsumexp(x, 1), ops.prod_dim(factors, 1)
    assert may_use_tiles or not trial.kind
    close = {"rtol": max(torch.finfo(dtype).eps, 2e-6), "atol": 1e-5, "equal_nan": True}
    torch.testing.assert_close(total.double(), x.double().logsumexp(1), **close)
    torch.testing.assert_close(product.double(), factors.double().prod(1), **close)
