"""The host side of every row-wise op: view the tensors as rows, plan, launch."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from . import relayout, tuning
from .kernels import formulas, schedules
from .launch import Launch, is_elsewhere, made_current
from .plans import Plan, Problem
from .rows import Rows, Strides, axes_of, contiguous_strides, view_rows
from .targets import Target, target_of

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
_ONE_Y_A_ROW = (formulas.LOGSUMEXP_BACKWARD.value, formulas.PROD_BACKWARD.value)

# (strides, dtype, whether the first element lies on a 16-byte boundary)
Operand = tuple[Strides, torch.dtype, bool]


@dataclass(frozen=True)
class _Prepared:
    """All that a call needs besides its tensors."""

    out_shape: tuple[int, ...]
    launches: tuple[Launch, ...] = ()
    scratch: int = 0
    scratch_dtype: torch.dtype = torch.int64
    zeroed: bool = False
    like_input: bool = False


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
    first = (x.stride(), x.dtype, not x.data_ptr() % 16)
    second = None if y is None else (y.stride(), y.dtype, not y.data_ptr() % 16)
    call = _prepare(
        formula, x.shape, first, second, dims, out_dtype, cast, keepdim, device, tuning.trial
    )
    if call is None:
        return _apply_in_steps(formula, x, y, dims, out_dtype, cast, keepdim)
    # `empty_like` costs the host less.
    out = torch.empty_like(x) if call.like_input else x.new_empty(call.out_shape, dtype=out_dtype)
    scratch = None
    if call.scratch:
        allocate = x.new_zeros if call.zeroed else x.new_empty
        scratch = allocate(call.scratch, dtype=call.scratch_dtype)
    for launch in call.launches:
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
    if _reduces(formula) and len(axes_of(x.shape, (x.stride(),), dims)) > 1:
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


def _reduces(formula: int) -> bool:
    return formula in (formulas.LOGSUMEXP.value, formulas.PROD.value)


def result_shape(
    formula: int, shape: Sequence[int], dims: Sequence[int], keepdim: bool
) -> tuple[int, ...]:
    gone = dims if _reduces(formula) else ()
    return tuple(1 if d in gone else n for d, n in enumerate(shape) if keepdim or d not in gone)


def _accumulator(source: torch.dtype, result: torch.dtype) -> torch.dtype:
    if not result.is_floating_point:
        return torch.int64
    return torch.float64 if torch.float64 in (source, result) else torch.float32


@functools.lru_cache(maxsize=4096)
def _prepare(
    formula: int,
    shape: tuple[int, ...],
    x: Operand,
    y: Operand | None,
    dims: tuple[int, ...],
    out_dtype: torch.dtype,
    cast: torch.dtype | None,
    keepdim: bool,
    device: torch.device,
    trial: tuning.Trial | None,
) -> _Prepared | None:
    reduces = _reduces(formula)
    kept_shape = result_shape(formula, shape, dims, True)
    out_shape = result_shape(formula, shape, dims, keepdim)
    if 0 in out_shape:
        return _Prepared(out_shape)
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
    # The tensors that are as large as the input.
    streams = [0] if reduces else [0, -1] if formula in _ONE_Y_A_ROW else range(len(inputs) + 1)
    in_line = all(rows.reduced.strides[tensor] == 1 for tensor in streams)
    alike = len({rows.strides(tensor) for tensor in streams}) == 1
    problem = Problem(
        family="reduce" if reduces else "normalise" if len(streams) == 2 else "backward",
        rows=rows.count,
        inner=rows.inner.size,
        length=rows.reduced.size,
        element_bytes=x[1].itemsize,
        accumulator_bytes=accumulator.itemsize,
        across=any(rows.inner.strides[t] == 1 != rows.reduced.strides[t] for t in streams),
        dense=in_line,
        ragged=in_line
        and alike
        and all(aligned for _, _, aligned in inputs)
        and any(n % 16 for n in (rows.reduced.size, *rows.strides(0)[:3])),
        spreads=formula in _ONE_Y_A_ROW,
        multiplies=formula == formulas.PROD.value,
    )
    plan = tuning.plan_for(problem, target, trial)
    constants = (formula, reduces, _TRITON_TYPES[accumulator], cast and _TRITON_TYPES[cast])
    call = _launches(rows, plan, problem, target, constants, accumulator, out_shape)
    like_input = (shape, x[0], x[1]) == (out_shape, out_strides, out_dtype) and not reduces
    return dataclasses.replace(call, like_input=like_input)


def _launches(
    rows: Rows,
    plan: Plan,
    problem: Problem,
    target: Target,
    constants: tuple[object, ...],
    accumulator: torch.dtype,
    out_shape: tuple[int, ...],
) -> _Prepared:
    tiles = problem.tiles(plan.block_rows, target)
    chunks = problem.chunks(plan.block_cols, target)
    staggers = plan.lag > 0 and chunks > 1
    splits = chunks if staggers else min(plan.splits, chunks)
    steps = max(plan.lag, splits) if staggers else math.ceil(chunks / splits)
    wraps = problem.wraps(plan.block_rows, target)
    second = rows.strides(1) if len(rows.reduced.strides) == 3 else (0, 0, 0, 0)
    fixed: tuple[object, ...] = (
        *(tiles, splits, steps, rows.count if wraps else 0),
        *(rows.middle.size, rows.inner.size, rows.reduced.size),
        *rows.strides(0),
        *second,
        *rows.strides(-1),
        *constants,
        *(rows.reach >= 2**30, wraps, problem.peels(target), plan.block_rows, plan.block_cols),
        plan.lanes,
    )
    launch = functools.partial(Launch, target=target, num_warps=plan.warps)
    # A fixed grid has few splits, and one compiled size serves them all.
    block_splits = triton.next_power_of_2(target.cores if target.fixed_grid else splits)
    pairs = tiles * splits * plan.block_rows

    if chunks == 1:
        return _Prepared(out_shape, (launch(schedules.single_pass, programs=tiles, fixed=fixed),))

    fixed += ("evict_first" if target.nvidia else "",)
    if staggers:
        arguments = (*fixed, max(block_splits, 32))
        both = launch(schedules.staggered, programs=2 * (tiles * splits + steps), fixed=arguments)
        return _Prepared(out_shape, (both,), 2 * pairs + tiles, accumulator, zeroed=True)

    def stage(which: tl.constexpr, programs: int, block_splits: int = 1) -> Launch:
        arguments = (*fixed, block_splits, which.value)
        return launch(schedules.streamed, programs=programs, fixed=arguments)

    if splits == 1:
        return _Prepared(out_shape, (stage(schedules.WHOLE, tiles),))
    finishers = tiles if problem.family == "reduce" else tiles * splits
    stages = (
        stage(schedules.SUMMARISE, tiles * splits),
        stage(schedules.FINISH, finishers, block_splits),
    )
    return _Prepared(out_shape, stages, 2 * pairs, accumulator)
