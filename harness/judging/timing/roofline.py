"""The card's own roofline: the best that aten's copy and matrix product reach on it."""

import contextlib
import functools
import statistics
from collections.abc import Mapping
from typing import Any

import torch

from ...devices.vendors.adapters import Gpu
from ..oracles.oracle import TF32, Tolerance
from ..spec import Arithmetic
from .bandwidth import bandwidth_of
from .clocks import clock_for
from .rounds import Series, sample_together

_SIDES = (4096, 8192)


def arithmetic_figures(
    card: Gpu, arithmetic: Arithmetic, tolerance: Tolerance, figures: Mapping[str, Any]
) -> dict[str, float | None]:
    """The share is of the least time that the bytes, or the matrix products, can take."""
    least_us = figures["bytes_moved"] / bandwidth_of(card).copy_gbps / 1e3
    tflops = arithmetic.flops / figures["time_us"] / 1e6
    if arithmetic.product_flops:
        peak = peak_tflops(card, arithmetic.product_dtype, TF32 in tolerance.precision)
        if peak is None:
            return {"tflops": tflops}
        least_us = max(least_us, arithmetic.product_flops / peak / 1e6)
    return {"tflops": tflops, "share_of_roofline": least_us / figures["time_us"]}


@functools.cache
def peak_tflops(card: Gpu, dtype: str, tf32: bool) -> float | None:
    """Of aten's square products in `dtype`; None if it has none."""
    before, rates = torch.get_float32_matmul_precision(), []
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    with contextlib.suppress(RuntimeError):
        for side in _SIDES if card.free_bytes() > 2**32 else (256,):
            series = Series(_product(card, getattr(torch, dtype), side), 1)
            sample_together({"": series}, clock_for(card), card)
            if series.samples:
                rates.append(2 * side**3 / statistics.median(series.per_call_us("device_s")) / 1e6)
    torch.set_float32_matmul_precision(before)
    return max(rates, default=None)


def _product(card: Gpu, dtype: torch.dtype, side: int) -> Any:
    a, b = (torch.randn(side, side, device=card.device).to(dtype) for _ in "ab")
    if dtype == torch.int8:
        return lambda _: torch._int_mm(a, b.T)
    if dtype.itemsize == 1:
        one = torch.ones((), device=card.device)
        return lambda _: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)
    return lambda _: a @ b.T
