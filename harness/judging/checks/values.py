"""Judging a call whose results have one right value, by calling it on two sets of values.

An oracle gives a `Tally` of the errors in each call. The work of Triton's interpreter is counted in
programs. `HUGE` is a number of elements, while `guards.HUGE` and `guards.NAN` are poisons.
"""

import dataclasses
import math
from collections.abc import Sequence

import torch

from ...inputs.bits import digest_of, exact_copy, same_bits
from ...model.case import GRADIENT, HUGE
from ...model.faults import (
    RACE_HINT,
    CaseEndedError,
    Fault,
    Flag,
    Kind,
    Obstacle,
    Outcome,
    outcome_of,
    skipped,
)
from ..oracles.oracle import Results, Tally
from ..oracles.values import ValueOracle
from ..prepared_case import PreparedCase
from . import guards
from .calls import FunctionUnderTest
from .guarded_caller import MASKED_LOAD_HINT, CallReport, ComputedBy, GuardedCaller
from .guards import Poison
from .result_contract import shape_fault

# To save time, the interpreter skips the second call if the largest input has more elements than
# the first limit, or if the first call took more work than the second limit.
_SECOND_CALL_ELEMENTS = 2**15
_SECOND_CALL_WORK = 48
# The results must change with the poison, and change back without it, this many times in a row
# before the poison is blamed.
_CONFIRMATIONS = 4
_MAX_CONFIRMED_WORK = 4  # a call that takes more work than this skips those confirmations
_KINDS_THAT_POISON_CAN_CAUSE = (Kind.WRONG_VALUE, Kind.NON_FINITE)


def unguarded_faults(
    under_test: FunctionUnderTest, prepared: PreparedCase, calls: Sequence[Results]
) -> list[Fault]:
    """Return the faults in the results of calls that were made with no guards."""
    if faults := [fault for results in calls if (fault := shape_fault(prepared, results))]:
        return faults
    tallies = under_test.oracle(prepared).check(calls)
    return [fault for tally in tallies for fault in tally.faults.values()]


def calls_to_make(
    under_test: FunctionUnderTest, prepared: PreparedCase
) -> list[tuple[PreparedCase, Poison]]:
    """Return the inputs and the poison for each of the one or two calls that judge a case.

    A second call has the same addresses, but other values and other poison. It exposes a cached
    result, and an autotuner whose trials wrote what the winning config leaves unwritten.

    There is no second call if the case is large, if it is a backward pass in the interpreter, or if
    other values may change the results' shapes or dtypes.
    """
    limit = HUGE // 4 if under_test.adapter.on_gpu else _SECOND_CALL_ELEMENTS
    is_one_call = prepared.elements > limit
    is_one_call |= prepared.case.scenario == GRADIENT and not under_test.adapter.on_gpu
    is_one_call = is_one_call or prepared.spec.may_change_result_types(prepared)
    return [(prepared, guards.NAN)] + ([] if is_one_call else [(prepared.reseeded, guards.HUGE)])


def judge_values(under_test: FunctionUnderTest, prepared: PreparedCase) -> Outcome:
    """Call the function once or twice under guard, and compare its results with the reference's.

    The second call is left out if the first is wrong, or takes the interpreter long. It would show
    a result that shares memory with an input, so after a single right call the addresses are
    compared instead.
    """
    caller = GuardedCaller(under_test, prepared)
    faults: list[Fault] = []
    tallies: list[Tally] = []
    computed_by: list[ComputedBy] = []
    # The results of the call before, each with a copy, which shows if this call overwrites them.
    earlier: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
    calls, digest = calls_to_make(under_test, prepared), ""
    for call_case, poison in calls:
        # If the call breaks only because masked lanes hold poison, this raises a masked load fault.
        report = caller.call_blaming_masks(poison, call_case.values)
        computed_by.append(report.computed_by)
        faults += report.faults
        faults += [
            caller.reuse_fault(n, x) for n, (x, copy) in earlier.items() if not same_bits(x, copy)
        ]
        if report.results is None:
            tallies.append(Tally(math.inf))
            break
        if under_test.wants_digest and not digest:
            digest = digest_of(report.results[name] for name in prepared.result_types)
        try:
            oracle = under_test.oracle(call_case)
            # `fresh` is the byte in new memory, by which the oracle knows an unwritten element.
            (tally,) = oracle.check([report.results], [poison.fresh])
        except CaseEndedError:
            if not faults:
                raise
            break  # the values cannot be judged, but what the guards have shown stands
        for fault in tally.faults.values():
            hinted = _with_hints(fault, report, tally, oracle, bool(tallies))
            faults.append(_blame_poison(hinted, under_test, call_case, caller, report))
        tallies.append(tally)
        # Scratch is an argument that the user has declared that the function overwrites.
        unshared = {
            n: x for n, x in _unshared_results(prepared, report) if not caller.is_in_scratch(x)
        }
        if tally.faults:
            break
        if len(calls) == 1 or report.interpreter_work > _SECOND_CALL_WORK:
            faults += [
                caller.reuse_fault(n, x) for n, x in unshared.items() if caller.is_in_an_input(x)
            ]
            break
        earlier = {n: (x.detach(), exact_copy(x)) for n, x in unshared.items()}
    return dataclasses.replace(outcome_from(faults, tallies, computed_by), digest=digest)


def _unshared_results(prepared: PreparedCase, report: CallReport) -> list[tuple[str, torch.Tensor]]:
    """Return the results that must have memory of their own, each with its name."""
    effects = prepared.contract.effects
    shared = {*effects.aliases, *map(prepared.changed_name, effects.changes)}
    if prepared.case.scenario == GRADIENT or report.results is None:
        return []
    return [(n, x) for n, x in report.results.items() if torch.is_tensor(x) and n not in shared]


def outcome_from(
    faults: Sequence[Fault], tallies: Sequence[Tally], computed_by: Sequence[ComputedBy]
) -> Outcome:
    """Combine what all the calls of one case showed into its outcome.

    `computed_by` says, for each call, whether aten's ops or custom kernels did the computing. With
    no fault and no element compared, the case is not checked if any value would have been right,
    and is otherwise a pass on empty results.
    """

    def worst(name: str) -> float | None:
        """Return the largest value of the tallies' field `name`, or None if none has one."""
        return max((v for t in tallies if (v := getattr(t, name)) is not None), default=None)

    # These flags mark results that pass only because the reference is as far outside the bound, or
    # only by the leeway for another algorithm.
    flags = [Flag.NO_WORSE] if any(tally.no_worse for tally in tallies) else []
    if not faults and any(tally.other_rounding for tally in tallies):
        flags.append(Flag.OTHER_ROUNDING)
    if not faults and not any(tally.compared for tally in tallies):
        if any(tally.unconstrained for tally in tallies):
            return skipped(Obstacle.NO_SINGLE_ANSWER, "the reference leaves every value open")
        flags.append(Flag.EMPTY)
    return outcome_of(
        [*faults, *(tally.imprecision for tally in tallies if tally.imprecision)],
        error_ratio=worst("ratio"),
        max_abs_error=worst("abs_error"),
        aten_error_ratio=worst("reference_ratio"),
        dispatches=tuple(sorted({name for call in computed_by for name in call.dispatches})),
        own_kernel=any(call.ran_custom_kernel for call in computed_by),
        flags=tuple(flags),
    )


def _with_hints(
    fault: Fault, report: CallReport, tally: Tally, oracle: object, follows_a_pass: bool
) -> Fault:
    """Return the fault with hints at its cause.

    `follows_a_pass` says that an earlier call of the same case, on other values, was right.
    """
    if fault.kind == Kind.WRONG_VALUE and isinstance(oracle, ValueOracle) and report.results:
        fault = oracle.explain(fault, report.results)
    # A small excess over the bound may be rounding on these values. Only a large one suggests that
    # the function keeps state between calls.
    if follows_a_pass and (tally.ratio or 0) > 100 and not report.raced:
        fault = fault.with_hint("the call before it, with other values, was right")
    if report.raced:
        fault = fault.with_hint(RACE_HINT, may_race=True)
    if (tally.reference_ratio or 0) > 1:
        fault = fault.with_hint("the reference is outside the bound here too")
    return fault


def _blame_poison(
    fault: Fault,
    under_test: FunctionUnderTest,
    prepared: PreparedCase,
    caller: GuardedCaller,
    report: CallReport,
) -> Fault:
    """Return the fault as a stray read or a masked load, if poison causes the wrong values.

    The call is repeated with poison only around the inputs, and then only in masked lanes. If the
    results do not reliably change with either, the fault is returned as it is.
    """
    if fault.kind not in _KINDS_THAT_POISON_CAN_CAUSE or prepared.elements >= HUGE // 4:
        return fault

    def results_with(poison: Poison) -> list[torch.Tensor]:
        results = caller.call(poison, prepared.values).results or {}
        return [exact_copy(x) for x in results.values() if torch.is_tensor(x)]

    def changes_results(poison: Poison) -> bool:
        results = results_with(poison)
        return len(results) != len(unpoisoned) or not all(map(same_bits, results, unpoisoned))

    # The confirmations rule out a race. A long interpreted call is too expensive to repeat, and it
    # needs none, since the interpreter always runs programs in the same order.
    repeats = 0 if report.interpreter_work > _MAX_CONFIRMED_WORK else _CONFIRMATIONS
    # A poison's three bytes go around the inputs, in masked lanes, and in new memory.
    no_poison, poison_bytes = Poison(0, 0, 0), (guards.NAN.around, guards.HUGE.around)
    unpoisoned = results_with(no_poison)
    candidates = [(Kind.STRAY_READ, Poison(byte, 0, 0)) for byte in poison_bytes]
    if not under_test.adapter.on_gpu:
        candidates += [(Kind.MASKED_LOAD, Poison(0, byte, 0)) for byte in poison_bytes]
    for kind, poison in candidates:
        if changes_results(poison):
            # A race changes the results too, but not in step with the poison.
            follows_poison = all(
                not changes_results(no_poison) and changes_results(poison) for _ in range(repeats)
            )
            if not follows_poison:
                return fault
            blamed = fault.replace(kind=kind)
            return blamed.with_hint(MASKED_LOAD_HINT) if kind is Kind.MASKED_LOAD else blamed
    return fault
