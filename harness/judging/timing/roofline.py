"""The GPU's measured roofline: the best that aten's copy and matrix product reach on it."""

import contextlib
import functools
import statistics
from collections.abc import Mapping
from typing import Any

import torch

from ...devices.vendors.adapters import Gpu
from ...model.faults import TF32
from ..oracles.oracle import Tolerance
from ..spec import Arithmetic
from .bandwidth import bandwidth_of
from .clocks import clock_for
from .rounds import TimedFunction, sample_together

_MATRIX_SIZES = (4096, 8192)  # the sides of the square matrices that are multiplied


def arithmetic_figures(
    gpu: Gpu, arithmetic: Arithmetic, tolerance: Tolerance, figures: Mapping[str, Any]
) -> dict[str, float | None]:
    """Return a timing's TFLOP/s and its share of the roofline.

    The share is the least time that the bytes or the matrix products need, over the measured time.
    It is left out if either rate could not be measured here. `figures` has the measured `time_us`
    and `bytes_moved`, and `tolerance` says whether the user allows TF32.
    """
    tflops = arithmetic.flops / figures["time_us"] / 1e6
    if not (copy_gbps := bandwidth_of(gpu).copy_gbps):  # every sample of the copy was dropped
        return {"tflops": tflops}
    least_us = figures["bytes_moved"] / copy_gbps / 1e3
    if arithmetic.product_flops:
        peak = peak_tflops(gpu, arithmetic.product_dtype, TF32 in tolerance.precision)
        if peak is None:
            return {"tflops": tflops}
        least_us = max(least_us, arithmetic.product_flops / peak / 1e6)
    return {"tflops": tflops, "share_of_roofline": least_us / figures["time_us"]}


@functools.cache
def peak_tflops(gpu: Gpu, dtype: str, tf32: bool) -> float | None:
    """Return the best TFLOP/s of aten's square matrix products in `dtype`, or None if none runs."""
    before, rates = torch.get_float32_matmul_precision(), []
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    with contextlib.suppress(RuntimeError):
        for size in _MATRIX_SIZES if gpu.free_bytes() > 2**32 else (256,):
            timed = TimedFunction(_product(gpu, getattr(torch, dtype), size), 1)
            sample_together([timed], clock_for(gpu), gpu)
            if timed.samples:
                rates.append(2 * size**3 / statistics.median(timed.per_call_us("device_s")) / 1e6)
    torch.set_float32_matmul_precision(before)
    return max(rates, default=None)


def _product(gpu: Gpu, dtype: torch.dtype, size: int) -> Any:
    """Return a function that multiplies two random square matrices of `dtype`."""
    a, b = (torch.randn(size, size, device=gpu.device).to(dtype) for _ in "ab")
    if dtype == torch.int8:
        return lambda _: torch._int_mm(a, b.T)
    if dtype.itemsize == 1:  # float8
        one = torch.ones((), device=gpu.device)
        return lambda _: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)
    return lambda _: a @ b.T
