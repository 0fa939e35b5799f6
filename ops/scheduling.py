"""The launches that carry out a plan, with each kernel's arguments."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from .integers import cdiv, next_power_of_2
from .kernels import pipeline, schedules, splits
from .kernels.tiles import ONE_RUN, OWN_RUN, WRAPPED
from .launch import MOST_PROGRAMS, Build, Launch
from .plans import Plan, Problem
from .rows import Rows
from .targets import Target

_CLEARED_AT_ONCE = 1024
_MERGED_AT_ONCE = 512  # pairs; more would make the few programs that merge them slow
_POLLS = 2**16  # some 40 ms, where a wait is of microseconds
LEADING = 4  # a kernel's tensors, which are given at each call

# The launches, and the elements of scratch that they need.
Schedule = tuple[tuple[Launch, ...], int]
Arguments = dict[str, object]
_AXES = ("outer", "middle", "inner", "col")
_STRIDES = [f"{tensor}_{axis}" for tensor in ("x", "y", "out") for axis in _AXES]


class Formula(NamedTuple):
    op: int
    reduces: bool
    accumulator: tl.dtype
    cast: tl.dtype | None


def schedule(
    formula: Formula, rows: Rows, problem: Problem, plan: Plan, target: Target
) -> Schedule:
    call = _Call(formula, rows, problem, plan, target)
    if problem.groups > 1:
        return _streamed(call)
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
    def wraps(self) -> bool:
        return self.problem.wraps(self.plan.block_rows, self.target)

    def _sizes(self) -> Arguments:
        rows = self.rows
        counts = {"rows": rows.count if self.wraps else 0, "length": rows.reduced.size}
        counts |= {"middles": rows.middle.size, "inners": rows.inner.size}
        return {**counts, "tiles": self.tiles, "splits": 1, "steps": self.chunks}

    def _strides(self) -> Arguments:
        rows = self.rows
        y = rows.strides(1) if len(rows.reduced.strides) == 3 else (0, 0, 0, 0)
        return dict(zip(_STRIDES, (*rows.strides(0), *y, *rows.strides(-1)), strict=True))

    def _constants(self) -> Arguments:
        problem, plan, target = self.problem, self.plan, self.target
        one_run = problem.rows == problem.inner and not target.fixed_grid
        return {
            **dict(zip(("OP", "REDUCES", "ACC", "CAST"), self.formula, strict=True)),
            "WIDE": self.rows.reach >= 2**30,
            "RUNS": (WRAPPED if self.wraps else ONE_RUN if one_run else OWN_RUN).value,
            "PEEL": problem.peels(target),
            # Triton sees multiples of 16 for itself. A fixed grid has no use for the rest.
            "UNIT": 1 if problem.unit == 16 or target.fixed_grid else problem.unit,
            "BLOCK_ROWS": plan.block_rows,
            "BLOCK_COLS": plan.block_cols,
            "LANES": plan.lanes if plan.lanes > 1 else 0,
            "GROUPS": problem.groups,
            "KEEP": "evict_last" if target.nvidia and plan.keeps else "",
            "EVICT": "evict_first" if target.nvidia and plan.hints else "",
            "CHAINED": target.chains,
        }

    def launch(self, kernel: Any, programs: int, warps: int = 0, **own: object) -> Launch:
        """A kernel takes, by name, what it declares of the three groups and of `own`."""
        named = {**self._sizes(), **self._strides(), **self._constants(), **own}
        named["LOOPS"] = self.target.fixed_grid or programs > MOST_PROGRAMS
        options: Arguments = {"num_warps": warps or self.plan.warps}
        if self.target.chains:
            options["launch_pdl"] = True
        fixed = tuple(named[name] for name in kernel.arg_names[LEADING:])
        return Build(kernel, self.target, **options).over(programs, fixed)


def _single(call: _Call) -> Schedule:
    # A thread may have a row to itself only if neighbouring rows' results are few and adjoin.
    side_by_side = call.formula.reduces or (
        call.problem.channels_last and call.plan.block_cols <= 4
    )
    alone = side_by_side and call.problem.by_element(call.target)
    lanes = call.plan.lanes if alone or call.plan.lanes > 1 else 0
    cols = call.plan.block_cols
    trims = call.formula.reduces and 0 < 4 * lanes <= cols and call.problem.is_loose_in(cols)
    across = call.plan.warps * 32 * call.problem.vector  # the rows that the threads spread over
    strided = call.target.nvidia and call.problem.outer_dim and not call.problem.mixed
    whole = strided and across <= call.plan.block_rows and cols < 2 * call.problem.length
    launch = call.launch(schedules.single_pass, call.tiles, LANES=lanes, TRIM=trims, WHOLE=whole)
    return (launch,), 0


def _packed(call: _Call) -> Schedule:
    launch = call.launch(
        schedules.packed,
        call.tiles,
        rows=call.rows.count,
        reciprocal=cdiv(2**32, call.problem.length),
        LANES=call.plan.lanes,
        RUN=call.plan.warps * 256,
    )
    return (launch,), 0


def _streamed(call: _Call) -> Schedule:
    return (call.launch(schedules.streamed, call.tiles),), 0


def _split(call: _Call) -> Schedule:
    plan, target, tiles = call.plan, call.target, call.tiles
    shares = min(plan.splits, call.chunks)
    launch = functools.partial(call.launch, splits=shares)
    launches = [launch(schedules.streamed, tiles * shares, steps=cdiv(call.chunks, shares))]
    # A fixed grid has few splits, and one compiled size serves them all.
    block_splits = next_power_of_2(target.cores if target.fixed_grid else shares)
    if call.formula.reduces or 4 * block_splits > plan.block_cols:  # too many for each to merge
        some = min(plan.block_rows, max(1, _MERGED_AT_ONCE // block_splits))
        programs, warps = tiles * plan.block_rows // some, min(4, cdiv(some * block_splits, 128))
        launches.append(
            launch(splits.merged, programs, warps, SLICE=some, BLOCK_SPLITS=block_splits)
        )
        block_splits = 0
    if not call.formula.reduces:
        launches.append(
            launch(splits.finished, tiles * call.chunks, LANES=0, BLOCK_SPLITS=block_splits)
        )
    return tuple(launches), plan.scratch(call.problem, target)


def _pipelined(call: _Call) -> Schedule:
    problem, plan, tiles, parts = call.problem, call.plan, call.tiles, call.chunks
    block_splits = max(next_power_of_2(parts), 32 // plan.block_rows)
    if plan.block_rows == 1:
        slices, lead, steps = 0, 0, max(plan.lag, parts + plan.lag // 2)
    else:  # a slice has as many pairs as a quarter of a tile has elements
        wanted = max(1, 4 * block_splits // plan.block_cols)
        slices = min(wanted, plan.block_rows, next_power_of_2(parts) // 2)
        lead = parts + plan.lag
        steps = lead + slices + plan.lag
    scratch = plan.scratch(problem, call.target)
    counters = {"first": scratch - tiles, "count": tiles, "BLOCK": _CLEARED_AT_ONCE}
    overlaps = plan.overlaps and (problem.rows if call.wraps else problem.inner) >= plan.block_rows
    both_passes = call.launch(
        pipeline.pipelined,
        2 * (tiles * parts + steps),
        splits=parts,
        steps=steps,
        lead=lead,
        ring=plan.ring(problem, call.target),
        polls=_POLLS,
        OVERLAP=overlaps,
        LANES=plan.lanes if overlaps and plan.lanes > 1 else 0,
        BLOCK_SPLITS=block_splits,
        SLICES=slices,
        ALONE_COLS=min(max(2, 32 * plan.warps // plan.block_rows), plan.block_cols),
    )
    clearing = call.launch(pipeline.cleared, cdiv(tiles, _CLEARED_AT_ONCE), 4, **counters)
    return (clearing, both_passes), scratch
