"""The lanes of each operation that some elements in memory depend on."""

from collections.abc import Iterator, Mapping

import numpy as np

from ...devices.triton_internals.interpreting.tape import Operation, Tape, Value
from .accesses import Access

Lanes = dict[Operation, np.ndarray]  # of an operation's result, or of a store


def _fitted(lanes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if lanes.shape == shape:
        return lanes
    if lanes.size == np.prod(shape):
        return lanes.reshape(shape)
    if lanes.ndim == len(shape) and all(
        n in (1, m) for n, m in zip(shape, lanes.shape, strict=True)
    ):
        broadcast = tuple(dim for dim, n in enumerate(shape) if n == 1)
        return np.asarray(lanes.any(broadcast, keepdims=True))
    return np.full(shape, lanes.any())


def operand_lanes(operation: Operation, lanes: np.ndarray) -> Iterator[tuple[Value, np.ndarray]]:
    name, inputs = operation.name, operation.inputs
    values = [each for each in inputs if isinstance(each, Value)]
    if name == "select":
        chosen = np.broadcast_to(values[0].data.astype(bool), lanes.shape)
        own = [lanes, lanes & chosen, lanes & ~chosen]
    elif name == "dot":
        rows, columns = lanes.any(-1, keepdims=True), lanes.any(-2, keepdims=True)
        own = [
            np.broadcast_to(rows, values[0].data.shape),
            np.broadcast_to(columns, values[1].data.shape),
            lanes,
        ]
    elif name == "trans":
        own = [lanes.transpose(np.argsort(inputs[1]))]
    elif name.startswith(("reduce", "scan")) and inputs[-1] is not None:
        shape, axis = values[0].data.shape, inputs[-1]
        row = (
            lanes.any(axis, keepdims=True)
            if name.startswith("scan")
            else lanes.reshape([1 if d == axis % len(shape) else n for d, n in enumerate(shape)])
        )
        own = [np.broadcast_to(row, shape)] * len(values)
    else:
        own = [lanes] * len(values)
    return (
        (value, _fitted(each, value.data.shape)) for value, each in zip(values, own, strict=False)
    )


def slice_of(
    tape: Tape, accesses: Mapping[Operation, Access], addresses: np.ndarray | None
) -> Lanes:
    """The latest operation first. With no `addresses`, all that is stored counts."""
    wanted: dict[Value, np.ndarray] = {}
    found, pending = Lanes(), np.zeros(0, np.int64) if addresses is None else addresses
    stores = [each.addresses[each.active] for each in accesses.values() if not each.is_load]
    spans = {(own.min(), own.max()) for own in stores if own.size}
    lows, highs = np.array([*spans, (0, 0)]).T
    for operation in reversed(tape.operations):
        access = accesses.get(operation)
        if access and not access.is_load:
            lanes = (
                access.active
                if addresses is None
                else access.active & np.isin(access.addresses, pending)
            )
            if operation.name == "masked_store":
                pending = np.setdiff1d(pending, access.addresses[lanes])
        elif asked := [wanted.pop(output) for output in operation.outputs if output in wanted]:
            lanes = np.logical_or.reduce(asked)
        else:
            continue
        if lanes.any():
            found[operation] = lanes
            if access and access.is_load and addresses is not None:
                read = access.addresses[lanes & access.active]
                # Most loads are of inputs, which no store has made.
                if read.size and ((lows <= read.max()) & (read.min() <= highs)).any():
                    pending = np.union1d(pending, read)
            for value, own in operand_lanes(operation, lanes):
                wanted[value] = wanted[value] | own if value in wanted else own
    return found
