"""The fixed cases that every op over rows shares. Each group says which faults it is there for."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...model.case import FLOATS, LAYOUTS, OTHER_DEVICE, STREAMS, STRIDES, WINDOWS, Case

if TYPE_CHECKING:
    from .calls import RowCalls

STANDARD_DTYPES = ("bfloat16", "float32")
STANDARD_SIZES = (2**20, 2**27)
_STANDARD_SHAPES = (
    *((262144, 64), (32768, 1024), (8192, 4097), (2048, 50257), (4096, 32768), (1024, 131072)),
    *((512, 262144), (8, 151936), (64, 1024, 1024), (32, 19, 65536)),
)

# The long rows, and the many, that the `quick` profile has too.
QUICK_SHAPES = {(4, 4097), (4, 32769), (3, 66000), (4200, 3), (70000, 3), (16384,), (2**17,)}

# A library may have a kernel or a shortcut for each of these, with mistakes of its own.
_PATHS = (
    ((6, 1), 1),  # nothing to reduce
    ((4, 256), -1),  # whole tiles, which need no mask
    ((2, 3000), 1),  # one program a row
    ((3, 66000), -1),  # a loop, or a split
    ((3, 5, 70), -2),  # a short outer dim
    ((4200, 3), 0),  # a long one
)


def path_cases(spec: "RowCalls", dtype: str = "float32") -> Iterator[Case]:
    """A plain case for each path, to be crossed with values and keywords."""
    return (spec.case(shape, dim, dtype) for shape, dim in _PATHS)


def standard_row_cases(spec: "RowCalls") -> Iterator[Case]:
    for dtype in STANDARD_DTYPES:
        yield from (spec.case(shape, 1, dtype) for shape in _STANDARD_SHAPES)
        yield spec.case((65536, 512), 0, dtype)


def standard_flat_cases(spec: "RowCalls") -> Iterator[Case]:
    return (spec.case((size,), 0, dtype) for dtype in STANDARD_DTYPES for size in STANDARD_SIZES)


def row_cases(spec: "RowCalls") -> Iterator[Case]:
    for group in (_values, _lengths, _dims, layout_cases, degenerate_cases, card_cases):
        yield from group(spec)


def _values(spec: "RowCalls") -> Iterator[Case]:
    """Every recipe in every dtype, and on every path."""
    for dtype in spec.dtypes:
        short = spec.case((5, 37), -1, dtype)
        yield from (short.replace(values=recipe) for recipe in spec.recipes_for(short))
    for case in (*path_cases(spec), spec.case((2, 9000), -1, "float16")):
        yield from (case.replace(values=recipe) for recipe in spec.recipes)


def _lengths(spec: "RowCalls") -> Iterator[Case]:
    """Rows cut at a tile, ends dropped, tiles that cannot launch, narrow partial results."""
    # The second recipe of an op is the one in which a single dropped element shows.
    telling = spec.recipes[min(1, len(spec.recipes) - 1)]
    for length in (1, 2, 3, 16, 33, 64, 127, 256, 513, 1024, 2047, 4096, 4097, 8193, 16384, 32769):
        yield spec.case((4, length)).replace(values=telling)
    for power in range(5, 13):  # tiles are also made of two powers of two, as 768 is
        yield spec.case((4, 3 * 2**power + 1)).replace(values=telling)
    for length in (7, 45, 185, 1001):  # one row is known to be aligned, and so compiles otherwise
        yield from (
            spec.case((length,), 0, dtype) for dtype in STANDARD_DTYPES if dtype in spec.dtypes
        )
    yield spec.case((2, 131072)).replace(values=telling)
    yield spec.case((1, 2**20 + 1)).replace(values=telling)
    for recipe in (telling, "masked_but_one", "nan_factor"):  # a loop or a split over an outer dim
        if recipe in spec.recipes:
            yield spec.case((70001, 2), 0).replace(values=recipe)
    for dtype in spec.dtypes:
        for shape, dim in (((3, 1), 1), ((3, 1024), 1), ((2, 70001), 1), ((1030, 6), 0)):
            yield spec.case(shape, dim, dtype)


def _dims(spec: "RowCalls") -> Iterator[Case]:
    """A dim that is ignored or wrongly wrapped; rows left out; grid axes that overflow."""
    for shape in ((7,), (2, 2), (8, 16), (3, 5, 7), (2, 3, 4, 5), (2, 3, 2, 3, 5), (1, 9, 1)):
        yield from (spec.case(shape, dim) for dim in range(-len(shape), len(shape)))
    for shape, dim in (((257, 8), 1), ((1031, 3), 1), ((3, 1031), 0), ((130, 5, 3), 1)):
        yield spec.case(shape, dim)
    for shape, dim in (((1031, 300), 1), ((270, 4100), 1), ((300, 130), 0), ((3, 1100, 70), -2)):
        yield spec.case(shape, dim)
    for shape, dim in (((70000, 3), 1), ((2, 3, 70000), 1), ((70000, 2, 2), 1), ((70001, 2), 0)):
        yield spec.case(shape, dim)


def layout_cases(spec: "RowCalls") -> Iterator[Case]:
    """Ignored strides and assumed alignment: each tensor in each layout, then all at once."""
    count = len(spec.tensors)
    for layout in LAYOUTS[1:]:
        alone = [("contiguous",) * tensor + (layout,) for tensor in range(count)]
        for layouts in dict.fromkeys([*alone, (layout,) * count]):
            yield spec.case((6, 32)).replace(layouts=layouts)
            yield spec.case((3, 5, 7), 1, "bfloat16").replace(layouts=layouts)
        yield spec.case((2, 9000), -1, "float16").replace(layouts=(layout,) * count)
        for shape, dim in (
            ((4, 1024), -1),  # long enough, and round enough, for a vectorised path
            ((3, 5, 7), -1),
            ((1030, 3), 0),
            ((2, 3, 4, 5), 1),
            ((2, 3, 2, 3, 4), 0),
        ):
            yield spec.case(shape, dim).replace(layouts=(layout,) * count)
    for layouts in zip(LAYOUTS[1:], (*LAYOUTS[2:], LAYOUTS[1]), strict=True) if count > 1 else ():
        yield spec.case((6, 32)).replace(layouts=layouts)  # one tensor's strides used for the other
    yield spec.case((9,)).replace(layouts=("stepped",) * count)
    yield spec.case((4, 1024)).replace(
        layouts=[STRIDES + "1088:1"]
    )  # a gap that keeps rows aligned
    if not spec.random:  # its storage has no gap, and yet it is not dense
        yield from (spec.case((6, 3), dim).replace(layouts=[WINDOWS]) for dim in (0, 1))
    # Dense rows that are not evenly spaced, as in `logits[:, :-1]` and attention heads; and the
    # gradient of a sum, which is one element.
    cube = spec.case((3, 5, 7))
    for tensor, sizes in enumerate(spec.input_shapes(cube)):
        for strides in ("42:7:1", "7:21:1", "0:0:0") if sizes == cube.shape else ():
            yield cube.replace(layouts=[*["contiguous"] * tensor, STRIDES + strides])


def degenerate_cases(spec: "RowCalls") -> Iterator[Case]:
    """Empty and 0-d input, and dims that aten refuses."""
    for shape in ((), (0,), (0, 4), (4, 0), (2, 0, 3)):
        yield from (spec.case(shape, dim) for dim in (0, -1))
    for shape, dim in (((2, 3), 2), ((2, 3), -3), ((), 1)):
        yield spec.case(shape, dim)
    if set(spec.dtypes) <= set(FLOATS):
        yield from (spec.case((2, 3), -1, dtype) for dtype in ("int64", "bool"))


def gradient_cases(spec: "RowCalls") -> Iterator[Case]:
    """Each schedule and dtype; masked rows; one zero and several in a product."""
    for dtype in (dtype for dtype in FLOATS if dtype in spec.dtypes):
        yield from (spec.case(shape, dim, dtype) for shape, dim in (((5, 37), 1), ((3, 5, 7), 1)))
    for recipe in ("masked", "masked_rows", "zero_factor", "zero_factors"):
        for shape, dim in (((5, 37), 1), ((1, 4), 1), ((4200, 3), 0), ((3, 70001), 1)):
            if recipe.removesuffix("s") in spec.recipes or recipe in spec.recipes:
                yield spec.case(shape, dim).replace(values=recipe)
    yield spec.case((6, 32)).replace(layouts=["transposed"])
    yield spec.case((2, 2, 2, 2, 257)).replace(layouts=["stepped"])
    yield from (spec.case(shape, 0) for shape in ((), (0, 4)))


def card_cases(spec: "RowCalls") -> Iterator[Case]:
    """Offsets past 32 bits, grids past 65,535 tiles, streams and other devices."""
    yield spec.case((2**19 + 8, 4096), 1, "bfloat16")
    yield spec.case((2**20 + 8, 4096), 1, "bfloat16")
    yield spec.case((4104, 2**19 + 8), 0, "bfloat16")
    yield spec.case((2**23 + 1, 2), 1)
    yield spec.case((2, 2**23 + 1), 0)
    yield spec.case((2, 2**22 + 3))
    for shape in ((64, 512), (4, 300000)):
        yield spec.case(shape).replace(scenario=STREAMS)
    yield spec.case((64, 512)).replace(scenario=OTHER_DEVICE)
