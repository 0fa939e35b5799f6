"""Storing one call that was chosen: its inputs, its description, and what it really gave.

A large call is cut: only some positions along independent axes, such as its batch, are stored, and
they make up its part. `parts.py` knows each op's axes. A tensor's key is its index if it is an
input, or its name if it is a result. An axis maps the key of each tensor that has it to its dim.
"""

import math
from collections.abc import Container, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from . import parts
from .arguments import Arguments, NotCapturableError
from .capture_files import Array, CaptureFiles
from .host import DTYPES, Range, bits_on_host, gathered_bits, is_aligned, span_of
from .operators import Operator, precision_allowed
from .reductions import Sum, sums_of
from .sampling import OVER_BUDGET, Priority, Signature
from .sites import CallSite

# A part's inputs may be this many times larger than its results, since they cost less to judge.
_INPUT_FACTOR = 8
_MOST_UNCUT_ELEMENTS = 2**24  # an aten call is not stored if a tensor stays larger after cutting
_MOST_HOST_BYTES = 2**32
TOO_LARGE_TO_COPY = "it may write its inputs, which are too large to copy to the host"
_CANNOT_BE_CUT = "it is too large, and cannot be cut into parts"
SUMS = "sums"  # among the results of a large reduction, this names its `Sum`s, one in each row
AFTER = "after:"  # followed by an input's index, this names what it holds after the call


@dataclass
class Call:
    """A call that is about to be made, with what must be known of it from before.

    Attributes:
        operator: The facts about its overload, or None for the function of a spec.
        signature: What is known of the calls with the same op, shapes, strides and options.
        site: The module and the source line that make it.
        priority: Why its inputs make it worth storing, or None if they do not. Its results may
            give a more pressing reason.
        ranges: The smallest and the largest value of each input, by its index.
        before: Copies of some inputs from before the call, by their index.
        is_storable: Whether each input that it may write has been copied.
    """

    name: str
    operator: Operator | None
    arguments: Arguments
    signature: Signature
    site: CallSite
    priority: Priority | None = None
    ranges: dict[int, Range] = field(default_factory=dict)
    before: dict[int, np.ndarray] = field(default_factory=dict)
    is_storable: bool = False

    @property
    def read(self) -> list[int]:
        """The indices of the tensors whose values it reads."""
        unread = self.operator.unread if self.operator else ()
        return [index for index, name in enumerate(self.arguments.names) if name not in unread]

    @property
    def written(self) -> list[int]:
        """The indices of the tensors that its overload writes."""
        written = self.operator.written if self.operator else ()
        return [index for index, name in enumerate(self.arguments.names) if name in written]

    @property
    def changeable(self) -> list[torch.Tensor]:
        """The tensors that it may write. A spec's function may write any."""
        tensors = self.arguments.tensors
        return [tensors[index] for index in self.written] if self.operator else tensors


def fits_on_host(tensors: Sequence[torch.Tensor]) -> bool:
    return sum(span_of(x) * x.element_size() for x in tensors) <= _MOST_HOST_BYTES


class _Cut(NamedTuple):
    """An axis of `length` positions, of which only `kept` are stored."""

    axis: parts.Axis
    length: int
    kept: int


@dataclass
class _Plan:
    """What to store of a call.

    Attributes:
        unjudged: The results that are left out, since they depend on more than the stored part.
        sums: For a reduction to one number, what its results are judged by. The part is then only a
            sample of its inputs.
    """

    cuts: list[_Cut]
    unjudged: Set[str] = frozenset()
    sums: Sequence[Sum] = ()


def _plan(call: Call, results: Mapping[str, torch.Tensor], limit: int, is_serial: bool) -> _Plan:
    """Return how to store an aten call with results of `limit` elements. Raises NotCapturableError.

    A small call is stored whole. A reduction to one number is stored as sums, with a sample of its
    inputs. Any other call is cut: with all its results if that will do, and else without some of a
    backward op's gradients, or along attention's queries or keys.

    `is_serial` says that the kernel may add up one term at a time, as some of the CPU's own do.
    """
    operator, arguments = call.operator, call.arguments
    assert operator
    names: dict[parts.Key, str] = {**dict(enumerate(arguments.names)), **{n: n for n in results}}
    tensors: dict[parts.Key, torch.Tensor] = dict([*enumerate(arguments.tensors), *results.items()])
    shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    if parts.is_attention(operator.base_name):
        query, key = arguments.named["query"], arguments.named["key"]
        shapes[parts.SCORES], names[parts.SCORES] = (*query.shape[:-1], key.shape[-2]), ""
    if max(map(math.prod, shapes.values()), default=0) <= limit:
        return _Plan([])
    limits = {
        key: limit * (1 if key in results or names[key] in operator.written else _INPUT_FACTOR)
        for key in shapes
    }
    is_one_number = {x.numel() for x in results.values()} == {1} and not call.written
    if is_one_number and "self" in arguments.named:
        sample = _cuts_along(
            parts.axes_of_inputs(operator.base_name, names, shapes), shapes, limits
        )
        if sample and (sums := sums_of(operator.base_name, arguments.named, is_serial)):
            return _Plan(sample, sums=sums)
    # A signature's calls take turns at which results they leave out.
    options = parts.results_to_leave_out(operator.base_name)
    if call.signature.calls % 2 == 0:
        options.reverse()
    options = [names_left_out for names_left_out in options if results.keys() - names_left_out]
    # Each attempt is the results to leave out, and whether attention's queries or keys may be cut.
    attempts = [(set[str](), False), *((each, True) for each in options or [set()])]
    for left_out, cuts_sequences in attempts:
        judged = {key: shape for key, shape in shapes.items() if key not in left_out}
        axes = parts.axes_of(
            operator.base_name,
            operator.is_pointwise,
            operator.defaults | arguments.named,
            names,
            judged,
            cuts_sequences,
        )
        if (cuts := _cuts_along(axes, judged, limits)) is not None:
            return _Plan(cuts, left_out & results.keys())
    raise NotCapturableError(_CANNOT_BE_CUT)


def _cuts_along(
    axes: Sequence[parts.Axis], shapes: parts.Shapes, limits: Mapping[parts.Key, int]
) -> list[_Cut] | None:
    """Return how far to cut each axis, or None if a tensor is too large even when it is cut."""
    lengths = [parts.length_of(axis, shapes) for axis in axes]
    cuts = map(_Cut, axes, lengths, parts.kept_lengths(axes, shapes, limits, _MOST_UNCUT_ELEMENTS))
    shortened = [cut for cut in cuts if cut.kept < cut.length]
    for key, shape in shapes.items():
        share = math.prod(cut.kept / cut.length for cut in shortened if key in cut.axis)
        if math.prod(shape) * share > max(_MOST_UNCUT_ELEMENTS, limits[key]):
            return None
    return shortened


def _chosen_positions(
    cuts: Sequence[_Cut],
    outputs: Mapping[parts.Key, np.ndarray],
    inputs: Mapping[Any, np.ndarray],
    dtypes: Mapping[parts.Key, torch.dtype],
) -> list[np.ndarray]:
    """Return the positions to keep along each cut, among them those of the most unusual values.

    A tensor's "peak" is its element of the largest magnitude. A dead channel is one whose weight or
    statistic is far below the others'.
    """
    floats = [
        (key, bits)
        for key, bits in (*outputs.items(), *inputs.items())
        if dtypes[key].is_floating_point and bits.size and any(key in cut.axis for cut in cuts)
    ]
    peaks = [(key, bits.shape, parts.index_of_largest(bits)) for key, bits in floats]
    vectors = {key: inputs[key] for key, bits in floats if key in inputs and bits.ndim == 1}
    chosen = []
    for axis, length, kept in cuts:
        unusual = [
            min(at[axis[key]] // (shape[axis[key]] // length), length - 1)
            for key, shape, at in peaks
            if key in axis
        ]
        # Only the first few may be kept, so a dead channel goes right after the first two peaks.
        unusual[2:2] = parts.dead_channel_in([bits for key, bits in vectors.items() if key in axis])
        chosen.append(parts.positions(length, kept, list(dict.fromkeys(unusual))))
    return chosen


def _whole_tensors(
    call: Call, returned: Mapping[str, torch.Tensor], has_returned: bool
) -> tuple[dict[int, np.ndarray], dict[parts.Key, np.ndarray]]:
    """Return the bits of a call's inputs, and those of its results and of the inputs it changed.

    An input counts as changed if the op writes it, or if it differs from its earlier copy and does
    not share memory with one that the op writes.
    """
    tensors, before, written = call.arguments.tensors, call.before, call.written
    now = {index: bits_on_host(tensors[index]) for index in {*call.read, *written}}
    outputs: dict[parts.Key, np.ndarray] = {n: bits_on_host(x) for n, x in returned.items()}
    for index in now if has_returned else ():
        if index in written or (
            index in before
            and not any(_shares_storage(tensors[index], tensors[other]) for other in written)
            and not np.array_equal(before[index], now[index])
        ):
            outputs[index] = now[index]
    return {index: before.get(index, now[index]) for index in call.read}, outputs


def _parts_to_store(
    call: Call, returned: Mapping[str, torch.Tensor], cuts: Sequence[_Cut], has_returned: bool
) -> tuple[dict[int, Array], dict[str, Array], list[np.ndarray]]:
    """Return the part of each input and of each output, and the positions along each cut."""
    tensors: dict[parts.Key, torch.Tensor] = dict(
        [*enumerate(call.arguments.tensors), *returned.items()]
    )
    inputs: Mapping[int, np.ndarray | None]
    outputs: Mapping[parts.Key, np.ndarray | None]
    if fits_on_host(list(tensors.values())):
        inputs, outputs = whole = _whole_tensors(call, returned, has_returned)
    elif call.changeable:
        raise NotCapturableError(TOO_LARGE_TO_COPY)
    else:  # only the part is copied to the host, so the largest values cannot be looked for
        inputs, outputs, whole = dict.fromkeys(call.read), dict.fromkeys(returned), ({}, {})
    dtypes = {key: tensor.dtype for key, tensor in tensors.items()}
    chosen = _chosen_positions(cuts, whole[1], whole[0], dtypes)

    def part_of(key: parts.Key, bits: np.ndarray | None, is_input: bool) -> Array:
        tensor, by_dim = tensors[key], {}
        for (axis, length, _), positions in zip(cuts, chosen, strict=True):
            if key in axis:
                # One position of the axis may stand for several adjacent indices of this dim.
                group = tensor.shape[axis[key]] // length
                by_dim[axis[key]] = (positions[:, None] * group + np.arange(group)).ravel()
        if is_input:  # an expanded dim is stored once
            expanded = (d for d, size in enumerate(tensor.shape) if size and not tensor.stride(d))
            by_dim = {dim: np.zeros(1, int) for dim in expanded} | {
                dim: each for dim, each in by_dim.items() if tensor.stride(dim)
            }
        if bits is None:
            return Array(gathered_bits(tensor, by_dim), DTYPES[tensor.dtype])
        for dim, positions in by_dim.items():
            bits = bits[(slice(None),) * dim + (positions,)]
        return Array(bits, DTYPES[tensor.dtype])

    stored_outputs = {
        key if isinstance(key, str) else f"{AFTER}{key}": part_of(key, bits, False)
        for key, bits in outputs.items()
    }
    return {i: part_of(i, bits, True) for i, bits in inputs.items()}, stored_outputs, chosen


def store(
    files: CaptureFiles,
    call: Call,
    results: Mapping[str, torch.Tensor] | None,
    part_elements: int,
    bytes_left: float,
    ran_a_library: bool = False,
) -> dict[str, Any]:
    """Store a call, and return the fields of its line in the log. Raises NotCapturableError.

    Parameters:
        results: What it returned, or None if that is not to be judged, as when it raised.
        part_elements: A call whose result has more elements than this is cut, if it can be.
        bytes_left: The most bytes that its tensors may take on disk.
        ran_a_library: Whether anything other than PyTorch's own kernels computed it.
    """
    operator, arguments, tensors = call.operator, call.arguments, call.arguments.tensors
    in_place = {id(tensors[index]) for index in call.written}
    returned = {name: x for name, x in (results or {}).items() if id(x) not in in_place}
    is_on_gpu = any(not tensor.is_cpu for tensor in tensors)
    plan = (
        _plan(call, returned, part_elements, not (is_on_gpu or ran_a_library))
        if operator
        else _Plan([])
    )
    returned = {name: x for name, x in returned.items() if name not in plan.unjudged}
    sums = {SUMS: Array(np.array(plan.sums, np.float64), "F64")} if plan.sums else {}
    inputs, outputs, positions = _parts_to_store(call, returned, plan.cuts, results is not None)
    if sum(x.nbytes for x, _ in (*inputs.values(), *outputs.values())) > bytes_left:
        raise NotCapturableError(OVER_BUDGET)
    description = {
        "op": call.name,
        "arguments": arguments.tree,
        "tensors": [
            _described(tensor, call.ranges.get(index), operator is None)
            | {"file": files.store_input(inputs[index]) if index in inputs else None}
            for index, tensor in enumerate(tensors)
        ],
        "cuts": [
            _described_cut(cut, its_positions, returned)
            for cut, its_positions in zip(plan.cuts, positions, strict=True)
        ],
        "unjudged": sorted(plan.unjudged),
        "is_summed": bool(plan.sums),
        "precision": precision_allowed(operator.base_name, is_on_gpu) if operator else [],
    }
    return {
        "key": files.store_call(description),
        "results": "" if results is None else files.store_results(outputs | sums),
        "is_part": bool(plan.cuts) and not plan.sums,
        "shared": [  # the results that lie in an input's memory
            name
            for name, result in returned.items()
            if operator and result.numel() and any(_shares_storage(result, x) for x in tensors)
        ],
    }


def _described_cut(cut: _Cut, positions: np.ndarray, results: Container[str]) -> dict[str, Any]:
    """Describe a cut. A causal mask needs the positions of attention's queries or keys."""
    description = {
        "kept": cut.kept,
        "inputs": [(key, dim) for key, dim in cut.axis.items() if isinstance(key, int)],
        "results": {key: dim for key, dim in cut.axis.items() if key in results},
    }
    if sequence := parts.SEQUENCES.get(cut.axis.get(parts.SCORES, 0)):
        description[sequence] = positions.tolist()
    return description


def _shares_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def _described(tensor: torch.Tensor, values: Range | None, has_gradient: bool) -> dict[str, Any]:
    """Describe a tensor. Of its values, this tells only a float's sign and an index's range.

    `has_gradient` is False for an aten call, since its backward op is a call of its own.
    """
    low, high = values or (-1, 1)
    return {
        "shape": list(tensor.shape),
        "strides": tensor.stride(),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "is_aligned": is_aligned(tensor),
        "requires_grad": has_gradient and tensor.requires_grad and torch.is_grad_enabled(),
        "low": 0 if low >= 0 else -1,  # -1 says only that it may hold negative values
        "high": 1 if tensor.is_floating_point() else high,
    }
