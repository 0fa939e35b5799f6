"""Finding the lines behind inputs that a wrong element leaves out, or wrongly uses.

The wrong element is the worst one in the result of a `Rerun` (the failing call, made again).
`TraceEvidence` holds the loads and other operations of that call, and which of their lanes went
into the wrong element. The functions here yield the source lines to blame.
"""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ...devices.triton_internals.interpreting.kernel_trace import Value
from ...inputs.bits import same_bits
from ...model.case import GRADIENT
from ..prepared_case import CPU
from .accesses import MAX_LISTED_ELEMENTS, Access, addresses_of, comparison_lines
from .dependencies import lanes_behind
from .evidence import BlamedLine, BlamedLines, TraceEvidence
from .memory import mask_and_offset
from .rerun import Rerun

_MAX_SELECTS = 8  # how many of the `tl.where` operations behind the wrong element are examined


def _why_missed(
    evidence: TraceEvidence, loads: Sequence[Access], missed: np.ndarray
) -> BlamedLines:
    """Yield the mask, the loop or the load that keeps `loads` from the `missed` addresses."""
    elements = loads[0].element(missed[0])
    if missed.size > 1:
        elements += f" and {missed.size - 1:,} more"
    if masked := next((x for x in loads if (~x.active & (x.addresses == missed[0])).any()), None):
        # These are the lines of the mask, and of its comparisons that are false in those lanes.
        for line in masked.mask_lines(masked.addresses == missed[0], False):
            yield BlamedLine(line, f"this mask leaves out {elements}")
    else:
        for line in evidence.loops_around(loads[0].line):
            yield BlamedLine(line, f"this loop may be why no load reaches {elements}")
    yield BlamedLine(loads[0].line, f"this load leaves out {elements}", is_wrong_access=True)


def _conditions(mask: Value) -> list[Value]:
    """Split a mask `a & b & c` into `[a, b, c]`. Any other mask is its own only part."""
    if mask.producer and mask.producer.name == "and":
        return [part for operand in mask.producer.inputs for part in _conditions(operand)]
    return [mask]


def _why_dropped(evidence: TraceEvidence, missed: np.ndarray) -> BlamedLines:
    """Yield the comparison by which a `tl.where` discards what was loaded from `missed`."""
    selects = [x for x in reversed(evidence.lanes) if x.name == "select"]
    for select in selects[:_MAX_SELECTS]:
        mask, if_true, if_false = select.inputs[:3]
        # Each triple is a condition, its value in the lanes that discard, and the operand
        # discarded.
        parts = [(part, False, if_true) for part in _conditions(mask)]
        for part, truth, value in [*parts, (mask, True, if_false)]:
            if part.data.shape != value.data.shape:
                continue
            if not (dropped := evidence.lanes[select] & (part.data.astype(bool) == truth)).any():
                continue
            # Follow only the discarded lanes back to their loads. `missed[:0]` adds no addresses.
            behind = lanes_behind(evidence.trace, evidence.accesses, missed[:0], {value: dropped})
            for load in (x for x in evidence.loads if x.operation in behind):
                lanes = behind[load.operation] & load.active & np.isin(load.addresses, missed)
                for line in comparison_lines(part, dropped, truth) if lanes.any() else ():
                    element = load.element(load.addresses[lanes][0])
                    why = f"this condition discards {element}, which the reference uses"
                    yield BlamedLine(line, why, differs_from_reference=True)
                    return


def _is_ignored_by_the_reference(rerun: Rerun, missed: np.ndarray) -> bool:
    """Return whether the reference gives the same result if the inputs at `missed` are changed."""
    prepared = rerun.prepared
    # `caller.tensors` are the inputs that the kernels were given, so the trace has their addresses.
    for index, tensor in enumerate(rerun.caller.tensors):
        if (is_missed := torch.as_tensor(np.isin(addresses_of(tensor), missed))).any():
            with contextlib.suppress(Exception):
                unchanged, changed = (prepared.tensors(CPU, "contiguous") for _ in range(2))
                changed[index][is_missed] += 100
                before, after = (
                    prepared.reference(x)[rerun.wrong.result] for x in (unchanged, changed)
                )
                return same_bits(before, after)
    return False


def never_loaded(evidence: TraceEvidence, rerun: Rerun) -> BlamedLines:
    """Yield the lines behind elements of an argument that a load skips in every program.

    A load is not blamed if it skips over half of them, or if the reference ignores them too.
    """
    by_line = collections.defaultdict(list)
    for load in evidence.loads:
        name, tensor = load.argument
        if not torch.is_tensor(tensor) or tensor.numel() > MAX_LISTED_ELEMENTS:
            continue
        if load.addresses.size > 1 or tensor.is_floating_point():  # not a look-up in a table
            by_line[load.operation.launch, name, load.line].append(load)
    for (launch, name, _), loads in by_line.items():
        tensor = loads[0].argument[1]
        reached = np.concatenate([load.addresses[load.active] for load in loads])
        missed = np.setdiff1d(addresses_of(tensor), reached)
        # A load that skips many elements does so on purpose, above all if another line loads from
        # the same argument.
        is_shared = sum(key[:2] == (launch, name) for key in by_line) > 1
        if is_shared and (loads[0].addresses.size == 1 or 3 * missed.size > tensor.numel()):
            continue
        is_suspect = 0 < 2 * missed.size <= tensor.numel() + 1
        if is_suspect and not _is_ignored_by_the_reference(rerun, missed):
            yield from _why_missed(evidence, loads, missed)


class _WithoutDetach(TorchFunctionMode):
    """Makes `detach` do nothing, so that a reference which calls it can still be differentiated."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.detach else func(*args, **(kwargs or {}))


def _reference_dependencies(rerun: Rerun) -> list[tuple[torch.Tensor, np.ndarray]]:
    """Return each float input, with a mask of the elements that the wrong element depends on.

    The mask is where the reference's gradient is not zero. The list is empty if the reference
    cannot be differentiated.
    """
    prepared, wrong = rerun.prepared, rerun.wrong
    # The reference may have no gradient, and then raises.
    with contextlib.suppress(Exception), torch.enable_grad(), _WithoutDetach():
        values = prepared.tensors(CPU, "contiguous")
        leaves = {
            index: x.requires_grad_() for index, x in enumerate(values) if x.is_floating_point()
        }
        result = prepared.reference([x.clone() for x in values])[wrong.result]
        element = result.reshape(-1)[wrong.indices[0]]
        gradients = torch.autograd.grad(element, list(leaves.values()), allow_unused=True)
        return [
            (rerun.caller.tensors[index], (gradient.nan_to_num() != 0).numpy())
            for index, gradient in zip(leaves, gradients, strict=True)
            if gradient is not None
        ]
    return []


class _Mismatch(NamedTuple):
    """How the wrong element's use of one input differs from the reference's."""

    needed: np.ndarray  # the addresses that it depends on in the reference
    missed: np.ndarray  # those of them that do not reach it in the kernel
    reaching: list[tuple[Access, np.ndarray]]  # the loads that reach it, with their lanes


def mismatches(evidence: TraceEvidence, rerun: Rerun) -> Iterator[_Mismatch]:
    """Yield each input from which the kernel may take other elements than the reference does.

    Only the elements that go into the wrong element count. An input is left out if the reference
    needs at most one of its elements and the kernel uses that one: a maximum has a gradient for one
    element, but rightly loads them all.
    """
    if not evidence.traces_one_element or rerun.prepared.case.scenario == GRADIENT:
        return
    for tensor, is_needed in _reference_dependencies(rerun):
        addresses = addresses_of(tensor)
        reaching = [
            (load, lanes)
            for load in evidence.loads
            if (lanes := evidence.lanes_used(load) & load.active).any()
            and (lanes := lanes & np.isin(load.addresses, addresses)).any()
        ]
        if reaching:
            used = np.concatenate([load.addresses[lanes] for load, lanes in reaching])
            missed = np.setdiff1d(addresses[is_needed], used)
            if missed.size or is_needed.sum() > 1:
                yield _Mismatch(addresses[is_needed], missed, reaching)


def discarded(evidence: TraceEvidence, inputs: Sequence[_Mismatch]) -> BlamedLines:
    """Yield the conditions that discard loaded elements which the reference uses."""
    for missed in (mismatch.missed for mismatch in inputs if mismatch.missed.size):
        yield from _why_dropped(evidence, missed)


def against_the_reference(evidence: TraceEvidence, inputs: Sequence[_Mismatch]) -> BlamedLines:
    """Yield the loads that feed the wrong element from other inputs than the reference uses."""
    for needed, missed, reaching in inputs:
        for load, lanes in reaching:
            if (needless := lanes & ~np.isin(load.addresses, needed)).any():
                remark = "on which the wrong element does not seem to depend in the reference"
                yield BlamedLine(
                    load.line, f"{load.describe(needless)}, {remark}", is_wrong_access=True
                )
                yield from mask_and_offset(load, needless)
                break
        if missed.size:
            yield from _why_missed(evidence, [load for load, _ in reaching], missed)
