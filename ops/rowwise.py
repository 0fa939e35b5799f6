"""The host side of every row-wise op: view the tensors as rows, plan, and launch.

Planning costs far more than a launch, so `apply` tries three caches first: the shape of the
previous call, the shape's class (see `shape_classes`), and earlier calls with the same layout.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl

from . import band_plans, relayout, scheduling, slab_plans, small_slab_plans, strip_plans, tuning
from .geometry import RowGeometry
from .kernels import formulas
from .launch import (
    device_guard,
    empty_on_cuda,
    is_on_cuda,
    needs_device_switch,
    on_only_gpu,
)
from .plans import LaunchPlan
from .rows import Strides, contiguous_strides, merged_axes, view_rows
from .shape_classes import CallFamily, PreparedCall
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
# The formulas whose `y` is the gradient of a reduction's result, with one value for each row.
_Y_PER_ROW = (formulas.LOGSUMEXP_BACKWARD.value, formulas.PROD_BACKWARD.value)
# Products of float32 factors near 1 round down more often than up: by 0.7% over this many factors,
# in aten too. Longer products are computed in float64.
_DRIFTING_FACTORS = 2**20

_SLAB_SCHEDULES = (
    slab_plans.schedule,
    small_slab_plans.schedule,
    strip_plans.schedule,
    band_plans.schedule,
)

# (strides, dtype, whether the first element lies on a 16-byte boundary)
Operand = tuple[Strides, torch.dtype, bool]


class _Prepared(NamedTuple):
    """A planned call, with what `shape_classes` needs to resize it for other shapes."""

    call: PreparedCall
    plan: LaunchPlan | None = None  # None if the launches cannot be resized for other shapes
    peels: bool = False  # the kernels' PEEL


_MAX_FAMILIES = 1024
# The calls on contiguous tensors, by all that describes a call except its shape.
_families: dict[tuple[object, ...], CallFamily] = {}


def apply(
    formula: int,
    x: torch.Tensor,
    y: torch.Tensor | None,
    dims: tuple[int, ...],
    out_dtype: torch.dtype,
    cast: torch.dtype | None = None,
    keepdim: bool = True,
) -> torch.Tensor:
    """Run a formula of `kernels.formulas` over the rows of `x`, and return a contiguous result.

    Parameters:
        formula: The number of the op.
        x: The first input, in any layout.
        y: The second input, if the op has one. It has the shape of `x` or, in the backward of a
            reduction, the shape of that reduction's result.
        dims: The dims that make up a row, sorted and non-negative.
        out_dtype: The dtype of the result.
        cast: The dtype to which `x` is rounded first, if any.
        keepdim: Whether a reduction keeps `dims` in its result, with size 1.
    """
    if x.is_neg() or (y is not None and y.is_neg()):  # The sign of such a view is not in memory.
        x, y = x.resolve_neg(), y if y is None else y.resolve_neg()
    device, shape, x_address, y_address, y_key = x.device, x.shape, x.data_ptr(), None, None
    if y is not None:
        y_address = y.data_ptr()
        y_key = y.dtype, not y_address % 16
    family, call, is_on_only_gpu = None, None, False
    if x.is_contiguous() and (y is None or y.is_contiguous()):
        x_aligned = not x_address % 16
        key = (
            formula,
            dims,
            keepdim,
            x.dtype,
            x_aligned,
            y_key,
            out_dtype,
            cast,
            device,
            tuning.trial,
        )
        if (family := _families.get(key)) is None:
            if len(_families) >= _MAX_FAMILIES:
                _families.clear()
            family = _families[key] = CallFamily(
                dims, formula in _REDUCING, keepdim, on_only_gpu(x)
            )
        is_on_only_gpu = family.is_on_only_gpu
        last_shape, call = family.last
        if last_shape != shape:
            family.last = shape, (call := family.resized(shape, x.numel()))
    if not is_on_only_gpu and needs_device_switch(device):
        with device_guard(device):
            return apply(formula, x, y, dims, out_dtype, cast, keepdim)
    if call is None:
        inputs = _operands(formula, x, y, dims)
        prepared = _prepare(
            formula, shape, inputs, dims, out_dtype, cast, keepdim, device, tuning.trial
        )
        if prepared is None:
            return _apply_in_steps(formula, x, y, dims, out_dtype, cast, keepdim)
        call, plan, peels = prepared
        if family:
            family.last = shape, call
            if plan:
                family.add_class(shape, call, plan, peels)
    out_shape, out_strides, launches, scratch_size, scratch_dtype = call
    if is_on_only_gpu or is_on_cuda(x):
        out = empty_on_cuda(out_shape, out_strides, out_dtype)
        scratch = empty_on_cuda((scratch_size,), (1,), scratch_dtype) if scratch_size else None
    else:
        out = x.new_empty(out_shape, dtype=out_dtype)
        scratch = x.new_empty(scratch_size, dtype=scratch_dtype) if scratch_size else None
    # Each launch is a kernel with its constants, the size of its grid, and its scalar arguments.
    for build, programs, scalars in launches:
        if direct := build.direct:  # Given a tensor, Triton would ask the driver for its device.
            scratch_address = None if scratch is None else scratch.data_ptr()
            direct(programs, (x_address, y_address, out.data_ptr(), scratch_address), scalars)
        else:
            build.through_triton(programs, x, y, out, scratch, *scalars)
    return out


def _operands(
    formula: int, x: torch.Tensor, y: torch.Tensor | None, dims: tuple[int, ...]
) -> tuple[Operand, ...]:
    """Describe each input's layout. A `y` with one value for each row is broadcast to `x`."""
    if y is not None and formula in _Y_PER_ROW:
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
    """Handle a layout with more axes than a kernel has, by two reductions or by a copy."""
    if formula in _REDUCING and len(merged_axes(x.shape, (x.stride(),), dims)) > 1:
        # Reduce the longest dim and then the others, with the accumulator's dtype in between.
        longest = max(dims, key=lambda dim: x.shape[dim])
        partial_dtype = _accumulator(x.dtype, cast or out_dtype)
        partial = apply(formula, x, None, (longest,), partial_dtype, cast, True)
        return apply(formula, partial, None, dims, out_dtype, None, keepdim)
    y = y if y is None else relayout.contiguous(y)
    return apply(formula, relayout.contiguous(x), y, dims, out_dtype, cast, keepdim)


def result_shape(
    formula: int, shape: Sequence[int], dims: Sequence[int], keepdim: bool
) -> tuple[int, ...]:
    reduced = dims if formula in _REDUCING else ()
    return tuple(
        1 if d in reduced else n for d, n in enumerate(shape) if keepdim or d not in reduced
    )


def _accumulator(source: torch.dtype, result: torch.dtype) -> torch.dtype:
    """Return the dtype in which a kernel computes."""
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
    trial: tuning.TileTrial | None,
) -> _Prepared | None:
    """Plan a call and build its launches. Return None if it needs more axes than a kernel has.

    `inputs` describes `x` and any `y`. `trial` is the candidate that `harness tune` is timing, if
    there is one. The other parameters are those of `apply`.
    """
    x_dtype, reduces = inputs[0][1], formula in _REDUCING
    kept_shape = result_shape(formula, shape, dims, True)
    out_shape = result_shape(formula, shape, dims, keepdim)
    out_layout = out_shape, contiguous_strides(out_shape)
    if 0 in out_shape:
        return _Prepared((*out_layout, (), 0, out_dtype))
    out_strides = tuple(
        0 if reduces and d in dims else stride
        for d, stride in enumerate(contiguous_strides(kept_shape))
    )
    layouts = [strides if 0 not in shape else (0,) * len(shape) for strides, _, _ in inputs]
    # `rows.reduced` is the axis along a row, and `rows.inner` is the innermost axis across rows.
    # Each has a stride for `x`, any `y` and the output, in that order.
    rows = view_rows(shape, [*layouts, out_strides], dims)
    if rows is None:
        return None
    target = target_of(device)
    # Without `scattered_rows`, a tile ends where the inner axis does, so that axis should be long.
    if not target.scattered_rows:
        rows = rows.with_long_inner()

    accumulator = _accumulator(x_dtype, cast or out_dtype)
    full_size: Sequence[int]  # the indices of the tensors that are as large as the input
    if reduces:
        family, full_size = "reduce", [0]
    elif formula in _Y_PER_ROW:
        family, full_size = "normalise", [0, -1]
    else:
        family, full_size = "normalise" if len(inputs) == 1 else "backward", range(len(inputs) + 1)
    dense = all(rows.reduced.strides[tensor] == 1 for tensor in full_size)
    same_strides = len({rows.strides(tensor) for tensor in full_size}) == 1
    aligned = all(on_boundary for _, _, on_boundary in inputs)
    # These are the tensors in which adjacent elements belong to different rows.
    transposed = [t for t in full_size if rows.inner.strides[t] == 1 != rows.reduced.strides[t]]
    outer_dim, divisor = bool(transposed), 16
    if outer_dim:
        divisor = rows.alignment(transposed) if aligned else 1
    has_odd_size = any(n % 16 for n in (rows.reduced.size, *rows.strides(0)[:3]))
    no_gaps = rows.count == rows.inner.size and rows.inner.strides[0] == rows.reduced.size
    geometry = RowGeometry(
        family=family,
        rows=rows.count,
        inner=rows.inner.size,
        length=rows.reduced.size,
        element_bytes=x_dtype.itemsize,
        accumulator_bytes=accumulator.itemsize,
        outer_dim=outer_dim,
        dense=dense,
        ragged=dense and same_strides and aligned and has_odd_size,
        mixed=outer_dim and any(rows.reduced.strides[tensor] == 1 for tensor in full_size),
        channels_last=outer_dim and rows.reduced.strides[0] == 1,
        contiguous_rows=dense and same_strides and no_gaps,
        divisor=divisor,
        y_per_row=formula in _Y_PER_ROW,
        is_product=formula == formulas.PROD.value,
    )
    # The formulas from PROD on are those that multiply.
    may_drift = formula >= formulas.PROD.value and geometry.length > _DRIFTING_FACTORS
    if may_drift and x_dtype == (cast or out_dtype) == torch.float32 and target.has_float64:
        accumulator = torch.float64
    kernel_formula = scheduling.KernelFormula(
        formula, reduces, _TRITON_TYPES[accumulator], cast and _TRITON_TYPES[cast]
    )
    # A slab is a contiguous matrix whose columns are the op's rows. Adjoining slabs can be read as
    # one array, by schedules that use no tuning table.
    has_slabs = aligned and same_strides and outer_dim and rows.has_adjoining_slabs
    is_one_array = has_slabs and not geometry.y_per_row
    input_sizes = {dtype.itemsize for _, dtype, _ in inputs}
    is_plain_float = accumulator == torch.float32 and input_sizes in ({2}, {4})
    if is_one_array and is_plain_float and target.has_gather:
        for schedule_of in _SLAB_SCHEDULES:
            if launches := schedule_of(kernel_formula, rows, geometry, target):
                return _Prepared((*out_layout, *launches, accumulator))
    plan = tuning.plan_for(geometry, target, trial)
    schedule = scheduling.schedule(kernel_formula, rows, geometry, plan, target)
    # A plan has a `lag` if it is pipelined. A `fixed_grid` has at most one program for each core.
    resizable = not (plan.lag or target.fixed_grid)
    call = (*out_layout, *schedule, accumulator)
    return _Prepared(call, plan if resizable else None, geometry.peels(target))
