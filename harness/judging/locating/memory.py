"""Finding the lines behind a fault in how a kernel touches memory.

`TraceEvidence` holds the launches, loads and stores that the failing call made in Triton's
interpreter, and which of their lanes went into the worst wrong element of the result. The functions
here yield the source lines to blame. A line `is_certain` if it is known to be the cause, and
`is_guess` if nothing in the trace points at it in particular. Most lines are neither.

Of an `Access`, `active` marks the lanes whose mask is true, and `argument` is the name and the
tensor of the kernel's argument that its pointers come from.
"""

from collections.abc import Sequence

import numpy as np
import torch

from ...devices.triton_internals.interpreting.kernel_trace import TracedLaunch
from .accesses import Access, addresses_of
from .evidence import DATA_MOVEMENTS, BlamedLine, BlamedLines, TraceEvidence, launch_line


def _integer_arguments(launch: TracedLaunch) -> list[int]:
    """Return the integers of a launch that may be sizes or strides, in order."""
    numbers = []
    for name, value in launch.arguments.items():
        if not name.startswith(("BLOCK", "num_")):
            values = value if isinstance(value, tuple) else [value]
            numbers += [number for number in values if type(number) is int]
    return numbers


def _is_accessed_as_contiguous(evidence: TraceEvidence, launch: TracedLaunch, name: str) -> bool:
    """Return whether a launch with no stride parameter accesses a tensor as if contiguous."""
    if any("stride" in parameter for parameter in launch.arguments):
        return False
    x = launch.arguments[name]
    reached = [
        access.addresses[access.active]
        for access in evidence.accesses.values()
        if access.operation.launch is launch and access.argument[0] == name
    ]
    block = x.data_ptr() + np.arange(x.numel()) * x.itemsize
    return bool(reached) and np.array_equal(np.unique(np.concatenate(reached)), block)


def ignored_strides(evidence: TraceEvidence) -> BlamedLines:
    """Yield each launch that gets a non-contiguous tensor without its strides.

    It is certain if the strides cannot be among the launch's integers. It is a guess if they are
    there, but not side by side.
    """
    for launch in evidence.trace.launches:
        numbers = _integer_arguments(launch)
        for name, x in launch.arguments.items():
            if not torch.is_tensor(x) or x.is_contiguous():
                continue
            contiguous = torch.empty(x.shape, device="meta").stride()
            dims = zip(x.stride(), contiguous, x.shape, strict=True)
            unusual = {
                stride for stride, usual, size in dims if stride not in (usual, 1) and size > 1
            }
            are_missing = not unusual <= set(numbers) or len(numbers) <= x.dim()
            # A size may happen to equal a stride, so the strides should also stand side by side.
            runs = (tuple(numbers[start : start + x.dim()]) for start in range(len(numbers)))
            are_side_by_side = x.stride() in runs
            if not are_side_by_side and unusual and unusual <= set(x.shape):
                are_missing |= _is_accessed_as_contiguous(evidence, launch, name)
            if are_missing or not are_side_by_side:
                why = (
                    f"{name} has the strides {x.stride()}, which the launch does not pass on; "
                    "`.contiguous()` may be missing"
                )
                yield BlamedLine(
                    launch_line(launch), why, is_guess=not are_missing, is_certain=are_missing
                )


def mask_and_offset(access: Access, lanes: np.ndarray) -> BlamedLines:
    """Yield the lines of the mask and of the offset that let `lanes` reach a wrong address."""
    for line in reversed(access.mask_lines(lanes, True)):
        yield BlamedLine(line, "this mask lets that lane through")
    # A value's `producer` is the operation that made it. The last input of a pointer addition is
    # the offset, which is followed back through broadcasts and the like to where it is computed.
    offset = access.pointers.producer and access.pointers.producer.inputs[-1]
    while (producer := getattr(offset, "producer", None)) and producer.name in DATA_MOVEMENTS:
        offset = producer.inputs[1 if producer.name == "splat" else 0]
    if producer:
        yield BlamedLine(producer.line, "the offset comes from here")


def _stray_access(access: Access, lanes: np.ndarray) -> BlamedLines:
    """Yield an access whose `lanes` lie outside its tensor, then its mask and its offset."""
    count = access.argument[1].numel()
    yield BlamedLine(
        access.line,
        f"{access.describe(lanes)}, which is none of its {count:,} elements",
        is_wrong_access=True,
    )
    yield from mask_and_offset(access, lanes)


def stray_writes(evidence: TraceEvidence) -> BlamedLines:
    """Yield the first store outside its tensor."""
    if store := next((access for access in evidence.stores if access.outside.any()), None):
        yield from _stray_access(store, store.outside)


def stray_reads(evidence: TraceEvidence) -> BlamedLines:
    """Yield the first load outside its tensor whose value reaches the wrong element."""
    for load in evidence.loads:
        if (used := evidence.lanes_used(load)).any() and (lanes := used & load.outside).any():
            yield from _stray_access(load, lanes)
            return


def masked_loads(evidence: TraceEvidence) -> BlamedLines:
    """Yield each load with no `other` whose masked lanes reach the wrong element."""
    for load in (access for access in evidence.loads if not access.has_other):
        if (lanes := evidence.lanes_used(load) & ~load.active).any():
            remark = "under a false mask with no `other`, and that lane reaches the result"
            yield BlamedLine(load.line, f"{load.describe(lanes)} {remark}")


def stores_into(evidence: TraceEvidence, inputs: Sequence[torch.Tensor]) -> BlamedLines:
    """Yield each store into one of the `inputs`."""
    input_addresses = np.concatenate(
        [np.zeros(0, np.int64), *(addresses_of(x).ravel() for x in inputs)]
    )
    for store in evidence.stores:
        if (lanes := store.active & np.isin(store.addresses, input_addresses)).any():
            yield BlamedLine(
                store.line, f"{store.describe(lanes)}, which is an input", is_wrong_access=True
            )


def races(evidence: TraceEvidence) -> BlamedLines:
    """Yield the first access to an address that another program wrote, and then that store."""
    written: dict[tuple[TracedLaunch, int], Access] = {}
    for access in evidence.accesses.values():
        launch, program = access.operation.launch, access.operation.program
        for address in access.addresses[access.active].tolist():
            if (store := written.get((launch, address))) and store.operation.program != program:
                remark = "with nothing to order it after another program's write"
                yield BlamedLine(
                    access.line, f"{access.describe(access.addresses == address)}, {remark}"
                )
                yield BlamedLine(store.line, store.describe(store.addresses == address))
                return
            if access.operation.name == "masked_store":
                written[launch, address] = access


def overwritten_operands(evidence: TraceEvidence) -> BlamedLines:
    """Yield the first store that overwrites what both its launch and another of that kernel load.

    A backward kernel that does this spoils the saved tensors for a second backward pass.
    """
    for store in evidence.stores:
        launch, readers = store.operation.launch, set()
        for load in (x for x in evidence.loads if x.operation.launch.kernel == launch.kernel):
            if np.isin(store.addresses[store.active], load.addresses[load.active]).any():
                readers.add(load.operation.launch)
        if launch in readers and len(readers) > 1:
            why = f"{store.describe(store.active)}, which a second backward pass reads"
            yield BlamedLine(store.line, why, is_certain=True)
            return


def _distances(store: Access, address: int) -> np.ndarray:
    """Return each lane's distance in bytes from `address`, or infinity if it is masked."""
    return np.where(store.active, np.abs(store.addresses - address), np.inf)


def unwritten_reads(evidence: TraceEvidence, fresh_byte: int) -> BlamedLines:
    """Yield the first load of unwritten memory that reaches the wrong element.

    The lines that should have written that memory come before it. The harness fills new memory with
    `fresh_byte`, so a value made only of that byte has never been written.
    """
    for load in (x for x in evidence.loads if x.value and x.value.data.itemsize > 1):
        assert load.value
        fresh = np.frombuffer(bytes([fresh_byte]) * load.value.data.itemsize, load.value.data.dtype)
        if (lanes := evidence.lanes_used(load) & load.active & (load.value.data == fresh[0])).any():
            start = load.argument[1].data_ptr() if load.argument[1] is not None else None
            stores = [
                x
                for x in evidence.stores
                if x.argument[1] is not None and x.argument[1].data_ptr() == start
            ]
            if stores:
                yield from _stopping_short(evidence, stores, load.addresses[lanes])
            yield BlamedLine(
                load.line,
                f"{load.describe(lanes)}, which nothing has written",
                is_wrong_access=True,
            )
            return


def unwritten(evidence: TraceEvidence) -> BlamedLines:
    """Yield the lines behind an element of the result that is never written."""
    # `evidence.wrong` holds the addresses of the wrong elements.
    return _stopping_short(evidence, evidence.stores, evidence.wrong)


def _stopping_short(
    evidence: TraceEvidence, stores: Sequence[Access], wanted: np.ndarray
) -> BlamedLines:
    """Yield the mask, the store, the loop or the grid that stops short of a `wanted` address."""
    reached = np.concatenate([np.zeros(0, np.int64), *(s.addresses[s.active] for s in stores)])
    if not (missed := np.setdiff1d(wanted, reached)).size:
        return
    store = min(stores, key=lambda other: np.abs(other.addresses - missed[0]).min(), default=None)
    # Blame a mask only if every missed address is in some store's tile. A correct mask is false
    # too where a program that never ran should have written.
    if store and np.isin(missed, np.concatenate([s.addresses.ravel() for s in stores])).all():
        lanes = store.addresses == missed[0]
        access = store.describe(lanes, verb="would write")
        for line in store.mask_lines(lanes, False):
            yield BlamedLine(line, f"this mask is false where {access}")
        yield BlamedLine(store.line, f"{access}, but for its mask", is_wrong_access=True)
    elif store:
        store = min(stores, key=lambda other: _distances(other, missed[0]).min())
        distances = _distances(store, missed[0])
        access = store.describe(distances == distances.min())
        yield BlamedLine(store.line, f"this store comes nearest: {access}", is_wrong_access=True)
        for line in evidence.loops_around(store.line):
            yield BlamedLine(line, "this loop may stop short")
    launch = store.operation.launch if store else evidence.trace.launches[-1]
    if not all(launch.grid):
        yield BlamedLine(
            launch_line(launch), f"the grid {launch.grid} has no program", is_certain=True
        )
    else:
        yield BlamedLine(
            launch_line(launch), f"the grid {launch.grid}, or a tile's size, may stop short"
        )
