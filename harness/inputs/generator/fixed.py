"""The fixed cases, which every check of an op runs. Each function says which faults it is for.

Most functions vary the `BaseCases` of one signature (one family of the op's calls): `plain` is
small, `odd_sized` has odd sizes that fill no tile, `multi_tile` spans several tiles, and `aligned`
needs no mask. They yield pairs `(case, is_quick)`, where `is_quick` says whether `--profile quick`
runs the case. An op without `gets_many_cases`, such as an operator of aten, gets about a quarter as
many cases.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

from ...model.case import FLOATS, LAYOUTS, ORDER, OTHER_DEVICE, STORED, STREAMS, Case
from ..domains import DECIDED_BY_LAST, FOR_PREDICATES, STRUCTURE_EDGES
from ..op_inputs import OpInputs
from ..parameters import Domain
from ..sizes import Size
from .bases import BaseCases
from .combinations import argument_combinations

# Pairs `(case, is_quick)`.
CasesWithQuickFlag = Iterator[tuple[Case, bool]]

LONG = 4097  # one past the largest usual tile
LONG_LOOP_OPS = 10_000  # the torch ops of a reference's Python loops, in a long case
VERY_LONG = 70001  # past a grid's limit of 65,535
# The values at which a size is tried: the smallest ones, and those around the usual tile sizes.
_TILE_EDGES = (
    0,
    1,
    2,
    *(tile + n for tile in (16, 32, 64, 128, 256) for n in (-1, 0, 1)),
    1023,
    1025,
)
# Each batch takes a program of its own, which is expensive in the interpreter.
_BATCH_EDGES = (0, 1, 2, 7, 9, 16, 17, 33)
_SEQUENCE_EDGES = (63, 64, 65, 128, 129, 257, 1025)  # these are added for the T of [B, T, H, D]
_QUICK_EDGES = (0, 1, 17, 65)
# The values at which a size is tried if the op gets few cases.
_LONG_PRIME = 4099
_FEW_EDGES = (_LONG_PRIME, 1, 0, 64, 1025, VERY_LONG)
# The largest `OpInputs.work` (about the product of the sizes) at which the user's example is run as
# it is: in any profile, and in the quick one.
_MAX_EXAMPLE_WORK = 2**36
_MAX_QUICK_EXAMPLE_WORK = 2**18


@functools.cache
def fixed_cases(inputs: OpInputs) -> Mapping[Case, bool]:
    """Return the op's fixed cases, each with whether the quick profile has it.

    The op's hand-picked cases come first, and then those built by rule. Some may not be valid.
    """
    if inputs.is_generated_in_advance:
        return inputs.listed_cases()
    generated = ((inputs.with_short_loops(case), is_quick) for case, is_quick in generate(inputs))
    return without_duplicates([*inputs.listed_cases().items(), *generated, *_long_loops(inputs)])


def _long_loops(inputs: OpInputs) -> CasesWithQuickFlag:
    """Yield the few cases in which a reference with a Python loop takes many steps."""
    bases = BaseCases(inputs, inputs.signatures[0])
    yield from ((case, True) for case in bases.with_long_loops(LONG_LOOP_OPS))
    for case in bases.with_long_loops(2 * LONG_LOOP_OPS):
        yield case, False
        # A recurrence's state that decays as usual soon forgets an earlier chunk's error.
        for distribution in inputs.special_distributions(case):
            if distribution.endswith(("weakest_decay", "weakest_gate")):
                yield (
                    inputs.with_short_loops(case, LONG_LOOP_OPS).replace(values=distribution),
                    False,
                )


def without_duplicates(flagged: Iterable[tuple[Case, bool]]) -> dict[Case, bool]:
    """Return each case once. It is quick if any of its copies is."""
    cases: dict[Case, bool] = {}
    for case, is_quick in flagged:
        cases[case] = is_quick or cases.get(case, False)
    return cases


def generate(inputs: OpInputs) -> CasesWithQuickFlag:
    """Yield the cases of each signature, with those likeliest to show a fault first."""
    main, *others = (BaseCases(inputs, signature) for signature in inputs.signatures)
    if inputs.gets_many_cases:
        makers = (
            _dtype_cases,
            _example_cases,
            _size_cases,
            _argument_cases,
            _layout_cases,
            _distribution_cases,
            _predicate_cases,
            _combined_cases,
            _gpu_only_cases,
        )
        for bases, make_cases in itertools.product((main, *others), makers):
            yield from make_cases(bases)
        return
    yield from ((main.odd_sized, True), (main.multi_tile, True))
    yield from _layout_cases(main)
    yield from _other_signature_cases(main, others)
    for make_cases in (
        _dtype_cases,
        _distribution_cases,
        _predicate_cases,
        _mixed_tensor_cases,
        _argument_cases,
        _size_cases,
    ):
        yield from make_cases(main)
    if not inputs.lists_combinations:
        yield from _combined_cases(main)


def _other_signature_cases(main: BaseCases, others: list[BaseCases]) -> CasesWithQuickFlag:
    """Yield a few cases of each signature after the first.

    The quick profile runs one case for each of the first three of these signatures, and for any
    later one that has an argument which no earlier one has.
    """
    seen = {name for name, _ in main.plain.args}
    for number, bases in enumerate(others):
        names = {name for name, _ in bases.plain.args}
        yield bases.odd_sized, number < 3 or not names <= seen
        yield bases.multi_tile, False
        yield _strided_and_broadcast(bases, bases.odd_sized)[-1], False
        seen |= names


def _dtype_cases(bases: BaseCases) -> CasesWithQuickFlag:
    """Yield each dtype: at sizes that need masks, that need none, and that span several tiles."""
    inputs, gets_many_cases = bases.inputs, bases.inputs.gets_many_cases
    for dtype in bases.signature.dtypes:
        if gets_many_cases:
            yield inputs.with_dtype(bases.plain, dtype), True
        case = inputs.with_dtype(bases.odd_sized, dtype)
        yield case, gets_many_cases or dtype in ("bfloat16", "int32")
        if dtype not in FLOATS and not gets_many_cases:  # integers have distributions of their own
            yield from ((case.replace(values=v), False) for v in inputs.special_distributions(case))
        if gets_many_cases:
            yield inputs.with_dtype(bases.aligned, dtype), False
            yield inputs.with_dtype(bases.multi_tile, dtype), False


def _example_cases(bases: BaseCases) -> CasesWithQuickFlag:
    """Yield the user's example itself, and cases in which the same sizes are equal as in it."""
    yield bases.multi_tile, True
    yield bases.with_equal_sizes(bases.odd_sized), True
    yield bases.with_equal_sizes(bases.multi_tile).replace(dtype=bases.half_dtypes[0]), False
    work, tensors = bases.inputs.work(bases.example), bases.signature.tensors
    if work <= _MAX_EXAMPLE_WORK:
        yield bases.example, work <= _MAX_QUICK_EXAMPLE_WORK
        # If tensors have stored values (`stored_at` is their index among the example's leaves), the
        # example is also run on those, in its own dtype and layouts.
        if any(tensor.stored_at is not None for tensor in tensors):
            stored = bases.inputs.stored_leaves(bases.example)
            dtypes = (
                stored[t.stored_at].dtype
                for t in tensors
                if not t.dtype and t.stored_at is not None
            )
            dtype = str(next(dtypes, bases.plain.dtype)).removeprefix("torch.")
            layouts = [tensor.layout or "contiguous" for tensor in tensors]
            case = bases.example.replace(dtype=dtype, layouts=layouts, values=STORED)
            yield case, work <= _MAX_QUICK_EXAMPLE_WORK


def _size_cases(bases: BaseCases) -> CasesWithQuickFlag:
    """Yield each size in turn at the edges of tiles, to show dropped ends and missing masks."""
    for size in bases.signature.sizes:
        if size.broadcasts_to:  # it is 1 or equals another size, and asking for 2 gives the latter
            yield bases.signature.with_sizes(bases.odd_sized, {size.name: 2}), True
        elif size.is_swept and bases.inputs.gets_many_cases:
            yield from _tile_edge_cases(bases, size)
        elif size.is_swept:
            for value in _FEW_EDGES:
                case = bases.with_one_size(size, value)
                yield case, case.shape[-1:] == (_LONG_PRIME,)
            if bases.inputs.special_distributions(bases.odd_sized):
                case = bases.with_one_size(size, _LONG_PRIME)
                yield case.replace(dtype=bases.half_dtypes[0], values="positive"), False


def _tile_edge_cases(bases: BaseCases, size: Size) -> CasesWithQuickFlag:
    """Yield a case for each edge value of one size, and whether the quick profile runs it.

    A size with a short list of allowed values (`few_values`) is tried at each of those instead. A
    tiled size with no such list also gets long cases.
    """
    is_batch = size in bases.signature.batch_sizes
    for value in size.few_values or (_BATCH_EDGES if is_batch else _TILE_EDGES):
        yield bases.with_one_size(size, value), value in _QUICK_EDGES or bool(size.few_values)
        if size.step > 1 and value > size.step:  # also try the multiple below the edge
            yield bases.with_one_size(size, value - size.step + 1), False
    for value in size.few_values:
        case = bases.signature.with_sizes(bases.odd_sized, {size.name: value})
        yield case.replace(dtype=bases.half_dtypes[0]), False
    if size in bases.signature.sequence_sizes:
        yield from ((bases.with_one_size(size, n), n in (65, 257)) for n in _SEQUENCE_EDGES)
        yield from ((case, True) for case in bases.with_each_choice(bases.with_one_size(size, 131)))
    if is_batch or size.few_values:
        return
    yield bases.with_one_size(size, LONG), True
    yield bases.with_one_size(size, VERY_LONG), False
    # An argument, such as a causal mask, may hide all but the start of a long size.
    for value in (129, LONG * 3 // 2):
        for case in bases.with_each_choice(bases.with_one_size(size, value)):
            yield case, value > LONG
    # A long sum of positive terms shows a low-precision accumulator. A sum of whole numbers is
    # exact, so it shows a dropped term.
    long = bases.with_one_size(size, LONG).replace(dtype=bases.half_dtypes[-1])
    yield long.replace(values="positive"), True
    yield long.replace(values="whole"), False
    # Equal terms all round in the same direction, so the errors of a narrow accumulator add up.
    yield long.replace(values="constant", dtype=bases.half_dtypes[0]), True


def _argument_cases(bases: BaseCases) -> CasesWithQuickFlag:
    """Yield each value of each argument at several sizes, and combinations of the arguments."""
    if not bases.inputs.gets_many_cases:
        yield from ((case, False) for case in bases.with_each_choice(bases.odd_sized))
        return
    for arguments in argument_combinations(bases.signature.choices):
        yield bases.odd_sized.with_args(**arguments), True
    for start in (
        bases.plain,
        bases.odd_sized.replace(dtype=bases.half_dtypes[0]),
        bases.multi_tile,
        bases.with_tiled_sizes(bases.base_sizes.past_a_tile[1::-1]),  # the other size is the longer
        bases.with_equal_sizes(bases.multi_tile),
    ):
        yield from ((case, start == bases.plain) for case in bases.with_each_choice(start))


def _layout_cases(bases: BaseCases) -> CasesWithQuickFlag:
    """Yield each tensor in each layout, to show ignored strides and assumed alignment."""
    gets_many_cases, signature = bases.inputs.gets_many_cases, bases.signature
    small = aligned = bases.odd_sized
    if gets_many_cases:
        small = bases.with_tiled_sizes([size.small for size in signature.tiled_sizes] or [1])
        aligned = bases.aligned.replace(dtype=bases.half_dtypes[0])
    tensors = bases.inputs.call(small).tensors if bases.inputs.is_valid(small) else []
    example_layouts = {tensor.name: tensor.layout for tensor in signature.tensors if tensor.layout}
    quick_for_all = ["offset"] if gets_many_cases else ["stepped"]
    if not gets_many_cases and any(len(tensor.shape) > 1 for tensor in tensors):
        quick_for_all.append("transposed")
    for layout in LAYOUTS[1:] if gets_many_cases else ("stepped", "transposed", "offset"):
        start = bases.odd_sized if layout == "stepped" else aligned
        yield start.replace(layouts=[layout] * len(tensors)), layout in quick_for_all
    for index, tensor in enumerate(tensors):
        for layout in _layouts_of_rank(len(tensor.shape)):
            is_quick = gets_many_cases and layout in ("transposed", "stepped")
            yield small.with_layout(index, layout), is_quick
        if tensor.name in example_layouts:
            yield small.with_layout(index, example_layouts[tensor.name]), True
    mixed = itertools.cycle(("padded", "transposed", "stepped"))
    yield small.replace(layouts=itertools.islice(mixed, len(tensors))), False
    yield (
        bases.odd_sized.replace(
            layouts=[example_layouts.get(t.name, "contiguous") for t in tensors]
        ),
        True,
    )


def _layouts_of_rank(rank: int) -> list[str]:
    """Return the layouts that differ from one another, and from contiguous, at this rank."""
    if rank < 2:
        return ["stepped", "offset", "expanded"] if rank else ["offset"]
    if rank == 2:
        return [layout for layout in LAYOUTS[1:] if layout != "permuted"]
    swaps = [(*range(dim), dim + 1, dim, *range(dim + 2, rank)) for dim in (rank - 3, rank - 2)]
    # A layout that starts with `ORDER` lists a permutation of the dims. These swap two neighbours.
    return [*LAYOUTS[1:], *(ORDER + ":".join(map(str, order)) for order in swaps)]


def _distribution_cases(bases: BaseCases) -> CasesWithQuickFlag:
    """Yield each input distribution, and masks that hide all of a row's first tiles."""
    tiled_sizes, gets_many_cases = bases.signature.tiled_sizes, bases.inputs.gets_many_cases
    for number, values in enumerate(bases.inputs.special_distributions(bases.odd_sized)):
        # A distribution that is for one tensor only has that tensor's name and a colon in front.
        if values.rpartition(":")[2] in STRUCTURE_EDGES:
            yield from _index_edge_cases(bases, values)
            continue
        case = bases.odd_sized_one_batch.replace(values=values)
        yield case, gets_many_cases or number == 0
        if not gets_many_cases:
            continue
        yield case.replace(dtype=bases.half_dtypes[number % len(bases.half_dtypes)]), False
        if values.endswith(("ignored", "repeated", "ties")):
            yield from ((chosen, True) for chosen in bases.with_each_choice(case))
        if values.endswith(
            ("masked_start", "masked_end", "ties", "repeated", "dtype_range", "_decay", "_gate")
        ):
            for size in reversed(tiled_sizes):
                length = LONG if size == tiled_sizes[0] else 257
                yield bases.with_one_size(size, length).replace(values=values), True


def _index_edge_cases(bases: BaseCases, values: str) -> CasesWithQuickFlag:
    """Yield an edge case of offsets or indices, such as an empty sequence, at two sizes."""
    case = bases.several_sequences.replace(values=values)
    yield case, True
    yield bases.odd_sized.replace(values=values, dtype=bases.half_dtypes[0]), False
    # An option often adds a result for each sequence, which no program writes for an empty one.
    is_quick = values.endswith(":empty")
    yield from ((chosen, is_quick) for chosen in bases.with_each_choice(case))


def _combined_cases(bases: BaseCases) -> CasesWithQuickFlag:
    """Yield cases that combine strided or broadcast tensors with other arguments and sizes."""
    signature, count = bases.signature, len(bases.signature.tensors)
    if not bases.inputs.gets_many_cases:
        yield from _few_combined_cases(bases)
        return
    broadcasting = [
        signature.with_sizes(bases.odd_sized, {s.name: 2})
        for s in signature.sizes
        if s.broadcasts_to
    ]
    for start in broadcasting:
        yield start.replace(layouts=["transposed"] * count), False
    strided = [
        bases.odd_sized.replace(layouts=[layout] * count) for layout in ("transposed", "stepped")
    ]
    for start in (*strided, *broadcasting):
        yield from ((case, False) for case in bases.with_each_choice(start))
    yield bases.multi_tile.replace(layouts=["transposed"] * count), False


def _strided_and_broadcast(bases: BaseCases, case: Case) -> list[Case]:
    """Return the case with strided tensors and, if the op takes that, with one broadcast too."""
    tensors = bases.signature.tensors
    variants = [case.replace(layouts=["transposed"] * len(tensors))]
    if bases.inputs.may_broadcast and len(tensors) > 1:
        signature = bases.inputs.signature(case)
        shape = signature.tensors[1].shape(signature.sizes_of(case))
        broadcast = signature.with_tensor_changed(
            variants[0], tensors[1].name, shape=(*shape[:-1], 1)
        )
        variants += [broadcast] if broadcast and bases.inputs.is_valid(broadcast) else []
    return variants


def _few_combined_cases(bases: BaseCases) -> CasesWithQuickFlag:
    """Yield one case for each value of an argument, which is also large, strided and broadcast."""
    variants = _strided_and_broadcast(bases, bases.multi_tile)
    yield from ((case, False) for case in (*variants, *bases.with_each_choice(variants[-1])))
    # A comparison with a number needs elements that are equal to it.
    if bases.inputs.may_broadcast and "ties" not in bases.plain.values:
        yield from (
            (c, False) for c in bases.with_each_choice(bases.odd_sized.replace(values="ties"))
        )


def _predicate_cases(bases: BaseCases) -> CasesWithQuickFlag:
    """For an op that returns bools, yield equal tensors, and ones whose last element decides."""
    if not bases.signature.is_predicate:
        return
    has_pair = len(bases.signature.tensors) > 1
    long_cases = [
        bases.with_one_size(size, _LONG_PRIME) for size in bases.signature.tiled_sizes[:2]
    ]
    for values in (name for name in FOR_PREDICATES if has_pair or "equal" not in name):
        for case in (bases.odd_sized, *(long_cases if values in DECIDED_BY_LAST else ())):
            shaped = _with_one_shape(bases, case) if "equal" in values else case
            yield shaped.replace(values=values), case != bases.odd_sized


def _with_one_shape(bases: BaseCases, case: Case) -> Case:
    """Return the case with its second tensor shaped like the first, if the op takes that."""
    signature = bases.inputs.signature(case)
    first, second = signature.tensors[:2]
    shape = first.shape(signature.sizes_of(case))
    alike = signature.with_tensor_changed(case, second.name, shape=shape)
    return alike if alike and bases.inputs.is_valid(alike) else case


def _mixed_tensor_cases(bases: BaseCases) -> CasesWithQuickFlag:
    """Yield tensors that broadcast, that have another dtype, or that are plain numbers."""
    if not bases.inputs.may_broadcast:
        return
    odd_sized = bases.odd_sized
    signature = bases.inputs.signature(odd_sized)
    sizes, is_float = signature.sizes_of(odd_sized), odd_sized.dtype in FLOATS
    zero_dims = odd_sized
    for tensor in signature.tensors:
        zero_dims = signature.with_tensor_changed(zero_dims, tensor.name, shape=()) or zero_dims
    yield zero_dims, False
    operands = [
        t for t in signature.tensors if not t.dtype and t.domain in (Domain.ANY, Domain.SORTED)
    ]
    for number, tensor in enumerate(operands[:3] if len(operands) > 1 else ()):
        shape = tensor.shape(sizes)
        changes: list[dict[str, object]] = [
            {"shape": shape[-1:]},
            {"shape": (*shape[:-1], 1)},
            {"shape": ()},
        ]
        if all(operand.dims for operand in operands):  # ops differ in how they cast a 0-d operand
            changes += [{"dtype": d} for d in (("float16", "int32") if is_float else ("int8",))]
        if number:  # any operand but the first may also be a Python number
            changes.append({"number": 2.5 if is_float else 3})
        for change in changes:
            if case := signature.with_tensor_changed(odd_sized, tensor.name, **change):
                broadcasts_last_dim = change is changes[1] and len(shape) > 1
                yield case, number == 1 and broadcasts_last_dim


def _gpu_only_cases(bases: BaseCases) -> CasesWithQuickFlag:
    """Yield grids past 65,535, offsets past 32 bits, side streams and a second GPU."""
    signature, first = bases.signature, bases.signature.tensors[0]
    for size in signature.batch_sizes:
        if not size.few_values:
            yield bases.with_one_size(size, VERY_LONG), False
    if first.dims and first.dims[0].names and bases.inputs.can_be_huge:
        outer = signature.size_named[first.dims[0].names[0]]
        row = dict.fromkeys(first.dims[-1].names, 4096) if len(first.dims) == 2 else {}
        one_slice = signature.with_sizes(bases.aligned, {**row, outer.name: 1})
        sizes = signature.sizes_of(one_slice)
        slice_elements = max(math.prod(first.shape(sizes)) // sizes[outer.name], 1)
        huge = signature.with_sizes(one_slice, {outer.name: 2**31 // slice_elements + 8})
        if not (outer.allowed or outer.broadcasts_to) and bases.inputs.work(huge) <= 2**40:
            yield huge.replace(dtype=bases.half_dtypes[-1]), False
    yield bases.multi_tile.replace(scenario=STREAMS), True
    yield bases.multi_tile.replace(scenario=OTHER_DEVICE), False
