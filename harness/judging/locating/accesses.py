"""The loads and stores on a tape, and the argument and elements that each reaches."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...devices.triton_internals.interpreting.tape import Line, Operation, Tape, Value
from ...model.faults import Kind

_MOST_ELEMENTS = 2**22


def addresses_of(tensor: torch.Tensor) -> np.ndarray:
    offsets = np.zeros((), np.int64)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        offsets = offsets[..., None] + np.arange(size) * stride
    return tensor.data_ptr() + offsets * tensor.itemsize


def _span(tensor: Any) -> int:
    """In bytes, from its first element on."""
    if not torch.is_tensor(tensor) or not tensor.numel():
        return 1
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


class Access:
    def __init__(self, operation: Operation) -> None:
        self.operation, self.at, self.is_load = operation, operation.at, "load" in operation.name
        inputs = operation.inputs[operation.name == "atomic_rmw" :]
        self.pointers: Value = inputs[0]
        self.value: Value | None = (
            next(iter(operation.outputs), None) if self.is_load else inputs[1]
        )
        self.mask = inputs[1 if self.is_load else 2]
        self.has_other = not self.is_load or inputs[2] is not None
        self.addresses = self.pointers.data.astype(np.int64)
        self.active = np.broadcast_to(np.asarray(self.mask.data, bool), self.addresses.shape)

    @functools.cached_property
    def argument(self) -> tuple[str, Any]:
        """The name of the one that its pointers come from, and that tensor."""
        root = self.pointers
        while root.maker and (
            earlier := [x for x in root.maker.inputs if "pointer" in getattr(x, "dtype", "")]
        ):
            root = earlier[0]
        start, named = int(root.data.flat[0]), self.operation.launch.named.items()
        bases = ((name, getattr(x, "base", x)) for name, x in named)
        # A block pointer's or a descriptor's addresses come ready made, and may start further in.
        own = (pair for pair in bases if hasattr(pair[1], "data_ptr"))
        own = (pair for pair in own if 0 <= start - pair[1].data_ptr() < _span(pair[1]))
        return max(own, key=lambda pair: pair[1].data_ptr(), default=("a pointer", None))

    @functools.cached_property
    def outside(self) -> np.ndarray:
        """The active lanes that reach no element of the argument."""
        tensor = self.argument[1]
        if not torch.is_tensor(tensor) or tensor.numel() > _MOST_ELEMENTS:
            return np.zeros_like(self.active)
        if tensor.is_contiguous():
            offsets = self.addresses - tensor.data_ptr()
            return self.active & ((offsets < 0) | (offsets >= tensor.nbytes))
        return self.active & ~np.isin(self.addresses, addresses_of(tensor))

    def element(self, address: int) -> str:
        name, tensor = self.argument
        if not hasattr(tensor, "element_size"):
            return name
        return f"{name}[{(address - tensor.data_ptr()) // tensor.element_size()}]"

    def told(self, lanes: np.ndarray) -> str:
        """Of the first of `lanes`: what it does to which element, and in which program."""
        element = self.element(int(self.addresses[lanes][0]))
        axes = len(np.trim_zeros(np.subtract(self.operation.launch.grid, 1), "b")) or 1
        program = ", ".join(map(str, self.operation.program[:axes]))
        return f"program {program} {'reads' if self.is_load else 'writes'} {element}"

    def mask_lines(self, lanes: np.ndarray, truth: bool) -> list[Line]:
        """Those of the mask, and of its comparisons that have this `truth` in some of `lanes`."""
        return (
            list(dict.fromkeys(_comparisons(self.mask, lanes, truth)))
            if isinstance(self.mask, Value)
            else []
        )


def _comparisons(mask: Value, lanes: np.ndarray, truth: bool) -> Iterator[Line]:
    if not (maker := mask.maker):
        return
    if "cmp" in maker.name:
        yield maker.at
    elif maker.name in ("and", "or"):
        for side in maker.inputs:
            if side.data.shape != lanes.shape or (side.data.astype(bool)[lanes] == truth).any():
                yield from _comparisons(side, lanes, truth)
        yield maker.at
    else:
        for side in (x for x in maker.inputs if isinstance(x, Value)):
            yield from _comparisons(side, lanes, truth)


def accesses_on(tape: Tape) -> dict[Operation, Access]:
    names = (Kind.MASKED_LOAD, "masked_store", "atomic_rmw")
    return {each: Access(each) for each in tape.operations if each.name in names}
