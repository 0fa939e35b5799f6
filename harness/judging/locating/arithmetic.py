"""The lines behind NaN, an infinity, or lost precision."""

import collections
from collections.abc import Callable, Iterator

import numpy as np
import torch

from ...devices.triton_internals.interpreting.tape import Operation, Value
from .evidence import MOVES, Clue, Clues, Evidence, launch_line
from .slices import operand_lanes

_UNITS = {"bf16": 2.0**-8, "fp16": 2.0**-11, "fp32": 2.0**-24, "fp64": 2.0**-53}
_WORDS = {"fadd": "sum", "fsub": "difference", "fmul": "product", "fdiv": "quotient"}
_WORDS |= {"fp_trunc": "cast", "fp_to_fp": "cast", "clampf": "clamp"}
_WITHIN_NAMES = {"cmp": "comparison", "max": "maximum", "min": "minimum"}
_EXACT = tuple(_WITHIN_NAMES.values())
# A step cancels if at most this share of its first operand is left. The second is for an error of
# no more than so many roundings.
_CANCELS, _CANCELS_A_LITTLE, _FEW_ROUNDINGS = 2.0**-6, 2.0**-2, 2**8


def _word(operation: Operation) -> str:
    name = operation.name.replace("reduce _", "").removesuffix("_combine")
    within = (word for part, word in _WITHIN_NAMES.items() if part in name)
    return next(within, "reduction" if name.startswith("reduce ") else _WORDS.get(name, name))


def _computing(evidence: Evidence) -> Iterator[tuple[Operation, np.ndarray]]:
    """On the way to the wrong element, in the order in which they ran."""
    for operation, lanes in reversed(evidence.lanes.items()):
        if operation.outputs and operation.name not in MOVES and operation not in evidence.accesses:
            yield operation, lanes


def _first_making(evidence: Evidence, test: Callable[..., np.ndarray], what: str) -> Clues:
    for operation, lanes in _computing(evidence):
        if (made := lanes & test(operation.outputs[0].numbers)).any():
            first = np.zeros_like(made)
            first.flat[made.argmax()] = True
            given = [x.numbers[own] for x, own in operand_lanes(operation, first) if own.any()]
            if not any(test(each).any() for each in given):
                shown = " and ".join(f"{each[np.abs(each).argmax()]:.6g}" for each in given)
                yield Clue(operation.at, f"the {_word(operation)} of {shown} first makes {what}")
                return


def _dropping_nan(evidence: Evidence) -> Clues:
    for operation, lanes in _computing(evidence):
        result, operands = operation.outputs[0], operand_lanes(operation, lanes)
        takes_nan = any(np.isnan(x.numbers[own]).any() for x, own in operands)
        if result.dtype in _UNITS and takes_nan and not np.isnan(result.numbers[lanes]).any():
            yield Clue(operation.at, f"the {_word(operation)} drops a NaN", drops_nan=True)
            return


def non_finite(evidence: Evidence) -> Clues:
    yield from _dropping_nan(evidence)
    yield from _first_making(evidence, np.isnan, "NaN")
    yield from _first_making(evidence, np.isinf, "an infinity")


def _is_rounded(value: Value) -> bool:
    """A difference of inputs, or of an input and their maximum, is exact."""
    if not (maker := value.maker) or "load" in maker.name:
        return False
    if maker.name in MOVES or "max" in maker.name or "min" in maker.name:
        return any(_is_rounded(x) for x in maker.inputs if getattr(x, "dtype", "") in _UNITS)
    return True


def _cast_by_the_host(evidence: Evidence, dtype: torch.dtype) -> Clues:
    for load in evidence.loads[:1]:
        name, x = load.argument
        narrow = torch.is_tensor(x) and x.is_floating_point() and x.itemsize < dtype.itemsize
        if narrow and dtype == torch.float64:
            yield Clue(launch_line(load.operation.launch), f"{name} is {x.dtype} by this launch")


def lost_precision(evidence: Evidence, dtype: torch.dtype, error: float) -> Clues:
    """The steps that cancel, or that round to the result's precision or less before its store."""
    unit = torch.finfo(dtype).eps / 2 if dtype.is_floating_point else _UNITS["fp16"]
    is_slight = error < min(_FEW_ROUNDINGS * unit, 1e-4)
    cancels = _CANCELS_A_LITTLE if is_slight else _CANCELS
    results = {
        store.argument[0]
        for store in evidence.stores
        if np.isin(store.addresses, evidence.wrong[:1]).any()
    }
    last = (store for store in evidence.stores if not results or store.argument[0] in results)
    stored = {store.value.maker for store in last if store.value}
    yield from _cast_by_the_host(evidence, dtype)
    errors: dict[Clue, float] = collections.defaultdict(float)
    for operation, lanes in _computing(evidence):
        result, given, name = operation.outputs[0], operation.inputs[0], operation.name
        own = _UNITS.get(result.dtype, 0)
        if (operation in stored and name == "fp_trunc" and own <= unit) or _word(
            operation
        ) in _EXACT:
            continue
        if own > unit or own == unit > _UNITS["fp32"]:
            if name != "fp_trunc" or (given.numbers[lanes] != result.numbers[lanes]).any():
                why = f"the {_word(operation)} rounds to {result.dtype}"
                # What follows a cast only keeps its precision.
                errors[Clue(operation.at, why)] += own * (2**10 if name == "fp_trunc" else 1)
        elif (
            own
            and name in ("fadd", "fsub", "log", "log2")
            and any(map(_is_rounded, operation.inputs))
        ):
            with np.errstate(all="ignore"):
                left = np.abs(result.numbers / given.numbers)[lanes]
            if (cancelled := left[left < cancels]).size:
                lost = "is of a rounded value near 1" if "log" in name else "cancels leading digits"
                clue = Clue(operation.at, f"this {_word(operation)} {lost}")
                errors[clue] = max(errors[clue], own / max(cancelled.min(), _CANCELS**2))
        elif name == "dot" and "TF32" in str(operation.inputs[3]) and given.dtype == "fp32":
            errors[Clue(operation.at, "this product cuts float32 to tf32")] = _UNITS["fp16"]
    yield from (c for c in sorted(errors, key=lambda each: -errors[each]) if errors[c] > unit / 2)
