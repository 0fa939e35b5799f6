"""The families of aten steps, by how they round; and what follows from them for a whole trace."""

import functools
import math
from typing import Any

import torch

from .trace import Slot, Step, Trace

UNWRITTEN = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# They pass their operands' values on, or pick among them.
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
# A small change of an operand may flip their result.
_ROUNDINGS = {
    *("round", "floor", "ceil", "trunc", "sign", "sgn", "signbit", "eq", "ne", "lt", "le", "gt"),
    *("ge", "floor_divide", "bucketize", "searchsorted", "threshold_backward", "heaviside"),
    "hardtanh_backward",
}
# They are flat on one side of a threshold.
CLIPS = {"relu", "clamp", "clamp_min", "clamp_max", "hardtanh", "maximum", "minimum"}
_JUMPS = {"remainder", "fmod", "frac", "leaky_relu_backward", "hardshrink"}
PRODUCTS = {"mm", "bmm", "convolution", "convolution_backward"}
ROW_SUMS = {"sum", "mean", "nansum", "cumsum"}
SOFTMAXES = {"_softmax", "_safe_softmax"}
_OTHER_SUMS = {
    *("index_add", "scatter_add", "embedding_dense_backward", "_embedding_bag", "trace", "col2im"),
    *("_embedding_bag_forward_only", "_embedding_bag_backward", "unfold_backward", "addbmm"),
}
_POOLS = ("avg_pool", "upsample_", "max_pool", "_pad")  # with their backward ops
ADDITIONS = {"add", "sub", "rsub"}
# An operand's relative error passes through them at about its own size.
WELL_CONDITIONED = {*ADDITIONS, "mul", "div", "sqrt", "rsqrt", "reciprocal", "leaky_relu"}
# Which of equal values they pick: the first, or any.
SELECTIONS = {"argmax": True, "argmin": True, "max": True, "min": True, "sort": False}
SELECTIONS |= {"topk": False, "kthvalue": False, "median": False, "nanmedian": False}
OVERWRITES = {"scatter", "index_put", "_index_put_impl", "_unsafe_index_put", "index_copy", "put"}
_RESHAPES = {"_to_copy", "clone", "alias", "detach", "view", "_unsafe_view", "squeeze", "unsqueeze"}

MOVE, CAST, ROUNDING, JUMP, SUM, POINTWISE, RANDOM, OTHER = range(8)


def is_float(dtype: torch.dtype) -> bool:
    """Whether a value of it has a rounding error. One of float8 is rounded as an integer is."""
    return (dtype.is_floating_point and dtype.itemsize > 1) or dtype.is_complex


def rounds_in_cast(source: torch.dtype, target: torch.dtype) -> bool:
    """`target` is a float."""
    if source.is_floating_point or source.is_complex:
        return source != target and source.itemsize >= target.itemsize
    return source.itemsize >= target.itemsize


def family_of(step: Step, trace: Trace) -> int:
    name = step.name
    if step.is_random:
        return RANDOM
    if name in CASTS:
        return CAST if is_float(trace.forms[step.outputs[0] or 0].dtype) else ROUNDING
    if name in _ROUNDINGS or (name == "div" and step.argument("rounding_mode")):
        return ROUNDING
    if name in OVERWRITES:
        return SUM if step.argument("accumulate") or step.argument("reduce") else MOVE
    if step.op.is_view or name in _MOVES or _scales_exactly(step):
        return MOVE
    if name in _JUMPS:
        return JUMP
    if name in PRODUCTS | ROW_SUMS | _OTHER_SUMS or any(part in name for part in _POOLS):
        return SUM
    return POINTWISE if torch.Tag.pointwise in step.op.tags or not step.operands else OTHER


def only_moves(op: Any) -> bool:
    return op.is_view or op.overloadpacket.__name__.removesuffix("_") in _MOVES | CASTS


def _scales_exactly(step: Step) -> bool:
    factor = step.args[1] if step.name in ("mul", "div") else None
    return isinstance(factor, int | float) and abs(math.frexp(factor)[0]) == 0.5


class Analysis:
    """What the replays of one trace share."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.families = trace, {step: family_of(step, trace) for step in trace.steps}
        dtypes = [
            form.dtype for form in trace.forms[: trace.inputs] if form.dtype.is_floating_point
        ]
        narrowest = min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)
        self.double = narrowest == torch.float64
        self.half = {1: torch.bfloat16, 2: narrowest}.get(narrowest.itemsize)
        # The storages whose values have been through a step that rounds, by the time of each step.
        self.computed: dict[Step, set[int]] = {}
        self._rounded: set[int] = set()
        for step in trace.steps:
            self.computed[step] = {slot for slot in step.operands if self.is_computed(slot)}
            if self.computed[step] or self._rounds(step):
                self._rounded |= {trace.forms[s].storage for s in step.outputs if s is not None}

    def is_computed(self, slot: int) -> bool:
        return self.trace.forms[slot].storage in self._rounded

    def _rounds(self, step: Step) -> bool:
        forms, family = self.trace.forms, self.families[step]
        if family == CAST:
            source, target = forms[step.operands[-1]].dtype, forms[step.outputs[0] or 0].dtype
            return rounds_in_cast(source, target)
        floats = any(slot is not None and is_float(forms[slot].dtype) for slot in step.outputs)
        return floats and family not in (MOVE, ROUNDING, RANDOM)

    @functools.cached_property
    def polynomial(self) -> bool:
        """Whether it only adds and multiplies integers, so that any order gives one answer."""
        for step, family in self.families.items():
            adds = step.name in {*ADDITIONS, "mul", "mm", "bmm", "sum", "cumsum", "index_add"}
            numbers = [n for n in (*step.args, *step.kwargs.values()) if isinstance(n, float)]
            if not (adds or family in (MOVE, CAST)) or not all(n.is_integer() for n in numbers):
                return False
        given = [t.double() for t in self.trace.given.values() if not t.is_complex()]
        whole = all(torch.equal(t, t.round().clamp(-256, 256)) for t in given)
        return whole and len(given) == len(self.trace.given)

    @functools.cached_property
    def selections(self) -> dict[int, Step]:
        """The slots that hold a selection's indices, in their order."""
        found: dict[int, Step] = {}
        for step in self.trace.steps:
            last = step.outputs[-1] if step.outputs else None
            if last is None or not step.operands:
                continue
            picks = step.name in SELECTIONS and (len(step.outputs) == 2 or "arg" in step.name)
            if picks and self.trace.forms[step.operands[0]].shape:
                found[last] = step
            elif step.name in _RESHAPES and step.operands[0] in found:
                found[last] = found[step.operands[0]]
        return found

    def feeds_other_steps(self, selection: Step) -> bool:
        own = {Slot(slot) for slot, step in self.selections.items() if step is selection}
        users = (s for s in self.trace.steps if own & set(map(Slot, s.operands)))
        return any(step.name not in _RESHAPES for step in users)


def picks_first(step: Step) -> bool:
    return SELECTIONS[step.name] or bool(step.argument("stable"))
