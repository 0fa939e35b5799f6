"""How a layout's name becomes strides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..model.case import ORDER, WINDOWS, overlaps, strides_in


@dataclass(frozen=True)
class Placement:
    """Where a tensor's elements lie in its storage, as `torch.as_strided` takes it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def span(self) -> int:
        """Return the number of elements of storage that the tensor needs."""
        if 0 in self.shape:
            return self.offset
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + 1 + sum((size - 1) * stride for size, stride in steps)

    def unique(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a view of `tensor` in which each expanded dim is cut to one element."""
        return tensor[tuple(slice(None if stride else 1) for stride in self.strides)]

    def fitted(self, values: torch.Tensor) -> torch.Tensor:
        """Return `values`, made equal at the elements that share an address in this placement."""
        if values.numel() and overlaps(self.shape, self.strides):
            return values.reshape(-1).as_strided(self.shape, self.strides).contiguous()
        return self.unique(values).expand(self.shape)


def place(shape: Sequence[int], layout: str) -> Placement:
    """Return where the elements of a tensor of `shape` lie in memory under `layout`.

    transposed   The dims lie in memory in reverse order.
    permuted     Dim 1 varies fastest, as in channels-last. A matrix is transposed.
    stepped      Every second element is used, and there is a gap after each dim.
    padded       There is a gap after each row.
    offset       It is contiguous, but starts one element past an aligned address.
    expanded     The first dim that is longer than 1 has stride 0.
    windows      Every stride is 1, so that rows overlap, as after `unfold`.

    A layout may also give its strides, as `strides=4096:1` does, or the order of its dims with the
    outermost first, as `order=0:2:1` does.
    """
    if explicit_strides := strides_in(layout):
        return Placement(tuple(shape), explicit_strides)
    rank = len(shape)
    if layout == WINDOWS:
        return Placement(tuple(shape), (1,) * rank)
    order = list(range(rank))
    if layout.startswith(ORDER):
        order = [int(dim) for dim in layout.removeprefix(ORDER).split(":")]
    elif layout == "transposed":
        order.reverse()
    elif layout == "permuted" and rank > 1:
        order.append(order.pop(1 if rank > 2 else 0))
    expanded_dim = next((d for d in order if shape[d] > 1), None) if layout == "expanded" else None
    strides, step = [0] * rank, 2 if layout == "stepped" else 1
    for position, dim in enumerate(reversed(order)):
        if dim != expanded_dim:
            strides[dim] = step
            step *= max(shape[dim], 1)
            step += 3 if layout == "stepped" or (layout == "padded" and position == 0) else 0
    return Placement(tuple(shape), tuple(strides), int(layout == "offset"))


def blank(shape: Sequence[int], layout: str, dtype: torch.dtype, device: Any) -> torch.Tensor:
    """Return a tensor of zeros in `layout`."""
    placement = place(shape, layout)
    storage = torch.zeros(placement.span, dtype=dtype, device=device)
    return storage.as_strided(placement.shape, placement.strides, placement.offset).detach()


def lay_out(values: torch.Tensor, layout: str) -> torch.Tensor:
    """Return a copy of `values` in `layout`."""
    if layout == "contiguous":
        return values.clone(memory_format=torch.contiguous_format)
    placement = place(values.shape, layout)
    if "float4" in str(values.dtype):  # for which torch has no kernels that fill or copy
        return lay_out(values.view(torch.uint8), layout).view(values.dtype)
    tensor = blank(values.shape, layout, values.dtype, values.device)
    placement.unique(tensor).copy_(placement.unique(values))
    return tensor
