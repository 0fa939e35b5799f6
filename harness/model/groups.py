"""The groups of an op's cases. For the op to pass, each group needs a case that compared values.

For example, the case `matmul/float16/M=67,K=131,N=5/transposed/normal` is in the groups "float16",
"M above 64", "K above 64" and "strided inputs". The same groups decide the order in which cases
run, so that a run with a time limit tries each group once before it repeats any.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .case import GRADIENT, Case

TILE, LARGEST_TILE = 64, 4096  # about the smallest and largest block sizes that kernels use


class SpecialValues(NamedTuple):
    """A sort of special value, and the input distributions that have it."""

    name: str
    distributions: tuple[str, ...]
    is_finite: bool = True  # false if the values include NaN or an infinity
    is_ordinary: bool = False  # a real model has such values all the time


_WITH_NEG_INF = (
    "masked",
    "masked_equal",
    "masked_but_one",
    "masked_rows",
    "nan_masked",
    "masked_start",
    "masked_together",
)
_WITH_LARGE_VALUES = (
    "wide",
    "offset",
    "negative",
    "far",
    "full_range",
    "masked_lowest",
    "swing",
    "overflow",
)
SPECIAL_VALUES = (
    SpecialValues("NaN in the input", ("nan", "nan_masked", "nan_inf", "nan_factor"), False),
    SpecialValues("+inf in the input", ("inf", "nan_inf", "inf_factor"), False),
    SpecialValues("-inf in the input", _WITH_NEG_INF, False),
    SpecialValues("special values", ("specials",), False),
    SpecialValues("large magnitudes", (*_WITH_LARGE_VALUES, "thousands")),
    SpecialValues("equal values", ("ties", "constant")),
    SpecialValues("rows of zeros", ("zero_rows",)),
    SpecialValues("values near zero", ("tiny",)),
    SpecialValues("values at .5", ("halves",)),
    SpecialValues("repeated indices", ("repeated",), is_ordinary=True),
    SpecialValues("an ignored index", ("ignored", "all_ignored"), is_ordinary=True),
    SpecialValues("a negative index", ("from_the_end",)),
    SpecialValues("NaN in elements that the result does not depend on", ("unused_nan",), False),
    SpecialValues("huge values in elements that the result does not depend on", ("unused_huge",)),
    SpecialValues("an empty sequence or expert", ("empty",)),
    SpecialValues("one sequence or expert that takes everything", ("one_takes_all",)),
    SpecialValues("lengths at the edge of a tile", ("on_tiles", "beside_tiles"), is_ordinary=True),
    SpecialValues("the shortest or longest lengths", ("shortest", "full")),
    SpecialValues("padding rows after the last sequence", ("ends_early",)),
    SpecialValues("the strongest decay", ("strongest_gate", "strongest_decay")),
    SpecialValues("the weakest decay", ("weakest_gate", "weakest_decay")),
    SpecialValues(
        "a last element that decides", ("only_last_true", "only_last_false", "equal_but_last")
    ),
    SpecialValues("equal tensors", ("equal",)),
    SpecialValues("negative integers", ("small_signed", "all_negative"), is_ordinary=True),
    SpecialValues("integers from all of the dtype's range", ("dtype_range", "dtype_ends")),
)


class Group(NamedTuple):
    """A set of cases with something in common, such as "float16" or "strided inputs"."""

    name: str
    of_values: bool = False  # its cases stand out only by their input distribution


def groups_of(cases: Sequence[Case]) -> list[list[Group]]:
    """Return the groups of each of one op's cases.

    A trivial case is in none: one with a size of 0, or with one element where others have more.
    Nor is a case that tests an invariant.
    """
    min_elements = 2 if any(case.numel > 1 for case in cases) else 1
    return [
        _groups_of_case(case) if case.numel >= min_elements and not case.invariant else []
        for case in cases
    ]


def _groups_of_case(case: Case) -> list[Group]:
    """Return the groups that a case belongs to, such as its dtype or strided inputs.

    A case of the backward pass is only in "gradients". A call that is made in any other special way
    (its `scenario`, such as on side streams) is in no group.
    """
    if case.scenario:
        return [Group("gradients")] if case.scenario == GRADIENT else []
    # `names` are those of the case's sizes, if the op names them.
    dims = case.names or (*["an outer dim"] * (len(case.shape) - 1), "the last dim")
    names = [case.dtype]
    for dim, size in zip(dims, case.shape, strict=False):
        if size > TILE:
            names.append(f"{dim} above {TILE if size <= LARGEST_TILE else LARGEST_TILE:,}")
    if case.layouts:
        names.append("strided inputs")
    if case.names:  # the arguments of a user's op take a few listed values
        names += [f"{name}={value}" for name, value in case.args]
    if case.example:  # the index, from 0, of the spec's example that the case follows
        names.append(f"the form of example {case.example + 1}")
    distribution = case.values.rpartition(":")[2]
    special = [each.name for each in SPECIAL_VALUES if distribution in each.distributions]
    return [*map(Group, dict.fromkeys(names)), *(Group(name, True) for name in special)]
