"""Noise of the size of a rounding error.

It is a hash of the value that is rounded, so equal values get equal errors, as they do on a card:
ties stay ties, and the errors of a constant input add up and do not cancel.
"""

import math
import random

import numpy as np
import torch

_EXPONENT = 0x7FF << 52
_MANTISSA_BITS = {torch.float16: 10, torch.bfloat16: 7, torch.float32: 23, torch.float64: 52}
_SERIAL_ELEMENTS = 2**18


class Noise:
    def __init__(self, seed: int) -> None:
        self._draw = random.Random(seed).getrandbits
        self._toss, self._flips = random.Random(seed // 2).getrandbits, seed % 2

    def coins(self, like: torch.Tensor) -> torch.Tensor:
        """0 or 1 for each element. Seeds come in opposite pairs, so that a few give each both."""
        generator = torch.Generator(like.device).manual_seed(self._toss(63))
        return torch.randint(2, like.shape, generator=generator, device=like.device) ^ self._flips

    def _hashed(self, values: torch.Tensor, bits: int) -> torch.Tensor:
        """Uniform between -2^63 and 2^63, and a function of the top `bits` of the mantissa."""
        keys = values.view(torch.int64) & ((1 << 52) - (1 << 52 - bits))
        factor, offset = self._draw(63) | 1, self._draw(64) - 2**63
        return keys.mul_(factor).add_(offset).double()

    def add(
        self, values: torch.Tensor, size: torch.Tensor, key: torch.Tensor | None = None
    ) -> None:
        """In place, errors with a root mean square of `size`, which is finite."""
        if values.is_complex():
            values, size = torch.view_as_real(values), size[..., None]
        hashed = self._hashed(values if key is None else key, 52)
        values.addcmul_(hashed.mul_(math.sqrt(3) * 2.0**-63), size)

    def round(
        self,
        values: torch.Tensor,
        dtype: torch.dtype,
        ulps: float,
        where: torch.Tensor | None = None,
    ) -> None:
        """In place, errors with a root mean square of so many `ulps` of `dtype`."""
        if values.is_complex():
            self.add(values, finite(values.abs()) * ulps * torch.finfo(dtype).eps)
            return
        info, bits = torch.finfo(dtype), _MANTISSA_BITS[dtype]
        # A card may flush float32's subnormal numbers to zero, but not float16's.
        least = info.tiny if dtype == torch.float16 else info.tiny / info.eps
        power = (values.view(torch.int64) & _EXPONENT).view(torch.float64)
        power = power.clamp_(least, torch.finfo(torch.float64).max).mul_(values.sign())
        hashed = self._hashed(values, min(bits + 29, 52) if bits < 23 else bits)
        if bits < 23:  # values that differ by less than an ulp may round alike, or not
            hashed.add_(self._hashed(values, bits)).mul_(math.sqrt(0.5))
        hashed.mul_(ulps * info.eps * math.sqrt(3) * 2.0**-63)
        values.addcmul_(hashed if where is None else hashed.mul_(where), power)


def finite(x: torch.Tensor) -> torch.Tensor:
    """`x` with zeros for NaN and infinities, whose places are matched exactly and need no slack."""
    return x.nan_to_num(0.0, 0.0, 0.0)


def serial_error(rows: np.ndarray) -> np.ndarray:
    """The worst drift of a serial sum: forwards, backwards, and with the largest term first."""
    largest_first = rows.copy()
    each, largest = np.arange(len(rows)), np.abs(rows).argmax(1)
    largest_first[each, largest], largest_first[:, 0] = rows[:, 0], rows[each, largest]
    wider = np.longdouble if rows.dtype == np.float64 else np.float64
    drifts = [
        np.abs(order.cumsum(1) - order.cumsum(1, dtype=wider)).max(1)
        for order in (rows, rows[:, ::-1], largest_first)
    ]
    return np.max(drifts, axis=0).astype(np.float64)


def sampled_rows(count: int, length: int, most: int = 64) -> torch.Tensor:
    """Which of `count` rows to sum serially."""
    taken = max(1, min(count, most, _SERIAL_ELEMENTS // max(length, 1)))
    return torch.linspace(0, count - 1, taken, dtype=torch.float64).long()


def serial_share(rows: torch.Tensor, dtype: torch.dtype) -> float:
    """The most that a serial sum of one of the rows is off by, as a share of its terms' size.

    Like terms round alike, and small ones vanish beside a large one, so this may grow with the
    row's length and not with its root.
    """
    rows = finite(rows.double()).cpu()
    with np.errstate(all="ignore"):
        drift = torch.from_numpy(serial_error(rows.to(dtype).numpy()))
    return float(finite(drift / rows.abs().sum(1)).max())
