"""The launches that carry out a plan, with each kernel's arguments."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from .integers import cdiv, next_power_of_2
from .kernels import schedules, splits
from .launch import Launch
from .plans import Plan, Problem
from .rows import Rows
from .targets import Target

_CLEARED_AT_ONCE = 1024
_MERGED_AT_ONCE = 512  # pairs; more would make the few programs that merge them slow

# The launches, and the elements of scratch that they need.
Schedule = tuple[tuple[Launch, ...], int]


class Formula(NamedTuple):
    op: int
    reduces: bool
    accumulator: tl.dtype
    cast: tl.dtype | None


def schedule(
    formula: Formula, rows: Rows, problem: Problem, plan: Plan, target: Target
) -> Schedule:
    call = _Call(formula, rows, problem, plan, target)
    if call.chunks == 1:
        # With a multiple of 8 rows, each tile starts on a 16-byte boundary.
        return _packed(call) if problem.packs(target) and plan.block_rows >= 8 else _single(call)
    if plan.lag:
        return _pipelined(call)
    return _split(call) if plan.splits > 1 else _streamed(call)


@dataclass(frozen=True)
class _Call:
    formula: Formula
    rows: Rows
    problem: Problem
    plan: Plan
    target: Target

    @property
    def tiles(self) -> int:
        return self.problem.tiles(self.plan.block_rows, self.target)

    @property
    def chunks(self) -> int:
        return self.problem.chunks(self.plan.block_cols, self.target)

    @property
    def wide(self) -> bool:
        return self.rows.reach >= 2**30

    @property
    def wraps(self) -> bool:
        return self.problem.wraps(self.plan.block_rows, self.target)

    @property
    def unit(self) -> int:
        """Triton sees multiples of 16 for itself. A fixed grid has no use for the rest."""
        return 1 if self.problem.unit == 16 or self.target.fixed_grid else self.problem.unit

    @property
    def row_counts(self) -> tuple[int, ...]:
        return self.rows.count if self.wraps else 0, self.rows.middle.size, self.rows.inner.size

    def arguments(self, shares: int, steps: int, folds: bool = False) -> tuple[object, ...]:
        """Those that most kernels begin with."""
        rows, plan = self.rows, self.plan
        return (
            *(self.tiles, shares, steps, *self.row_counts, rows.reduced.size),
            *rows.strides(0),
            *(rows.strides(1) if len(rows.reduced.strides) == 3 else (0, 0, 0, 0)),
            *rows.strides(-1),
            *(*self.formula, self.wide, self.wraps, self.problem.peels(self.target), self.unit),
            *(plan.block_rows, plan.block_cols, plan.lanes if folds else 0),
            *("evict_first" if self.target.nvidia else "", self.target.chains),
        )

    def launch(self, kernel: Any, programs: int, *fixed: object, warps: int = 0) -> Launch:
        chained = {"launch_pdl": True} if self.target.chains else {}
        warps = warps or self.plan.warps
        return Launch(kernel, self.target, programs, fixed, num_warps=warps, **chained)


def _single(call: _Call) -> Schedule:
    # A thread may have a row to itself only if neighbouring rows' results are few and adjoin.
    side_by_side = call.formula.reduces or (
        call.problem.channels_last and call.plan.block_cols <= 4
    )
    alone = side_by_side and call.problem.by_element(call.target)
    arguments = call.arguments(1, 1, folds=alone or call.plan.lanes > 1)
    return (call.launch(schedules.single_pass, call.tiles, *arguments),), 0


def _packed(call: _Call) -> Schedule:
    (op, _, accumulator, cast), plan, length = call.formula, call.plan, call.problem.length
    arguments = (
        *(call.rows.count, length, cdiv(2**32, length), op, accumulator, cast, call.wide),
        *(plan.block_rows, plan.block_cols, plan.lanes, plan.warps * 256, call.target.chains),
    )
    return (call.launch(schedules.packed, call.tiles, *arguments),), 0


def _streamed(call: _Call) -> Schedule:
    arguments = call.arguments(1, call.chunks, call.plan.lanes > 1)
    return (call.launch(schedules.streamed, call.tiles, *arguments),), 0


def _split(call: _Call) -> Schedule:
    formula, plan, target, tiles = call.formula, call.plan, call.target, call.tiles
    shares = min(plan.splits, call.chunks)
    arguments = call.arguments(shares, cdiv(call.chunks, shares), plan.lanes > 1)
    launches = [call.launch(schedules.streamed, tiles * shares, *arguments)]
    # A fixed grid has few splits, and one compiled size serves them all.
    block_splits = next_power_of_2(target.cores if target.fixed_grid else shares)
    if formula.reduces or 4 * block_splits > plan.block_cols:  # too many for each program to merge
        some = min(plan.block_rows, max(1, _MERGED_AT_ONCE // block_splits))
        arguments = (
            *(tiles, shares, *call.row_counts, *call.rows.strides(-1)[:3]),
            *(formula.op, formula.reduces, formula.cast, call.wide, call.wraps),
            *(plan.block_rows, some, block_splits, target.chains),
        )
        programs, warps = tiles * plan.block_rows // some, min(4, cdiv(some * block_splits, 128))
        launches.append(call.launch(splits.merged, programs, *arguments, warps=warps))
        block_splits = 0
    if not formula.reduces:
        arguments = (*call.arguments(shares, call.chunks), block_splits)
        launches.append(call.launch(splits.finished, tiles * call.chunks, *arguments))
    return tuple(launches), plan.scratch(call.problem, target)


def _pipelined(call: _Call) -> Schedule:
    plan, target, tiles, parts = call.plan, call.target, call.tiles, call.chunks
    block_splits = max(next_power_of_2(parts), 32 // plan.block_rows)
    if plan.block_rows == 1:
        slices, lead, steps = 0, 0, max(plan.lag, parts + plan.lag // 2)
    else:  # a slice has as many pairs as a quarter of a tile has elements
        wanted = max(1, 4 * block_splits // plan.block_cols)
        slices = min(wanted, plan.block_rows, next_power_of_2(parts) // 2)
        lead = parts + plan.lag
        steps = lead + slices + plan.lag
    ring, scratch = plan.ring(call.problem, target), plan.scratch(call.problem, target)
    clearing = (scratch - tiles, tiles, _CLEARED_AT_ONCE, target.chains)
    arguments = (*call.arguments(parts, steps), block_splits, slices, lead, ring)
    launches = (
        call.launch(splits.cleared, cdiv(tiles, _CLEARED_AT_ONCE), *clearing, warps=4),
        call.launch(splits.pipelined, 2 * (tiles * parts + steps), *arguments),
    )
    return launches, scratch
