"""Adding up, in float64, a reduction to one number whose input is too large to store.

No part of such a call, as of a gradient norm or a loss, can be judged alone. So the tracer reads
the input block by block, and stores a few sums in its place. They give the exact result, and say
how far a correct kernel may be from it. The arithmetic is numpy's, which no library replaces.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from .host import bits_on_host, blocks_of, range_of, slice_of, values_of

Arguments = Mapping[str, Any]  # by name; those that have their default may be missing

EXACT_INTEGERS = 2**53  # float64 holds every integer up to this
_MEAN = 1  # the value of a loss's `reduction`
_MAX_SUMMED_ELEMENTS = 2**30  # more would take much of the tracer's time budget
_NLL_BLOCK_ELEMENTS = 2**22  # the elements of `nll_loss`'s input that are read at a time


class Sum(NamedTuple):
    """A result that is `(total / divisor) ** power`, where `total` adds up `length` terms.

    The 2-norm of `[3, -4]` has `total=25`, `length=2` and `power=0.5`. A result that involves no
    rounding, such as a maximum, has only a `total`.

    Attributes:
        magnitudes: The sum of the terms' absolute values.
        squares: The sum of their squares.
        serial_error: The worst error of adding them one by one in float32, if that was asked for.
    """

    total: float
    length: float = 0
    magnitudes: float = 0.0
    squares: float = 0.0
    serial_error: float = 0.0
    divisor: float = 1.0
    power: float = 1.0


def _values(tensor: torch.Tensor) -> np.ndarray:
    return values_of(bits_on_host(tensor), tensor.dtype).astype(np.float64)


def _blocks(*tensors: torch.Tensor) -> Iterator[list[np.ndarray]]:
    """Yield the same block of each tensor, in float64. The others are broadcast to the first."""
    first = tensors[0]
    for block in blocks_of(first):
        yield [_values(slice_of(x.expand(first.shape), block)) for x in tensors]


def _added(blocks: Iterable[np.ndarray], is_serial: bool) -> Sum:
    """Add up blocks of terms. With `is_serial`, also measure the error of a serial float32 sum."""
    total = count = magnitudes = squares = serial_total = serial_error = 0.0
    for terms in (block.ravel("K") for block in blocks if block.size):
        total, count = total + terms.sum(), count + terms.size
        magnitudes, squares = magnitudes + np.abs(terms).sum(), squares + np.square(terms).sum()
        if is_serial:
            narrow = terms.astype(np.float32)
            narrow[0] += serial_total
            serial_total = narrow.cumsum()[-1]
            serial_error = max(serial_error, abs(serial_total - total))
    return Sum(total, count, magnitudes, squares, serial_error)


def _extreme(x: torch.Tensor, sign: int, change: Callable[..., Any] = np.asarray) -> list[Sum]:
    """Return the maximum of `change(x)` and its first flat index. With `sign=-1`, the minimum."""
    candidates = []
    for block in blocks_of(x):
        values = sign * change(_values(slice_of(x, block)))
        inside = np.unravel_index(values.argmax(), values.shape)
        index = [part.start + at for part, at in zip(block, inside, strict=True)]
        candidates.append((np.ravel_multi_index(index, x.shape), values[inside]))
    indices, extremes = zip(*sorted(candidates), strict=True)
    best = np.argmax(extremes)  # as in torch, the first NaN wins
    return [Sum(sign * extremes[best]), Sum(indices[best])]


def _norm(x: torch.Tensor, order: float, is_serial: bool) -> Sum:
    if math.isinf(order):
        return _extreme(x, 1 if order > 0 else -1, np.abs)[0]
    terms = (np.abs(block) ** order if order else 1.0 * (block != 0) for (block,) in _blocks(x))
    return _added(terms, is_serial)._replace(power=1 / (order or 1))


def _variance_and_mean(x: torch.Tensor, correction: float, is_serial: bool) -> list[Sum]:
    mean = _added((block for (block,) in _blocks(x)), is_serial)._replace(divisor=x.numel())
    squares = (np.square(block - mean.total / x.numel()) for (block,) in _blocks(x))
    return [_added(squares, is_serial)._replace(divisor=max(x.numel() - correction, 0)), mean]


def _nll_loss(named: Arguments, is_serial: bool) -> list[Sum]:
    """Return the loss and its total weight. Each target picks one element of the input."""
    x, targets = named["self"], _values(named["target"]).astype(np.int64)
    is_counted = targets != named["ignore_index"]
    targets, picked = targets * is_counted, []
    rows = max(_NLL_BLOCK_ELEMENTS // math.prod(x.shape[1:]), 1)
    for start in range(0, len(targets), rows):
        block = slice(start, min(start + rows, len(targets)))
        bits = np.take_along_axis(bits_on_host(slice_of(x, [block])), targets[block, None], 1)
        picked.append(values_of(bits[:, 0], x.dtype).astype(np.float64))
    weights = np.ones(x.shape[1]) if named["weight"] is None else _values(named["weight"])
    weights = weights[targets][is_counted]
    loss = _added([-np.concatenate(picked)[is_counted] * weights], is_serial)
    divisor = weights.sum() if named["reduction"] == _MEAN else 1
    sums = [loss._replace(divisor=divisor), _added([weights], is_serial)]
    if is_serial and x.element_size() == 2:  # the CPU adds these up in half precision, 16 at a time
        return [s._replace(serial_error=2 * torch.finfo(x.dtype).eps * s.magnitudes) for s in sums]
    return sums


# In the losses below, `x` is a block of the input, and `y` is the same block of the target.
def _huber(x: np.ndarray, y: np.ndarray, delta: float) -> np.ndarray:
    distances = np.abs(x - y)
    return np.where(distances < delta, distances**2 / 2, delta * (distances - delta / 2))


def _smooth_l1(named: Arguments, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return _huber(x, y, beta) / beta if (beta := named.get("beta", 1.0)) else np.abs(x - y)


def _cross_entropy(named: Arguments, x: np.ndarray, y: np.ndarray, weight: Any) -> np.ndarray:
    return weight * ((y - 1) * np.maximum(np.log1p(-x), -100) - y * np.maximum(np.log(x), -100))


def _cross_entropy_of_logits(
    named: Arguments, x: np.ndarray, y: np.ndarray, weight: Any, pos_weight: Any
) -> np.ndarray:
    return weight * ((1 - y) * x + (1 + (pos_weight - 1) * y) * np.logaddexp(0, -x))


# The terms of each loss that compares two tensors element by element, and its optional weights.
_LOSSES: dict[str, tuple[Callable[..., np.ndarray], tuple[str, ...]]] = {
    "mse_loss": (lambda named, x, y: np.square(x - y), ()),
    "huber_loss": (lambda named, x, y: _huber(x, y, named.get("delta", 1.0)), ()),
    "smooth_l1_loss": (_smooth_l1, ()),
    "binary_cross_entropy": (_cross_entropy, ("weight",)),
    "binary_cross_entropy_with_logits": (_cross_entropy_of_logits, ("weight", "pos_weight")),
}
ELEMENTWISE_LOSSES = _LOSSES.keys()
NLL_LOSSES = ("nll_loss_forward", "nll_loss2d_forward")


def _elementwise_loss(op: str, named: Arguments, is_serial: bool) -> Sum:
    terms_of, optional = _LOSSES[op]
    given = [name for name in ("self", "target", *optional) if named.get(name) is not None]

    def terms() -> Iterator[np.ndarray]:
        for blocks in _blocks(*(named[name] for name in given)):
            block = dict(zip(given, blocks, strict=True))
            weights = (block.get(name, 1) for name in optional)
            yield terms_of(named, block["self"], block["target"], *weights)

    loss = _added(terms(), is_serial)
    if "cross_entropy" in op:  # a small term is the difference of two numbers as large as these
        sizes = sum((np.abs(block) + 1).sum() for (block,) in _blocks(named["self"]))
        loss = loss._replace(magnitudes=loss.magnitudes + sizes)
    return loss._replace(divisor=loss.length) if named.get("reduction", _MEAN) == _MEAN else loss


@np.errstate(all="ignore")
def sums_of(op: str, named: Arguments, is_serial: bool) -> list[Sum]:
    """Return a `Sum` for each result of a reduction to one number, or none for any other op.

    The list may go on past the results, as with the index of the maximum for `max(x)`. It is also
    empty if the input is too large, or if float64 sums could not judge the call.

    Parameters:
        op: The op's name without its namespace and overload, such as "sum".
        is_serial: Whether the kernel may add one term at a time, as some of the CPU's own do.
    """
    x, op = named["self"], op.removeprefix("_foreach_")
    x = x[0] if isinstance(x, list | tuple) else x
    if (dtype := named.get("dtype")) and torch.promote_types(x.dtype, dtype) != dtype:
        return []  # the input is first rounded to that dtype
    if x.numel() > _MAX_SUMMED_ELEMENTS and op not in NLL_LOSSES:
        return []
    if x.dtype == torch.int64 and max(map(abs, range_of(x))) >= EXACT_INTEGERS:
        return []
    if "cross_entropy" in op and x.element_size() == 2:
        return []  # PyTorch's own kernels lose small terms altogether in half precision
    if op in ("sum", "nansum", "mean"):
        blocks = (b[~np.isnan(b)] if op == "nansum" else b for (b,) in _blocks(x))
        return [_added(blocks, is_serial)._replace(divisor=x.numel() if op == "mean" else 1)]
    if op in ("dot", "vdot"):
        other = named["tensor" if op == "dot" else "other"]
        return [_added((a * b for a, b in _blocks(x, other)), is_serial)]
    if op in ("linalg_vector_norm", "norm", "count_nonzero"):
        order = 0 if op == "count_nonzero" else named.get("ord", named.get("p"))
        return [_norm(x, 2 if order is None else order, is_serial)]
    if op in ("var", "std", "var_mean", "std_mean"):
        if (correction := named.get("correction")) is None:  # older overloads have `unbiased`
            correction = int(named.get("unbiased", True))
        variance, mean = _variance_and_mean(x, correction, is_serial)
        return [variance._replace(power=0.5 if "std" in op else 1), mean]
    if op in ("max", "amax", "argmax", "min", "amin", "argmin"):
        value, index = _extreme(x, 1 if "max" in op else -1)
        return [index] if op.startswith("arg") else [value, index]
    if op == "aminmax":
        return [_extreme(x, -1)[0], _extreme(x, 1)[0]]
    if op in ("any", "all"):
        return _extreme(x, 1 if op == "any" else -1, lambda block: 1.0 * (block != 0))
    if op in NLL_LOSSES:
        return _nll_loss(named, is_serial) if x.dim() > 1 else []
    return [_elementwise_loss(op, named, is_serial)] if op in _LOSSES else []
