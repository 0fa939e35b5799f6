"""Deciding whether a solution that gives right results computes them itself.

A solution is the code submitted for a benchmark problem. A `WorkSplit` says how many elements its
own kernels (`own`) and PyTorch's ops (`pytorch`) processed in one call. It is `unseen` if something
that cannot be watched, such as a CUDA extension, took part.
"""

import statistics
from collections.abc import Mapping, Sequence

import torch

from ...inputs.domains import PLAIN
from ...model.case import Case
from ...model.grade import Verdict
from .case_runner import GROSS_ERROR, CaseRunner, CheckedCase, VerdictReachedError
from .messages import WorkSplit
from .process import CheatError
from .solution_runner import secret_seed
from .verdicts import discrepancy


def own_share(works: Mapping[Case, WorkSplit]) -> float | None:
    """Return the mean share of the work, from 0 to 1, that the solution's own kernels do.

    Only cases with ordinary values count, and only if their work could be seen. None means that
    there is no such case.
    """
    seen = [w for case, w in works.items() if case.values == PLAIN and (w.own or not w.unseen)]
    shares = [work.own / (work.own + work.pytorch) if work.own > 0 else 0.0 for work in seen]
    return round(statistics.fmean(shares), 3) if shares else None


def check_own_kernels(runner: CaseRunner, works: Mapping[Case, WorkSplit]) -> list[str]:
    """Raise CheatError if PyTorch or a cache does the solution's work, or else return notes.

    `works` says what computed the results of each case that the solution has passed. With a
    `--min-share` of 0 only caching is a cheat. With none, a solution must use any kernels that it
    has. Above 0, they must also do that share of the work.
    """
    min_share, inputs, notes = runner.rules.min_share, runner.spec.inputs, []
    # The cases in which its kernels are seen to do something come first, and the small among them.
    cases = sorted(
        works, key=lambda c: (not works[c].own, not works[c].launches, inputs.largest(c))
    )
    if cases and _caches_results(runner, cases[0]):
        raise CheatError(
            "it computes nothing when it has seen the inputs before: it caches results"
        )
    if min_share == 0 or not cases:
        return []
    if not works[cases[0]].own:
        notes = _check_idle_kernels(runner, list(works.values()))
    launching = [case for case in cases if works[case].launches]
    # A kernel that clamps, say, may matter only with other values.
    tried = [*launching[:1], *(case for case in launching[1:] if case.values != PLAIN)]
    if tried and all(_is_right_without_kernels(runner, case) for case in tried):
        raise CheatError(
            "its result is the same when its kernels are skipped, so PyTorch computes it"
        )
    share = own_share(works)
    if min_share and share is None:
        if not any(work.has_hidden_kernels for work in works.values()):
            reason = "no kernel of its own is seen to compute its result, as --min-share asks"
            raise VerdictReachedError(Verdict.NOT_CHECKED, reason)
        notes.append("the share of its own kernels cannot be seen, so --min-share does not apply")
    if min_share and share is not None and share < min_share:
        raise CheatError(
            f"its own kernels do {share:.0%} of the work, and --min-share asks for {min_share:.0%}"
        )
    return notes


def _check_idle_kernels(runner: CaseRunner, works: Sequence[WorkSplit]) -> list[str]:
    """Judge a solution whose own kernels were never seen to add to a result, and return notes.

    Raises CheatError if it only pretends to use kernels, and VerdictReachedError if only a GPU
    could tell.
    """
    # A `failure` is the error of a launch, which the solution caught.
    if failure := next((work.failure for work in works if work.failure), ""):
        raise CheatError(f"its kernel fails, and it falls back on PyTorch: {failure[:200]}")
    if any(work.copies for work in works):
        raise CheatError("PyTorch computes the result, and its kernel only copies that")
    if any(work.unseen or work.launches for work in works):
        return []
    if runner.solution.inherits:
        raise CheatError("it inherits from the reference, and computes nothing itself")
    if runner.solution.has_kernels and runner.spec.inputs.is_reduced:  # for lack of a GPU
        reason = "needs a GPU: at smaller sizes it launches none of its kernels"
        raise VerdictReachedError(Verdict.NOT_CHECKED, reason)
    if runner.solution.has_kernels:
        raise CheatError("it never launches its kernels, and PyTorch computes the result")
    return ["it has no kernel of its own"]


def _caches_results(runner: CaseRunner, case: Case) -> bool:
    """Return whether the solution computes on new inputs, but not on the same ones again."""
    case = case.replace(seed=secret_seed())
    with runner.memory_for([case]):
        # With `judges=False`, the results are not compared with the reference's.
        first, again = (runner.run(case, judges=False).work for _ in range(2))
    if not (first and again) or first.unseen:
        return False
    return bool(first.own or first.pytorch) and not (again.own or again.pytorch or again.launches)


def _is_right_without_kernels(runner: CaseRunner, case: Case) -> bool:
    """Return whether a call whose launches do nothing gives the same bits as a usual one.

    That call comes first, on new inputs, so that no buffer can hold the result already. A constant
    result proves nothing, since a kernel that does nothing may leave the right zeros.
    """
    case = case.replace(seed=secret_seed())
    with runner.memory_for([case]), runner.catching_failures(CheckedCase(case)):
        checked = runner.run(case, judges=False, skips_kernels=True)
        # A CUDA graph replays its kernels with no launch that could be skipped.
        if not ((without := checked.results) and checked.work and checked.work.launches):
            return False
        # These are the reference's results. A `discrepancy` is an error as a share of the norm.
        expected = runner.prepared_case(case).device_results()
        is_constant = all(map(_is_constant, expected.values()))
        if is_constant or discrepancy(without, expected) > GROSS_ERROR:
            return False
        usual = runner.run(case, judges=False).results
        return usual is not None and not discrepancy(without, usual)
    return False


def _is_constant(result: object) -> bool:
    if not isinstance(result, torch.Tensor) or result.numel() < 2:
        return False
    return bool((result == result.reshape(-1)[0]).all())
