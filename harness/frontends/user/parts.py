"""Cutting a large call into parts whose shadows fit in memory: by batch, by head, or by row.

Shadows are the float64 runs of the reference from which the allowed error is derived. In a
`PreparedCase`, `values` has the input tensors, and `contract.raises` says whether the reference
refuses them. A call's `work` is about the product of its sizes.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...inputs.domains import PLAIN
from ...inputs.parameters import TensorParameter
from ...judging.cost import count_on_meta
from ...judging.gradient_case import PreparedGradientCase
from ...judging.oracles.bound import as_tensor
from ...judging.oracles.shadow import Part
from ...judging.prepared_case import META, PreparedCase
from ...model.faults import NO_ROOM, Obstacle, not_checked

# The element count of the largest tensor that the reference may make for one part.
MAX_ELEMENTS_ON_A_GPU = 2**25
_MAX_ELEMENTS_ON_THE_CPU = 2**22
# Up to this much work, the CPU computes the reference faster than a GPU can launch its kernels.
_MAX_WORK_FASTER_ON_CPU = 2**19
_MAX_WORK_PER_LOOP_OP = 2**10  # a Python loop of smaller ops is faster there too, however long
BYTES_PER_ELEMENT = 128  # the memory that the shadows need per element of the largest tensor


@dataclass(frozen=True)
class _Cut:
    """A size along which a call falls apart into independent calls.

    Attributes:
        count: The value of that size.
        input_dims: The dim that has the size, for each input tensor by its index.
        result_dims: The dim that has the size, for each result by its name.
    """

    count: int
    input_dims: Mapping[int, int]
    result_dims: Mapping[str, int]


def _slices(shape: Sequence[int], cuts: list[tuple[int, int, range]]) -> tuple[slice, ...]:
    """Return the slices that select one part of a tensor of this shape.

    Each cut is `(dim, count, part)`: the dim is divided into `count` equal blocks, and the blocks
    in the range `part` are selected.
    """
    slices = [slice(None)] * len(shape)
    for dim, count, part in cuts:
        block_size = shape[dim] // count
        slices[dim] = slice(part.start * block_size, part.stop * block_size)
    return tuple(slices)


def _result_dims(
    small: PreparedCase, count: int, input_dims: dict[int, int]
) -> dict[str, int] | None:
    """Return the dim along which each result is cut when the inputs are cut along `input_dims`.

    The reference is run on the whole inputs, and on the second half of a size whose value is
    `count`. Return None unless the second run gives the matching half of every result.
    """
    half, result_dims = range(count // 2, count), {}
    whole_inputs = [x.cpu() for x in small.values]  # on a GPU, a bad index would end the process
    cut_inputs = [
        x[_slices(x.shape, [(input_dims[index], count, half)])] if index in input_dims else x
        for index, x in enumerate(whole_inputs)
    ]
    try:
        whole, cut = (
            small.reference([x.clone() for x in tensors_given])
            for tensors_given in (whole_inputs, cut_inputs)
        )
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return None
    for name in small.result_types:
        expected, actual = as_tensor(whole[name]).double(), as_tensor(cut[name]).double()
        pairs = enumerate(zip(expected.shape, actual.shape, strict=False))
        dims = [dim for dim, (before, after) in pairs if before != after]
        if len(dims) != 1:
            return None
        expected = expected[_slices(expected.shape, [(dims[0], count, half)])]
        if expected.shape != actual.shape or expected.isnan().any():
            return None
        if (expected - actual).norm() > 1e-3 * expected.norm():
            return None
        result_dims[name] = dims[0]
    return result_dims


def _input_dims(tensors: Sequence[TensorParameter], size: str) -> dict[int, int]:
    """Return the dim with this size in each tensor that has it, or nothing if it cannot be cut.

    It cannot be cut if it is an inner factor (G in `H*G`), has an offset (`B+1`), occurs twice in
    one tensor, or is the limit (`below`) of a tensor of indices.
    """
    occurrences = [
        (index, number, dim)
        for index, tensor in enumerate(tensors)
        for number, dim in enumerate(tensor.dims)
        if size in dim.names
    ]
    dims = {index: number for index, number, _ in occurrences}
    is_outermost = all(dim.names[0] == size and not dim.offset for _, _, dim in occurrences)
    is_indexed = any(tensor.below and size in tensor.below.names for tensor in tensors)
    return dims if is_outermost and not is_indexed and len(dims) == len(occurrences) else {}


def _cuts(prepared: PreparedCase) -> Iterator[_Cut]:
    """Yield each size along which the call can be cut, as tried on a small copy of it."""
    inputs, case = prepared.spec.inputs, prepared.case
    signature = inputs.signature(case)
    dtype = "float32" if "float32" in inputs.dtypes else case.dtype
    small = prepared.with_case(
        inputs.miniature(case).replace(dtype=dtype, layouts=(), values=PLAIN)
    )
    for size, count in signature.sizes_of(case).items():
        input_dims = _input_dims(signature.tensors_of(case), size)
        small_count = signature.sizes_of(small.case)[size]
        if not input_dims or small_count < 2 or small.contract.raises:
            continue
        if isinstance(small, PreparedGradientCase):
            if (forward_dims := _result_dims(small.forward, small_count, input_dims)) is None:
                continue
            input_dims |= {index: forward_dims[name] for name, index in small.grad_outputs}
        if (result_dims := _result_dims(small, small_count, input_dims)) is not None:
            yield _Cut(count, input_dims, result_dims)


def _is_faster_on_cpu(prepared: PreparedCase) -> bool:
    """Return whether the call is so small that the reference is best run on the CPU.

    Intermediate tensors count too: attention has small inputs, but a large matrix of scores.
    """
    inputs, case = prepared.spec.inputs, prepared.case
    work, signature = inputs.work(case), inputs.signature(case)
    sizes = signature.sizes_of(case)
    if loop_ops := signature.loop_ops(sizes):  # how many ops the reference's Python loops run
        return work <= max(_MAX_WORK_FASTER_ON_CPU, loop_ops * _MAX_WORK_PER_LOOP_OP)
    if work > _MAX_WORK_FASTER_ON_CPU:
        return False
    longest = max(sizes.values(), default=1)
    if not prepared.adapter.on_gpu or work * longest <= _MAX_WORK_FASTER_ON_CPU:
        return True
    count = count_on_meta(lambda: prepared.reference(prepared.tensors(META)))
    return not count or count.peak <= _MAX_WORK_FASTER_ON_CPU


def parts_of(prepared: PreparedCase) -> Iterator[Part]:
    """Yield the parts of a call, which for most calls is one part that is all of it.

    If even the parts' shadows would not fit in memory, the case ends as not checked. `peak` is the
    element count of the largest tensor that the reference makes.
    """
    adapter = prepared.adapter
    forward = prepared.forward if isinstance(prepared, PreparedGradientCase) else prepared
    if forward.runs_on_cpu and _is_faster_on_cpu(prepared):
        yield Part([tensor.cpu() for tensor in prepared.values], {})
        return
    is_on_cpu = adapter.reference_device.type == "cpu"
    limit = _MAX_ELEMENTS_ON_THE_CPU if is_on_cpu else MAX_ELEMENTS_ON_A_GPU
    peak = prepared.elements
    if prepared.spec.inputs.work(prepared.case) > limit:
        count = count_on_meta(lambda: prepared.reference(prepared.tensors(META)))
        peak = count.peak if count else peak
    cuts, ranges_of_cuts = [], []
    for cut in _cuts(prepared) if peak > limit else ():
        step = max(1, cut.count * limit // peak)
        cuts.append(cut)
        ranges_of_cuts.append(
            [range(n, min(n + step, cut.count)) for n in range(0, cut.count, step)]
        )
        if (peak := math.ceil(peak * step / cut.count)) <= limit:
            break
    if peak > limit and (needed := BYTES_PER_ELEMENT * peak) > adapter.free_bytes():
        raise not_checked(
            f"{NO_ROOM}: the reference's shadows need {needed / 1e9:.0f} GB", Obstacle.MEMORY
        )
    for ranges in itertools.product(*ranges_of_cuts):
        chosen = list(zip(cuts, ranges, strict=True))
        values = []
        for index, tensor in enumerate(prepared.values):
            tensor_cuts = [
                (c.input_dims[index], c.count, r) for c, r in chosen if index in c.input_dims
            ]
            values.append(tensor[_slices(tensor.shape, tensor_cuts)])
        result_slices = {
            name: _slices(result_type.shape, [(c.result_dims[name], c.count, r) for c, r in chosen])
            for name, result_type in prepared.result_types.items()
            if chosen
        }
        yield Part(values, result_slices)
