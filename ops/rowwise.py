"""The host side of every row-wise op: view the tensors as rows, plan, launch."""

import functools
import math
from collections.abc import Sequence

import torch
import triton.language as tl

from . import relayout, scheduling, tuning
from .kernels import formulas
from .launch import Launch, is_elsewhere, made_current
from .plans import Problem, class_of
from .rows import Strides, axes_of, contiguous_strides, view_rows
from .shape_classes import Resize, resizer
from .targets import target_of

_TRITON_TYPES = {
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.bool: tl.int1,
    torch.uint8: tl.uint8,
    torch.int8: tl.int8,
    torch.int16: tl.int16,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
}
DTYPES = frozenset(_TRITON_TYPES)
_REDUCING = (formulas.LOGSUMEXP.value, formulas.PROD.value)
_ONE_Y_A_ROW = (formulas.LOGSUMEXP_BACKWARD.value, formulas.PROD_BACKWARD.value)
# Products of float32 factors near 1 round down more often than up, and a long one drifts.
_DRIFTING_FACTORS = 2**15

# (strides, dtype, whether the first element lies on a 16-byte boundary)
Operand = tuple[Strides, torch.dtype, bool]
# The arguments of `apply` from `formula` to `keepdim`, less the tensors; the device; and any trial.
Form = tuple[
    int, tuple[int, ...], torch.dtype, torch.dtype | None, bool, torch.device, tuning.Trial | None
]
# The result's shape, or None if it is like the input in all; the launches; their scratch's size
# and dtype. These three are plain tuples, since a named one takes the host half a microsecond.
Prepared = tuple[tuple[int, ...] | None, Sequence[Launch], int, torch.dtype]

_MOST_CLASSES = 4096
_classes: dict[tuple[object, ...], tuple[Resize, torch.dtype]] = {}  # with the scratch's dtype


def apply(
    formula: int,
    x: torch.Tensor,
    y: torch.Tensor | None,
    dims: tuple[int, ...],
    out_dtype: torch.dtype,
    cast: torch.dtype | None = None,
    keepdim: bool = True,
) -> torch.Tensor:
    """Run a formula over `dims`, which are sorted and in range. `x` is cast to `cast` first."""
    device = x.device
    if is_elsewhere(device):
        with made_current(device):
            return apply(formula, x, y, dims, out_dtype, cast, keepdim)
    if x.is_neg() or (y is not None and y.is_neg()):  # a sign that the memory does not hold
        x, y = x.resolve_neg(), y if y is None else y.resolve_neg()
    x_at, y_at, second, dense = x.data_ptr(), None, None, x.is_contiguous()
    if y is not None:
        y_at, dense = y.data_ptr(), dense and y.is_contiguous()
        second = (y.stride(), y.dtype, not y_at % 16)
    form = (formula, dims, out_dtype, cast, keepdim, device, tuning.trial)
    call = _prepare(form, x.shape, (x.stride(), x.dtype, not x_at % 16), second, dense)
    if call is None:
        return _apply_in_steps(formula, x, y, dims, out_dtype, cast, keepdim)
    out_shape, launches, scratch_size, scratch_dtype = call
    # `empty_like` costs the host less.
    out = torch.empty_like(x) if out_shape is None else x.new_empty(out_shape, dtype=out_dtype)
    scratch = x.new_empty(scratch_size, dtype=scratch_dtype) if scratch_size else None
    for launch in launches:
        if launch.direct:  # of a tensor, Triton would ask the driver where it lies
            launch.direct(
                x_at, y_at, out.data_ptr(), scratch if scratch is None else scratch.data_ptr()
            )
        else:
            launch.start(x, y, out, scratch)
    return out


def _apply_in_steps(
    formula: int,
    x: torch.Tensor,
    y: torch.Tensor | None,
    dims: tuple[int, ...],
    out_dtype: torch.dtype,
    cast: torch.dtype | None,
    keepdim: bool,
) -> torch.Tensor:
    """For a layout with more axes than a kernel has."""
    if formula in _REDUCING and len(axes_of(x.shape, (x.stride(),), dims)) > 1:
        # A reduction of reductions, kept in the accumulator's type between the two.
        longest = max(dims, key=lambda dim: x.shape[dim])
        between = _accumulator(x.dtype, cast or out_dtype)
        partial = apply(formula, x, None, (longest,), between, cast, True)
        return apply(formula, partial, None, dims, out_dtype, None, keepdim)
    if y is not None and formula in _ONE_Y_A_ROW:
        firsts = y.as_strided([1 if d in dims else n for d, n in enumerate(y.shape)], y.stride())
        y = relayout.contiguous(firsts).expand(y.shape)
    elif y is not None:
        y = relayout.contiguous(y)
    return apply(formula, relayout.contiguous(x), y, dims, out_dtype, cast, keepdim)


def result_shape(
    formula: int, shape: Sequence[int], dims: Sequence[int], keepdim: bool
) -> tuple[int, ...]:
    gone = dims if formula in _REDUCING else ()
    return tuple(1 if d in gone else n for d, n in enumerate(shape) if keepdim or d not in gone)


def _accumulator(source: torch.dtype, result: torch.dtype) -> torch.dtype:
    if not result.is_floating_point:
        return torch.int64
    return torch.float64 if torch.float64 in (source, result) else torch.float32


@functools.lru_cache(maxsize=4096)
def _prepare(
    form: Form, shape: tuple[int, ...], x: Operand, y: Operand | None, dense: bool
) -> Prepared | None:
    """`dense` says that the inputs are contiguous."""
    formula, dims, out_dtype, cast, keepdim, device, trial = form
    key = None
    if dense and dims and dims[0] + len(dims) == len(shape) and trial is None:
        sizes = tuple(shape)
        kept = sizes[: dims[0]]
        rows, length = math.prod(kept), math.prod(sizes[dims[0] :])
        if own := class_of(rows, length, reduces := formula in _REDUCING):
            key = (own, formula, x[1:], y and y[1:], out_dtype, cast, device)
            if known := _classes.get(key):
                launches, scratch = known[0](rows, length)
                if reduces:
                    return kept + (1,) * len(dims) if keepdim else kept, launches, scratch, known[1]
                like_input = x[1] == out_dtype and 1 not in sizes
                return None if like_input else sizes, launches, scratch, known[1]
    return _plan(form, shape, x, y, key)


def _plan(
    form: Form,
    shape: tuple[int, ...],
    x: Operand,
    y: Operand | None,
    class_key: tuple[object, ...] | None,
) -> Prepared | None:
    formula, dims, out_dtype, cast, keepdim, device, trial = form
    reduces = formula in _REDUCING
    kept_shape = result_shape(formula, shape, dims, True)
    out_shape = result_shape(formula, shape, dims, keepdim)
    if 0 in out_shape:
        return out_shape, (), 0, out_dtype
    out_strides = tuple(
        0 if reduces and d in dims else stride
        for d, stride in enumerate(contiguous_strides(kept_shape))
    )
    inputs = [x] if y is None else [x, y]
    layouts = [strides if 0 not in shape else (0,) * len(shape) for strides, _, _ in inputs]
    rows = view_rows(shape, [*layouts, out_strides], dims)
    if rows is None:
        return None
    target = target_of(device)
    rows = rows if target.gathers else rows.with_long_inner()

    accumulator = _accumulator(x[1], cast or out_dtype)
    may_drift = formula >= formulas.PROD.value and rows.reduced.size > _DRIFTING_FACTORS
    if may_drift and x[1] == (cast or out_dtype) == torch.float32 and target.has_float64:
        accumulator = torch.float64
    # The tensors that are as large as the input.
    streams = [0] if reduces else [0, -1] if formula in _ONE_Y_A_ROW else range(len(inputs) + 1)
    in_line = all(rows.reduced.strides[tensor] == 1 for tensor in streams)
    alike = len({rows.strides(tensor) for tensor in streams}) == 1
    aligned = all(on_boundary for _, _, on_boundary in inputs)
    outer_dim = [t for t in streams if rows.inner.strides[t] == 1 != rows.reduced.strides[t]]
    odd = any(n % 16 for n in (rows.reduced.size, *rows.strides(0)[:3]))
    one_run = rows.count == rows.inner.size and rows.inner.strides[0] == rows.reduced.size
    problem = Problem(
        family="reduce" if reduces else "normalise" if len(streams) == 2 else "backward",
        rows=rows.count,
        inner=rows.inner.size,
        length=rows.reduced.size,
        element_bytes=x[1].itemsize,
        accumulator_bytes=accumulator.itemsize,
        outer_dim=bool(outer_dim),
        dense=in_line,
        ragged=in_line and alike and aligned and odd,
        mixed=bool(outer_dim) and any(rows.reduced.strides[tensor] == 1 for tensor in streams),
        channels_last=bool(outer_dim) and rows.reduced.strides[0] == 1,
        gapless=in_line and alike and one_run,
        unit=16 if not outer_dim else rows.unit(outer_dim) if aligned else 1,
        spreads=formula in _ONE_Y_A_ROW,
        multiplies=formula == formulas.PROD.value,
    )
    plan = tuning.plan_for(problem, target, trial)
    computes = scheduling.Formula(
        formula, reduces, _TRITON_TYPES[accumulator], cast and _TRITON_TYPES[cast]
    )
    launches, scratch = scheduling.schedule(computes, rows, problem, plan, target)
    if class_key and not (plan.lag or target.fixed_grid):
        if len(_classes) >= _MOST_CLASSES:
            _classes.clear()
        resize = resizer(launches, plan, problem.length, problem.peels(target))
        _classes[class_key] = resize, accumulator
    like_input = (shape, x[0], x[1]) == (out_shape, out_strides, out_dtype) and not reduces
    return None if like_input else out_shape, launches, scratch, accumulator
