"""Hollow tensors: they have an address and a size of many GB, but take no memory until touched.

The system reserves their pages and reads them as zeros. Under `HollowTensors`, a torch op on a
hollow tensor computes nothing, and returns a hollow tensor of the right shape. Small tensors are
real, so indices and lengths are still right.
"""

import math
import mmap
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from .layouts import Placement

# The largest element counts of an integer and of a float tensor that still get real values.
MOST_REAL_INTEGERS = 2**22
_MOST_REAL_FLOATS = 2**18
_MAP_NORESERVE = 0x4000  # Python names it from 3.13 on


def hollow(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor of zeros whose memory is only reserved."""
    size = max(Placement(tuple(shape), tuple(strides)).span, 1) * dtype.itemsize
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):  # or each row of a tile would take 2 MB
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def is_large(tensor: Any) -> bool:
    """Return whether this is a tensor with so many elements that it should be hollow."""
    if not isinstance(tensor, torch.Tensor):
        return False
    limit = _MOST_REAL_FLOATS if tensor.is_floating_point() else MOST_REAL_INTEGERS
    return tensor.numel() > limit


def _on_meta(leaf: Any) -> Any:
    """Return a tensor or a device as its counterpart on the meta device, and others unchanged."""
    if isinstance(leaf, torch.Tensor):
        return torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device="meta")
    return torch.device("meta") if isinstance(leaf, torch.device) else leaf


def _max_result_elements(leaves: Sequence[Any]) -> float:
    """Return an upper limit on the size of an op's results, given its arguments."""
    tensors = [max(leaf.numel(), 1) for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return math.prod([*tensors, *(max(abs(leaf), 1) for leaf in leaves if type(leaf) is int)])


class HollowTensors(TorchDispatchMode):
    """A mode in which every large result of an op is hollow."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first call spends seconds importing Dynamo

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an op if its arguments and results are small, and otherwise only make its results.

        A view is always made for real. An op that would write a large tensor in place, or to `out`,
        returns that tensor unchanged.
        """
        kwargs = kwargs or {}
        leaves = pytree.tree_leaves((args, kwargs))
        is_view = func.is_view or func is torch.ops.aten._unsafe_view.default
        if is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if _max_result_elements(leaves) <= _MOST_REAL_FLOATS:
            return func(*args, **kwargs)
        has_large_argument = any(map(is_large, leaves))
        if func._schema.is_mutable and not (has_large_argument or "out" in kwargs):
            return func(*args, **kwargs)
        if func._schema.is_mutable and "out" not in kwargs and len(func._schema.returns) == 1:
            return args[0]
        meta_args, meta_kwargs = pytree.tree_map(_on_meta, (args, kwargs))
        try:
            meta_results = func(*meta_args, **meta_kwargs)
        except RuntimeError:  # the shape of its result depends on values, or it refuses the call
            if has_large_argument:
                raise
            return func(*args, **kwargs)
        if not (has_large_argument or any(map(is_large, pytree.tree_leaves(meta_results)))):
            return func(*args, **kwargs)
        if "out" in kwargs:
            return kwargs["out"]
        return pytree.tree_map_only(
            torch.Tensor, lambda x: hollow(x.shape, x.stride(), x.dtype), meta_results
        )
