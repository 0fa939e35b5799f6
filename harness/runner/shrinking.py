"""Shrinking a failing case, and reading from the result what its failure needs.

Hypothesis shrinks only what it drew itself, and most failures are found by fixed cases.
"""

import contextlib
import time
from collections.abc import Callable, Iterator

from ..model.case import FLOATS, OTHER_DEVICE, STREAMS, Case
from ..specs.rows.row_spec import Spec

_SMALL = 4  # any kernel needs a few elements to be wrong in; more than this is a threshold
_SPECIAL_VALUES = {
    "NaN in the input": ("nan", "nan_masked", "nan_inf", "nan_factor"),
    "+inf in the input": ("inf", "nan_inf", "inf_factor"),
    "-inf in the input": ("masked", "masked_equal", "masked_but_one", "masked_rows", "nan_masked"),
    "large magnitudes": (
        "wide",
        "offset",
        "negative",
        "far",
        "full_range",
        "masked_lowest",
        "swing",
        "overflow",
    ),
}


class _OutOfTimeError(Exception):
    pass


def shrink(spec: Spec, case: Case, fails: Callable[[Case], bool], budget_s: float) -> Case:
    """The simplest case found within the budget that still `fails`."""
    best, tried, deadline = case, {case}, time.monotonic() + budget_s

    def adopt(candidate: Case) -> bool:
        nonlocal best
        if candidate in tried or not spec.is_well_defined(candidate):
            return False
        if time.monotonic() > deadline:
            raise _OutOfTimeError
        tried.add(candidate)
        best = candidate if fails(candidate) else best
        return best is candidate

    def resize(axis: int, size: int) -> bool:
        return adopt(
            best.replace(shape=[size if d == axis else n for d, n in enumerate(best.shape)])
        )

    with contextlib.suppress(_OutOfTimeError):
        before = None
        while before != best:
            before = best
            for axis in sorted(range(len(best.shape)), key=lambda d: d in spec.dims(best)):
                any(resize(axis, size) for size in (1, 2, 3) if size < best.shape[axis])
            while any(adopt(candidate) for candidate in _simpler(spec, best)):
                pass
            for axis in range(len(best.shape)):
                passes = 3
                while best.shape[axis] > passes + 1:
                    middle = _between(passes, best.shape[axis])
                    passes = passes if resize(axis, middle) else middle
    return best


def _between(low: int, high: int) -> int:
    """Thresholds mostly sit at powers of two, so sizes at and just past those are tried first."""
    edges = [2**k + step for k in range(high.bit_length()) for step in (0, 1)]
    inside = [edge for edge in edges if low < edge < high]
    return inside[len(inside) // 2] if inside else (low + high) // 2


def _simpler(spec: Spec, case: Case) -> Iterator[Case]:
    yield case.replace(seed=0, scenario="")
    yield case.replace(seed=0)
    yield case.replace(layouts=())
    for tensor in range(len(case.layouts)):
        yield case.replace(
            layouts=[*case.layouts[:tensor], "contiguous", *case.layouts[tensor + 1 :]]
        )
    yield from (case.with_args(**{name: None}) for name, _ in case.args if name != "dim")
    plain = case.replace(dtype="float32")
    yield plain if case.dtype in FLOATS else plain.replace(values=spec.recipes[0])
    recipes = list(spec.recipes_for(case))
    if case.values in recipes:
        yield from (
            case.replace(values=recipe) for recipe in recipes[: recipes.index(case.values)][:2]
        )

    rank, dim, dims = len(case.shape), case.arg("dim"), spec.dims(case)
    if isinstance(dim, tuple) and dim:
        yield from (case.replace(dim=one) for one in dim)
    if isinstance(dim, int) and -rank <= dim < rank:
        yield case.replace(dim=dim % rank)
        kept = [size for d, size in enumerate(case.shape) if d not in dims]
        yield case.replace(shape=[*kept, case.shape[dim]], dim=rank - 1)
    if dim is None or (isinstance(dim, int) and -rank <= dim < rank):
        for drop in range(rank) if rank > 1 else ():
            smaller = case.replace(shape=case.shape[:drop] + case.shape[drop + 1 :])
            if dim is None:
                yield smaller
            elif drop != dims[0]:
                yield smaller.replace(dim=dims[0] - (drop < dims[0]))


def _extents(spec: Spec, case: Case) -> tuple[int, int]:
    length = spec.length(case)
    return length, case.numel // max(length, 1)


def traits(spec: Spec, case: Case) -> list[str]:
    """How a case departs from the plainest. In a shrunk case, that is what the failure needs."""
    rank, dim = len(case.shape), case.arg("dim")
    found = [f"`{name}=`" for name, _ in case.args if name not in spec.required]
    for name, layout in zip(spec.tensors, case.layouts, strict=False):
        if layout != "contiguous":
            found.append(f"a misaligned {name}" if layout == "offset" else f"a strided {name}")
    found += [trait for trait, recipes in _SPECIAL_VALUES.items() if case.values in recipes]
    in_range = not isinstance(dim, int) or -max(rank, 1) <= dim < max(rank, 1)
    conditions = {
        "half precision": case.dtype in ("float16", "bfloat16"),
        "float64": case.dtype == "float64",
        "integer or bool input": case.dtype not in FLOATS,
        "an empty tensor": not case.numel,
        "a 0-d tensor": not rank,
        "a list of dims": isinstance(dim, tuple),
        "a dim out of range": not in_range,
        "a negative dim": isinstance(dim, int) and dim < 0 and in_range,
        "a dim other than the last": rank > 0 and in_range and rank - 1 not in spec.dims(case),
        "a seed past 32 bits": case.seed >= 2**32,
        "side streams": case.scenario == STREAMS,
        "another card": case.scenario == OTHER_DEVICE,
    }
    return found + [trait for trait, holds in conditions.items() if holds]


def needs(spec: Spec, shrunk: Case) -> list[str]:
    length, rows = _extents(spec, shrunk)
    noun = "rows of {:,} elements" if "dim" in spec.positional else "{:,} elements"
    sizes = [noun.format(length)] * (length > _SMALL) + [f"{rows:,} rows"] * (rows > _SMALL)
    return traits(spec, shrunk) + sizes


def explains(spec: Spec, shrunk: Case, other: Case) -> bool:
    """Whether `other` has all that the shrunk case's failure needs."""
    extents = zip(_extents(spec, shrunk), _extents(spec, other), strict=True)
    large_enough = all(least <= _SMALL or least <= size for least, size in extents)
    return large_enough and set(traits(spec, shrunk)) <= set(traits(spec, other))
