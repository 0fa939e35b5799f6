"""Finding the lines behind a NaN, an infinity, or lost precision.

The rules here read a trace, the record of every operation that ran in Triton's interpreter. They
look at the steps (operations) and lanes from which the worst wrong element of the result was
computed, and yield the source lines to blame. Steps have the interpreter's names, such as `fadd`.
A value's `producer` is the step that computed it, and its `numbers` are its elements as float64.
"""

import collections
from collections.abc import Callable, Iterator

import numpy as np
import torch

from ...devices.triton_internals.interpreting.kernel_trace import Operation, Value
from .dependencies import operand_lanes
from .evidence import DATA_MOVEMENTS, BlamedLine, BlamedLines, TraceEvidence, launch_line

_UNIT_ROUNDOFF = {"bf16": 2.0**-8, "fp16": 2.0**-11, "fp32": 2.0**-24, "fp64": 2.0**-53}
_NOUNS = {"fadd": "sum", "fsub": "difference", "fmul": "product", "fdiv": "quotient"}
_NOUNS |= {"fp_trunc": "cast", "fp_to_fp": "cast", "clampf": "clamp"}
_NOUNS_BY_PART = {"cmp": "comparison", "max": "maximum", "min": "minimum"}
_EXACT_OPERATIONS = tuple(_NOUNS_BY_PART.values())  # these operations never round
# A step cancels if its result is less than this share of its first operand.
_CANCELLATION = 2.0**-6
# This larger share is used instead if the error to be explained is only a few roundings.
_MILD_CANCELLATION = 2.0**-2
_FEW_ROUNDINGS = 2**8  # how many unit roundoffs still count as "a few"


def _noun_for(operation: Operation) -> str:
    """Return what a message calls the operation, such as "sum" for "fadd"."""
    name = operation.name.replace("reduce _", "").removesuffix("_combine")
    within = (word for part, word in _NOUNS_BY_PART.items() if part in name)
    return next(within, "reduction" if name.startswith("reduce ") else _NOUNS.get(name, name))


def _computing_steps(evidence: TraceEvidence) -> Iterator[tuple[Operation, np.ndarray]]:
    """Yield each arithmetic step behind the wrong element, with its lanes, earliest first."""
    for operation, lanes in reversed(evidence.lanes.items()):
        if (
            operation.outputs
            and operation.name not in DATA_MOVEMENTS
            and operation not in evidence.accesses
        ):
            yield operation, lanes


def _first_to_make(
    evidence: TraceEvidence, test: Callable[..., np.ndarray], what: str, hides_values: bool
) -> BlamedLines:
    """Yield the first step whose result passes `test` although none of its operands does.

    `what` names such a result in the message. With `hides_values`, the message quotes no values.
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
                step = (
                    _noun_for(operation) if hides_values else f"{_noun_for(operation)} of {shown}"
                )
                yield BlamedLine(operation.line, f"the {step} first makes {what}")
                return


def _dropping_nan(evidence: TraceEvidence) -> BlamedLines:
    """Yield the first step that takes a NaN and gives a number, as `tl.maximum` does."""
    for operation, lanes in _computing_steps(evidence):
        result, operands = operation.outputs[0], operand_lanes(operation, lanes)
        takes_nan = any(np.isnan(x.numbers[used]).any() for x, used in operands)
        if (
            result.dtype in _UNIT_ROUNDOFF
            and takes_nan
            and not np.isnan(result.numbers[lanes]).any()
        ):
            yield BlamedLine(
                operation.line, f"the {_noun_for(operation)} drops a NaN", is_certain=True
            )
            return


def non_finite(evidence: TraceEvidence, lacks_nan: bool, hides_values: bool) -> BlamedLines:
    """Yield the steps that first make a NaN or an infinity, or that drop a NaN that is expected.

    `lacks_nan` says that the wrong element should have been NaN. `hides_values` says that the
    user's values must not be quoted.
    """
    if lacks_nan:
        yield from _dropping_nan(evidence)
    yield from _first_to_make(evidence, np.isnan, "NaN", hides_values)
    yield from _first_to_make(evidence, np.isinf, "an infinity", hides_values)


def _is_rounded(value: Value) -> bool:
    """Return whether a value carries a rounding error. An input or its maximum does not."""
    if not (producer := value.producer) or "load" in producer.name:
        return False
    if producer.name in DATA_MOVEMENTS or "max" in producer.name or "min" in producer.name:
        return any(
            _is_rounded(x) for x in producer.inputs if getattr(x, "dtype", "") in _UNIT_ROUNDOFF
        )
    return True


def _narrowed_by_host(evidence: TraceEvidence, dtype: torch.dtype) -> BlamedLines:
    """Yield the launch, if a float64 result is computed from a narrower argument."""
    for load in evidence.loads[:1]:
        name, x = load.argument  # the kernel's argument that the load reads
        narrow = torch.is_tensor(x) and x.is_floating_point() and x.itemsize < dtype.itemsize
        if narrow and dtype == torch.float64:
            yield BlamedLine(
                launch_line(load.operation.launch),
                f"{name} is {x.dtype} by this launch",
                is_certain=True,
            )


def _final_steps(evidence: TraceEvidence) -> set[Operation | None]:
    """Return the operations whose results are stored into the wrong result."""
    names = {
        store.argument[0]
        for store in evidence.stores
        if np.isin(store.addresses, evidence.wrong[:1]).any()  # the worst element's address
    }
    stores = (store for store in evidence.stores if not names or store.argument[0] in names)
    return {store.value.producer for store in stores if store.value}


def lost_precision(evidence: TraceEvidence, dtype: torch.dtype, error: float) -> BlamedLines:
    """Yield the steps that cancel digits or round too coarsely, the most harmful first.

    A step is blamed if it rounds to a narrower dtype than the result needs, subtracts nearly equal
    rounded values or takes the log of one near 1, or multiplies float32 in tf32. `dtype` is the
    result's, and `error` is its error as a share of its largest value.
    """
    result_roundoff = (
        torch.finfo(dtype).eps / 2 if dtype.is_floating_point else _UNIT_ROUNDOFF["fp16"]
    )
    is_slight = error < min(_FEW_ROUNDINGS * result_roundoff, 1e-4)
    cancelling_share = _MILD_CANCELLATION if is_slight else _CANCELLATION
    final_steps = _final_steps(evidence)
    yield from _narrowed_by_host(evidence, dtype)
    errors: dict[BlamedLine, float] = collections.defaultdict(float)
    for operation, lanes in _computing_steps(evidence):
        result, operand, name = operation.outputs[0], operation.inputs[0], operation.name
        step_roundoff, noun = _UNIT_ROUNDOFF.get(result.dtype, 0), _noun_for(operation)
        is_cast = name == "fp_trunc"
        if noun in _EXACT_OPERATIONS or (
            is_cast and operation in final_steps and step_roundoff <= result_roundoff
        ):
            continue
        can_cancel = step_roundoff and name in ("fadd", "fsub", "log", "log2")
        if (
            step_roundoff > result_roundoff
            or step_roundoff == result_roundoff > _UNIT_ROUNDOFF["fp32"]
        ):
            if not is_cast or (operand.numbers[lanes] != result.numbers[lanes]).any():
                blamed = BlamedLine(operation.line, f"the {noun} rounds to {result.dtype}")
                # A cast weighs more, because the steps after it only inherit its precision.
                errors[blamed] += step_roundoff * (2**10 if is_cast else 1)
        elif can_cancel and any(map(_is_rounded, operation.inputs)):
            with np.errstate(all="ignore"):
                shares_left = np.abs(result.numbers / operand.numbers)[lanes]
            cancelled = shares_left[shares_left < cancelling_share]
            if cancelled.size and cancelled.min() * error < _FEW_ROUNDINGS * step_roundoff:
                lost = "is of a rounded value near 1" if "log" in name else "cancels leading digits"
                blamed = BlamedLine(operation.line, f"this {noun} {lost}")
                errors[blamed] = max(
                    errors[blamed], step_roundoff / max(cancelled.min(), _CANCELLATION**2)
                )
        elif name == "dot" and "TF32" in str(operation.inputs[3]) and operand.dtype == "fp32":
            blamed = BlamedLine(operation.line, "this product cuts float32 to tf32")
            errors[blamed] = _UNIT_ROUNDOFF["fp16"]
    for blamed in sorted(errors, key=lambda blamed: -errors[blamed]):
        if errors[blamed] > result_roundoff / 2:
            yield blamed._replace(loses_precision=True)
