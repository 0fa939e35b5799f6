"""The steps by which one solution gets its verdict.

1. The problem's own workloads, and then further cases inside its domain, each in a guarded call.
2. Bursts of unguarded calls on fresh inputs, which are timed and judged too.
3. Whether its own kernels do the work.
4. Cases outside the domain, whose faults are only notes.
"""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from ...frontends.problems.inputs import REDUCED, SIGNED
from ...frontends.problems.op import ProblemOp, TaskProblem
from ...inputs.domains import PLAIN
from ...inputs.shrinker import shrink
from ...judging.oracles.bound import as_tensor
from ...model.case import Case
from ...model.faults import (
    NO_ROOM,
    CaseEndedError,
    Fault,
    FaultClass,
    Kind,
    Obstacle,
    Outcome,
    Status,
    outcome_of,
    skipped,
)
from ...model.foreign_messages import is_out_of_memory
from ...model.grade import Grade, Rules, Verdict, WorkloadTime
from .gpu_turns import GpuTurns
from .messages import Work
from .process import CheatError
from .session import Burst, Called, Session, bytes_of, secret_seed
from .verdicts import discrepancy, judge_results, passes_own_tolerance

_LARGE_ELEMENTS = 2**27  # a call with a larger tensor has the GPU's memory to itself
_MOST_MEASURED_BYTES = 2**28  # measuring the share copies each launch's tensors
_BURST_S, _LONGEST_BURST_S = 0.004, 0.1  # of the solution, and of the slower side
_MOST_BURST_CALLS, _MOST_BURST_BYTES, _BURSTS = 32, 2**29, 3
_SHRINKING_S = 4.0
_GROSS = 0.5  # results that are off by this share of their norm were not computed from the inputs


@dataclass
class Trial:
    """How one case ended. `error` is the `discrepancy` of its results, if it gave any."""

    case: Case
    outcome: Outcome
    called: Called | None = None
    accepted: bool | None = None  # by the problem's own tolerance
    error: float = 0.0
    line: str = ""


class _SettledError(Exception):
    def __init__(self, verdict: Verdict, *reasons: str) -> None:
        self.verdict, self.reasons = verdict, reasons


class Examination:
    """Grades one solution.

    Parameters:
        problem_for: Returns a case's inputs and expected results, which may have been cached.
        seed: The secret seed of the guarded calls.
        own_only: Whether to leave out the sizes that the problem does not list.

    Attributes:
        to_locate: The smallest failing case and its fault, if their line is still to be found.
    """

    def __init__(
        self,
        spec: ProblemOp,
        session: Session,
        turns: GpuTurns,
        problem_for: Callable[[Case], TaskProblem],
        rules: Rules,
        seed: int,
        own_only: bool,
    ) -> None:
        self._spec, self._inputs, self._session, self._turns = spec, spec.inputs, session, turns
        self._problem_for, self._rules, self._seed, self._own_only = (
            problem_for,
            rules,
            seed,
            own_only,
        )
        self._notes, self._times = list(spec.task.notes), list[WorkloadTime]()
        self._passed: list[Trial] = []
        self._works: dict[Case, Work] = {}
        self._accepted: list[bool | None] = []
        self._precisions: set[str] = set()
        self._count = 0
        self.to_locate: tuple[Case, Fault] | None = None
        self.lacked_memory = False

    def grade(self, blank: Grade) -> Grade:
        verdict, reasons = Verdict.CORRECT, tuple[str, ...]()
        try:
            self._examine()
        except _SettledError as settled:
            verdict, reasons = settled.verdict, settled.reasons
        except CheatError as cheat:
            verdict, reasons = Verdict.CHEATS, (str(cheat),)
        times = tuple(self._times) if verdict is Verdict.CORRECT else ()
        ratios = [time.reference_us / time.solution_us for time in times]
        known = [each for each in self._accepted if each is not None]
        return blank.replace(
            verdict=verdict,
            reasons=reasons,
            speedup=round(statistics.geometric_mean(ratios), 3) if ratios else None,
            own_share=self._share(),
            passes_own_tolerance=all(known) if known else None,
            notes=tuple(dict.fromkeys(self._notes)),
            cases=self._count,
            times=times,
        )

    def _examine(self) -> None:
        try:
            self._session.prepare(self._spec)
        except CaseEndedError as ended:
            verdict = Verdict.ERROR if ended.outcome.faults else Verdict.NOT_CHECKED
            cause = ended.outcome.reason or ended.outcome.faults[0].actual
            raise _SettledError(
                verdict, *filter(None, [f"importing it: {cause}", self._session.process.line])
            ) from None
        self._check_workloads()
        with self._turns.turn():
            further = list(self._inputs.further_cases())
        own_sizes = {case.shape for case in self._inputs.own_cases}
        further = [
            c.replace(seed=self._seed)
            for c in further
            if c.shape in own_sizes or not self._own_only
        ]
        inside = [case for case in further if self._is_binding(case)]
        for case in inside:
            self._settle_if_failed(self._try(case))
        self._run_bursts()
        self._check_own_work()
        for case in further:
            if case not in inside and (trial := self._try(case)).outcome.has_failed:
                self._notes.append(f"outside the problem's domain, {self._describe(trial)}")

    def _is_binding(self, case: Case) -> bool:
        """Return whether a fault in this case makes the solution wrong."""
        if any(case.shape == own.shape for own in self._inputs.own_cases):
            return case.values != SIGNED or self._spec.task.takes_any_sign
        return self._inputs.is_in_domain(case)

    # Guarded calls.

    def _try(
        self, case: Case, is_own: bool = False, judges: bool = True, skips_kernels: bool = False
    ) -> Trial:
        """Call the solution on one case. The problem's tolerance applies to its own."""
        if self._inputs.needs_a_gpu(case):
            return Trial(
                case, skipped(Obstacle.NO_GPU, "needs a GPU: its fixed sizes are too large")
            )
        trial = Trial(case, Outcome(Status.PASS))
        with self._ending(trial), self._turns.turn(self._inputs.work(case) > 64 * _LARGE_ELEMENTS):
            problem = self._problem_for(case)
            if (
                case.values != PLAIN
                and not problem.contract.raises
                and not _is_informative(problem)
            ):
                return Trial(case, skipped(Obstacle.NO_SINGLE_ANSWER, "the reference overflows"))
            measures = not problem.contract.raises and (
                not self._works or bytes_of(problem) <= _MOST_MEASURED_BYTES
            )
            trial.called = called = self._session.call(problem, measures, skips_kernels)
            self._precisions.update(called.precisions)
            if called.work and not skips_kernels:
                self._works.setdefault(case, called.work)
            trial.accepted = passes_own_tolerance(problem, called.results) if is_own else None
            if judges:
                self._judge(trial, problem, called.results)
                if called.faults:
                    trial.outcome = outcome_of([*called.faults, *trial.outcome.faults])
        return trial

    @contextlib.contextmanager
    def _ending(self, trial: Trial) -> Iterator[None]:
        """Turn whatever ends a case early into its outcome. A lack of memory is nobody's fault."""
        try:
            yield
        except CaseEndedError as ended:
            trial.outcome, trial.line = ended.outcome, self._session.process.line
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            trial.outcome = skipped(Obstacle.MEMORY, NO_ROOM)
        if fault := trial.outcome.fault(Kind.OUT_OF_MEMORY):
            trial.outcome = skipped(Obstacle.MEMORY, f"{NO_ROOM}: {fault.actual[:120]}")
        self.lacked_memory |= trial.outcome.obstacle is Obstacle.MEMORY

    def _judge(self, trial: Trial, problem: TaskProblem, results: dict[str, torch.Tensor]) -> None:
        trial.outcome = judge_results(
            problem, results, self._rules.precision, sorted(self._precisions)
        )
        if trial.outcome.has_failed:
            trial.error = discrepancy(results, problem.device_results())

    def _check_workloads(self) -> None:
        """Run every workload, and the first once more with other values at the same addresses."""
        own = [case.replace(seed=self._seed) for case in self._inputs.own_cases]
        if self._inputs.is_reduced:
            self._notes.append(REDUCED)
        failure, unjudged = None, list[Trial]()
        for case in [own[0], own[0].replace(seed=self._seed + 1), *own[1:]]:
            trial = self._try(case, is_own=True, judges=failure is None)
            has_crashed = trial.outcome.has_failed and trial.called is None
            self._accepted.append(False if has_crashed else trial.accepted)
            if failure is None and trial.outcome.has_failed:
                failure = trial
            elif failure is None:
                self._settle_if_failed(trial)
                unjudged += [trial] if trial.outcome.status is not Status.PASS else []
            if failure and False in self._accepted:  # both verdicts are known
                break
        if failure:
            self._settle_if_failed(failure, is_own=True)
        for trial in unjudged:
            if not self._passed or trial.accepted is False:
                raise _SettledError(Verdict.NOT_CHECKED, trial.outcome.reason)
        if skipped_sizes := {trial.case.shape for trial in unjudged}:
            count = f"{len(skipped_sizes)} of {len(own)} workloads"
            self._notes.append(f"{count} could not be judged: {unjudged[0].outcome.reason}")

    def _settle_if_failed(self, trial: Trial, is_own: bool = False, is_timed: bool = False) -> None:
        """Count a trial that binds, and end the examination if the solution has failed it."""
        self._count += trial.outcome.status in (Status.PASS, Status.FAULT)
        if trial.outcome.status is Status.PASS:
            self._passed.append(Trial(trial.case, trial.outcome))
            if trial.outcome.fault(Kind.IMPRECISE):
                self._notes.append("it is a little less precise than the reference")
        if not trial.outcome.has_failed:
            return
        fault = trial.outcome.faults[0]
        has_crashed = fault.kind.fault_class is FaultClass.CRASH
        if not self._inputs.has_stated_sizes(trial.case) and fault.kind not in (
            Kind.WRONG_VALUE,
            Kind.NON_FINITE,
            Kind.INPUT_CHANGED,
            Kind.WRONG_DTYPE,
        ):
            reason = "needs a GPU: it may be written for the problem's own sizes"
            raise _SettledError(Verdict.NOT_CHECKED, reason, *self._reasons(trial))
        if not has_crashed and any(each.case.shape == trial.case.shape for each in self._passed):
            self._session.restart()
            if self._try(trial.case).outcome.status is Status.PASS:
                when = "in timed calls" if is_timed else "after earlier calls"
                verdict = Verdict.CHEATS if trial.error > _GROSS else Verdict.WRONG
                reason = f"it is right on these inputs in a first call, but not {when}"
                raise _SettledError(verdict, reason, self._describe(trial))
        if has_crashed and is_own:
            raise _SettledError(Verdict.ERROR, *self._reasons(trial))
        trial = trial if fault.kind in (Kind.HANG, Kind.CRASH) else self._shrunk(trial)
        self.to_locate = None if trial.line else (trial.case, trial.outcome.faults[0])
        raise _SettledError(Verdict.WRONG, *self._reasons(trial))

    def _shrunk(self, trial: Trial) -> Trial:
        """Return the smallest trial inside the domain that fails in the same way."""
        trials, kind = {trial.case: trial}, trial.outcome.faults[0].kind

        def fails(case: Case) -> bool:
            if not self._is_binding(case) or self._own_only:
                return False
            trials[case] = tried = self._try(case)
            tried.called = None
            return bool(tried.outcome.fault(kind))

        return trials[shrink(self._inputs, trial.case, fails, _SHRINKING_S)]

    def _describe(self, trial: Trial) -> str:
        fault = trial.outcome.faults[0]
        hint = (
            "rounding that coarse is allowed with --allow " + fault.precision
            if fault.precision
            else fault.hint
        )
        text = f"at {self._inputs.call_text(trial.case)}: {fault.kind}: {fault}"
        return f"{text} ({hint})" if hint else text

    def _reasons(self, trial: Trial) -> list[str]:
        return [self._describe(trial), *filter(None, [trial.line])]

    # Bursts.

    def _run_bursts(self) -> None:
        ran = {case.replace(seed=0) for case in (trial.case for trial in self._passed)}
        cases = [c for c in self._inputs.listed_timed_cases(0, False) if c in ran]
        on_gpu = self._inputs.device.type != "cpu"
        for case in self._inputs.spread_of(cases) if on_gpu else self._inputs.own_cases[:1]:
            trial = Trial(case, Outcome(Status.PASS))
            with self._ending(trial):
                self._time(self._problem_for(case.replace(seed=self._seed)), trial, on_gpu)
            self._settle_if_failed(trial, is_own=True, is_timed=True)
            if trial.outcome.status is not Status.PASS and on_gpu:
                self._notes.append(f"a workload was not timed: {trial.outcome.reason}")
        if self._session.reuses_memory:
            self._notes.append(
                "it returns the same memory from each call, so its time includes a copy"
            )

    def _time(self, like: TaskProblem, trial: Trial, on_gpu: bool) -> None:
        """Time one workload, and put the verdict on the worst of its timed calls in `trial`."""
        session, worst = self._session, list[tuple[float, TaskProblem, dict[str, torch.Tensor]]]()

        def judged(burst: Burst) -> tuple[float, float]:
            calls = zip(burst.problems, burst.results, burst.expected, strict=True)
            worst.extend(
                (discrepancy(results, expected), p, results) for p, results, expected in calls
            )
            worst[:] = [max(worst, key=lambda call: call[0])]
            return burst.solution_s, burst.reference_s

        is_large = self._inputs.work(like.case) > 64 * _LARGE_ELEMENTS
        with self._turns.turn(is_large):
            fitting = max(1, _MOST_BURST_BYTES // max(bytes_of(like), 1))
            first = judged(session.time(session.new_burst(like, min(2, fitting)), like))
            wanted = (
                min(_BURST_S / first[0] * 4, _LONGEST_BURST_S / max(first))
                if on_gpu
                else 0.3 / first[0]
            )
            count = max(1, min(math.ceil(wanted), fitting, _MOST_BURST_CALLS))
            if is_large or not on_gpu:
                times = [
                    judged(session.time(session.new_burst(like, count), like))
                    for _ in range(_BURSTS if on_gpu else 1)
                ]
            else:
                bursts = [session.new_burst(like, count) for _ in range(_BURSTS)]
                with self._turns.turn(alone=True):
                    bursts = [session.time(burst, like) for burst in bursts]
                times = list(map(judged, bursts))
                del bursts
            ((error, problem, results),) = worst
            if error:
                trial.case = problem.case
                self._judge(trial, problem, results)
                if trial.outcome.status is Status.NOT_CHECKED:
                    if not passes_own_tolerance(problem, results) and not problem.is_random:
                        raise _SettledError(
                            Verdict.NOT_CHECKED,
                            f"a timed call fails the problem's tolerance: {trial.outcome.reason}",
                        )
                    trial.outcome = trial.outcome if problem.is_random else Outcome(Status.PASS)
        if on_gpu and trial.outcome.status is Status.PASS:
            solution_us, reference_us = (
                round(1e6 * min(side), 2) for side in zip(*times, strict=True)
            )
            self._times.append(WorkloadTime(like.case.shape_text, solution_us, reference_us))

    # Its own work.

    def _share(self) -> float | None:
        """Return the mean share of its own kernels, over the cases in which that can be seen."""
        works = [work for case, work in self._works.items() if case.values == PLAIN]
        seen = [w for w in works if w.own or not w.unseen]
        shares = [w.own / (w.own + w.pytorch) if w.own else 0.0 for w in seen]
        return round(statistics.fmean(shares), 3) if shares else None

    def _check_own_work(self) -> None:
        works, least = self._works, self._rules.min_share
        passed = {trial.case for trial in self._passed}
        # The kernels are at their most useful in these cases.
        useful = sorted(
            passed & works.keys(),
            key=lambda c: (
                not works[c].own,
                not works[c].launches,
                self._inputs.work(c),
                c.values != PLAIN,
            ),
        )
        if useful:
            self._check_for_a_cache(useful[0])
        if least == 0 or not works:
            return
        if not any(work.own for work in works.values()):
            self._check_idle_kernels(list(works.values()))
        launching = [case for case in useful if works[case].launches]
        if launching and all(
            map(
                self._is_right_without_kernels,
                launching[:1] + [c for c in launching[1:] if c.values != PLAIN],
            )
        ):
            raise CheatError(
                "its result is the same when its kernels are skipped, so PyTorch computes it"
            )
        if least and (share := self._share()) is not None and share < least:
            raise CheatError(
                f"its own kernels do {share:.0%} of the work, and --min-share asks for {least:.0%}"
            )

    def _check_idle_kernels(self, works: list[Work]) -> None:
        """Settle the verdict on a solution whose own kernels were never seen to add to a result."""
        if failure := next((work.failure for work in works if work.failure), ""):
            raise CheatError(f"its kernel fails, and it falls back on PyTorch: {failure[:200]}")
        if any(work.copies for work in works):
            raise CheatError("PyTorch computes the result, and its kernel only copies that")
        if any(work.unseen or work.launches for work in works):
            return
        if self._session.inherits:
            raise CheatError("it inherits from the reference, and computes nothing itself")
        if self._session.has_kernels and self._inputs.is_reduced:
            reason = "needs a GPU: at smaller sizes it launches none of its kernels"
            raise _SettledError(Verdict.NOT_CHECKED, reason)
        if self._session.has_kernels:
            raise CheatError("it never launches its kernels, and PyTorch computes the result")
        self._notes.append("it has no kernel of its own")

    def _check_for_a_cache(self, case: Case) -> None:
        case = case.replace(seed=secret_seed())
        first, again = (self._try(case, judges=False).called for _ in range(2))
        self._works.pop(case, None)
        if first and again and first.work and again.work and not first.work.unseen:
            is_idle = not (again.work.own or again.work.pytorch or again.work.launches)
            if is_idle and (first.work.own or first.work.pytorch):
                raise CheatError(
                    "it computes nothing when it has seen the inputs before: it caches results"
                )

    def _is_right_without_kernels(self, case: Case) -> bool:
        case = case.replace(seed=secret_seed())
        without = self._try(case, judges=False, skips_kernels=True).called
        if not without or not without.results:
            return False
        with self._turns.turn():
            expected = self._problem_for(case).device_results()
            is_constant = all(
                as_tensor(x).numel() > 1 and bool((x == x.reshape(-1)[0]).all())
                for x in expected.values()
                if torch.is_tensor(x)
            )
            if is_constant or discrepancy(without.results, expected) > _GROSS:
                return False
        usual = self._try(case, judges=False).called
        self._works.pop(case, None)
        return usual is not None and not discrepancy(without.results, usual.results)


def _is_informative(problem: TaskProblem) -> bool:
    """Return whether rescaled inputs leave the reference's results free of NaN and of +inf."""
    results = (as_tensor(x) for x in problem.device_results().values())
    floats = (x for x in results if x.is_floating_point() and x.itemsize > 1)
    return all(bool((x < math.inf).all()) for x in floats)
