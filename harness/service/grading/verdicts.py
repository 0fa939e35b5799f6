"""Judging the results that a solution has handed back for one call.

A solution is the code submitted for a benchmark problem.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map

from ...devices.emulation.host import on_the_host_unless
from ...frontends.problems.op import PreparedProblemCase
from ...inputs.bits import bits_of
from ...judging.checks.guards import HUGE, NAN
from ...judging.checks.result_contract import dtype_and_layout_faults, shape_fault
from ...judging.checks.values import outcome_from
from ...judging.oracles.bound import as_tensor, flatten
from ...judging.oracles.oracle import Results, Tolerance
from ...judging.oracles.shadow import ShadowOracle
from ...judging.oracles.trace import QuietMode
from ...model.faults import (
    NO_ROOM,
    CaseEndedError,
    Fault,
    Kind,
    Obstacle,
    Outcome,
    Status,
    outcome_of,
    skipped,
)
from ...model.foreign_messages import is_out_of_memory
from .precedents import LONG_TRACE, Precedents

_PASS = Outcome(Status.PASS)
_CHUNK = 2**24  # elements that are compared at once
# The factors from these ops are right with any sign, or in any basis of a repeated eigenvalue.
_FACTORISATIONS = ("eig", "svd", "linalg_qr", "geqrf")
_REFERENCE_TRIES = 3  # further runs of the reference, to see whether its results vary
_EXCUSABLE_ERROR = 0.1  # a reference that varies excuses no error above this share of the norm
_SMALLEST_ERROR = 1e-30  # so that results which differ never get an error of 0


def shape_and_dtype_faults(prepared: PreparedProblemCase, results: Results) -> list[Fault]:
    """Return the faults in the results' names, shapes and dtypes."""
    device = prepared.adapter.device
    # A result that is too large for the shared memory arrives with no values.
    seen = {
        n: torch.empty((), dtype=x.dtype, device=device).expand(x.shape) if x.is_meta else x
        for n, x in results.items()
    }
    real = {n: x.real if x.is_complex() else x for n, x in seen.items()}
    if not results or (fault := shape_fault(prepared, real)):
        return [fault if results and fault else Fault(Kind.WRONG_SHAPE, "it returns no tensor")]
    faults = list(dtype_and_layout_faults(prepared, seen))
    if not faults and any(x.is_meta for x in results.values()):
        return [Fault(Kind.WRONG_SHAPE, "a result with no values", "a tensor")]
    return faults


def discrepancy(results: Results, expected: Results) -> float:
    """Return the largest error of any result, as a share of its norm. It is 0 for equal values."""
    return discrepancies([results], [expected])[0]


def discrepancies(calls: Sequence[Results], expected: Sequence[Results]) -> list[float]:
    """Return the `discrepancy` of each call. This waits for the device only once."""
    errors = [
        [_error(results.get(name), as_tensor(x)) for name, x in right.items()]
        for results, right in zip(calls, expected, strict=True)
    ]
    if not (flat := [error for each in errors for error in each]):
        return [0.0] * len(errors)
    numbers = iter(torch.stack([error.to(flat[0].device) for error in flat]).tolist())
    return [max([next(numbers) for _ in each], default=0.0) for each in errors]


def _error(actual: torch.Tensor | None, right: torch.Tensor) -> torch.Tensor:
    """Return one result's error as a float32 scalar, which is above 0 if any element differs."""
    if (
        actual is None
        or actual.is_meta
        or (actual.shape, actual.dtype) != (right.shape, right.dtype)
    ):
        return torch.full((), math.inf, dtype=torch.float32)
    actual, right = actual.detach(), right.detach().to(actual.device)
    if right.is_complex():
        actual, right = torch.view_as_real(actual), torch.view_as_real(right.resolve_conj())
    if "float4" in str(right.dtype):  # which torch can only move
        actual, right = bits_of(actual), bits_of(right)
    errors = []
    for pair in zip(*(x.reshape(-1).split(_CHUNK) for x in (actual, right)), strict=True):
        one, other = (x.float() if x.itemsize < 8 else x.double() for x in pair)
        is_same = (one == other) | (one.isnan() & other.isnan())
        if not right.is_floating_point():
            is_same = pair[0] == pair[1]
        error = (one - other).masked_fill(is_same, 0).norm() / other.nan_to_num(0, 0, 0).norm()
        error = error.float().nan_to_num(math.inf, math.inf).clamp(min=_SMALLEST_ERROR)
        errors.append(error.masked_fill(is_same.all(), 0))
    return errors[0] if len(errors) == 1 else torch.stack(errors).max()


def passes_own_tolerance(prepared: PreparedProblemCase, results: Results) -> bool | None:
    """Return the verdict of the problem's own grader, or None if that cannot be had."""
    if shape_and_dtype_faults(prepared, results):
        return False
    names = iter(flatten(prepared.returned))
    device = on_the_host_unless(prepared.adapter.on_gpu)
    with contextlib.suppress(Exception), torch.no_grad(), device:
        actual = tree_map(lambda leaf: results.get(next(names), leaf), prepared.returned)
        problem, workload = prepared.spec.problem, prepared.spec.inputs.workload(prepared.case)
        # A checker by the problem's author (`checks_itself`) gets the inputs on the device.
        tensors = (
            prepared.tensors(prepared.adapter.device)
            if problem.checks_itself()
            else prepared.values
        )
        return problem.accepts(workload, prepared.call.bind(tensors)[0], actual, prepared.returned)
    return None


class _FactorisationDetector(QuietMode):
    """Notes whether any op of `_FACTORISATIONS` runs."""

    was_seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.was_seen |= any(name in func.overloadpacket.__name__ for name in _FACTORISATIONS)
        return func(*args, **(kwargs or {}))


def judge_results(
    prepared: PreparedProblemCase,
    results: Results,
    allowed: Sequence[str],
    seen: Sequence[str],
    precedents: Precedents,
) -> Outcome:
    """Return the verdict on one call's results.

    Results that equal the reference's pass at once. Others go to the oracle, unless the reference
    draws random numbers. A matrix factorisation that the oracle does not pass is judged by the
    problem's own checker or, if there is none, is not checked.

    Parameters:
        allowed: The lower precisions that the rules allow.
        seen: Those that the solution's kernels were seen to compute in.
        precedents: The solution's earlier calls, by which this one may pass with no oracle.
    """
    if faults := shape_and_dtype_faults(prepared, results):
        return outcome_of(faults)
    if not discrepancy(results, prepared.device_results()):
        return _PASS
    if prepared.is_random:
        reason = "the reference draws random numbers, and the solution does not draw the same"
        return skipped(Obstacle.NO_SINGLE_ANSWER, reason)
    if precedents.cover(prepared, results) and passes_own_tolerance(prepared, results):
        precedents.uses += 1
        return _PASS
    tolerance = Tolerance(precision=tuple(allowed), observed=tuple(seen), verdict_only=True)
    try:
        outcome = _by_the_oracle(prepared, results, tolerance, precedents)
    except CaseEndedError as ended:
        outcome = ended.outcome
    except Exception as error:
        cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"[:160]
        outcome = skipped(Obstacle.HARNESS, f"the oracle cannot follow the reference ({cause})")
        if is_out_of_memory(error):
            outcome = skipped(Obstacle.MEMORY, NO_ROOM)
    if outcome.status is not Status.PASS and _is_a_factorisation(prepared):
        has_a_checker = prepared.spec.problem.checks_itself()
        if not has_a_checker or (is_accepted := passes_own_tolerance(prepared, results)) is None:
            return skipped(Obstacle.NO_SINGLE_ANSWER, "a factorisation has many right answers")
        fault = Fault(Kind.WRONG_VALUE, "the problem's own checker rejects the factorisation")
        return _PASS if is_accepted else outcome_of([fault])
    return outcome


def _is_a_factorisation(prepared: PreparedProblemCase) -> bool:
    """Run the reference, and return whether it computes a matrix factorisation."""
    with _FactorisationDetector() as watch:
        prepared.reference(prepared.tensors(prepared.adapter.device))
    return watch.was_seen


def _by_the_oracle(
    prepared: PreparedProblemCase, results: Results, tolerance: Tolerance, precedents: Precedents
) -> Outcome:
    """Return the oracle's verdict, or not checked if the reference itself varies too much.

    A call with a long trace that passes with no finding is added to `precedents`.
    """
    # New memory was filled with one of these two bytes, which shows elements that were not written.
    oracle, poison = prepared.oracle(tolerance), [NAN.fresh, HUGE.fresh]
    assert isinstance(oracle, ShadowOracle)
    (tally,) = oracle.check([results], poison)  # the faults and the largest error
    if not tally.faults:
        outcome = outcome_from([], [tally], ())
        is_clean = outcome.status is Status.PASS and not outcome.faults
        if is_clean and oracle.longest_trace > LONG_TRACE:
            precedents.add(prepared, results)
        return outcome
    # A reference that adds with atomics, or that keeps state, may itself be as far off next time.
    for _ in range(_REFERENCE_TRIES):
        again = prepared.reference(prepared.tensors(prepared.adapter.device))
        if not discrepancy(
            {n: as_tensor(again[n]) for n in prepared.result_types}, prepared.device_results()
        ):
            break
        if (
            oracle.check([again])[0].faults
            and discrepancy(results, prepared.device_results()) < _EXCUSABLE_ERROR
        ):
            reason = "the reference's own results vary from call to call by more than the bound"
            return skipped(Obstacle.NO_SINGLE_ANSWER, reason)
    faults = [
        oracle.explain(f, results) if f.kind is Kind.WRONG_VALUE else f
        for f in tally.faults.values()
    ]
    return outcome_from(faults, [tally], ())
