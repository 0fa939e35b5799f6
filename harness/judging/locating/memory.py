"""The lines behind a fault in how memory is touched."""

from collections.abc import Sequence

import numpy as np
import torch

from ...devices.triton_internals.interpreting.tape import Launched
from ...model.header import GUESS
from .accesses import Access, addresses_of
from .evidence import MOVES, Clue, Clues, Evidence, launch_line


def ignored_strides(evidence: Evidence) -> Clues:
    for launch in evidence.tape.launches:
        passed = (x for name, x in launch.named.items() if not name.startswith(("BLOCK", "num_")))
        given = (x if isinstance(x, tuple) else [x] for x in passed)
        numbers = [n for each in given for n in each if type(n) is int]
        for name, x in launch.named.items():
            if not torch.is_tensor(x) or x.is_contiguous():
                continue
            dense = torch.empty(x.shape, device="meta").stride()
            dims = zip(x.stride(), dense, x.shape, strict=True)
            unusual = {own for own, usual, size in dims if own not in (usual, 1) and size > 1}
            lacks = not unusual <= set(numbers) or len(numbers) <= x.dim()
            runs = (tuple(numbers[at : at + x.dim()]) for at in range(len(numbers)))
            if lacks or x.stride() not in runs:  # a size may happen to equal a stride
                yield Clue(
                    launch_line(launch),
                    f"{'' if lacks else GUESS}{name} has the strides {x.stride()}, which the "
                    "launch does not pass on; `.contiguous()` may be missing",
                )


def behind(access: Access, lanes: np.ndarray) -> Clues:
    """The mask and the offset of lanes that should not have reached where they did."""
    for line in reversed(access.mask_lines(lanes, True)):
        yield Clue(line, "this mask lets that lane through")
    offset = access.pointers.maker and access.pointers.maker.inputs[-1]
    while (maker := getattr(offset, "maker", None)) and maker.name in MOVES:
        offset = maker.inputs[maker.name == "splat"]
    if maker:
        yield Clue(maker.at, "the offset comes from here")


def _stray(access: Access, lanes: np.ndarray) -> Clues:
    count = access.argument[1].numel()
    yield Clue(access.at, f"{access.told(lanes)}, which is none of its {count:,} elements")
    yield from behind(access, lanes)


def stray_writes(evidence: Evidence) -> Clues:
    if store := next((each for each in evidence.stores if each.outside.any()), None):
        yield from _stray(store, store.outside)


def stray_reads(evidence: Evidence) -> Clues:
    for load in evidence.loads:
        if (used := evidence.used(load)).any() and (lanes := used & load.outside).any():
            yield from _stray(load, lanes)
            return


def masked_loads(evidence: Evidence) -> Clues:
    for load in (each for each in evidence.loads if not each.has_other):
        if (lanes := evidence.used(load) & ~load.active).any():
            said = "under a false mask with no `other`, and that lane reaches the result"
            yield Clue(load.at, f"{load.told(lanes)} {said}")


def stores_into(evidence: Evidence, inputs: Sequence[torch.Tensor]) -> Clues:
    held = np.concatenate([np.zeros(0, np.int64), *(addresses_of(x).ravel() for x in inputs)])
    for store in evidence.stores:
        if (lanes := store.active & np.isin(store.addresses, held)).any():
            yield Clue(store.at, f"{store.told(lanes)}, which is an input")


def races(evidence: Evidence) -> Clues:
    written: dict[tuple[Launched, int], Access] = {}
    for access in evidence.accesses.values():
        launch, program = access.operation.launch, access.operation.program
        for address in access.addresses[access.active].tolist():
            if (store := written.get((launch, address))) and store.operation.program != program:
                said = "with nothing to order it after another program's write"
                yield Clue(access.at, f"{access.told(access.addresses == address)}, {said}")
                yield Clue(store.at, store.told(store.addresses == address))
                return
            if access.operation.name == "masked_store":
                written[launch, address] = access


def _distances(store: Access, address: int) -> np.ndarray:
    return np.where(store.active, np.abs(store.addresses - address), np.inf)


def unwritten(evidence: Evidence) -> Clues:
    stores = evidence.stores
    reached = np.concatenate([np.zeros(0, np.int64), *(s.addresses[s.active] for s in stores)])
    if not (missed := np.setdiff1d(evidence.wrong, reached)).size:
        return
    store = min(stores, key=lambda each: np.abs(each.addresses - missed[0]).min(), default=None)
    # A right mask, too, is false where another program should have written.
    if store and np.isin(missed, np.concatenate([s.addresses.ravel() for s in stores])).all():
        told = store.told(lanes := store.addresses == missed[0]).replace("writes", "would write")
        for line in store.mask_lines(lanes, False):
            yield Clue(line, f"this mask is false where {told}")
        yield Clue(store.at, f"{told}, but for its mask")
    elif store:
        store = min(stores, key=lambda each: _distances(each, missed[0]).min())
        distances = _distances(store, missed[0])
        told = store.told(distances == distances.min())
        yield Clue(store.at, f"this store comes nearest: {told}")
        for line in evidence.loops_round(store.at):
            yield Clue(line, "this loop may stop short")
    launch = store.operation.launch if store else evidence.tape.launches[-1]
    yield Clue(launch_line(launch), f"the grid {launch.grid}, or a tile's size, may stop short")
