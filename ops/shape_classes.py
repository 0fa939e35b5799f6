"""The launches of one shape, resized for the others of its class, which are then not planned.

A class is of contiguous tensors whose last dims are reduced, as `rows` of `length` elements.
`plans.class_of` tells it.
"""

import operator
from collections.abc import Callable, Sequence

from .kernels import splits
from .launch import Launch
from .plans import Plan
from .scheduling import LEADING

# What differs within a class, in the order in which `resize` works it out.
_VARYING = ("tiles", "splits", "steps", "chunks", "inners", "length", "reciprocal")
_ROW_STRIDES = ("x_inner", "y_inner", "out_inner")

# From rows and their length to the launches, and the elements of scratch that they need.
Resize = Callable[[int, int], tuple[list[Launch], int]]


def _arguments(launch: Launch, first_length: int) -> Callable[..., tuple[object, ...]]:
    """It picks a launch's arguments from those that vary, followed by this one's."""
    names = launch.build.kernel.arg_names[LEADING:]
    meanings = {} if "inners" in names else {"rows": "inners"}
    meanings |= {"steps": "chunks"} if launch.build.kernel is splits.finished else {}

    def place(at: int, name: str) -> int:
        is_length = name in _ROW_STRIDES and launch.fixed[at] == first_length
        name = "length" if is_length else meanings.get(name, name)
        return _VARYING.index(name) if name in _VARYING else len(_VARYING) + at

    return operator.itemgetter(*(place(at, name) for at, name in enumerate(names)))


def resizer(launches: Sequence[Launch], plan: Plan, first_length: int, peels: bool) -> Resize:
    """`launches` carry out `plan`, which is not pipelined, on rows of `first_length`."""
    block_rows, block_cols, vector = plan.block_rows, plan.block_cols, 8 if peels else 1
    most_shares = plan.splits
    first, *later = ((launch, _arguments(launch, first_length)) for launch in launches)

    def resize(rows: int, length: int) -> tuple[list[Launch], int]:
        # -(-a // b) is `cdiv`, without the cost of a call.
        tiles, chunks = -(-rows // block_rows), -((length % vector - length) // block_cols)
        shares = most_shares if most_shares < chunks else chunks
        varying = (tiles, shares, -(-chunks // shares), chunks, rows, length, -(-(2**32) // length))
        launch, pick = first
        resized = [Launch(launch.build, tiles * shares, pick(varying + launch.fixed))]
        for launch, pick in later:  # a class of split rows has one number of them
            programs = tiles * chunks if launch.build.kernel is splits.finished else launch.programs
            resized.append(Launch(launch.build, programs, pick(varying + launch.fixed)))
        return resized, tiles * (1 + shares) * 2 * block_rows if later else 0

    return resize
