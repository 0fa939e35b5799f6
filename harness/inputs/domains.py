"""Making the values of a tensor parameter, so that they lie in its domain.

A domain is the set of values that a tensor may hold, such as positive numbers, indices or offsets.
An input distribution is a named rule for filling a tensor, and `PLAIN` is the default one.
"""

import math
from collections.abc import Sequence

import torch

from . import integers, partitions
from .distributions import (
    GATE_EDGES,
    INTEGER_DISTRIBUTIONS,
    LOG_DECAY_EDGES,
    Elements,
    make_values,
    whole_tiles_length,
)
from .parameters import PARTS, Distinct, Domain, TensorParameter
from .request import SEED_STEP, TensorRequest

PLAIN = "normal"
# These distributions are given to one tensor at a time. With large values in two tensors at once,
# their product would be too inexact to judge.
_FOR_ONE_TENSOR_AT_A_TIME = (
    "peak",
    "spike",
    "wide",
    "thousands",
    "negative",
    "offset",
    "zero_rows",
    "tiny",
)
# These are given to all of a call's tensors at once, and never to one alone.
ONLY_FOR_ALL_TENSORS = ("positive", "ties", "halves", "whole", "constant")
FOR_ALL_TENSORS = (*ONLY_FOR_ALL_TENSORS, "tiny", "zero_rows")
# The distributions to try besides the plain one, by a tensor's domain.
_BY_DOMAIN = {
    Domain.POSITIVE: ("wide", "tiny", "constant"),
    Domain.PROBABILITIES: ("peak", "constant"),
    Domain.GATE: GATE_EDGES,
    Domain.LOG_DECAY: LOG_DECAY_EDGES,
    Domain.UNIT_NORM: ("peak", "constant"),
    Domain.SORTED: ("ties",),
    Domain.INTEGERS: ("ends", "ties"),
    Domain.MASK: ("masked_start", "masked_end", "masked_rows"),
}
# The same for a tensor of indices, by which of them must differ.
_BY_DISTINCTNESS = {
    Distinct.NO: ("repeated", "ends"),
    Distinct.WITHIN_ROWS: ("one_takes_all", "skewed"),
    Distinct.ALL: ("ascending", "descending"),
    Distinct.PERMUTATION: ("ascending", "descending"),
}
# The edge cases of offsets, lengths and indices, such as an empty sequence. They need a case with
# several sequences that are each several tiles long.
STRUCTURE_EDGES = {
    *(*partitions.SPLIT_EDGES, *partitions.LENGTH_EDGES, "ends_early", "skewed", "balanced"),
    *("ascending", "descending", "unused_nan", "unused_huge"),
}
# The distributions for a predicate, which is an op that returns bools, such as `all` or `equal`.
# Each is given to all tensors at once.
DECIDED_BY_LAST = ("only_last_true", "only_last_false", "equal_but_last")
FOR_PREDICATES = (*DECIDED_BY_LAST, "equal")
_SPECIALS = (0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 0.5, -0.0, 2.5, -30.0, 30.0, -1e-4, 1e4)


def special_distributions(tensor: TensorParameter, is_first: bool) -> Sequence[str]:
    """Return the distributions to try on a tensor. `is_first` marks the first float tensor."""
    if tensor.total:  # it holds offsets, counts or lengths, and `low` is the shortest allowed
        edges = partitions.SPLIT_EDGES if tensor.domain in PARTS else partitions.LENGTH_EDGES
        names = [edge for edge in edges if edge != "empty" or not tensor.low]
        return [*names, "ends_early"] if tensor.ends_early else names
    if tensor.domain == Domain.NUMBERS:
        signed = () if tensor.dtype.startswith("u") else ("small_signed", "all_negative")
        return ("dtype_range", "dtype_ends", *signed, "ties")
    if tensor.domain == Domain.INDICES:
        names = list(_BY_DISTINCTNESS[tensor.distinct])
        if tensor.takes_negative_indices:
            names.append("from_the_end")
        return [*names, "ignored"] if tensor.ignored else names
    if tensor.domain != Domain.ANY:
        return _BY_DOMAIN.get(tensor.domain, ())
    if "float8" in tensor.dtype:
        return ("peak", "zero_rows", "positive", "ties", "whole", "constant")
    names = list(dict.fromkeys([*_FOR_ONE_TENSOR_AT_A_TIME, *FOR_ALL_TENSORS]))
    if is_first or tensor.takes_nan:
        names.append("nan")
    return [*names, "masked", "masked_start"] if tensor.takes_neg_inf else names


def generate(
    request: TensorRequest, distribution: str, ignored: Sequence[int] = ()
) -> torch.Tensor:
    """Return the requested tensor, filled from `distribution` within the tensor's domain.

    `ignored` lists the out-of-range indices that the op skips, such as an `ignore_index` of -100.
    """
    tensor = request.tensor
    if distribution in FOR_PREDICATES:
        return _for_predicate(request, distribution)
    if request.dtype.is_floating_point:
        values = _floats(request, distribution)
    elif tensor.domain == Domain.MASK:
        values = _mask(request.elements(), distribution).view(request.shape)
    elif tensor.total:  # offsets, counts or lengths
        values = integers.from_lengths(request, distribution)
    elif tensor.domain == Domain.NUMBERS:  # any integers of the dtype
        values = integers.numbers(request, distribution)
    elif tensor.below:  # integers or indices in a range that ends there
        values = integers.in_range(request, distribution, ignored)
    elif distribution in INTEGER_DISTRIBUTIONS:
        values = request.draw(distribution, request.dtype)
    else:
        values = _arithmetic_integers(request, distribution).to(request.dtype).view(request.shape)
    if tensor.domain == Domain.SORTED or tensor.is_sorted:
        values = values.sort().values
        if tensor.has_padding_last:  # negative values are padding, and go to the end of the row
            values = values.gather(-1, (values < 0).byte().argsort(stable=True))
    return values.to(request.dtype)


def _for_predicate(request: TensorRequest, distribution: str) -> torch.Tensor:
    """Return the input of an op that returns bools, such as `all` or `equal`.

    Either only its last element is True (or False), or all tensors of the call are equal, perhaps
    but for their last element.
    """
    if distribution.startswith("only_last"):
        values = torch.full(request.shape, distribution == "only_last_false", device=request.device)
        values.view(-1)[-1:] = distribution == "only_last_true"
        return values.to(request.dtype)
    # Each tensor's seed is offset by its index in the call. Undoing that makes the tensors equal.
    shared_seed = request.seed - SEED_STEP * request.position
    values = make_values("small", request.shape, (), torch.int64, shared_seed, request.device)
    if distribution == "equal_but_last" and request.position:
        values.view(-1)[-1:] = 0
    return values.to(request.dtype)


def from_stored(request: TensorRequest, stored: torch.Tensor) -> torch.Tensor:
    """Return the values of the user's example, cut or repeated to the requested shape.

    A module's weight that is constant, such as all ones, would hide whether it is used, so it gets
    varied values. They keep its sign, and stay below 1 if it is, as a variance or a rate must.
    """
    tensor, values = request.tensor, resized(stored, request.shape).to(request.device)
    is_weight = tensor.domain == Domain.STATE and values.is_floating_point() and values.numel()
    if is_weight and values.min() == values.max():
        noise = make_values("unit", values.shape, (), torch.float32, request.seed, request.device)
        is_fraction = 0 < values.abs().max() < 1
        values = noise.copysign(values) if is_fraction else values + noise - 0.5
    return values.to(request.dtype)


def resized(values: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return a contiguous copy that is cut, or repeated, along each dim to this shape."""
    values = values.detach()[tuple(slice(size) for size in shape)]
    if not values.numel():
        return values.new_zeros(shape)
    for dim, size in enumerate(shape):
        if size > values.shape[dim]:
            copies = math.ceil(size / values.shape[dim])
            values = torch.cat([values] * copies, dim).narrow(dim, 0, size)
    return values.clone(memory_format=torch.contiguous_format)


def _floats(request: TensorRequest, distribution: str) -> torch.Tensor:
    """Draw floating-point values from the distribution, fitted to the tensor's domain."""
    tensor = request.tensor
    dtype = torch.float32 if request.dtype.itemsize == 1 else request.dtype  # float8 has few ops
    if tensor.domain == Domain.UNIT or (tensor.domain == Domain.GATE and distribution == PLAIN):
        return request.draw("unit", dtype)
    if tensor.domain == Domain.UNIT_NORM:
        return torch.nn.functional.normalize(request.draw(distribution, torch.float64), dim=-1)
    if tensor.domain == Domain.LOG_DECAY and distribution == PLAIN:
        values = request.draw("log_decay", dtype)
    elif tensor.domain == Domain.PROBABILITIES:
        # The weights are whole numbers, so their sum is the same on every device.
        weights = (request.draw(distribution, torch.float32).double() + 7).pow(4).floor() + 1
        values = weights / weights.sum(-1, keepdim=True)
    elif tensor.domain == Domain.POSITIVE:
        values = request.draw("positive" if distribution == PLAIN else distribution, dtype)
        values = values.abs().clamp(min=torch.finfo(request.dtype).tiny)
    elif distribution == "specials":
        values = _cycled_by_position(request, torch.tensor(_SPECIALS, dtype=torch.float64))
    else:
        values = request.draw(distribution, dtype)
    return values * tensor.scale if distribution == PLAIN and tensor.scale != 1 else values


def _cycled_by_position(request: TensorRequest, choices: torch.Tensor) -> torch.Tensor:
    """Fill a tensor with `choices`, in an order that depends on its position in the call.

    Two large enough tensors then hold every pair of choices at some index.
    """
    index = request.elements().index
    shift = index // len(choices) * request.position + request.seed % 1000
    return choices.to(request.device)[(index + shift) % len(choices)].view(request.shape)


def _arithmetic_integers(request: TensorRequest, distribution: str) -> torch.Tensor:
    """Return integers or bools for an arithmetic op.

    Only the first tensor gets 0 and -1, since a division by either may end the process.
    """
    elements = request.elements()
    if request.dtype == torch.bool:
        return elements.bits() % (16 if distribution == "ends" else 2) != 0
    info = torch.iinfo(request.dtype)
    if distribution == "ends":
        ends = [info.max, info.min or 3, info.max - 1, info.min + 1, 1, 2, -2 if info.min else 7]
        return _cycled_by_position(request, torch.tensor(ends))
    values = elements.bits() % (3 if distribution == "ties" else 6) + (2 if request.position else 0)
    is_signed = info.min < 0 and distribution in (PLAIN, "ties")
    return values * elements.signs().long() if is_signed else values


def _mask(elements: Elements, distribution: str) -> torch.Tensor:
    """Return a bool mask.

    An op may mask elements by True or by False, so by default each row has both. `masked_start` is
    False in a row's first whole tiles, and `masked_end` is False after them. With `masked_rows`,
    the rows are in turn all False, all True and mixed.
    """
    row, col = elements.row, elements.col
    if distribution == "masked_start":
        return col >= whole_tiles_length(elements)
    if distribution == "masked_end":
        return col < whole_tiles_length(elements)
    true_col = (row + elements.seed) % elements.row_length
    false_col = (true_col + 1) % elements.row_length
    values = (elements.bits() % 2 == 0).masked_fill(col == false_col, False)
    values = values.masked_fill(col == true_col, True)
    return values.where(row % 3 == 2, row % 3 == 1) if distribution == "masked_rows" else values
