"""Finding the lines behind a NaN, an infinity, or lost precision.

The rules here read a tape, the record of every operation that ran in Triton's interpreter. They
look at the steps (operations) from which the worst wrong element of the result was computed, and at
the lanes (positions in a tile) that went into it. They yield clues: source lines, each with the
reason to suspect it.
"""

import collections
from collections.abc import Callable, Iterator

import numpy as np
import torch

from ...devices.triton_internals.interpreting.tape import Operation, Value
from .dependencies import operand_lanes
from .evidence import MOVES, Clue, Clues, TapeEvidence, launch_line

_UNIT_ROUNDOFF = {"bf16": 2.0**-8, "fp16": 2.0**-11, "fp32": 2.0**-24, "fp64": 2.0**-53}
_NOUNS = {"fadd": "sum", "fsub": "difference", "fmul": "product", "fdiv": "quotient"}
_NOUNS |= {"fp_trunc": "cast", "fp_to_fp": "cast", "clampf": "clamp"}
_NOUNS_BY_PART = {"cmp": "comparison", "max": "maximum", "min": "minimum"}
_EXACT = tuple(_NOUNS_BY_PART.values())  # these operations never round
# A step cancels if its result is less than this share of its first operand.
_CANCELS = 2.0**-6
# This larger share is used instead if the error to be explained is only a few roundings.
_CANCELS_A_LITTLE = 2.0**-2
_FEW_ROUNDINGS = 2**8  # how many unit roundoffs still count as "a few"


def _noun_for(operation: Operation) -> str:
    """Return what a message calls the operation, such as "sum" for "fadd"."""
    name = operation.name.replace("reduce _", "").removesuffix("_combine")
    within = (word for part, word in _NOUNS_BY_PART.items() if part in name)
    return next(within, "reduction" if name.startswith("reduce ") else _NOUNS.get(name, name))


def _computing_steps(evidence: TapeEvidence) -> Iterator[tuple[Operation, np.ndarray]]:
    """Yield each arithmetic step behind the wrong element, with its lanes, earliest first."""
    for operation, lanes in reversed(evidence.lanes.items()):
        if operation.outputs and operation.name not in MOVES and operation not in evidence.accesses:
            yield operation, lanes


def _first_to_make(
    evidence: TapeEvidence, test: Callable[..., np.ndarray], what: str, is_private: bool
) -> Clues:
    """Yield the first step whose result passes `test` although none of its operands does.

    `what` names such a result in the message. With `is_private`, the message quotes no values.
    """
    for operation, lanes in _computing_steps(evidence):
        if (made := lanes & test(operation.outputs[0].numbers)).any():
            first = np.zeros_like(made)
            first.flat[made.argmax()] = True
            operands = [
                x.numbers[used] for x, used in operand_lanes(operation, first) if used.any()
            ]
            if not any(test(values).any() for values in operands):
                shown = " and ".join(
                    f"{values[np.abs(values).argmax()]:.6g}" for values in operands
                )
                step = _noun_for(operation) if is_private else f"{_noun_for(operation)} of {shown}"
                yield Clue(operation.line, f"the {step} first makes {what}")
                return


def _dropping_nan(evidence: TapeEvidence) -> Clues:
    """Yield the first step that takes a NaN and gives a number, as `tl.maximum` does."""
    for operation, lanes in _computing_steps(evidence):
        result, operands = operation.outputs[0], operand_lanes(operation, lanes)
        takes_nan = any(np.isnan(x.numbers[used]).any() for x, used in operands)
        if (
            result.dtype in _UNIT_ROUNDOFF
            and takes_nan
            and not np.isnan(result.numbers[lanes]).any()
        ):
            yield Clue(operation.line, f"the {_noun_for(operation)} drops a NaN", is_fact=True)
            return


def non_finite(evidence: TapeEvidence, lacks_nan: bool, is_private: bool) -> Clues:
    """Yield the steps that first make a NaN or an infinity, or that drop a NaN that is expected.

    `lacks_nan` says that the wrong element should have been NaN. `is_private` says that the user's
    values must not be quoted.
    """
    if lacks_nan:
        yield from _dropping_nan(evidence)
    yield from _first_to_make(evidence, np.isnan, "NaN", is_private)
    yield from _first_to_make(evidence, np.isinf, "an infinity", is_private)


def _is_rounded(value: Value) -> bool:
    """Return whether a value carries a rounding error. An input or its maximum does not."""
    if not (producer := value.producer) or "load" in producer.name:
        return False
    if producer.name in MOVES or "max" in producer.name or "min" in producer.name:
        return any(
            _is_rounded(x) for x in producer.inputs if getattr(x, "dtype", "") in _UNIT_ROUNDOFF
        )
    return True


def _narrowed_by_host(evidence: TapeEvidence, dtype: torch.dtype) -> Clues:
    """Yield the launch, if a float64 result is computed from a narrower argument."""
    for load in evidence.loads[:1]:
        name, x = load.argument
        narrow = torch.is_tensor(x) and x.is_floating_point() and x.itemsize < dtype.itemsize
        if narrow and dtype == torch.float64:
            yield Clue(
                launch_line(load.operation.launch),
                f"{name} is {x.dtype} by this launch",
                is_fact=True,
            )


def _final_steps(evidence: TapeEvidence) -> set[Operation | None]:
    """Return the operations whose results are stored into the wrong result."""
    names = {
        store.argument[0]
        for store in evidence.stores
        if np.isin(store.addresses, evidence.wrong[:1]).any()
    }
    stores = (store for store in evidence.stores if not names or store.argument[0] in names)
    return {store.value.producer for store in stores if store.value}


def lost_precision(evidence: TapeEvidence, dtype: torch.dtype, error: float) -> Clues:
    """Yield the steps that cancel digits or round too coarsely, the most harmful first.

    `dtype` is the result's, and `error` is its error as a share of its largest value.
    """
    unit = torch.finfo(dtype).eps / 2 if dtype.is_floating_point else _UNIT_ROUNDOFF["fp16"]
    is_slight = error < min(_FEW_ROUNDINGS * unit, 1e-4)
    cancelling_share = _CANCELS_A_LITTLE if is_slight else _CANCELS
    final_steps = _final_steps(evidence)
    yield from _narrowed_by_host(evidence, dtype)
    errors: dict[Clue, float] = collections.defaultdict(float)
    for operation, lanes in _computing_steps(evidence):
        result, operand, name = operation.outputs[0], operation.inputs[0], operation.name
        step_unit, noun = _UNIT_ROUNDOFF.get(result.dtype, 0), _noun_for(operation)
        is_cast = name == "fp_trunc"
        if noun in _EXACT or (is_cast and operation in final_steps and step_unit <= unit):
            continue
        can_cancel = step_unit and name in ("fadd", "fsub", "log", "log2")
        if step_unit > unit or step_unit == unit > _UNIT_ROUNDOFF["fp32"]:
            if not is_cast or (operand.numbers[lanes] != result.numbers[lanes]).any():
                clue = Clue(operation.line, f"the {noun} rounds to {result.dtype}")
                # A cast weighs more, because the steps after it only inherit its precision.
                errors[clue] += step_unit * (2**10 if is_cast else 1)
        elif can_cancel and any(map(_is_rounded, operation.inputs)):
            with np.errstate(all="ignore"):
                shares_left = np.abs(result.numbers / operand.numbers)[lanes]
            cancelled = shares_left[shares_left < cancelling_share]
            if cancelled.size and cancelled.min() * error < _FEW_ROUNDINGS * step_unit:
                lost = "is of a rounded value near 1" if "log" in name else "cancels leading digits"
                clue = Clue(operation.line, f"this {noun} {lost}")
                errors[clue] = max(errors[clue], step_unit / max(cancelled.min(), _CANCELS**2))
        elif name == "dot" and "TF32" in str(operation.inputs[3]) and operand.dtype == "fp32":
            clue = Clue(operation.line, "this product cuts float32 to tf32")
            errors[clue] = _UNIT_ROUNDOFF["fp16"]
    for clue in sorted(errors, key=lambda clue: -errors[clue]):
        if errors[clue] > unit / 2:
            yield clue._replace(is_of_rounding=True)
