"""Batch invariance: a row's bits depend on no other row, nor on its place or the padding.

A row is one item of a batch. `Rows` says how a case's tensors are cut along one named size: either
a batch size, or padding, which is a capacity beyond the sequences' real lengths. If the user has
promised batch invariance, `has_larger_budget` is set and the interpreter may do more work.
"""

import bisect
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from msgspec import UNSET
from msgspec.structs import replace

from ...devices.triton_internals.interpreting.program_choice import ProgramChoice
from ...inputs.parameters import Domain
from ...model.faults import (
    CaseEndedError,
    Fault,
    Kind,
    Obstacle,
    Outcome,
    Status,
    outcome_of,
    skipped,
)
from ...model.header import GUESS
from ..checks.calls import FunctionUnderTest, ImplementationError, LaunchRefusedError
from ..checks.places import place_of
from ..prepared_case import PreparedCase
from .plain_calls import PlainCall, Tensors, difference, plain_call
from .rows import NO_BATCH, Rows, batch_of, rows_of

if TYPE_CHECKING:
    from ...devices.triton_internals.launch_log import LoggedLaunch

# The interpreter's work is counted in programs. Once the calls have taken this much, a larger batch
# is tried only under the larger budget, and only if a launch changes at that size.
_MAX_WORK, _MAX_WORK_WITH_LARGER_BUDGET = 60, 250
_REORDERED_ROWS = 5  # at least so many rows are reordered, if the batch has them
_OTHER_ROWS_FACTOR = 8  # multiplies the other rows, to see whether the first depends on them
_MAX_LISTED_CHANGES = 4  # the changed arguments of a launch that a message lists
_REPEATS = 5  # further calls on one batch, to tell nondeterminism from batch variance


def _changed_arguments(before: "LoggedLaunch", after: "LoggedLaunch", field: str) -> Iterator[str]:
    """Describe each of a launch's "constants" or "integers" that differs between two calls."""
    old, new = getattr(before, field), getattr(after, field)
    for name in (name for name in new if old.get(name) != new[name]):
        is_respecialised = False
        if field == "integers":
            is_respecialised = (old.get(name, 1) % 16 == 0) != (new[name] % 16 == 0)
        note = " (Triton compiles anew for a multiple of 16)" if is_respecialised else ""
        yield f"{name} {old.get(name)} to {new[name]}{note}"


def launch_change(before: PlainCall, after: PlainCall) -> tuple[str, "LoggedLaunch | None"]:
    """Describe the first launch that has another kernel or other constants, and return it too.

    Return ("", None) if the two calls launch the same kernels with the same constants, or if one
    shows no launch: a library that keeps its compiled kernels may launch them unseen.
    """
    if not (before.launches and after.launches):
        return "", None
    names = [[launch.kernel for launch in call.launches] for call in (before, after)]
    if set(names[0]) != set(names[1]):
        new = [launch for launch in after.launches if launch.kernel not in names[0]]
        old_names, new_names = (" and ".join(dict.fromkeys(each)) for each in names)
        return f"the kernels go from {old_names} to {new_names}", (new or before.launches)[0]
    for old, launch in zip(before.launches, after.launches, strict=False):
        if old.kernel == launch.kernel and old.constants != launch.constants:
            return _describe_difference(old, launch), launch
    return "", None


def _describe_difference(before: "LoggedLaunch", after: "LoggedLaunch") -> str:
    """Describe how two launches differ in their arguments and grid, or return "" if not."""
    changes = [
        *_changed_arguments(before, after, "constants"),
        *_changed_arguments(before, after, "integers"),
    ]
    changes = changes[:_MAX_LISTED_CHANGES]
    if before.grid != after.grid:
        changes.append(f"the grid {before.grid} to {after.grid}")
    return f"{after.kernel}: {', '.join(changes)}" if changes else ""


def _launch_values(call: PlainCall) -> set[tuple[int, str, object, str]]:
    """Return each constant, integer and grid size of each launch, with the launch's number."""
    return {
        (number, launch.kernel, name, repr(value))
        for number, launch in enumerate(call.launches)
        for name, value in (
            *launch.constants.items(),
            *launch.integers.items(),
            *enumerate(launch.grid),
        )
    }


class _BatchCaller:
    """Calls the function on parts of one case's tensors, which are cut along one size."""

    def __init__(self, under_test: FunctionUnderTest, prepared: PreparedCase, rows: Rows) -> None:
        self._under_test, self._case, self.rows = under_test, prepared.case, rows
        self.values = [tensor.to(under_test.adapter.device) for tensor in prepared.values]
        self.interpreter_work = 0.0
        # The call on the first `count` rows, which is made only once.
        self.call_on_first = functools.cache(lambda count: self.call_on(range(count)))
        self.count = rows.sizes(self._case)[rows.size]

    def call_on(self, chosen: Sequence[int], values: Sequence[torch.Tensor] = ()) -> PlainCall:
        """Call the function on the chosen rows of `values`, which are the case's by default."""
        under_test, rows, values = self._under_test, self.rows, values or self.values
        # These are the indices to keep along each size that is cut: the rows, and any tokens of
        # theirs.
        indices = rows.indices(self._case, values, chosen)
        tensors = rows.cut_inputs(self._case, values, indices)
        args, kwargs = rows.call(self._case, indices).bind(tensors, None, under_test.adapter.device)
        call = plain_call(
            under_test,
            lambda: rows.prepared.results(under_test.function(*args, **kwargs), tensors),
            rows.results,
        )
        self.interpreter_work += call.interpreter_work
        return call

    def change_on_repeating(self, count: int) -> str:
        """Describe how repeated GPU calls on `count` rows differ, or return "" if they agree."""
        repeats = (
            self.call_on(range(count)) for _ in range(_REPEATS * self._under_test.adapter.on_gpu)
        )
        changes = (difference(self.call_on_first(count).results, call.results) for call in repeats)
        return next(filter(None, changes), "")

    def launches_change(self, tried: Sequence[int], count: int) -> bool:
        """Return whether the launches for `count` rows differ from those for all `tried` counts.

        That is so if the number of launches changes, or a constant, integer or grid size on which
        the tried batches agree. Only the host code runs for `count` rows.
        """
        calls = [self.call_on_first(each) for each in tried]
        try:
            with ProgramChoice(lambda grid, tensors: ()):  # no program runs
                dry_run = self.call_on(range(count))
        except CaseEndedError:  # its host code needs what the kernels compute
            return True
        common = set.intersection(*map(_launch_values, calls))
        has_other_launch_count = len(dry_run.launches) != len(calls[-1].launches)
        return has_other_launch_count or not common <= _launch_values(dry_run)

    def result_rows(
        self, count: int, chosen: Sequence[int], call: PlainCall | None = None
    ) -> Tensors:
        """Return the chosen rows of the results of a call on the first `count` rows."""
        whole, indices = (
            self.rows.indices(self._case, self.values, r) for r in (range(count), chosen)
        )
        sizes = {name: len(index) for name, index in whole.items()}
        return self.rows.cut_results((call or self.call_on_first(count)).results, sizes, indices)

    def change_between(self, fewer: int, more: int) -> str:
        """Describe how the first `fewer` rows change in a batch of `more`, or return ""."""
        return difference(self.call_on_first(fewer).results, self.result_rows(more, range(fewer)))

    def batch_sizes(self) -> Sequence[int]:
        """Return the batch sizes up to the case's own that the op takes and the user supports."""
        size = self.rows.signature.size_named[self.rows.size]
        # These are the only values of the size that the user has declared as supported, if any.
        declared = dict(self._under_test.tolerance.sizes).get(size.name)
        batch_sizes = [*size.values_below(self.count), self.count]
        return [count for count in batch_sizes if count and (not declared or count in declared)]

    def with_other_rows_scaled(self) -> list[torch.Tensor]:
        """Return the tensors with larger values in all rows but the first.

        Only floats wider than 8 bits that may hold any value, and that have such rows, are scaled.
        """
        scaled, rows = [], self.rows
        first = rows.indices(self._case, self.values, [0])
        for parameter, tensor in zip(rows.parameters(self._case), self.values, strict=True):
            may_be_scaled = parameter.domain == Domain.ANY and tensor.is_floating_point()
            if may_be_scaled and tensor.itemsize > 1 and (found := rows.input_dim(parameter)):
                dim, size = found
                kept = len(first[size]) * tensor.shape[dim] // rows.sizes(self._case)[size]
                tensor = tensor.clone()
                tensor.narrow(dim, kept, tensor.shape[dim] - kept).mul_(_OTHER_ROWS_FACTOR)
            scaled.append(tensor)
        return scaled


def _batch_sizes_to_try(batch_sizes: Sequence[int], every_power: bool) -> list[int]:
    """Return the counts that lie just past powers of two, where launches tend to change.

    Every power is used if `every_power`, and else every other one.
    """
    wanted = [1, 2, *(2**power + 1 for power in range(1, 20, 1 if every_power else 2))]
    positions = {
        min(bisect.bisect_left(batch_sizes, count), len(batch_sizes) - 1) for count in wanted
    }
    return [batch_sizes[position] for position in sorted(positions)]


def _batch_variant_outcome(
    under_test: FunctionUnderTest, actual: str, before: PlainCall, after: PlainCall
) -> Outcome:
    """Return the outcome of a row whose bits differ between two calls with other batches.

    `before` and `after` hold each call's results and launches. `actual` says how the bits differ.
    The outcome is a fault that names the launch which changed. It is a skip if the change may come
    from aten's CPU kernels, which say nothing about a GPU's.
    """
    change, launch = launch_change(before, after)
    if not change and before.launches and after.aten_ops and not under_test.adapter.on_gpu:
        ops = ", ".join(sorted(after.aten_ops))
        return skipped(Obstacle.NO_GPU, f"needs a GPU: the bits change, but the CPU computed {ops}")
    why = "this launch changes with the batch" if launch else f"{GUESS}the call's first launch"
    callers = next((each.callers for each in (launch, *after.launches) if each), ())
    where = tuple(replace(place_of(line, why, True), certain=bool(launch)) for line in callers[:1])
    pairs = zip(before.launches, after.launches, strict=False)
    change = change or next(filter(None, (_describe_difference(*pair) for pair in pairs)), "")
    if not change and after.aten_ops:
        change = f"aten chooses its own kernels for {', '.join(sorted(after.aten_ops))}"
    fault = Fault(
        Kind.BATCH_VARIANT, actual, "the same bits", launch=change or UNSET, where=where or UNSET
    )
    return outcome_of([fault])


def _check_other_rows_and_order(
    under_test: FunctionUnderTest, calls: _BatchCaller, count: int
) -> Outcome | None:
    """Check that the rows of one batch depend neither on the other rows nor on their order.

    Return the outcome if they do depend on either, and None if they do not.
    """
    baseline = calls.call_on_first(count)
    scaled = calls.call_on(range(count), calls.with_other_rows_scaled())
    if changed := difference(calls.result_rows(count, [0]), calls.result_rows(count, [0], scaled)):
        return _batch_variant_outcome(
            under_test, f"with larger values in the other rows, {changed}", baseline, scaled
        )
    order = [*range(1, count), 0]
    reordered = calls.call_on(order)
    if changed := difference(reordered.results, calls.result_rows(count, order)):
        return _batch_variant_outcome(
            under_test, f"with the rows in another order, {changed}", baseline, reordered
        )
    return None


def _check_growing_batches(
    under_test: FunctionUnderTest, calls: _BatchCaller, batch_sizes: Sequence[int]
) -> Outcome:
    """Check that rows keep their bits as the batch grows through `batch_sizes`.

    If the bits change, bisection finds the exact size at which they do. One of the batches is also
    tried with its rows reordered and scaled. Once the interpreter's work is used up, larger batches
    are left out, except that under the larger budget those whose launches change are still run.
    """
    try:
        calls.call_on_first(batch_sizes[0])
    except ImplementationError:  # some kernels refuse a single row
        if len(batch_sizes) < 3 or batch_sizes[0] > 1:
            raise
        batch_sizes = batch_sizes[1:]
    name, smaller, is_launched_alike = calls.rows.size, batch_sizes[0], True
    has_tried_reordering = calls.rows.is_padding  # padding has no rows to reorder
    max_work = _MAX_WORK_WITH_LARGER_BUDGET if under_test.has_larger_budget else _MAX_WORK
    tried, largest_with_same_launches = [smaller], 0
    for larger in _batch_sizes_to_try(batch_sizes, every_power=under_test.has_larger_budget)[1:]:
        has_checked_enough = has_tried_reordering or calls.interpreter_work > 10 * max_work
        if calls.interpreter_work > max_work and has_checked_enough and smaller > batch_sizes[0]:
            if not under_test.has_larger_budget:
                break
            if not calls.launches_change(tried, larger):
                largest_with_same_launches = larger
                continue
        try:
            calls.call_on_first(larger)
        except CaseEndedError as ended:
            is_refused = isinstance(ended, ImplementationError | LaunchRefusedError)
            if smaller == batch_sizes[0] or (ended.outcome.has_failed and not is_refused):
                raise
            break  # an ordinary case says whether it may refuse this size
        has_changed = bool(calls.change_between(smaller, larger))
        if has_changed and (changed := calls.change_on_repeating(larger)):
            actual = f"even the same batch gives other bits in another call: {changed}"
            return _batch_variant_outcome(
                under_test, actual, calls.call_on_first(larger), calls.call_on_first(larger)
            )
        if not has_tried_reordering and (
            has_changed or larger >= min(_REORDERED_ROWS, batch_sizes[-1])
        ):
            has_tried_reordering = True
            if outcome := _check_other_rows_and_order(under_test, calls, larger):
                return outcome
        if has_changed:
            between = [count for count in batch_sizes if smaller <= count <= larger]
            index = bisect.bisect_left(
                between, True, key=lambda n: bool(calls.change_between(smaller, n))
            )
            last_same, first_other = between[index - 1], between[index]
            changed = calls.change_between(smaller, first_other)
            sizes = f"from {name}={last_same:,} to {name}={first_other:,}"
            actual = f"the bits change {sizes}: {changed}"
            return _batch_variant_outcome(
                under_test,
                actual,
                calls.call_on_first(last_same),
                calls.call_on_first(first_other),
            )
        change, _ = launch_change(calls.call_on_first(smaller), calls.call_on_first(larger))
        is_launched_alike &= not change
        tried.append(smaller := larger)
    if not (is_launched_alike or under_test.adapter.on_gpu):
        reason = "needs a GPU: a launch changes with the batch, though the interpreter's bits stay"
        return skipped(Obstacle.NO_GPU, reason)
    reason = f"the same bits for {name} from {batch_sizes[0]} to {smaller:,}"
    alike = (
        f", and the same launches up to {largest_with_same_launches:,}"
        if largest_with_same_launches > smaller
        else ""
    )
    return Outcome(Status.PASS, reason=reason + alike)


def judge_batches(under_test: FunctionUnderTest, prepared: PreparedCase) -> Outcome:
    """Compare the case's rows with those of smaller batches, and of less padding."""
    outcomes, all_rows = [], rows_of(under_test.spec, prepared.case)
    # Of the sizes with independent rows, only the outermost is taken as the batch.
    for rows in (rows for rows in all_rows if rows.is_padding or rows is batch_of(all_rows)):
        calls = _BatchCaller(under_test, prepared, rows)
        batch_sizes = calls.batch_sizes()
        if rows.is_padding and batch_sizes:  # the lengths must fit the least padding
            start = min(bisect.bisect_left(batch_sizes, calls.count // 64), len(batch_sizes) - 1)
            batch_sizes = batch_sizes[start:]
            calls.values = rows.with_short_lengths(prepared.case, calls.values, batch_sizes[0])
        if len(batch_sizes) > 1:
            outcomes.append(outcome := _check_growing_batches(under_test, calls, batch_sizes))
            if outcome.has_failed:
                return outcome
    if not outcomes:
        return NO_BATCH
    if unchecked := [outcome for outcome in outcomes if outcome.status is not Status.PASS]:
        return unchecked[0]
    return Outcome(Status.PASS, reason="; ".join(outcome.reason for outcome in outcomes))
