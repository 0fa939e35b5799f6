"""Copies between layouts, with a Triton kernel."""

import itertools

import torch

from .integers import cdiv
from .kernels import strided
from .launch import Build
from .rows import merged_axes, pad_axes
from .targets import target_of


def copy_into(destination: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Copy `source` into `destination`, which has its shape and dtype, and return the latter."""
    axes = merged_axes(source.shape, (source.stride(), destination.stride()), range(source.dim()))
    # The kernel takes the three largest axes; the host loops over any others.
    *looped, outer, middle, inner = pad_axes(sorted(axes, key=lambda axis: axis.size), 3, 2)
    block = 1024 if inner.size > 64 else 64
    n_rows = outer.size * middle.size
    strides = [axis.strides[position] for position in (0, 1) for axis in (outer, middle, inner)]
    scalars = (n_rows, middle.size, inner.size, *strides, block)
    # A `Build` launches one kernel. `launch_for` caps the grid at what the device allows.
    build = Build(strided.copy, target_of(source.device))
    _, programs, _ = build.launch_for(n_rows * cdiv(inner.size, block), scalars)
    for index in itertools.product(*(range(axis.size) for axis in looped)):
        starts = []
        for position, tensor in enumerate((source, destination)):
            offset = sum(i * axis.strides[position] for i, axis in zip(index, looped, strict=True))
            starts.append(tensor.as_strided((1,), (1,), tensor.storage_offset() + offset))
        build.through_triton(programs, *starts, *scalars)
    return destination


def contiguous(x: torch.Tensor) -> torch.Tensor:
    """Return `x.contiguous()`, made by our own kernel."""
    return x if x.is_contiguous() else copy_into(x.new_empty(x.shape), x)
