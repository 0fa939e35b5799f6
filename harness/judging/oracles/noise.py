"""Noise of the size of a rounding error.

The noise is a hash of the value that is rounded, so equal values get equal errors, as they do on a
GPU: ties stay ties, and the errors of a constant input add up and do not cancel.
"""

import functools
import math
import random
import sys
from typing import NamedTuple

import numpy as np
import torch

_EXPONENT_MASK = 0x7FF << 52  # of a float64
_MANTISSA_BITS = {torch.float16: 10, torch.bfloat16: 7, torch.float32: 23, torch.float64: 52}
_UNIT_RMS = math.sqrt(3) * 2.0**-63  # scales a hash to a root mean square of 1


@functools.lru_cache(maxsize=4096, typed=True)
def _scalar(number: float) -> torch.Tensor:
    """Return a number as a tensor. An op would convert it each time, at the cost of a small op."""
    dtype = torch.int64 if isinstance(number, int) else torch.float64
    return torch.tensor(number, dtype=dtype, device="cpu")


class Noise:
    """The source of the rounding errors in one noisy replay of a reference."""

    def __init__(self, seed: int) -> None:
        self._hash_bits = random.Random(seed).getrandbits
        self._coin_bits, self._invert_coins = random.Random(seed // 2).getrandbits, seed % 2

    def coins(self, like: torch.Tensor) -> torch.Tensor:
        """Return 0 or 1 for each element.

        Seeds 2n and 2n + 1 give opposite coins, so a few replays show each element both sides.
        """
        generator = torch.Generator(like.device).manual_seed(self._coin_bits(63))
        coins = torch.randint(2, like.shape, generator=generator, device=like.device)
        return coins ^ self._invert_coins

    def _hash(self, patterns: torch.Tensor, bits: int) -> torch.Tensor:
        """Hash the top `bits` of each mantissa to a uniform number between -2^63 and 2^63.

        `patterns` is a float64 tensor that is viewed as int64.
        """
        keys = patterns & _scalar((1 << 52) - (1 << 52 - bits))
        factor, offset = self._hash_bits(63) | 1, self._hash_bits(64) - 2**63
        return torch.add(_scalar(offset), keys, alpha=factor, out=keys).double()

    def add(self, values: torch.Tensor, rms: torch.Tensor, key: torch.Tensor | None = None) -> None:
        """Add errors with the finite root mean square `rms` to `values`, in place.

        The errors are a hash of `key` if it is given, and else of the values.
        """
        if values.is_complex():
            values, rms = torch.view_as_real(values), rms[..., None]
        patterns = (values if key is None else key).view(torch.int64)
        values.addcmul_(self._hash(patterns, 52), rms, value=_UNIT_RMS)

    def round(
        self,
        values: torch.Tensor,
        dtype: torch.dtype,
        ulps: float,
        where: torch.Tensor | None = None,
    ) -> None:
        """Add errors with a root mean square of so many `ulps` of `dtype`, in place.

        `values` is in double precision. If `where` is given, only those elements of a real tensor
        change.
        """
        if values.is_complex():
            self.add(values, finite(values.abs()) * ulps * torch.finfo(dtype).eps)
            return
        info, bits = torch.finfo(dtype), _MANTISSA_BITS[dtype]
        # A GPU may flush float32's subnormal numbers to zero, but not float16's.
        smallest = info.tiny if dtype == torch.float16 else info.tiny / info.eps
        patterns, scale = values.view(torch.int64), ulps * info.eps * _UNIT_RMS
        # The power of two at or below each value, with its sign. An ulp is that times `eps`.
        power = (patterns & _scalar(_EXPONENT_MASK)).view(torch.float64)
        power = power.clamp_(smallest, sys.float_info.max).mul_(values.sign())
        if dtype.itemsize == 2:  # values that differ by less than an ulp may round alike, or not
            # The error is the sum of two hashes: one of 29 more bits than `dtype` keeps, and one of
            # only its own.
            errors = self._hash(patterns, bits + 29).add_(self._hash(patterns, bits))
            errors.mul_(_scalar(math.sqrt(0.5)))
        else:
            errors = self._hash(patterns, bits)
        values.addcmul_(errors if where is None else errors.mul_(where), power, value=scale)


class Rounding(NamedTuple):
    """A rounding, given by its RMS error: `share` times each value, but at least `least`."""

    share: float
    least: float = 0.0

    def add_to(self, values: torch.Tensor, noise: Noise | None) -> None:
        """Add this rounding's errors to `values` in place, unless `noise` is None.

        The errors of x and -x are opposite, so they cancel in a long sum.
        """
        if noise:
            x = finite(values)
            noise.add(values, x.sign() * (x.abs() * self.share).clamp(min=self.least))


def finite(x: torch.Tensor) -> torch.Tensor:
    """Return `x` with zeros for NaN and infinities, which must match exactly and need no bound."""
    return x.nan_to_num(0.0, 0.0, 0.0)


def serial_error(rows: np.ndarray) -> np.ndarray:
    """Return the largest error of any partial sum when each row is added up one term at a time.

    Three orders are tried: forwards, backwards, and with the largest term first.
    """
    largest_first = rows.copy()
    row, largest = np.arange(len(rows)), np.abs(rows).argmax(1)
    largest_first[row, largest], largest_first[:, 0] = rows[:, 0], rows[row, largest]
    wider = np.longdouble if rows.dtype == np.float64 else np.float64
    errors = [
        np.abs(order.cumsum(1) - order.cumsum(1, dtype=wider)).max(1)
        for order in (rows, rows[:, ::-1], largest_first)
    ]
    return np.max(errors, axis=0).astype(np.float64)
