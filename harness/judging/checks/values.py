"""Judging a call whose results have one right value: twice, with other values and other poison."""

import math
from collections.abc import Sequence

import torch

from ...inputs.bits import exact_copy, same_bits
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
from ..problem import Problem
from . import guards
from .calls import Subject
from .forms import shape_fault
from .guards import Poison
from .trial import Called, Trial, Work

# In the interpreter, a larger case is called once, to save time.
_SECOND_CALL_ELEMENTS, _SECOND_CALL_EFFORT = 2**15, 48
_IN_STEP, _LONG_EFFORT = 4, 4
_OF_VALUES = (Kind.WRONG_VALUE, Kind.NON_FINITE)


def check(subject: Subject, problem: Problem, calls: Sequence[Results]) -> list[Fault]:
    """The faults in the results of calls that were made with no guards."""
    if faults := [fault for results in calls if (fault := shape_fault(problem, results))]:
        return faults
    tallies = problem.oracle(subject.tolerance).check(calls)
    return [fault for tally in tallies for fault in tally.faults.values()]


def rounds(subject: Subject, problem: Problem) -> list[tuple[Problem, Poison]]:
    """A second call has the same addresses, but other values and other poison.

    It shows a cached result, and an autotuner whose trials filled in for the winner.
    """
    limit = HUGE // 4 if subject.adapter.on_gpu else _SECOND_CALL_ELEMENTS
    once = problem.elements > limit
    once |= problem.case.scenario == GRADIENT and not subject.adapter.on_gpu
    once = once or problem.spec.may_change_form(problem)
    return [(problem, guards.NAN)] + ([] if once else [(problem.reseeded, guards.HUGE)])


def judge_values(subject: Subject, problem: Problem) -> Outcome:
    trial, faults, tallies, work = Trial(subject, problem), [], list[Tally](), list[Work]()
    earlier: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
    schedule = rounds(subject, problem)
    for each, poison in schedule:
        called = trial.call_blaming_masks(poison, each.values)
        work.append(called.work)
        faults += called.faults
        faults += [trial.reuse(n, x) for n, (x, was) in earlier.items() if not same_bits(x, was)]
        if called.results is None:
            tallies.append(Tally(math.inf))
            break
        try:
            oracle = each.oracle(subject.tolerance)
            (tally,) = oracle.check([called.results], [poison.fresh])
        except CaseEndedError:
            if not faults:
                raise
            break  # the values cannot be judged, but what the guards have shown stands
        for fault in tally.faults.values():
            hints = _hints(fault, called, tally, oracle, bool(tallies))
            faults.append(_cause_of(fault, subject, each, trial, called).replace(hint=hints))
        tallies.append(tally)
        if tally.faults or len(schedule) == 1 or called.effort > _SECOND_CALL_EFFORT:
            break
        earlier = {n: (x.detach(), exact_copy(x)) for n, x in _own(problem, called)}
    return outcome_from(faults, tallies, work)


def _own(problem: Problem, called: Called) -> list[tuple[str, torch.Tensor]]:
    """The results that must have memory of their own."""
    effects = problem.contract.effects
    shared = {*effects.aliases, *map(problem.changed_name, effects.changes)}
    if problem.case.scenario == GRADIENT or called.results is None:
        return []
    return [(n, x) for n, x in called.results.items() if torch.is_tensor(x) and n not in shared]


def outcome_from(
    faults: Sequence[Fault], tallies: Sequence[Tally], work: Sequence[Work]
) -> Outcome:
    def worst(name: str) -> float | None:
        return max((v for t in tallies if (v := getattr(t, name)) is not None), default=None)

    flags = [Flag.NO_WORSE] if any(tally.no_worse for tally in tallies) else []
    if not faults and not any(tally.compared for tally in tallies):
        if any(tally.open for tally in tallies):
            return skipped(Obstacle.NO_SINGLE_ANSWER, "the reference leaves every value open")
        flags.append(Flag.EMPTY)
    return outcome_of(
        faults,
        error_ratio=worst("ratio"),
        max_abs_error=worst("abs_error"),
        aten_error_ratio=worst("reference_ratio"),
        dispatches=tuple(sorted({name for each in work for name in each.dispatches})),
        own_kernel=any(each.own_kernel for each in work),
        flags=tuple(flags),
    )


def _hints(fault: Fault, called: Called, tally: Tally, oracle: object, later: bool) -> str:
    hints = [fault.hint]
    if fault.kind == Kind.WRONG_VALUE and isinstance(oracle, ValueOracle) and called.results:
        hints.append(oracle.explain(called.results))
    # A rounding error that passes the bound on other values is no sign of kept state.
    if later and (tally.ratio or 0) > 100:
        hints.append("the call before it, with other values, was right")
    if called.raced:
        hints.append(RACE_HINT)
    if (tally.reference_ratio or 0) > 1:
        hints.append("aten is outside the bound here too")
    return "; ".join(filter(None, hints))


def _cause_of(
    fault: Fault, subject: Subject, problem: Problem, trial: Trial, called: Called
) -> Fault:
    """A wrong result that changes with the poison has read that poison."""
    if fault.kind not in _OF_VALUES or problem.elements >= HUGE // 4:
        return fault

    def results_with(around: int, masked: int) -> list[torch.Tensor]:
        results = trial.call(Poison(around, masked, 0), problem.values).results or {}
        return [exact_copy(x) for x in results.values() if torch.is_tensor(x)]

    def changes(around: int, masked: int) -> bool:
        results = results_with(around, masked)
        return len(results) != len(plain) or not all(map(same_bits, results, plain))

    # The interpreter's programs run in one order, and a long call is dear there.
    repeats = 0 if called.effort > _LONG_EFFORT else _IN_STEP
    plain = results_with(0, 0)
    suspects = [(Kind.STRAY_READ, 1, 0)] + (
        [] if subject.adapter.on_gpu else [(Kind.MASKED_LOAD, 0, 1)]
    )
    for kind, around, masked in suspects:
        for byte in (guards.NAN.around, guards.HUGE.around):
            if changes(byte * around, byte * masked):
                # A race changes the result too, but not in step with the poison.
                steady = all(
                    changes(on * byte * around, on * byte * masked) == on
                    for on in (False, True) * repeats
                )
                return fault.replace(kind=kind) if steady else fault
    return fault
