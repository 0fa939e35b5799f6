"""Working back from elements in memory to the lanes of each operation that they depend on.

The trace is the record of every operation that ran in Triton's interpreter. An operation is
"behind" a value if that value was computed from its result.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ...devices.triton_internals.interpreting.kernel_trace import KernelTrace, Operation, Value
from .accesses import Access

Lanes = dict[Operation, np.ndarray]  # a mask over each operation's result, or over a store's lanes


def _to_operand_shape(lanes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Map a mask over a result back to an operand of `shape`, undoing a reshape or a broadcast."""
    if lanes.shape == shape:
        return lanes
    if lanes.size == np.prod(shape):
        return lanes.reshape(shape)
    if lanes.ndim == len(shape) and all(
        size in (1, result_size) for size, result_size in zip(shape, lanes.shape, strict=True)
    ):
        broadcast_dims = tuple(dim for dim, size in enumerate(shape) if size == 1)
        return np.asarray(lanes.any(broadcast_dims, keepdims=True))
    return np.full(shape, lanes.any())


def operand_lanes(operation: Operation, lanes: np.ndarray) -> Iterator[tuple[Value, np.ndarray]]:
    """Yield each operand, with the mask of its lanes that these `lanes` of the result depend on.

    An operation's `inputs` also hold what is no tile: the order of a `trans`, and as the last one
    the axis of a reduction or a scan.
    """
    name, inputs = operation.name, operation.inputs
    operands = [value for value in inputs if isinstance(value, Value)]
    if name == "select":  # `tl.where`
        condition = np.broadcast_to(operands[0].data.astype(bool), lanes.shape)
        masks = [lanes, lanes & condition, lanes & ~condition]
    elif name == "dot":
        rows, columns = lanes.any(-1, keepdims=True), lanes.any(-2, keepdims=True)
        masks = [
            np.broadcast_to(rows, operands[0].data.shape),
            np.broadcast_to(columns, operands[1].data.shape),
            lanes,
        ]
    elif name == "trans":
        masks = [lanes.transpose(np.argsort(inputs[1]))]
    elif name.startswith(("reduce", "scan")) and inputs[-1] is not None:
        shape, axis = operands[0].data.shape, inputs[-1]
        if name.startswith("scan"):
            rows = lanes.any(axis, keepdims=True)
        else:
            rows = lanes.reshape([1 if d == axis % len(shape) else n for d, n in enumerate(shape)])
        masks = [np.broadcast_to(rows, shape)] * len(operands)
    else:
        masks = [lanes] * len(operands)
    for operand, mask in zip(operands, masks, strict=False):
        yield operand, _to_operand_shape(mask, operand.data.shape)


def producers_behind(values: Iterable[Any]) -> set[Operation]:
    """Return the operations that these values were computed from, in any lane."""
    producers, pending = set[Operation](), list(values)
    while pending:
        if (producer := getattr(pending.pop(), "producer", None)) and producer not in producers:
            producers.add(producer)
            pending += producer.inputs
    return producers


def lanes_behind(
    trace: KernelTrace,
    accesses: Mapping[Operation, Access],
    addresses: np.ndarray | None,
    values: Mapping[Value, np.ndarray] = {},
) -> Lanes:
    """Return the lanes that the elements at `addresses` depend on, the latest operation first.

    If `addresses` is None, start from every stored element. `values` gives further starting points:
    tiles, each with a mask of the lanes to follow back. `accesses` has the addresses of each load
    and store, and in `active` its lanes that are not masked.
    """
    behind: Lanes = {}
    needed = dict(values)  # lanes of values whose producer the backward walk has yet to reach
    # The addresses whose store it has yet to reach.
    pending = np.zeros(0, np.int64) if addresses is None else addresses
    stores = [access.addresses[access.active] for access in accesses.values() if not access.is_load]
    spans = {(stored.min(), stored.max()) for stored in stores if stored.size}
    lows, highs = np.array([*spans, (0, 0)]).T
    for operation in reversed(trace.operations):
        access = accesses.get(operation)
        if access and not access.is_load:
            lanes = access.active
            if addresses is not None:
                lanes = lanes & np.isin(access.addresses, pending)
            if operation.name == "masked_store":  # unlike an atomic, it hides earlier writes
                pending = np.setdiff1d(pending, access.addresses[lanes])
        elif masks := [needed.pop(output) for output in operation.outputs if output in needed]:
            lanes = np.logical_or.reduce(masks)
        else:
            continue
        if lanes.any():
            behind[operation] = lanes
            if access and access.is_load and addresses is not None:
                read = access.addresses[lanes & access.active]
                # Most loads are of inputs, which no store has made.
                if read.size and ((lows <= read.max()) & (read.min() <= highs)).any():
                    pending = np.union1d(pending, read)
            for operand, mask in operand_lanes(operation, lanes):
                needed[operand] = needed[operand] | mask if operand in needed else mask
    return behind
