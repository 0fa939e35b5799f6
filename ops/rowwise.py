"""The host side of every row-wise op: view the tensors as rows, plan, launch."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl

from . import relayout, scheduling, tuning
from .kernels import formulas
from .launch import dispatch_modes, empty_on_cuda, is_elsewhere, is_on_cuda, made_current
from .plans import Plan, Problem, groups_of
from .rows import Strides, axes_of, contiguous_strides, view_rows
from .shape_classes import Call, Signature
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
# Products of float32 factors near 1 round down more often than up: by 0.7% over so many, in aten
# too. Longer ones are made in float64.
_DRIFTING_FACTORS = 2**20

# (strides, dtype, whether the first element lies on a 16-byte boundary)
Operand = tuple[Strides, torch.dtype, bool]


class _Prepared(NamedTuple):
    call: Call
    plan: Plan | None = None  # if the launches can be resized for other shapes
    peels: bool = False


_MOST_SIGNATURES = 1024
_signatures: dict[tuple[object, ...], Signature] = {}


def apply(
    formula: int,
    x: torch.Tensor,
    y: torch.Tensor | None,
    dims: tuple[int, ...],
    out_dtype: torch.dtype,
    cast: torch.dtype | None = None,
    keepdim: bool = True,
) -> torch.Tensor:
    """Run a formula over `dims`, which are sorted and in range. `x` is cast to `cast` first.

    `y` has the shape of `x` or, for the gradient of a reduction, that of the reduction's result.
    """
    device = x.device
    if is_elsewhere(device):
        with made_current(device):
            return apply(formula, x, y, dims, out_dtype, cast, keepdim)
    if x.is_neg() or (y is not None and y.is_neg()):  # a sign that the memory does not hold
        x, y = x.resolve_neg(), y if y is None else y.resolve_neg()
    shape, x_at, y_at, second = x.shape, x.data_ptr(), None, None
    if y is not None:
        y_at = y.data_ptr()
        second = y.dtype, not y_at % 16
    signature = call = None
    if x.is_contiguous() and (y is None or y.is_contiguous()):
        first = not x_at % 16
        key = formula, dims, keepdim, x.dtype, first, second, out_dtype, cast, device, tuning.trial
        if (signature := _signatures.get(key)) is None:
            if len(_signatures) >= _MOST_SIGNATURES:
                _signatures.clear()
            signature = _signatures[key] = Signature(dims, formula in _REDUCING, keepdim)
        last_shape, call = signature.last
        if last_shape != shape:
            signature.last = shape, (call := signature.resized(shape, x.numel()))
    if call is None:
        inputs = _operands(formula, x, y, dims)
        prepared = _prepare(
            formula, shape, inputs, dims, out_dtype, cast, keepdim, device, tuning.trial
        )
        if prepared is None:
            return _apply_in_steps(formula, x, y, dims, out_dtype, cast, keepdim)
        call, plan, peels = prepared
        if signature:
            signature.last = shape, call
            if plan:
                signature.keep(shape, call, plan, peels)
    out_shape, out_strides, launches, scratch_size, scratch_dtype = call
    if is_on_cuda(x) and not dispatch_modes():  # a dispatch mode is to see what is allocated
        out = empty_on_cuda(out_shape, out_strides, out_dtype)
        scratch = empty_on_cuda((scratch_size,), (1,), scratch_dtype) if scratch_size else None
    else:
        out = x.new_empty(out_shape, dtype=out_dtype)
        scratch = x.new_empty(scratch_size, dtype=scratch_dtype) if scratch_size else None
    for build, programs, fixed in launches:
        if direct := build.direct:  # of a tensor, Triton would ask the driver where it lies
            scratch_at = None if scratch is None else scratch.data_ptr()
            direct(programs, (x_at, y_at, out.data_ptr(), scratch_at), fixed)
        else:
            build.through_triton(programs, x, y, out, scratch, *fixed)
    return out


def _operands(
    formula: int, x: torch.Tensor, y: torch.Tensor | None, dims: tuple[int, ...]
) -> tuple[Operand, ...]:
    if y is not None and formula in _ONE_Y_A_ROW:
        y = y.reshape([1 if d in dims else n for d, n in enumerate(x.shape)]).expand(x.shape)
    return tuple([(t.stride(), t.dtype, not t.data_ptr() % 16) for t in (x, y) if t is not None])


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
    y = y if y is None else relayout.contiguous(y)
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
    formula: int,
    shape: tuple[int, ...],
    inputs: tuple[Operand, ...],
    dims: tuple[int, ...],
    out_dtype: torch.dtype,
    cast: torch.dtype | None,
    keepdim: bool,
    device: torch.device,
    trial: tuning.Trial | None,
) -> _Prepared | None:
    """None for a layout with more axes than a kernel has."""
    x, reduces = inputs[0], formula in _REDUCING
    kept_shape = result_shape(formula, shape, dims, True)
    out_shape = result_shape(formula, shape, dims, keepdim)
    result = out_shape, contiguous_strides(out_shape)
    if 0 in out_shape:
        return _Prepared((*result, (), 0, out_dtype))
    out_strides = tuple(
        0 if reduces and d in dims else stride
        for d, stride in enumerate(contiguous_strides(kept_shape))
    )
    layouts = [strides if 0 not in shape else (0,) * len(shape) for strides, _, _ in inputs]
    rows = view_rows(shape, [*layouts, out_strides], dims)
    if rows is None:
        return None
    target = target_of(device)
    rows = rows if target.gathers else rows.with_long_inner()

    accumulator = _accumulator(x[1], cast or out_dtype)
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
    may_drift = formula >= formulas.PROD.value and problem.length > _DRIFTING_FACTORS
    if may_drift and x[1] == (cast or out_dtype) == torch.float32 and target.has_float64:
        accumulator = torch.float64
    if (groups := groups_of(problem, target)) > 1 and aligned and alike and rows.is_slabs:
        rows = rows.grouped(groups)
        problem = dataclasses.replace(
            problem,
            rows=rows.count,
            inner=rows.inner.size,
            length=rows.reduced.size,
            unit=rows.unit(streams),
            groups=groups,
        )
    plan = tuning.plan_for(problem, target, trial)
    computes = scheduling.Formula(
        formula, reduces, _TRITON_TYPES[accumulator], cast and _TRITON_TYPES[cast]
    )
    schedule = scheduling.schedule(computes, rows, problem, plan, target)
    resizes = not (plan.lag or target.fixed_grid)
    call = (*result, *schedule, accumulator)
    return _Prepared(call, plan if resizes else None, problem.peels(target))
