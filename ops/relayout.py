"""Copies between layouts, with a Triton kernel."""

import itertools

import torch

from .integers import cdiv
from .kernels import strided
from .launch import Build
from .rows import axes_of, padded
from .targets import target_of


def copy_into(destination: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Copy `source` to a tensor of its shape and dtype, and return that."""
    axes = axes_of(source.shape, (source.stride(), destination.stride()), range(source.dim()))
    # The kernel takes the three largest axes; the host loops over any others.
    *looped, outer, middle, inner = padded(sorted(axes, key=lambda axis: axis.size), 3, 2)
    block = 1024 if inner.size > 64 else 64
    lines = outer.size * middle.size
    strides = [axis.strides[side] for side in (0, 1) for axis in (outer, middle, inner)]
    fixed = (lines, middle.size, inner.size, *strides, block)
    build = Build(strided.copy, target_of(source.device))
    _, programs, _ = build.over(lines * cdiv(inner.size, block), fixed)
    for index in itertools.product(*(range(axis.size) for axis in looped)):
        starts = []
        for side, tensor in enumerate((source, destination)):
            skip = sum(i * axis.strides[side] for i, axis in zip(index, looped, strict=True))
            starts.append(tensor.as_strided((1,), (1,), tensor.storage_offset() + skip))
        build.through_triton(programs, *starts, *fixed)
    return destination


def contiguous(x: torch.Tensor) -> torch.Tensor:
    return x if x.is_contiguous() else copy_into(x.new_empty(x.shape), x)
