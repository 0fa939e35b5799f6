"""The fixed cases whose backward pass is judged too.

Each case comes with whether the quick profile (the shortest check) runs it. `Bases` holds the
starting cases of one signature, such as `odd` and `tiled`, which are varied in one way at a time.
"""

import functools
from collections.abc import Mapping

from ...model.case import Case
from ..op_inputs import OpInputs
from .bases import Bases
from .fixed import LONG, Tagged, merged

# The endings of the names of the input distributions that a backward pass must treat specially.
_TELLING_VALUES = (
    "ignored",
    "repeated",
    "from_the_end",
    "masked",
    "masked_start",
    "_decay",
    "_gate",
)

# The same for offsets and lengths: empty sequences, one long one, and lengths beside a tile's.
_TELLING_EDGES = ("empty", "one_takes_all", "beside_tiles")


@functools.cache
def gradient_cases(inputs: OpInputs) -> Mapping[Case, bool]:
    """Return the forward cases to differentiate, each with whether the quick profile has it.

    The caller must still drop the cases in which the reference has no gradient.
    """
    tagged = list(inputs.listed_gradient_cases().items())
    for signature in inputs.signatures if inputs.gets_many_cases else inputs.signatures[:1]:
        bases = Bases(inputs, signature)
        if inputs.gets_many_cases:
            tagged += _like_the_forward_cases(bases)
        tagged += _strided_gradients(bases)
    return merged((inputs.with_short_loops(case), is_quick) for case, is_quick in tagged)


def _like_the_forward_cases(bases: Bases) -> Tagged:
    """Yield each dtype, each argument, each size, and the distributions that matter here."""
    signature, small = bases.signature, bases.odd_with_one_batch
    for dtype in signature.dtypes:
        yield bases.plain.replace(dtype=dtype), dtype == bases.plain.dtype
        yield small.replace(dtype=dtype), True
    for base in (bases.tiled, bases.aligned.replace(dtype=bases.half_dtypes[-1])):
        yield from ((case, case == bases.tiled) for case in (base, *bases.with_each_choice(base)))
    yield from ((case, True) for case in bases.with_each_choice(small))
    for size in signature.sizes:
        values: tuple[int, ...] = (0, 1, 5) if size in signature.batch_sizes else (0, 1, 257, 1025)
        for value in size.allowed or ((2,) if size.broadcasts_to else values):
            yield bases.varied(size, value), False
        if size in signature.tiled_sizes and not size.allowed:
            long = bases.varied(size, LONG * 3 // 2)
            yield from ((case, case == long) for case in (long, *bases.with_each_choice(long)))
    for distribution in bases.inputs.special_distributions(small):
        if distribution.endswith(_TELLING_EDGES):
            yield bases.roomy.replace(values=distribution), distribution.endswith("empty")
        elif distribution.endswith(_TELLING_VALUES):
            base = small.replace(values=distribution)
            yield from ((case, True) for case in (base, *bases.with_each_choice(base)))


def _strided_gradients(bases: Bases) -> Tagged:
    """Yield a `grad_output` in each layout that autograd makes, and then strided inputs."""
    input_count = len(bases.signature.tensors)
    for layout in ("transposed", "stepped", "expanded"):
        yield bases.plain.with_layout(input_count, layout), layout == "transposed"
    yield bases.plain.replace(layouts=["transposed"] * input_count), False
