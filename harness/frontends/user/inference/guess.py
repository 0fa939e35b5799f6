"""A first signature from an example call."""

import math
from typing import Any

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
from ....inputs.sizes import Dim
from ....model.case import FLOATS, ORDER
from ..example import Example
from ..inputs import Definition
from .size_probe import SizeProbe
from .sizes import infer_sizes

_PLAIN_TYPES = (bool, int, float, str, type(None), torch.dtype, torch.memory_format)
_SAMPLE_ELEMENTS = 2**16
_MIN_SORTED_LENGTH = 6  # a shorter row may be sorted by chance


def guess_signature(definition: Definition, example: Example) -> Signature:
    """Return a signature whose sizes the reference has confirmed, and whose domains are guesses."""
    probe = SizeProbe(example, definition.reference, definition.arguments)
    dims, sizes = infer_sizes(example, probe)
    tensors = [example.leaves[index] for index in example.tensor_indices]
    main_dtype = next((t.dtype for t in tensors if _name_of(t.dtype) in FLOATS), None)
    # If the example marks no input with requires_grad, every input is differentiated.
    differentiates_all = not any(example.leaves[i].requires_grad for i in example.input_indices)

    def parameter_for(index: int, leaf: Any) -> Parameter:
        name, is_input = example.names[index], index in example.input_indices
        if isinstance(leaf, Choice):
            return leaf
        if not isinstance(leaf, torch.Tensor):
            value = leaf if isinstance(leaf, _PLAIN_TYPES) else ExampleObject(index)
            value = CaseDtype() if main_dtype and leaf is main_dtype else value
            return Scalar(name, dims.get((index, None), value), name in example.positional)
        return TensorParameter(
            name,
            tuple(dims.get((index, dim), Dim((), size)) for dim, size in enumerate(leaf.shape)),
            "" if leaf.dtype == main_dtype else _name_of(leaf.dtype),
            is_differentiable=leaf.requires_grad or (is_input and differentiates_all),
            layout=_layout_of(leaf),
            stored_at=index,
            **(_guess_domain(leaf.detach()) if is_input else {"domain": Domain.STATE}),
        )

    parameters = tuple(parameter_for(index, leaf) for index, leaf in enumerate(example.leaves))
    dtypes = FLOATS if main_dtype else (_name_of(tensors[0].dtype),)
    return Signature(definition.name, parameters, sizes, dtypes)


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _layout_of(tensor: torch.Tensor) -> str:
    """Return the layout of a dense tensor whose dims are permuted, and "" for any other."""
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))
    is_permuted = not tensor.is_contiguous() and tensor.permute(order).is_contiguous()
    return ORDER + ":".join(map(str, order)) if is_permuted else ""


def _guess_domain(tensor: torch.Tensor) -> dict[str, Any]:
    """Return the fields of a `TensorParameter` that the example's values suggest."""
    if tensor.dtype == torch.bool:
        return {"domain": Domain.MASK}
    if not tensor.numel():
        return (
            {} if tensor.is_floating_point() else {"domain": Domain.INTEGERS, "below": Dim((), 2)}
        )
    length = tensor.shape[-1] if tensor.dim() else 1
    rows = tensor.reshape(-1, length)
    rows = resized(rows, (min(len(rows), max(1, _SAMPLE_ELEMENTS // length)), length)).double()
    steps = rows.diff()
    is_rising = (steps >= 0).all() and steps.any() and rows.isfinite().all()
    is_sorted = length >= _MIN_SORTED_LENGTH and is_rising
    if not tensor.is_floating_point():
        low, high = int(tensor.min()), int(tensor.max())
        if tensor.itemsize == 1 and high - low > 128:
            low, high = torch.iinfo(tensor.dtype).min, torch.iinfo(tensor.dtype).max
        domain = Domain.SORTED if is_sorted else Domain.INTEGERS
        return {"domain": domain, "low": low, "below": Dim((), high + 1)}
    if rows.isneginf().any():
        return {"takes_neg_inf": True}
    if length > 1 and (rows >= 0).all() and ((rows.sum(1) - 1).abs() < 0.01).all():
        return {"domain": Domain.PROBABILITIES}
    rms = float(rows.nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt())
    is_usual = not rms or 0.25 <= rms <= 4 or tensor.itemsize == 1
    scale = 1.0 if is_usual else 2.0 ** round(math.log2(rms / 2))
    return {"domain": Domain.SORTED if is_sorted else Domain.ANY, "scale": scale}
