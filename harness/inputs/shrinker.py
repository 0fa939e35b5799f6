"""Shrinking a failing case of any op.

One case is simpler than another if it comes first in this order, where an earlier point outweighs
all the later ones:

1. It has fewer dims, or it has smaller sizes.
2. It has seed 0 and no scenario (a special way to call, such as with a backward pass).
3. Its layouts are plainer: contiguous, then stepped, then any other.
4. Its arguments, then its dtypes, then its values are nearer to those of the op's plainest case.

Each pass changes one of these things and leaves the earlier ones as they are, so shrinking always
ends. A candidate is adopted only if it is valid for its op and still fails. Hypothesis is not used
here, since it shrinks only what it drew itself, and fixed cases find most failures.
"""

import bisect
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from ..model.case import FLOATS, INTEGERS, Case
from .op_inputs import OpInputs

# Most failures need next to no elements, so each size is first tried at this many tiny values.
_TINY_SIZES = 3


class _OutOfTimeError(Exception):
    pass


def shrink(inputs: OpInputs, case: Case, fails: Callable[[Case], bool], budget_s: float) -> Case:
    """Return the simplest case that still fails, of those reached within the budget.

    For example, if a kernel ignores strides, `matmul/float16/M=67,K=131,N=5/transposed/wide` may
    shrink to `matmul/float32/M=1,K=2,N=1/stepped/normal`.

    Parameters:
        inputs: The inputs of the case's op.
        case: A failing case.
        fails: Judges a candidate, and returns whether it fails in the same way.
        budget_s: The time after which no more candidates are tried.
    """
    best, tried, deadline = case, {case}, time.monotonic() + budget_s

    def keep_if_failing(candidate: Case) -> bool:
        """Return whether the candidate is valid and still fails. If so, it becomes the best."""
        nonlocal best
        if candidate in tried or not inputs.is_valid(candidate):
            return False
        if time.monotonic() > deadline:
            raise _OutOfTimeError
        tried.add(candidate)
        if fails(candidate):
            best = candidate
        return best is candidate

    def try_size(name: str, size: int) -> bool:
        return keep_if_failing(inputs.with_sizes(best, {name: size}))

    with contextlib.suppress(_OutOfTimeError):
        before = None
        while before != best:
            before = best
            for name in inputs.size_names(best):
                any(try_size(name, n) for n in inputs.smaller_sizes(best, name)[:_TINY_SIZES])
            while any(map(keep_if_failing, _simpler_variants(inputs, best))):
                pass
            for name in inputs.size_names(best):
                sizes = inputs.smaller_sizes(best, name)[_TINY_SIZES:]
                while sizes:
                    index = _next_index(sizes)
                    sizes = sizes[:index] if try_size(name, sizes[index]) else sizes[index + 1 :]
    return best


def _next_index(sizes: Sequence[int]) -> int:
    """Return the index of the size to try next in the search for a threshold.

    Thresholds mostly lie at powers of two, so sizes at and just past those are tried first.
    """
    edges = [2**power + step for power in range(sizes[-1].bit_length()) for step in (0, 1)]
    inside = [edge for edge in edges if sizes[0] <= edge <= sizes[-1]]
    return bisect.bisect_left(sizes, inside[len(inside) // 2]) if inside else len(sizes) // 2


def _simpler_variants(inputs: OpInputs, case: Case) -> Iterator[Case]:
    """Yield candidates that are each simpler than the case in one way other than a size."""
    for simplify in (
        _simpler_calls,
        _simpler_layouts,
        _simpler_arguments,
        _simpler_dtypes,
        _simpler_values,
    ):
        yield from simplify(inputs, case)
    # Explicit strides may not fit a new shape. `with_fitting_strides` then makes them "transposed".
    yield from map(inputs.with_fitting_strides, inputs.signature(case).without_each_dim(case))


def _simpler_calls(inputs: OpInputs, case: Case) -> Iterator[Case]:
    """Yield the case as an ordinary forward call with seed 0, and then only with seed 0."""
    tensor_count = len(inputs.call(case).tensors)
    # Any layouts past the inputs' are those of a backward pass's `grad_output`s.
    yield case.replace(seed=0, scenario="", layouts=case.layouts[:tensor_count])
    yield case.replace(seed=0)


def _simpler_layouts(inputs: OpInputs, case: Case) -> Iterator[Case]:
    """Yield the case with all tensors contiguous, and then with one plainer layout at a time."""
    yield case.replace(layouts=())
    for index, layout in enumerate(case.layouts):
        yield case.with_layout(index, "contiguous")
        if layout == "transposed":  # a stepped tensor stays strided even when it has one row
            yield case.with_layout(index, "stepped")


def _simpler_arguments(inputs: OpInputs, case: Case) -> Iterator[Case]:
    """Yield the case with one argument made simpler.

    Most arguments get their first listed value. A list of dims becomes each single dim. A single
    dim is made positive, and then moved to the end of the shape, so that it keeps its size.
    """
    rank = len(case.shape)
    for choice in inputs.signature(case).choices:
        value = case.arg(choice.name)
        if not choice.selects_dims:
            yield case.with_args(**{choice.name: choice.labels[0]})
        elif isinstance(value, tuple):
            yield from (case.with_args(**{choice.name: dim}) for dim in value)
        elif -rank <= value < rank:
            yield case.with_args(**{choice.name: value % rank})
            shape = list(case.shape)
            shape.append(shape.pop(value))
            moved_last = case.replace(shape=shape).with_args(**{choice.name: rank - 1})
            yield inputs.with_fitting_strides(moved_last)


def _simpler_dtypes(inputs: OpInputs, case: Case) -> Iterator[Case]:
    """Yield the case in the op's first dtype, and with each tensor in the dtype of the case."""
    signature = inputs.signature(case)
    yield inputs.with_dtype(case, signature.dtypes[0])
    if case.dtype == "bool" and signature.dtypes[0] in FLOATS:
        yield inputs.with_dtype(case, INTEGERS[0])
    for tensor in signature.tensors:
        if unmixed := signature.with_tensor_changed(case, tensor.name, dtype=""):
            yield unmixed


def _simpler_values(inputs: OpInputs, case: Case) -> Iterator[Case]:
    """Yield the case with each input distribution that is simpler than its current one."""
    for distribution in inputs.plain_distributions(case):
        if distribution == case.values:
            return
        yield case.replace(values=distribution)
