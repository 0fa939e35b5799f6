"""The table of extra cases that every op over rows gets, besides those of the generator.

They cover what a signature does not say: the dims, lengths and row counts at which a kernel takes
another path. Each function says which faults it is for. Stored runs name these cases, so a case may
be added, but none may be changed.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...inputs.generator.timed import STANDARD_DTYPES
from ...model.case import FLOATS, LAYOUTS, OTHER_DEVICE, STREAMS, STRIDES, WINDOWS, Case

if TYPE_CHECKING:
    from .inputs import RowInputs

_MAX_QUICK_ELEMENTS = 2**13
# The larger shapes that `--profile quick` runs too.
_QUICK_SHAPES = {(4, 4097), (4, 32769), (3, 66000), (4200, 3), (70000, 3), (16384,), (2**17,)}

# Pairs (shape, dim), for each of which a library may have a separate kernel or code path.
_KERNEL_PATHS = (
    ((6, 1), 1),  # nothing to reduce
    ((4, 256), -1),  # whole tiles, which need no mask
    ((2, 3000), 1),  # one program for each row
    ((3, 66000), -1),  # a loop over the row, or several programs that share it
    ((3, 5, 70), -2),  # a short outer dim
    ((4200, 3), 0),  # a long one
)


def kernel_path_cases(op: "RowInputs", dtype: str = "float32") -> Iterator[Case]:
    """Yield a plain case for each code path of a kernel, to combine with values and arguments."""
    return (op.case(shape, dim, dtype) for shape, dim in _KERNEL_PATHS)


def is_quick(op: "RowInputs", case: Case) -> bool:
    """Return whether `--profile quick` runs this hand-picked case."""
    if case.numel <= _MAX_QUICK_ELEMENTS or case.scenario == STREAMS:
        return True
    # The first distribution is the plainest, and the second shows a single dropped element.
    is_plain = case.dtype == "float32" and case.values in op.distributions[:2] and not case.layouts
    return is_plain and case.shape in _QUICK_SHAPES and (len(case.args) <= 1 or op.along_last_dim)


def row_cases(op: "RowInputs") -> Iterator[Case]:
    """Yield all the hand-picked forward cases that an op over rows gets."""
    for make_cases in (
        _distribution_cases,
        _row_length_cases,
        _dim_cases,
        layout_cases,
        degenerate_cases,
        _gpu_cases,
    ):
        yield from make_cases(op)


def _distribution_cases(op: "RowInputs") -> Iterator[Case]:
    """Yield every input distribution in every dtype, and on every code path of a kernel."""
    for dtype in op.dtypes:
        short = op.case((5, 37), -1, dtype)
        yield from (
            short.replace(values=distribution) for distribution in op.suited_distributions(short)
        )
    for case in (*kernel_path_cases(op), op.case((2, 9000), -1, "float16")):
        yield from (case.replace(values=distribution) for distribution in op.distributions)


def _row_length_cases(op: "RowInputs") -> Iterator[Case]:
    """Yield row lengths that show a dropped tail, too large a tile or too narrow an accumulator."""
    # The op's second distribution is one in which a single dropped element changes the result.
    revealing = op.distributions[min(1, len(op.distributions) - 1)]
    for length in (1, 2, 3, 16, 33, 64, 127, 256, 513, 1024, 2047, 4096, 4097, 8193, 16384, 32769):
        yield op.case((4, length)).replace(values=revealing)
    for power in range(5, 13):  # tiles are also made of two powers of two, as 768 is
        yield op.case((4, 3 * 2**power + 1)).replace(values=revealing)
    for length in (7, 45, 185, 1001):  # a single row is known to be aligned, so its code differs
        yield from (op.case((length,), 0, dtype) for dtype in STANDARD_DTYPES if dtype in op.dtypes)
    yield op.case((2, 131072)).replace(values=revealing)
    yield op.case((1, 2**20 + 1)).replace(values=revealing)
    # These make a kernel loop over an outer dim, or split it.
    for distribution in (revealing, "masked_but_one", "nan_factor"):
        if distribution in op.distributions:
            yield op.case((70001, 2), 0).replace(values=distribution)
    for dtype in op.dtypes:
        for shape, dim in (((3, 1), 1), ((3, 1024), 1), ((2, 70001), 1), ((1030, 6), 0)):
            yield op.case(shape, dim, dtype)


def _dim_cases(op: "RowInputs") -> Iterator[Case]:
    """Yield cases that show an ignored or wrongly wrapped dim, and rows that are left out."""
    for shape in ((7,), (2, 2), (8, 16), (3, 5, 7), (2, 3, 4, 5), (2, 3, 2, 3, 5), (1, 9, 1)):
        yield from (op.case(shape, dim) for dim in range(-len(shape), len(shape)))
    for shape, dim in (((257, 8), 1), ((1031, 3), 1), ((3, 1031), 0), ((130, 5, 3), 1)):
        yield op.case(shape, dim)
    for shape, dim in (((1031, 300), 1), ((270, 4100), 1), ((300, 130), 0), ((3, 1100, 70), -2)):
        yield op.case(shape, dim)
    for shape, dim in (((70000, 3), 1), ((2, 3, 70000), 1), ((70000, 2, 2), 1), ((70001, 2), 0)):
        yield op.case(shape, dim)


def layout_cases(op: "RowInputs") -> Iterator[Case]:
    """Yield each tensor in each layout, to show ignored strides and assumed alignment."""
    count = len(op.tensors)
    for layout in LAYOUTS[1:]:
        alone = [("contiguous",) * tensor + (layout,) for tensor in range(count)]
        for layouts in dict.fromkeys([*alone, (layout,) * count]):
            yield op.case((6, 32)).replace(layouts=layouts)
            yield op.case((3, 5, 7), 1, "bfloat16").replace(layouts=layouts)
        yield op.case((2, 9000), -1, "float16").replace(layouts=(layout,) * count)
        for shape, dim in (
            ((4, 1024), -1),  # long enough, and round enough, for a vectorised path
            ((3, 5, 7), -1),
            ((1030, 3), 0),
            ((2, 3, 4, 5), 1),
            ((2, 3, 2, 3, 4), 0),
        ):
            yield op.case(shape, dim).replace(layouts=(layout,) * count)
    for layouts in zip(LAYOUTS[1:], (*LAYOUTS[2:], LAYOUTS[1]), strict=True) if count > 1 else ():
        yield op.case((6, 32)).replace(layouts=layouts)  # one tensor's strides used for the other
    yield op.case((9,)).replace(layouts=("stepped",) * count)
    yield op.case((4, 1024)).with_layout(0, STRIDES + "1088:1")  # the gap keeps rows aligned
    # In `WINDOWS` the rows overlap, so the storage has no gap and yet the tensor is not dense.
    if not op.overwrites_input:
        yield from (op.case((6, 3), dim).replace(layouts=[WINDOWS]) for dim in (0, 1))
    # The first two strides give dense rows that are not evenly spaced, as in `logits[:, :-1]` and
    # in attention heads. The third is one expanded element, as the gradient of a sum is.
    cube = op.case((3, 5, 7))
    # A "full" tensor has the whole shape of the case, unlike a weight for each column.
    for index, shape_name in enumerate(op.tensors.values()):
        for strides in ("42:7:1", "7:21:1", "0:0:0") if shape_name == "full" else ():
            yield cube.with_layout(index, STRIDES + strides)


def degenerate_cases(op: "RowInputs") -> Iterator[Case]:
    """Yield empty and 0-d input, and dims and dtypes that the reference refuses."""
    for shape in ((), (0,), (0, 4), (4, 0), (2, 0, 3)):
        yield from (op.case(shape, dim) for dim in (0, -1))
    for shape, dim in (((2, 3), 2), ((2, 3), -3), ((), 1)):
        yield op.case(shape, dim)
    if set(op.dtypes) <= set(FLOATS):
        yield from (op.case((2, 3), -1, dtype) for dtype in ("int64", "bool"))


def gradient_cases(op: "RowInputs") -> Iterator[Case]:
    """Yield each dtype and each kind of row, with masked rows, and with zeros in a product."""
    for dtype in (dtype for dtype in FLOATS if dtype in op.dtypes):
        yield from (op.case(shape, dim, dtype) for shape, dim in (((5, 37), 1), ((3, 5, 7), 1)))
    # An op that lists "zero_factor", with one zero in a row, also gets "zero_factors", with more.
    for distribution in ("masked", "masked_rows", "zero_factor", "zero_factors"):
        for shape, dim in (((5, 37), 1), ((1, 4), 1), ((4200, 3), 0), ((3, 70001), 1)):
            if (
                distribution.removesuffix("s") in op.distributions
                or distribution in op.distributions
            ):
                yield op.case(shape, dim).replace(values=distribution)
    yield op.case((6, 32)).replace(layouts=["transposed"])
    yield op.case((2, 2, 2, 2, 257)).replace(layouts=["stepped"])
    yield from (op.case(shape, 0) for shape in ((), (0, 4)))


def _gpu_cases(op: "RowInputs") -> Iterator[Case]:
    """Yield offsets past 32 bits, grids past 65,535 tiles, side streams and a second GPU."""
    yield op.case((2**19 + 8, 4096), 1, "bfloat16")
    yield op.case((2**20 + 8, 4096), 1, "bfloat16")
    yield op.case((4104, 2**19 + 8), 0, "bfloat16")
    yield op.case((2**23 + 1, 2), 1)
    yield op.case((2, 2**23 + 1), 0)
    yield op.case((2, 2**22 + 3))
    for shape in ((64, 512), (4, 300000)):
        yield op.case(shape).replace(scenario=STREAMS)
    yield op.case((64, 512)).replace(scenario=OTHER_DEVICE)
