"""The loads and stores of a trace, with the argument and the elements that each one reaches.

A trace is the record of every operation that the kernels ran in Triton's interpreter. An argument
named `lanes` is a boolean array that selects some of a tile's lanes.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...devices.triton_internals.interpreting.kernel_trace import (
    KernelTrace,
    Line,
    Operation,
    Value,
)

MAX_LISTED_ELEMENTS = 2**22  # the addresses of a larger tensor are not listed one by one
_ACCESS_OPERATIONS = ("masked_load", "masked_store", "atomic_rmw")


def addresses_of(tensor: torch.Tensor) -> np.ndarray:
    """Return the address of each element, in an array of the tensor's shape."""
    offsets = np.zeros((), np.int64)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        offsets = offsets[..., None] + np.arange(size) * stride
    return tensor.data_ptr() + offsets * tensor.itemsize


def _span_bytes(tensor: Any) -> int:
    """Return the bytes from a tensor's first element to the end of its last, and at least 1."""
    if not torch.is_tensor(tensor) or not tensor.numel():
        return 1
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


class Access:
    """One load, store or atomic of one program.

    For each lane, `addresses` has the address and `active` says whether the mask is true. `value`
    is the tile that was loaded or stored. `has_other` is False only for a load without `other=`.
    """

    def __init__(self, operation: Operation) -> None:
        self.operation, self.line = operation, operation.line
        self.is_load = operation.name == "masked_load"
        inputs = operation.inputs
        if operation.name == "atomic_rmw":
            inputs = inputs[1:]  # the first says which atomic it is
        self.pointers: Value = inputs[0]
        self.value: Value | None
        if self.is_load:
            self.value, self.mask = next(iter(operation.outputs), None), inputs[1]
        else:
            self.value, self.mask = inputs[1], inputs[2]
        self.has_other = not self.is_load or inputs[2] is not None
        self.addresses = self.pointers.data.astype(np.int64)
        self.active = np.broadcast_to(np.asarray(self.mask.data, bool), self.addresses.shape)

    @functools.cached_property
    def argument(self) -> tuple[str, Any]:
        """Return the name and the tensor of the kernel's argument that the pointers come from.

        The tensor is None if the pointers start in none of the arguments.
        """
        root = self.pointers
        # A value's `producer` is the operation that computed it. Go back to the first pointer.
        while root.producer:
            pointers = [x for x in root.producer.inputs if "pointer" in getattr(x, "dtype", "")]
            if not pointers:
                break
            root = pointers[0]
        start, candidates = int(root.data.flat[0]), []
        for name, argument in self.operation.launch.arguments.items():
            tensor = getattr(argument, "base", argument)  # a descriptor has its tensor in `base`
            # The addresses of a block pointer or a descriptor may start inside the tensor.
            if hasattr(tensor, "data_ptr") and 0 <= start - tensor.data_ptr() < _span_bytes(tensor):
                candidates.append((name, tensor))
        return max(candidates, key=lambda pair: pair[1].data_ptr(), default=("a pointer", None))

    @functools.cached_property
    def outside(self) -> np.ndarray:
        """Return the active lanes that reach no element of the argument."""
        tensor = self.argument[1]
        if not torch.is_tensor(tensor) or tensor.numel() > MAX_LISTED_ELEMENTS:
            return np.zeros_like(self.active)
        if tensor.is_contiguous():
            offsets = self.addresses - tensor.data_ptr()
            return self.active & ((offsets < 0) | (offsets >= tensor.nbytes))
        return self.active & ~np.isin(self.addresses, addresses_of(tensor))

    def element(self, address: int) -> str:
        """Return the name of the element at `address`, such as "x_ptr[513]"."""
        name, tensor = self.argument
        if not hasattr(tensor, "element_size"):
            return name
        return f"{name}[{(address - tensor.data_ptr()) // tensor.element_size()}]"

    def describe(self, lanes: np.ndarray, verb: str = "") -> str:
        """Describe the first of `lanes`, as in "program 3 reads x_ptr[513]"."""
        element = self.element(int(self.addresses[lanes][0]))
        grid_axes = len(np.trim_zeros(np.subtract(self.operation.launch.grid, 1), "b")) or 1
        program = ", ".join(map(str, self.operation.program[:grid_axes]))
        return f"program {program} {verb or ('reads' if self.is_load else 'writes')} {element}"

    def mask_lines(self, lanes: np.ndarray, truth: bool) -> list[Line]:
        """Return the lines of the mask and of its comparisons that are `truth` in some `lanes`."""
        if not isinstance(self.mask, Value):
            return []
        return list(dict.fromkeys(comparison_lines(self.mask, lanes, truth)))


def comparison_lines(mask: Value, lanes: np.ndarray, truth: bool) -> Iterator[Line]:
    """Yield the source lines of the comparisons, `&` and `|` that compute `mask`.

    An operand of `&` or `|` is followed only if it equals `truth` in some of the `lanes`.
    """
    if not (producer := mask.producer):
        return
    if "cmp" in producer.name:
        yield producer.line
    elif producer.name in ("and", "or"):
        for condition in producer.inputs:
            if (
                condition.data.shape != lanes.shape
                or (condition.data.astype(bool)[lanes] == truth).any()
            ):
                yield from comparison_lines(condition, lanes, truth)
        yield producer.line
    else:
        for operand in producer.inputs:
            if isinstance(operand, Value):
                yield from comparison_lines(operand, lanes, truth)


def accesses_in(trace: KernelTrace) -> dict[Operation, Access]:
    """Return the trace's loads, stores and atomics, in the order in which they ran."""
    return {op: Access(op) for op in trace.operations if op.name in _ACCESS_OPERATIONS}
