"""The fixed cases whose backward pass is judged too.

The functions yield pairs `(case, is_quick)`, where `is_quick` says whether `--profile quick` runs
the case. They vary the `BaseCases` of a signature: `plain` is small, `odd_sized` fills no tile,
`multi_tile` spans several tiles, and `aligned` needs no mask.
"""

import functools
from collections.abc import Mapping

from ...model.case import Case
from ..op_inputs import OpInputs
from .bases import BaseCases
from .fixed import LONG, LONG_LOOP_OPS, CasesWithQuickFlag, without_duplicates

# The endings of the names of the input distributions that a backward pass must treat specially.
_BACKWARD_DISTRIBUTIONS = (
    "ignored",
    "repeated",
    "from_the_end",
    "masked",
    "masked_start",
    "_decay",
    "_gate",
)

# The same for offsets and lengths: empty sequences, one long one, and lengths beside a tile's.
_BACKWARD_LENGTH_EDGES = ("empty", "one_takes_all", "beside_tiles")


@functools.cache
def gradient_cases(inputs: OpInputs) -> Mapping[Case, bool]:
    """Return the forward cases to differentiate, each with whether the quick profile has it.

    The caller must still drop the cases in which the reference has no gradient.
    """
    flagged = list(inputs.listed_gradient_cases().items())
    # `gets_many_cases` is false where there are too many ops to try each thoroughly, as in aten.
    for signature in inputs.signatures if inputs.gets_many_cases else inputs.signatures[:1]:
        bases = BaseCases(inputs, signature)
        if inputs.gets_many_cases:
            flagged += _like_the_forward_cases(bases)
        flagged += _strided_gradients(bases)
    # If the reference has Python loops, the cases shrink so that it stays quick. A few cases with
    # long loops are then added.
    flagged = [(inputs.with_short_loops(case), is_quick) for case, is_quick in flagged]
    long_loops = BaseCases(inputs, inputs.signatures[0]).with_long_loops(LONG_LOOP_OPS)
    return without_duplicates([*flagged, *((case, False) for case in long_loops)])


def _like_the_forward_cases(bases: BaseCases) -> CasesWithQuickFlag:
    """Yield each dtype, each argument, each size, and the distributions that affect gradients."""
    signature, small = bases.signature, bases.odd_sized_one_batch
    for dtype in signature.dtypes:
        yield bases.plain.replace(dtype=dtype), dtype == bases.plain.dtype
        yield small.replace(dtype=dtype), True
    for start in (bases.multi_tile, bases.aligned.replace(dtype=bases.half_dtypes[-1])):
        yield from (
            (case, case == bases.multi_tile) for case in (start, *bases.with_each_choice(start))
        )
    yield from ((case, True) for case in bases.with_each_choice(small))
    for size in signature.sizes:
        values: tuple[int, ...] = (0, 1, 5) if size in signature.batch_sizes else (0, 1, 257, 1025)
        # A size that allows only a few values takes each. One that may be broadcast takes 2.
        for value in size.few_values or ((2,) if size.broadcasts_to else values):
            yield bases.with_one_size(size, value), False
        # Such a size counts as a batch, but may be the T of `[B, T, H, D]`.
        if size in signature.sequence_sizes:
            yield bases.with_one_size(size, 131), True
        if size in signature.tiled_sizes and not size.few_values:
            long = bases.with_one_size(size, LONG * 3 // 2)
            yield from ((case, case == long) for case in (long, *bases.with_each_choice(long)))
    for distribution in bases.inputs.special_distributions(small):
        if distribution.endswith(_BACKWARD_LENGTH_EDGES):
            yield (
                bases.several_sequences.replace(values=distribution),
                distribution.endswith("empty"),
            )
        elif distribution.endswith(_BACKWARD_DISTRIBUTIONS):
            start = small.replace(values=distribution)
            yield from ((case, True) for case in (start, *bases.with_each_choice(start)))


def _strided_gradients(bases: BaseCases) -> CasesWithQuickFlag:
    """Yield a `grad_output` in each layout that autograd makes, and then strided inputs."""
    input_count = len(bases.signature.tensors)
    # The layout after those of the inputs is that of `grad_output`.
    for layout in ("transposed", "stepped", "expanded"):
        yield bases.plain.with_layout(input_count, layout), layout == "transposed"
    yield bases.plain.replace(layouts=["transposed"] * input_count), False
    # Transposing leaves a vector contiguous.
    if any(len(tensor.dims) == 1 for tensor in bases.signature.tensors):
        yield bases.plain.replace(layouts=["stepped"] * input_count), False
