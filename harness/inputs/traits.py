"""Traits: the ways in which a case differs from the plainest case of its op.

Shrinking removes every trait that a failure does not depend on. The traits that are left tell the
user what the failure needs, and tell the harness which other failures have the same cause.

A "finding" is the report of one bug. A case's "scenario" is a special way to make the call, such as
on side streams. Its "invariant" is a property that is tested in place of the values, such as that
NaN stays in its row.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ..model.case import (
    ATEN,
    CAPTURED,
    CUDA_GRAPH,
    FLOATS,
    GRADIENT,
    ISOLATION,
    LARGE_SIZES,
    OTHER_DEVICE,
    STORED,
    STREAMS,
    TRAINING,
    Case,
)
from ..model.faults import TextEnum
from ..model.groups import SPECIAL_VALUES
from .parameters import PARTS

if TYPE_CHECKING:
    from .op_inputs import OpInputs

# Any failure needs a few elements, so a size is reported as a cause only if it is above this.
_FEW_ELEMENTS = 4
_PAST_A_TILE = 100  # a size of at least this is taken to span more than one tile


class Topic(TextEnum):
    """The sorts of trait by which findings in different ops are grouped.

    Those that say most about a failure's cause come first.
    """

    STRIDES = "strides or offsets"
    EMPTY = "empty tensors"
    ZERO_DIMS = "0-d tensors"
    NUMBER = "a number in place of a tensor"
    MIXED_DTYPES = "mixed dtypes"
    FLOAT64 = "float64"
    INTEGERS = "integers or bools"
    NOT_FINITE = "NaN, infinities or other special values"
    HALF = "half precision"
    MAGNITUDES = "large, tiny or equal values"
    LARGE = "sizes past a tile"


class Trait(NamedTuple):
    """A trait in the words of a finding, such as `Trait("a strided x", Topic.STRIDES)`."""

    text: str
    topic: Topic | None = None
    is_ordinary: bool = False  # it is common in real calls, although its topic counts as rare
    alike: str = ""  # traits that share this name, as `pos=1` and `pos=2` do, can have one cause


ZERO_DIMS = Trait("a 0-d tensor", Topic.ZERO_DIMS)
_INVARIANT_TRAITS = {
    ISOLATION: Trait("NaN in another row", Topic.NOT_FINITE),
    CUDA_GRAPH: Trait("a CUDA graph"),
    TRAINING: Trait("several passes"),
    LARGE_SIZES: Trait("very large sizes"),
}


def traits_of(inputs: "OpInputs", case: Case) -> list[Trait]:
    """Return each way in which the case is unusual, such as "a strided x" or "half precision"."""
    return [
        *_argument_traits(inputs, case),
        *inputs.signature(case).traits,
        *_tensor_traits(inputs, case),
        *_dtype_traits(inputs, case),
        *_call_traits(case),
    ]


def is_ordinary(inputs: "OpInputs", case: Case) -> bool:
    """Return whether a case has no special values, and no rare layout, dtype or scenario."""
    if case.invariant in (ISOLATION, CUDA_GRAPH, LARGE_SIZES):
        return False
    if case.values in (STORED, CAPTURED):
        return True
    usual = (None, Topic.HALF, Topic.LARGE, Topic.NUMBER)
    traits = traits_of(inputs, case)
    return case.scenario in ("", GRADIENT) and all(
        t.topic in usual or t.is_ordinary for t in traits
    )


def needs(inputs: "OpInputs", shrunk: Case) -> list[Trait]:
    """Return the conditions for a failure, given its shrunk case.

    They are what is still unusual about that case, and the sizes that could not be made tiny.
    """
    # `extents` gives each size under a phrase for it, such as "K of at least {:,}".
    large = [
        Trait(phrase.format(size), Topic.LARGE if size >= _PAST_A_TILE else None)
        for phrase, size in inputs.signature(shrunk).extents(shrunk).items()
        if size > _FEW_ELEMENTS
    ]
    return [*traits_of(inputs, shrunk), *_empty_parts(inputs, shrunk), *large]


def _empty_parts(inputs: "OpInputs", case: Case) -> Iterator[Trait]:
    """Yield a trait for each tensor of offsets or counts that has more parts than rows."""
    signature = inputs.signature(case)
    for tensor in signature.tensors:
        # A part is one sequence or expert, and `total` is the number of rows that the parts share.
        if tensor.total and tensor.domain in PARTS:
            sizes = signature.sizes_of(case)
            has_too_few = 0 < tensor.total.evaluate(sizes) < tensor.part_count(sizes)
            if has_too_few and not case.values.endswith("empty"):  # that is a trait already
                yield Trait("an empty sequence or expert")


def explains(inputs: "OpInputs", shrunk: Case, other: Case) -> bool:
    """Return whether the failure of `other` may have the same cause as that of `shrunk`.

    It may if `other` is unusual in every way that `shrunk` is, and its sizes are no smaller.
    """
    needed, present = (inputs.signature(case).extents(case) for case in (shrunk, other))
    if any(size > max(_FEW_ELEMENTS, present.get(phrase, 0)) for phrase, size in needed.items()):
        return False
    required, given = ({t.alike or t for t in traits_of(inputs, case)} for case in (shrunk, other))
    return required <= given


def _argument_traits(inputs: "OpInputs", case: Case) -> Iterator[Trait]:
    """Yield the case's traits that come from its arguments, absent tensors and broadcasts."""
    signature = inputs.signature(case)
    for choice in signature.choices:
        value = case.arg(choice.name)
        if choice.selects_dims:
            yield from _dim_traits(value, len(case.shape))
        elif value != choice.labels[0]:
            # In aten, a whole number may stand for a mode, as a loss's `reduction` does.
            is_a_count = type(value) is int and value > 0 and not case.op.startswith(ATEN)
            # An option is named without its value, so that all its values give the same trait.
            text = f"`{choice.name}={'' if choice.is_option else value}`"
            yield Trait(text, alike=choice.name if is_a_count else "")
    present = signature.tensors_of(case)
    yield from (Trait(f"`{t.name}=None`") for t in signature.tensors if t not in present)
    for size in signature.sizes:
        # Such a size is either 1 or equal to the size that it is broadcast to.
        if size.broadcasts_to and case.sizes[size.name] > 1:
            yield Trait(f"{size.name} above 1")


def _dim_traits(dim: int | tuple[int, ...], rank: int) -> Iterator[Trait]:
    """Yield what is unusual about a `dim` argument, such as being negative or a list."""
    if isinstance(dim, tuple):
        yield Trait("a list of dims")
    elif not -max(rank, 1) <= dim < max(rank, 1):
        yield Trait("a dim out of range")
        return
    elif dim < 0:
        yield Trait("a negative dim")
    dims = dim if isinstance(dim, tuple) else (dim,)
    if rank and dims and rank - 1 not in [each % rank for each in dims]:
        yield Trait("a dim other than the last")


def _tensor_traits(inputs: "OpInputs", case: Case) -> Iterator[Trait]:
    """Yield the case's traits that come from its tensors' layouts, values and emptiness."""
    tensors = inputs.call(case).tensors
    for tensor in tensors:
        if tensor.layout != "contiguous":
            adjective = "misaligned" if tensor.layout == "offset" else "strided"
            yield Trait(f"a {adjective} {tensor.name}", Topic.STRIDES)
    if len(case.layouts) > len(tensors):
        yield Trait("a strided grad_output", Topic.STRIDES, is_ordinary=True)  # a common layout
    distribution = case.values.rpartition(":")[2]
    for special in SPECIAL_VALUES:
        if distribution in special.distributions:
            topic = Topic.MAGNITUDES if special.is_finite else Topic.NOT_FINITE
            yield Trait(special.name, topic, special.is_ordinary)
    if distribution == "ends":
        yield Trait("integers at their ends", Topic.INTEGERS)
    if case.values == STORED:
        yield Trait("the example's values")
    if any(not tensor.numel for tensor in tensors):
        yield Trait("an empty tensor", Topic.EMPTY)


def _dtype_traits(inputs: "OpInputs", case: Case) -> Iterator[Trait]:
    """Yield what is unusual about the case's dtype, such as half precision or integer input."""
    if case.dtype in ("float16", "bfloat16"):
        # With no plainer dtype to try, as in a real call, nothing shows that this one is needed.
        if "float32" in inputs.dtypes and len(inputs.signature(case).dtypes) > 1:
            yield Trait("half precision", Topic.HALF)
    elif case.dtype == "float64":
        yield Trait("float64", Topic.FLOAT64)
    elif case.dtype not in FLOATS and inputs.dtypes[0] in FLOATS:
        yield Trait("integer or bool input", Topic.INTEGERS)
        if case.dtype == "bool":
            yield Trait("bools", Topic.INTEGERS)


def _call_traits(case: Case) -> Iterator[Trait]:
    """Yield what is unusual about how the call is made, such as on side streams."""
    if case.seed >= 2**32:
        yield Trait("a seed past 32 bits")
    if case.config:
        yield Trait("certain autotune configs")
    texts = {STREAMS: "side streams", OTHER_DEVICE: "another GPU", GRADIENT: "a backward pass"}
    if case.scenario in texts:
        yield Trait(texts[case.scenario])
    if case.invariant in _INVARIANT_TRAITS:
        yield _INVARIANT_TRAITS[case.invariant]
