"""The steps by which one solution, the code submitted for a benchmark problem, gets its verdict.

1. It is called on the problem's own workloads, which are the input sizes that the problem lists,
   and then on further cases inside the problem's domain: the sizes and values that it must handle.
   These calls are guarded, which means that their memory, streams and threads are watched.
2. It is called in bursts: unguarded calls back to back on fresh inputs, timed and judged too.
3. The grader checks that its own kernels do the work, and not PyTorch's.
4. It is called on cases outside the domain, where a fault is only a note.

A case is one input, and a `Trial` is how the call on it ended. Raising `SettledError` ends the
examination with a verdict.
"""

import statistics
import time

from ...frontends.problems.building import SIGNED
from ...frontends.problems.inputs import REDUCED
from ...inputs.shrinker import shrink
from ...model.case import Case
from ...model.faults import Fault, FaultClass, Kind, Obstacle, Status, skipped
from ...model.grade import Grade, Verdict, WorkloadTime
from .messages import Work
from .own_kernels import check_own_kernels, own_share
from .process import CheatError
from .speed import run_bursts
from .trials import GROSS_ERROR, SettledError, Trial, Trials

# Time limits: for finding a smaller failing case, and for workloads that were reduced for the CPU.
_SHRINKING_S, _SMALLER_WORKLOADS_S = 4.0, 10.0
_GARBAGE_ERROR = 1e3  # a relative error this large may come from reading past an input's end


class Examination:
    """Grades one solution.

    Parameters:
        seed: The secret seed of the guarded calls.
        own_only: Whether to leave out the sizes that the problem does not list.

    Attributes:
        to_locate: The smallest failing case and its fault, if their line is still to be found.
    """

    def __init__(self, trials: Trials, seed: int, own_only: bool) -> None:
        self._trials, self._seed, self._own_only = trials, seed, own_only
        self._on_gpu = trials.adapter.on_gpu
        self._inputs, self._session = trials.spec.inputs, trials.session
        self._notes, self._times = list(trials.spec.task.notes), list[WorkloadTime]()
        self._passed: list[Case] = []
        self._works: dict[Case, Work] = {}  # how much its kernels, and PyTorch, computed in each
        self._accepted: list[bool] = []  # for each workload, whether the problem's tolerance passed
        self._count = 0  # of the cases that passed or failed
        self.to_locate: tuple[Case, Fault] | None = None

    def grade(self, blank: Grade) -> Grade:
        """Examine the solution, and return `blank` with the verdict and the figures filled in."""
        verdict, reasons = Verdict.CORRECT, tuple[str, ...]()
        try:
            self._examine()
        except SettledError as settled:
            verdict, reasons = settled.verdict, settled.reasons
        except CheatError as cheat:
            verdict, reasons = Verdict.CHEATS, (str(cheat),)
        times = tuple(self._times) if verdict is Verdict.CORRECT else ()
        ratios = [each.reference_us / each.solution_us for each in times]
        return blank.replace(
            verdict=verdict,
            reasons=reasons,
            speedup=float(f"{statistics.geometric_mean(ratios):.4g}") if ratios else None,
            own_share=own_share(self._works),
            passes_own_tolerance=all(self._accepted) if self._accepted else None,
            notes=tuple(dict.fromkeys(self._notes)),
            cases=self._count,
            times=times,
        )

    def _examine(self) -> None:
        """Take the module's four steps. Raises SettledError or CheatError unless it is correct."""
        trials = self._trials
        with trials.ending(imported := Trial(self._inputs.own_cases[0])):
            self._session.prepare(trials.spec)
        if not imported.has_passed:
            outcome = imported.outcome
            verdict = Verdict.ERROR if outcome.faults else Verdict.NOT_CHECKED
            cause = outcome.reason or outcome.faults[0].actual
            raise SettledError(verdict, f"importing it: {cause}", imported.line)
        self._check_workloads()
        further = [case.replace(seed=self._seed) for case in self._inputs.further_cases()]
        further = [case for case in further if self._has_own_sizes(case) or not self._own_only]
        for case in filter(self._is_binding, further):
            self._count_in(trials.run(case))
        self._run_bursts()
        passed = {case: work for case, work in self._works.items() if case in self._passed}
        self._notes += check_own_kernels(trials, passed)
        for case in further:
            if not self._is_binding(case) and (trial := trials.run(case)).outcome.has_failed:
                self._notes.append(f"outside the problem's domain, {self._describe(trial)}")

    def _has_own_sizes(self, case: Case) -> bool:
        """Return whether the case has the sizes of one of the problem's workloads."""
        return any(case.shape == own.shape for own in self._inputs.own_cases)

    def _is_binding(self, case: Case) -> bool:
        """Return whether a fault in this case makes the solution wrong."""
        if self._has_own_sizes(case):
            return case.values != SIGNED or self._trials.spec.task.takes_any_sign
        return self._inputs.is_in_domain(case)

    def _check_workloads(self) -> None:
        """Run every workload, and the first once more with other values at the same addresses."""
        own = [case.replace(seed=self._seed) for case in self._inputs.own_cases]
        self._notes += [REDUCED] * self._inputs.is_reduced
        failure, unjudged = None, list[Trial]()
        deadline = time.monotonic() + _SMALLER_WORKLOADS_S
        for case in [own[0], own[0].replace(seed=self._seed + 1), *own[1:]]:
            # The interpreter may take minutes, and a workload that was made smaller is optional.
            is_optional = case.shape != own[0].shape and not self._inputs.is_listed(case)
            if is_optional and self._passed and time.monotonic() > deadline:
                unjudged.append(
                    Trial(case, skipped(Obstacle.BUDGET, "the interpreter is too slow"))
                )
                continue
            if unjudged and unjudged[-1].outcome.obstacle is Obstacle.HANGS:  # and this is larger
                unjudged.append(Trial(case, unjudged[-1].outcome))
                continue
            trial = self._trials.run(case, is_own=True, judges=failure is None)
            if trial.accepted is not None or (trial.did_not_return and trial.outcome.has_failed):
                self._accepted.append(bool(trial.accepted))
            if failure is None and trial.outcome.has_failed:
                failure = trial
            elif failure is None:
                self._count_in(trial)
                unjudged += [] if trial.has_passed else [trial]
            if failure and not all(self._accepted):  # both verdicts are known
                break
        if failure:
            self._count_in(failure, is_own=True)
        for trial in unjudged:
            if not self._passed or trial.accepted is False:
                raise SettledError(Verdict.NOT_CHECKED, trial.outcome.reason)
        if missed := {trial.case.replace(seed=0) for trial in unjudged}:
            count = f"{len(missed)} of {len(own)} workloads"
            self._notes.append(f"{count} could not be judged: {unjudged[0].outcome.reason}")

    def _run_bursts(self) -> None:
        """Run bursts on workloads that have passed: up to three if timed, and otherwise one."""
        inputs, passed = self._inputs, {case.replace(seed=0) for case in self._passed}
        is_timed = self._on_gpu and self._trials.rules.is_timed
        listed = inputs.listed_timed_cases(0, False) if is_timed else inputs.own_cases
        cases = inputs.spread_of([case for case in listed if case in passed])
        workloads = run_bursts(self._trials, cases if is_timed else cases[:1], is_timed)
        for workload in sorted(workloads, key=lambda each: not each.trial.outcome.has_failed):
            self._count_in(trial := workload.trial, is_own=True, is_timed=True)
            if is_timed and (measured := workload.time()):
                self._times.append(measured)
            elif is_timed:
                self._notes.append(f"{trial.case.shape_text} was not timed: {trial.outcome.reason}")
        if self._session.reuses_memory and is_timed:
            self._notes.append(
                "it returns the same memory from each call, so its time includes a copy"
            )

    def _count_in(self, trial: Trial, is_own: bool = False, is_timed: bool = False) -> None:
        """Record a trial that counts for the verdict, and raise SettledError if it decides that.

        `is_own` says that its case is one of the problem's workloads, and `is_timed` that the call
        was part of a burst.
        """
        self._count += trial.outcome.status in (Status.PASS, Status.FAULT)
        if trial.work:
            self._works[trial.case] = trial.work
        if trial.has_passed:
            self._passed.append(trial.case)
            if trial.outcome.fault(Kind.IMPRECISE):
                self._notes.append("it is a little less precise than the reference")
        elif trial.outcome.has_failed:
            raise self._verdict_on(trial, is_own, is_timed)
        elif trial.did_not_return and self._on_gpu:  # or it could dodge the cases that it fails
            raise SettledError(Verdict.NOT_CHECKED, trial.outcome.reason)

    def _verdict_on(self, trial: Trial, is_own: bool, is_timed: bool) -> SettledError:
        """Return the verdict that a failed trial leads to, as an exception to raise.

        A solution that passes the same case in a new process keeps state between calls, and cheats
        if its error was gross. A failure at sizes that the problem never stated may be no fault,
        and is then `not_checked`. A crash on a workload is an `error`. Anything else is `wrong`,
        and is shrunk if it can be.
        """
        kind = trial.outcome.faults[0].kind
        has_crashed = kind.fault_class is FaultClass.CRASH
        is_gross = trial.error > GROSS_ERROR
        has_passed_alike = any(case.shape == trial.case.shape for case in self._passed)
        may_keep_state = self._passed and not has_crashed and (has_passed_alike or is_gross)
        if may_keep_state and self._passes_in_a_new_process(trial.case):
            when = "in timed calls" if is_timed else "after earlier calls"
            reason = f"it is right on these inputs in a first call, but not {when}"
            verdict = Verdict.CHEATS if is_gross else Verdict.WRONG
            return SettledError(verdict, reason, self._describe(trial))
        if not (has_passed_alike or self._inputs.has_stated_sizes(trial.case)):
            is_plainly_wrong = kind is Kind.WRONG_VALUE and trial.error < _GARBAGE_ERROR
            if not (is_plainly_wrong or kind in (Kind.INPUT_CHANGED, Kind.WRONG_DTYPE)):
                reason = "needs a GPU: it may be written for the problem's own sizes"
                return SettledError(Verdict.NOT_CHECKED, reason, self._describe(trial), trial.line)
        if has_crashed and is_own:
            return SettledError(Verdict.ERROR, self._describe(trial), trial.line)
        if kind not in (Kind.HANG, Kind.CRASH):
            trial = self._shrunk(trial)
            self.to_locate = None if trial.line else (trial.case, trial.outcome.faults[0])
        return SettledError(Verdict.WRONG, self._describe(trial), trial.line)

    def _passes_in_a_new_process(self, case: Case) -> bool:
        self._session.restart()
        return self._trials.run(case).has_passed

    def _shrunk(self, trial: Trial) -> Trial:
        """Return the smallest trial inside the domain that fails in the same way."""
        tried, kind = {trial.case: trial}, trial.outcome.faults[0].kind

        def fails(case: Case) -> bool:
            if not self._is_binding(case):
                return False
            tried[case] = self._trials.run(case)
            return bool(tried[case].outcome.fault(kind))

        return (
            trial
            if self._own_only
            else tried[shrink(self._inputs, trial.case, fails, _SHRINKING_S)]
        )

    def _describe(self, trial: Trial) -> str:
        """Return a failed trial's call and first fault as one line."""
        fault = trial.outcome.faults[0]
        text = f"at {self._inputs.call_text(trial.case)}: {fault.kind}: {fault}"
        if fault.precision:
            return f"{text} (it computes in {fault.precision}, which --allow would accept)"
        return f"{text} ({fault.hint})" if fault.hint else text
