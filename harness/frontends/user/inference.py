"""A signature from an example call."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...model.case import FLOATS, ORDER
from . import signature as kinds
from .example import Example, Prober, resized
from .infer_sizes import infer_sizes
from .signature import CaseDtype, Choice, Dim, Given, Signature, TensorSpec

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.memory_format)
_SAMPLE = 2**16
_CONVINCING = 6  # values; fewer may be sorted by chance


def infer_signature(
    example: Example, reference: Callable[..., Any], arguments: Mapping[str, Any]
) -> Signature:
    """Its sizes are the reference's answers. Its domains are guesses, which `probing` settles."""
    firsts = {name: choices[0] for name, choices in arguments.items()}
    keywords = {name: first for name, first in firsts.items() if name not in example.names}

    def with_choices(*args: Any, **kwargs: Any) -> Any:
        chosen = (firsts.get(name, arg) for name, arg in zip(example.names, args, strict=True))
        return reference(*chosen, **{**kwargs, **keywords})

    dims, sizes = infer_sizes(example, Prober(example, with_choices))
    tensors = [example.leaves[at] for at in example.tensors]
    main = next((t.dtype for t in tensors if _name(t.dtype) in FLOATS), None)
    own = [at for at in example.tensors if example.leaf_names[at] not in example.state]
    marked = any(example.leaves[at].requires_grad for at in own)

    def described(at: int, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            plain = leaf if isinstance(leaf, _PLAIN) else Given(at)
            return CaseDtype() if main and leaf is main else dims.get((at, None), plain)
        name = example.leaf_names[at]
        return TensorSpec(
            name,
            tuple(dims.get((at, dim), Dim((), size)) for dim, size in enumerate(leaf.shape)),
            "" if leaf.dtype == main else _name(leaf.dtype),
            gradient=leaf.requires_grad or (at in own and not marked),
            layout=_layout(leaf),
            source=at,
            **(_domain(leaf.detach()) if at in own else {"domain": kinds.STATE}),
        )

    args, kwargs = example.rebuilt([described(at, leaf) for at, leaf in enumerate(example.leaves)])
    args = tuple(
        Choice(n) if n in arguments else a for n, a in zip(example.names, args, strict=True)
    )
    named = zip(example.leaf_names, example.leaves, strict=True)
    return Signature(
        args,
        kwargs | {name: Choice(name) for name in keywords},
        sizes,
        tuple(dict.fromkeys([*FLOATS] if main else [_name(tensors[0].dtype)])),
        {name: leaf for name, leaf in named if type(leaf) is int},
    )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _layout(tensor: torch.Tensor) -> str:
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))
    dense = not tensor.is_contiguous() and tensor.permute(order).is_contiguous()
    return ORDER + ":".join(map(str, order)) if dense else ""


def _domain(tensor: torch.Tensor) -> dict[str, Any]:
    if tensor.dtype == torch.bool:
        return {"domain": kinds.MASK}
    if not tensor.numel():
        return {} if tensor.is_floating_point() else {"domain": kinds.INTEGERS, "below": Dim((), 2)}
    length = tensor.shape[-1] if tensor.dim() else 1
    rows = tensor.reshape(-1, length)
    rows = resized(rows, (min(len(rows), max(1, _SAMPLE // length)), length)).double()
    rises = rows.diff()
    is_sorted = (
        length >= _CONVINCING and (rises >= 0).all() and rises.any() and rows.isfinite().all()
    )
    if not tensor.is_floating_point():
        low, high = int(tensor.min()), int(tensor.max())
        if tensor.itemsize == 1 and high - low > 128:
            low, high = torch.iinfo(tensor.dtype).min, torch.iinfo(tensor.dtype).max
        domain = kinds.SORTED if is_sorted else kinds.INTEGERS
        return {"domain": domain, "low": low, "below": Dim((), high + 1)}
    if rows.isneginf().any():
        return {"domain": kinds.ANY, "takes_masks": True}
    if length > 1 and (rows >= 0).all() and ((rows.sum(1) - 1).abs() < 0.01).all():
        return {"domain": kinds.PROBABILITIES}
    size = float(rows.nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt())
    usual = not size or 0.25 <= size <= 4 or tensor.itemsize == 1
    scale = 1.0 if usual else 2.0 ** round(math.log2(size / 2))
    return {"domain": kinds.SORTED if is_sorted else kinds.ANY, "scale": scale}
