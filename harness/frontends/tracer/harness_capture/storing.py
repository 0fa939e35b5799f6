"""Storing one call that was chosen: its inputs, its description, and what it really gave.

A large call is "cut": only some positions along independent axes, such as its batch, are stored,
and they make up its "part". The spool is the files that the tracer writes. A spec's function is one
that the user has given a reference for.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from . import parts
from .arguments import Arguments, NotCapturableError
from .host import DTYPES, Range, bits_on_host, span_of
from .operators import Operator, precision_allowed
from .sampling import OVER_BUDGET, Priority, Signature
from .sites import Site
from .spool import Array, Spool

# A part's inputs may be this many times larger than its results, since they cost less to judge.
_INPUT_FACTOR = 8
_MOST_UNCUT_ELEMENTS = 2**24  # in a part of an aten call
_MOST_HOST_BYTES = 2**32
_ALIGNMENT = 16
TOO_LARGE_TO_COPY = "it is too large to copy to the host"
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
    site: Site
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


def _axes(
    operator: Operator, arguments: Arguments, results: Mapping[str, torch.Tensor], limit: int
) -> list[tuple[parts.Axis, int, int]]:
    """Return the axes to cut, each with its length and how much of it to keep."""
    names: dict[parts.Key, str] = {**dict(enumerate(arguments.names)), **{n: n for n in results}}
    tensors: dict[parts.Key, torch.Tensor] = dict([*enumerate(arguments.tensors), *results.items()])
    shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    if operator.stem.startswith("_scaled_dot_product"):
        query, key = arguments.named["query"], arguments.named["key"]
        shapes[parts.SCORES], names[parts.SCORES] = (*query.shape[:-1], key.shape[-2]), ""
    if max(map(math.prod, shapes.values()), default=0) <= limit:
        return []
    limits = {
        key: limit * (1 if key in results or names[key] in operator.written else _INPUT_FACTOR)
        for key in shapes
    }
    axes = parts.axes_of(operator.stem, operator.is_pointwise, arguments.named, names, shapes)
    axes = [axis for axis in axes if any(isinstance(key, int) for key in axis)]
    kept = parts.kept_lengths(axes, shapes, limits)
    lengths = [parts.length_of(axis, shapes) for axis in axes]
    cuts = [cut for cut in zip(axes, lengths, kept, strict=True) if cut[2] < cut[1]]
    for key, shape in shapes.items():
        share = math.prod(kept / length for axis, length, kept in cuts if key in axis)
        if math.prod(shape) * share > max(_MOST_UNCUT_ELEMENTS, limits[key]):
            raise NotCapturableError("it is too large, and cannot be cut into parts")
    return cuts


def store(
    spool: Spool,
    call: Call,
    results: Mapping[str, torch.Tensor] | None,
    part_elements: int,
    bytes_left: float,
) -> dict[str, Any]:
    """Store a call, and return the fields of its line in the log. Raises NotCapturableError.

    Parameters:
        results: What it returned, or None if that is not to be judged, as when it raised.
        part_elements: A call whose result has more elements than this is cut, if it can be.
        bytes_left: The most bytes that its tensors may take on disk.
    """
    operator, arguments, before = call.operator, call.arguments, call.before
    tensors, read, written = arguments.tensors, call.read, call.written
    in_place = {id(tensors[index]) for index in written}
    returned = {name: x for name, x in (results or {}).items() if id(x) not in in_place}
    if not fits_on_host([*tensors, *returned.values()]):
        raise NotCapturableError(TOO_LARGE_TO_COPY)
    unjudged = set[str]()
    if operator and max((x.numel() for x in tensors), default=0) > _MOST_UNCUT_ELEMENTS:
        unjudged = returned.keys() & parts.SUMS_OVER_ROWS.get(operator.stem, ())
        returned = {name: x for name, x in returned.items() if name not in unjudged}
    cuts = _axes(operator, arguments, returned, part_elements) if operator else []
    now = {index: bits_on_host(tensors[index]) for index in {*read, *written}}
    inputs = {index: before.get(index, now[index]) for index in read}
    outputs: dict[parts.Key, np.ndarray] = {n: bits_on_host(x) for n, x in returned.items()}
    for index in now if results is not None else ():
        if index in written or (
            index in before
            and not any(_shares_storage(tensors[index], tensors[other]) for other in written)
            and not np.array_equal(before[index], now[index])
        ):
            outputs[index] = now[index]
    dtypes: dict[parts.Key, torch.dtype] = {key: x.dtype for key, x in enumerate(tensors)}
    dtypes |= {name: x.dtype for name, x in returned.items()}

    peaks = [
        (key, parts.peak_of(bits))
        for key, bits in (*outputs.items(), *inputs.items())
        if dtypes[key].is_floating_point and bits.size and any(key in axis for axis, _, _ in cuts)
    ]
    vectors = {key: inputs[key] for key, at in peaks if key in read and len(at) == 1}
    chosen = []
    for axis, length, kept in cuts:
        unusual = [at[axis[key]] for key, at in peaks if key in axis]
        unusual[2:2] = parts.trough_of([bits for key, bits in vectors.items() if key in axis])
        chosen.append((axis, parts.positions(length, kept, list(dict.fromkeys(unusual)))))

    def part_of(key: parts.Key, bits: np.ndarray, is_input: bool) -> Array:
        if is_input:  # an expanded dim is stored once
            bits = bits[(*(slice(None if stride else 1) for stride in bits.strides), ...)]
        for axis, positions in chosen:
            if key in axis and bits.shape[axis[key]] > 1:
                bits = bits[(slice(None),) * axis[key] + (positions,)]
        return Array(bits, DTYPES[dtypes[key]])

    stored_inputs = {index: part_of(index, bits, True) for index, bits in inputs.items()}
    stored_outputs = {
        key if isinstance(key, str) else f"{AFTER}{key}": part_of(key, bits, False)
        for key, bits in outputs.items()
    }
    if sum(x.nbytes for x, _ in (*stored_inputs.values(), *stored_outputs.values())) > bytes_left:
        raise NotCapturableError(OVER_BUDGET)
    is_on_gpu = any(not tensor.is_cpu for tensor in tensors)
    description = {
        "op": call.name,
        "arguments": arguments.tree,
        "tensors": [
            _described(tensor, call.ranges.get(index), operator is None)
            | {"file": spool.store_input(stored_inputs[index]) if index in read else None}
            for index, tensor in enumerate(tensors)
        ],
        "cuts": [
            {
                "kept": kept,
                "inputs": [(key, dim) for key, dim in axis.items() if isinstance(key, int)],
                "results": {key: dim for key, dim in axis.items() if key in returned},
            }
            for axis, _, kept in cuts
        ],
        "unjudged": sorted(unjudged),
        "precision": precision_allowed(operator.stem, is_on_gpu) if operator else [],
    }
    return {
        "key": spool.store_call(description),
        "results": "" if results is None else spool.store_results(stored_outputs),
        "is_part": bool(cuts),
        "shared": [
            name
            for name, result in returned.items()
            if operator and result.numel() and any(_shares_storage(result, x) for x in tensors)
        ],
    }


def _shares_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def _described(tensor: torch.Tensor, values: Range | None, has_gradient: bool) -> dict[str, Any]:
    """Describe a tensor. Of its values, this tells only a float's sign and an index's range."""
    low, high = values or (-1, 1)
    return {
        "shape": list(tensor.shape),
        "strides": tensor.stride(),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "is_aligned": tensor.data_ptr() % _ALIGNMENT == 0,
        "requires_grad": has_gradient and tensor.requires_grad and torch.is_grad_enabled(),
        "low": 0 if low >= 0 else -1,
        "high": 1 if tensor.is_floating_point() else high,
    }
