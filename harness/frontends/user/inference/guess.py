"""A first signature from an example call.

A signature lists an op's parameters, its named sizes, and each tensor's domain (the values that it
may hold). An `ExampleResizer` calls the reference on resized copies of the example. A "partition"
is a tensor of offsets or counts that splits a size into parts, as `cu_seqlens` does.
"""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from ....inputs.domains import resized
from ....inputs.parameters import (
    CaseDtype,
    Choice,
    Domain,
    ExampleObject,
    Parameter,
    Scalar,
    TensorParameter,
)
from ....inputs.signature import Signature
from ....inputs.sizes import Dim, Size
from ....model.case import FLOATS, ORDER
from ..example import Example
from ..inputs import Definition
from .order import guess_order, is_evenly_spaced
from .partitions import guess_partitions
from .resizer import Axis, ExampleResizer
from .sizes import infer_sizes
from .uses import Use

_PLAIN_TYPES = (bool, int, float, str, type(None), torch.dtype, torch.memory_format)
_SAMPLE_ELEMENTS = 2**16  # about this many of a tensor's values are read to guess its domain
_MIN_SAMPLE = 12  # fewer values may all be negative by chance
_MASK_FILL = -1e3  # a mask that avoids -inf uses a value below this


class Guess(NamedTuple):
    """A first signature, and what the reference does with each of its integer tensors."""

    signature: Signature
    uses: Mapping[str, Use] = MappingProxyType({})


def guess_signature(definition: Definition, example: Example) -> Guess:
    """Return a signature whose sizes the reference has confirmed, and whose domains are guesses."""
    resizer = ExampleResizer(example, definition.reference, definition.arguments)
    dims, sizes = _sizes_and_partitions(example, resizer)
    tensors = [example.leaves[index] for index in example.tensor_indices]
    main_dtype = next((t.dtype for t in tensors if _dtype_name(t.dtype) in FLOATS), None)
    # The key `(index, None)` is a partition's total, or an integer argument. `longest_at` has the
    # indices of arguments such as `max_seqlen`, which get the formula of that total.
    for index, partition in resizer.partitions.items():
        dims |= {(scalar, None): dims[index, None] for scalar in partition.longest_at}

    def parameter_for(index: int, leaf: Any) -> Parameter:
        """Return the parameter that describes one argument of the example."""
        name = example.names[index]
        if isinstance(leaf, Choice):
            return leaf
        if not isinstance(leaf, torch.Tensor):
            # A worker reads an `ExampleObject` from the example, and a `CaseDtype` from the case.
            value = leaf if isinstance(leaf, _PLAIN_TYPES) else ExampleObject(index)
            value = CaseDtype() if main_dtype and leaf is main_dtype else value
            return Scalar(name, dims.get((index, None), value), name in example.positional)
        domain: dict[str, Any] = {"domain": Domain.STATE}  # a module's parameter or buffer
        if parts := resizer.partitions.get(index):
            domain = {
                "domain": parts.domain,
                "total": dims[index, None],
                "ends_early": parts.ends_early,
                "low": 1,
            }
        elif index in example.input_indices:
            use = resizer.uses.get(index, Use.ARITHMETIC)
            use |= Use.SEARCHED if index in resizer.searched else Use.ARITHMETIC
            domain = _guess_domain(leaf.detach(), use, _is_a_lookup_table(example, dims, index))
        return TensorParameter(
            name,
            tuple(dims.get((index, dim), Dim((), size)) for dim, size in enumerate(leaf.shape)),
            "" if leaf.dtype == main_dtype else _dtype_name(leaf.dtype),
            is_differentiable=index in differentiable_indices(example),
            layout=layout_of(leaf),
            stored_at=index,  # where its stored values are among the example's leaves
            **domain,
        )

    parameters = tuple(parameter_for(index, leaf) for index, leaf in enumerate(example.leaves))
    dtypes = FLOATS if main_dtype else (_dtype_name(tensors[0].dtype),)
    signature = _with_sequence_counts(Signature(definition.name, parameters, sizes, dtypes))
    return Guess(signature, {example.names[index]: use for index, use in resizer.uses.items()})


def differentiable_indices(example: Example) -> list[int]:
    """Return the indices of the tensors that require grad, and of all inputs if no input does."""
    marked = [index for index in example.tensor_indices if example.leaves[index].requires_grad]
    return marked if set(marked) & set(example.input_indices) else marked + example.input_indices


def _sizes_and_partitions(
    example: Example, resizer: ExampleResizer
) -> tuple[dict[Axis, Dim], tuple[Size, ...]]:
    """Return the formula of each dim of the example, and the named sizes that those use.

    A guessed partition is kept in `resizer.partitions` only if its total turns out to follow a
    named size. After one is dropped, the sizes are inferred again.
    """
    partitions = guess_partitions(example, resizer.uses)
    while True:
        # `restart` says whether the reference takes the example with these rebuilt as equal parts.
        if not resizer.restart(partitions):
            partitions = {}
            continue
        dims, sizes = infer_sizes(example, resizer)
        confirmed = {i: p for i, p in partitions.items() if dims.get((i, None), Dim()).names}
        if confirmed == partitions:
            return dims, sizes
        partitions = confirmed


def _with_sequence_counts(signature: Signature) -> Signature:
    """Rewrite the length of an offsets tensor from `B` to `B+1`, so that B counts sequences.

    This is done only for a size that no other sort of tensor uses.
    """
    for size in signature.sizes:
        users = [t for t in signature.tensors if any(size.name in dim.names for dim in t.dims)]
        if users and all(
            t.domain == Domain.OFFSETS and t.dims == (Dim((size.name,)),) for t in users
        ):
            for tensor in users:
                signature = signature.replace_tensor(tensor.name, dims=(Dim((size.name,), 1, 1),))
            signature = signature.replace_size(size.name, example=size.example - 1)
    return signature


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def layout_of(tensor: torch.Tensor) -> str:
    """Return the layout of a dense tensor whose dims are permuted, and "" for any other."""
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))
    is_permuted = not tensor.is_contiguous() and tensor.permute(order).is_contiguous()
    return ORDER + ":".join(map(str, order)) if is_permuted else ""


def _is_a_lookup_table(example: Example, dims: Mapping[Axis, Dim], index: int) -> bool:
    """Return whether a leaf is a vector of floats whose length none of the other inputs has."""
    tensor = example.leaves[index]
    if tensor.dim() != 1 or not tensor.is_floating_point() or len(example.input_indices) < 2:
        return False
    names = set(dims.get((index, 0), Dim()).names)
    return all(names.isdisjoint(dim.names) for (leaf, _), dim in dims.items() if leaf != index)


def _guess_domain(tensor: torch.Tensor, use: Use, is_table: bool) -> dict[str, Any]:
    """Return the fields of a `TensorParameter` that the example's values suggest."""
    if tensor.dtype == torch.bool:
        return {"domain": Domain.MASK}
    if not tensor.numel():
        return (
            {} if tensor.is_floating_point() else {"domain": Domain.INTEGERS, "below": Dim((), 2)}
        )
    length = tensor.shape[-1] if tensor.dim() else 1
    rows = tensor.reshape(-1, length)
    rows = resized(rows, (min(len(rows), max(1, _SAMPLE_ELEMENTS // length)), length))
    # `order` has the fields that keep the tensor sorted, and is empty if it need not be.
    order, is_regular = guess_order(rows, use, is_table), is_evenly_spaced(rows)
    rows = rows.double()
    if not tensor.is_floating_point():
        low, high = int(tensor.min()), int(tensor.max())
        if tensor.itemsize == 1 and high - low > 128:
            low, high = torch.iinfo(tensor.dtype).min, torch.iinfo(tensor.dtype).max
        return {"domain": Domain.INTEGERS, "low": low, "below": Dim((), high + 1), **order}
    rms = float(rows.nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt())
    is_usual = not rms or 0.25 <= rms <= 4 or tensor.itemsize == 1
    is_usual |= not order and length > 1 and bool((rows.diff() == 1).all())  # filled by `arange`
    scale = 1.0 if is_usual else 2.0 ** round(math.log2(rms / 2))
    unconstrained = {"domain": Domain.SORTED if order else Domain.ANY, "scale": scale}
    # A table for a binary search must stay sorted, whatever else its values look like.
    if order and Use.SEARCHED in use:
        return unconstrained
    if rows.isneginf().any():
        return {"takes_neg_inf": True}
    if _is_an_additive_mask(rows):  # its large values stand for -inf, and are no scale
        return {}
    if _is_identity(rows):  # it only happens to hold probabilities and unit vectors
        return {}
    if length > 1 and (rows >= 0).all() and ((rows.sum(1) - 1).abs() < 0.01).all():
        return {"domain": Domain.PROBABILITIES}
    # `-ones` and `-arange` are taken for log decays only if the reference needs that (floats.py).
    if rows.numel() >= _MIN_SAMPLE and (rows <= 0).all() and not is_regular:
        return {"domain": Domain.LOG_DECAY, "scale": 2.0 ** round(math.log2(rms))}
    if length > 2 and rows.numel() >= _MIN_SAMPLE and ((rows.norm(dim=1) - 1).abs() < 0.01).all():
        return {"domain": Domain.UNIT_NORM}
    return unconstrained


def _is_an_additive_mask(rows: torch.Tensor) -> bool:
    """Return whether the values are 0 and one such as -1e9, as in a mask added to scores."""
    values = rows.unique().tolist()
    return len(values) == 2 and values[0] <= _MASK_FILL and values[1] == 0


def _is_identity(rows: torch.Tensor) -> bool:
    """Return whether the rows are those of `torch.eye`, or of a batch of such matrices."""
    count, length = rows.shape
    ones = rows.gather(1, (torch.arange(count) % length)[:, None])
    return count > 1 and bool((ones == 1).all()) and int(rows.count_nonzero()) == count
