"""Classifies the aten calls, or steps, of a traced reference by how they round.

`replay.py` uses these classes when it adds noise to imitate rounding. An op is named without its
in-place `_`, and a selection is an op that returns indices, such as `topk`.
"""

import enum
import functools
import math
from typing import Any

import torch

from .trace import Step, Trace

# These ops return new memory that nothing has written yet.
UNWRITTEN = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# These ops pass their operands' values on, or pick among them.
_MOVES = {
    *UNWRITTEN,
    *("clone", "where", "masked_fill", "masked_scatter", "masked_select", "cat", "stack", "flip"),
    *("gather", "index", "_unsafe_index", "index_select", "embedding", "take", "roll", "repeat"),
    *("amax", "amin", "aminmax", "max", "min", "maximum", "minimum", "fmax", "fmin", "cummax"),
    *("cummin", "sort", "topk", "kthvalue", "median", "mode", "argmax", "argmin", "neg", "abs"),
    *("relu", "clamp", "clamp_min", "clamp_max", "hardtanh", "threshold", "copysign", "tril"),
    *("triu", "constant_pad_nd", "reflection_pad1d", "reflection_pad2d", "replication_pad1d"),
    *("replication_pad2d", "max_pool2d_with_indices", "max_pool3d_with_indices", "im2col"),
    *("adaptive_max_pool2d", "adaptive_max_pool3d", "pixel_shuffle", "pixel_unshuffle", "eye"),
    *("select_backward", "slice_backward", "diagonal_backward", "slice_scatter", "select_scatter"),
    *("diag_embed", "index_copy", "index_fill", "_unsafe_view", "fill", "zero", "scalar_tensor"),
    *("nan_to_num", "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "complex"),
    *("split_with_sizes_copy", "unsafe_split", "unsafe_split_with_sizes", "repeat_interleave"),
    *("squeeze", "unsqueeze", "t", "transpose", "as_strided", "resize", "detach", "lift_fresh"),
    *("conj_physical", "resolve_conj", "nextafter", "nanmedian"),
    *(name for base in ("zeros", "ones", "full") for name in (base, f"{base}_like", f"new_{base}")),
}
CASTS = {"_to_copy", "copy"}
# A small change of an operand may flip the result of these ops.
_DISCRETE = {
    *("round", "floor", "ceil", "trunc", "sign", "sgn", "signbit", "eq", "ne", "lt", "le", "gt"),
    *("ge", "floor_divide", "bucketize", "searchsorted", "threshold_backward", "heaviside"),
    "hardtanh_backward",
}
# These ops are flat on one side of a threshold.
CLIPS = {"relu", "clamp", "clamp_min", "clamp_max", "hardtanh", "maximum", "minimum"}
# These ops are continuous but for some jumps.
_JUMPS = {"remainder", "fmod", "frac", "leaky_relu_backward", "hardshrink"}
PRODUCTS = {"mm", "bmm", "convolution", "convolution_backward"}
ROW_SUMS = {"sum", "mean", "nansum", "cumsum"}
SOFTMAXES = {"_softmax", "_safe_softmax"}
_OTHER_SUMS = {
    *("index_add", "scatter_add", "embedding_dense_backward", "_embedding_bag", "trace", "col2im"),
    *("_embedding_bag_forward_only", "_embedding_bag_backward", "unfold_backward", "addbmm"),
}
_POOLS = ("avg_pool", "upsample_", "max_pool", "_pad")  # an op with this in its name is a sum
ADDITIONS = {"add", "sub", "rsub"}
_EXACT_ON_INTEGERS = {*ADDITIONS, "mul", "mm", "bmm", "sum", "cumsum", "index_add"}
# An operand's relative error passes through these ops at about the same size.
WELL_CONDITIONED = {*ADDITIONS, "mul", "div", "sqrt", "rsqrt", "reciprocal", "leaky_relu"}
# Selections return indices. Of equal values, some must pick the first and the others may pick any.
_FIRST_OF_TIES = {"argmax", "argmin", "max", "min"}
SELECTIONS = {*_FIRST_OF_TIES, "sort", "topk", "kthvalue", "median", "nanmedian"}
SCATTERS = {"scatter", "index_put", "_index_put_impl", "_unsafe_index_put", "index_copy", "put"}
ATOMIC_SUMS = {*SCATTERS, "index_add", "scatter_add"}  # on a GPU they add with atomics
_RESHAPES = {"_to_copy", "clone", "alias", "detach", "view", "_unsafe_view", "squeeze", "unsqueeze"}
# Each element of these ops' results comes from the element at the same place in an operand.
_KEEP_PLACES = {*_RESHAPES, *SOFTMAXES, *CLIPS, "where", "masked_fill", "abs", "neg", "gather"}


class StepKind(enum.Enum):
    """How a step rounds, which decides the noise that a replay gives it."""

    MOVE = enum.auto()  # passes values on unchanged, as a view or a gather does
    CAST = enum.auto()  # converts to a floating-point dtype
    DISCRETE = enum.auto()  # gives one of a few values, as floor or a comparison does
    JUMP = enum.auto()  # is continuous but for some jumps, as remainder is
    SUM = enum.auto()  # adds up many terms
    POINTWISE = enum.auto()  # computes each element on its own, as add or exp does
    RANDOM = enum.auto()  # draws random numbers
    OTHER = enum.auto()  # anything else, such as softmax, which is taken to add up many terms


def is_float(dtype: torch.dtype) -> bool:
    """Return whether values of `dtype` get noise. Float8 is treated like an integer type."""
    return (dtype.is_floating_point and dtype.itemsize > 1) or dtype.is_complex


def cast_rounds(step: Step, trace: Trace) -> bool:
    """Return whether a cast to a floating-point dtype can change a value."""
    source, target = trace.tensors[step.operands[-1]].dtype, trace.first_output(step).dtype
    return source != target and source.itemsize >= target.itemsize


def _kind_of(step: Step, trace: Trace) -> StepKind:
    """Classify a step of the reference by how it rounds and propagates error."""
    name = step.name
    if step.is_random:
        return StepKind.RANDOM
    if name in CASTS:
        return StepKind.CAST if is_float(trace.first_output(step).dtype) else StepKind.DISCRETE
    if name in _DISCRETE or (name == "div" and step.argument("rounding_mode")):
        return StepKind.DISCRETE
    if name in SCATTERS:
        adds = step.argument("accumulate") or step.argument("reduce")
        return StepKind.SUM if adds else StepKind.MOVE
    if step.op.is_view or name in _MOVES or _scales_by_power_of_two(step):
        return StepKind.MOVE
    if name in _JUMPS:
        return StepKind.JUMP
    if name in PRODUCTS | ROW_SUMS | _OTHER_SUMS or any(part in name for part in _POOLS):
        return StepKind.SUM
    if torch.Tag.pointwise in step.op.tags or not step.operands:
        return StepKind.POINTWISE
    return StepKind.OTHER


def only_moves(op: Any) -> bool:
    """Return whether an aten overload only copies, selects or casts values."""
    return op.is_view or op.overloadpacket.__name__.removesuffix("_") in _MOVES | CASTS


def _scales_by_power_of_two(step: Step) -> bool:
    """Return whether the step multiplies or divides by a power of two, which is exact."""
    factor = step.args[1] if step.name in ("mul", "div") else None
    return isinstance(factor, int | float) and abs(math.frexp(factor)[0]) == 0.5


def picks_first_of_ties(selection: Step) -> bool:
    """Return whether an op such as argmax or a stable sort must pick the first of equal values."""
    return selection.name in _FIRST_OF_TIES or bool(selection.argument("stable"))


class TraceAnalysis:
    """The facts about a trace that all of its replays share.

    Attributes:
        kinds: The kind of each step.
        is_double: Whether all floating-point inputs are float64.
        half_dtype: The narrowest input's dtype if it has 16 bits, bfloat16 if 8, and else None.
        inexact_operands: For each step, the operands that an earlier step may have rounded. A
            tensor is named by its id, which is its index in `trace.tensors`.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.kinds = {step: _kind_of(step, trace) for step in trace.steps}
        inputs = trace.tensors[: trace.input_count]
        dtypes = [info.dtype for info in inputs if info.dtype.is_floating_point]
        narrowest = min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)
        self.is_double = narrowest == torch.float64
        self.half_dtype = {1: torch.bfloat16, 2: narrowest}.get(narrowest.itemsize)
        self.inexact_operands: dict[Step, set[int]] = {}
        self._inexact_storages: set[int] = set()
        for step in trace.steps:
            self.inexact_operands[step] = {
                tensor_id for tensor_id in step.operands if self.is_inexact(tensor_id)
            }
            if self.inexact_operands[step] or self._rounds(step):
                self._inexact_storages |= {info.storage for info in self.trace.outputs(step)}

    def is_inexact(self, tensor_id: int) -> bool:
        """Return whether the tensor's memory holds values that depend on a step that rounds."""
        return self.trace.tensors[tensor_id].storage in self._inexact_storages

    def _rounds(self, step: Step) -> bool:
        """Return whether the step itself can add a rounding error."""
        if self.kinds[step] is StepKind.CAST:
            return cast_rounds(step, self.trace)
        if self.kinds[step] in (StepKind.MOVE, StepKind.DISCRETE, StepKind.RANDOM):
            return False
        return any(is_float(info.dtype) for info in self.trace.outputs(step))

    @functools.cached_property
    def sums(self) -> list[Step]:
        return [step for step, kind in self.kinds.items() if kind is StepKind.SUM]

    @functools.cached_property
    def has_sums(self) -> bool:
        """Whether any step may add up many terms, which leaves room for another algorithm."""
        return any(kind in (StepKind.SUM, StepKind.OTHER) for kind in self.kinds.values())

    @property
    def has_product(self) -> bool:
        return any(step.name in PRODUCTS for step in self.sums)

    @property
    def may_leave_values_unspecified(self) -> bool:
        """Whether a step may give values that are anything, as `empty` or NaN cast to int does."""
        return any(
            step.name in (*UNWRITTEN, *SCATTERS, "mode")
            or (step.name in CASTS and kind is StepKind.DISCRETE)
            for step, kind in self.kinds.items()
        )

    @functools.cached_property
    def is_smooth(self) -> bool:
        """Whether no step has a threshold, at which a small error can make a large change."""
        return not any(
            kind in (StepKind.DISCRETE, StepKind.JUMP) or step.name in (*CLIPS, *SELECTIONS)
            for step, kind in self.kinds.items()
        )

    @functools.cached_property
    def is_integer_arithmetic(self) -> bool:
        """Whether the trace only adds and multiplies, and starts from small integers."""
        for step, kind in self.kinds.items():
            if step.name not in _EXACT_ON_INTEGERS and kind not in (StepKind.MOVE, StepKind.CAST):
                return False
            arguments = (*step.args, *step.kwargs.values())
            if any(isinstance(x, float) and not x.is_integer() for x in arguments):
                return False
        return all(
            not x.is_complex() and torch.equal(x.double(), x.double().round().clamp(-256, 256))
            # `initial` has the inputs and the constants.
            for x in self.trace.initial.values()
        )

    @functools.cached_property
    def selections(self) -> dict[int, Step]:
        """Maps each id that holds the indices from a selection, such as topk, to that step."""
        selections: dict[int, Step] = {}
        for step in self.trace.steps:
            indices = step.outputs[-1] if step.outputs else None
            if indices is None or not step.operands:
                continue
            source = step.operands[0]
            selects = step.name in SELECTIONS and (len(step.outputs) == 2 or "arg" in step.name)
            if selects and self.trace.tensors[source].shape:
                selections[indices] = step
            elif step.name in _RESHAPES and source in selections:
                selections[indices] = selections[source]
        return selections

    @functools.cached_property
    def unordered(self) -> dict[int, tuple[Step, int]]:
        """Maps each id whose elements may come in any order to the topk behind that, and the dim.

        Those are the results of `topk(sorted=False)`, and what is computed from them element by
        element, as a router's normalised weights are. The dim is counted from the end.
        """
        dims: dict[int, tuple[Step, int]] = {}
        tensors = self.trace.tensors
        for step in self.trace.steps:
            outputs = [tensor_id for tensor_id in step.outputs if tensor_id is not None]
            if step.name == "topk" and step.argument("sorted") is False:
                if ndim := len(tensors[outputs[0]].shape):
                    dims |= dict.fromkeys(outputs, (step, step.argument("dim") % ndim - ndim))
            elif step.name in _KEEP_PLACES or torch.Tag.pointwise in step.op.tags:
                # The result of a gather is in the order of its indices.
                operands = step.operands[1:] if step.name == "gather" else step.operands
                for source in dims.keys() & operands:
                    _, dim = dims[source]
                    if tensors[outputs[0]].shape[dim:] == tensors[source].shape[dim:]:
                        dims[outputs[0]] = dims[source]
        return dims

    def feeds_other_steps(self, selection: Step) -> bool:
        """Return whether any step does more with the selection's indices than reshape them."""
        tensor_ids = {tensor_id for tensor_id, step in self.selections.items() if step is selection}
        users = (step for step in self.trace.steps if tensor_ids.intersection(step.operands))
        return any(step.name not in _RESHAPES for step in users)
