"""The plan of a job: which cases to run, for which implementations. It starts no worker.

A *job* is the work of one command. A *spec* describes one op: its reference and its inputs. The
*catalogue* is the aten operators that need no spec from the user. *Captured* calls are those that
were stored while a user's program ran.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

from ...devices.vendors import adapters
from ...frontends.aten import catalogue
from ...frontends.captured.folder import EMULATED_ELEMENTS, with_captured_calls
from ...frontends.loading import BUILT_IN_SPECS, Specs, load_specs
from ...isolation.child import TimeLimits
from ...isolation.scratch import scratch_home
from ...isolation.time_limits import time_limit
from ...model.case import ATEN, GRADIENT, HUGE, Case
from ...model.errors import HarnessError
from ...model.faults import TextEnum
from ...model.record import Measure
from ...model.settings import DEFAULT_IMPL, PROFILES, Settings
from ...project import implementations
from ...store.folder import captured_folder
from ..workloads.replayed import replayed
from ..workloads.workload import Workload
from . import earlier_failures, selection
from .policy import Policy
from .schedule import each_group_first, most_varied_first

_MIN_INFERENCE_S = 10.0  # the time for inferring an op's inputs, however small its budget is

# Called with a stage's title and its number of steps; what it returns is called after each step.
Progress = Callable[[str, int], Callable[[], None]]


class CaseSource(TextEnum):
    """Where an accuracy case comes from."""

    FIXED = "fixed"  # the same in every run, or chosen by the user
    GENERATED = "generated"  # drawn at random from the seed
    GRADIENTS = "gradient"


def quietly(title: str, steps: int) -> Callable[[], None]:
    """Show no progress. This is the `Progress` for callers that want none."""
    return lambda: None


def require_cases(cases: Sequence[Case]) -> None:
    if not cases:
        raise HarnessError("no case is left by this choice of --impl, --op, --dtype and --cases")


def _has_no_gpu(settings: Settings) -> bool:
    return not settings.ray and (settings.vendor or adapters.detect()) == "cpu"


class Plan:
    """The ops, the implementations and the cases of one job.

    Making a plan loads the specs and infers their inputs, so a spec that cannot work is refused
    before any other work is done.

    Parameters:
        versions: Implementations to use in place of `--impl` and `--against`. If any are given, the
            only cases are those that the caller puts in `cases_to_rerun`.
        is_capturing: Whether `settings.cases` has the calls of a program that has just ended.

    Attributes:
        specs: The chosen ops. `all_specs` has the others too.
        names_under_test: The names of the implementations whose faults are explained. That leaves
            out the older version of `--against`, which is only there to be compared with.
        failed: With `--failed`, the cases that each of those failed last time.
        cases_to_rerun: Cases of earlier runs that are to be run again, for accuracy and for
            latency.
        only_reruns: Whether those are the only cases, as in a step of a bisection.
        inferred: The result of `_infer`. It is sent to the workers, so that they do not repeat it.
        captured: The folder of a program's calls, if those are the cases.
        most_elements: A captured call is shrunk until no tensor has more elements than this.
        call_counts: How many of the program's calls each of those cases stands for.
        workload: The cases that the user has chosen, with their numbers of calls.
    """

    def __init__(
        self,
        settings: Settings,
        versions: Sequence[implementations.Implementation] = (),
        progress: Progress = quietly,
        is_capturing: bool = False,
    ) -> None:
        self.is_capturing = is_capturing
        self.settings, self.only_reruns = settings, bool(versions)
        self.cases_to_rerun: dict[str, list[Case]] = {Measure.ACCURACY: [], Measure.LATENCY: []}
        self.spec_files = selection.spec_files_of(settings)
        with scratch_home(), time_limit(settings.timeout):
            self.all_specs = Specs(load_specs(self.spec_files))
        # With `function=`, a spec's own file takes the place of the default implementation.
        with_functions = dict.fromkeys(s.file for s in self.all_specs.values() if s.function)
        if with_functions and settings.impl == (DEFAULT_IMPL,):
            self.settings = settings = msgspec.structs.replace(settings, impl=tuple(with_functions))
        self.captured = captured_folder(Path(settings.store), settings.cases)
        if self.captured and settings.impl == (DEFAULT_IMPL,):
            self.settings = settings = msgspec.structs.replace(
                settings, impl=(implementations.EAGER_ATEN,)
            )
        self.most_elements = math.inf
        is_replayed = self.captured and not is_capturing
        if is_replayed and (settings.emulate or _has_no_gpu(settings)):
            self.most_elements = EMULATED_ELEMENTS
        self.implementations = list(versions) or implementations.resolve(
            settings.impl, settings.against
        )
        self.names_under_test = [
            impl.name for impl in self.implementations[: len(set(settings.impl))]
        ]
        self.failed = {
            name: earlier_failures.last_failures(settings, name)
            for name in self.names_under_test
            if settings.failed
        }
        self.call_counts: Mapping[Case, int] = {}
        if self.captured:
            self.all_specs, self.workload, self.call_counts = replayed(
                settings, self.all_specs, self.captured, self.most_elements
            )
            chosen = list(dict.fromkeys(case.op for case in self.call_counts))
        else:
            self.workload = selection.workload_of(settings) or Workload({})
        failing = [case.op for failed in self.failed.values() for case in failed.cases]
        if unknown := [op for op in failing if op not in self.all_specs]:
            raise HarnessError(f"{unknown[0]} failed last time, and needs its --spec")
        if not self.captured:
            chosen = failing or selection.chosen_ops(settings, self.workload)
        self.specs = {op: self.all_specs[op] for op in chosen}
        self.all_specs |= self.specs
        self.policy = Policy(settings, self.all_specs)
        self.inferred = self._infer(progress)
        self.notes = [*self.policy.notes(), *self.workload.notes, *self._caveats()]
        self._cases_by_source = functools.cache(self._select_cases)
        if settings.emulate and not settings.vendor:
            raise HarnessError("--emulate needs --vendor: ascend, metax, rocm or cuda")

    def move_captured(self, folder: Path) -> None:
        """Move the captured calls, as into the run's folder once that exists."""
        assert self.captured
        self.captured = self.captured.rename(folder)
        specs, shares = load_specs(self.spec_files), self.settings.share_tensors
        moved = with_captured_calls(specs, self.captured, math.inf, shares)
        self.all_specs |= moved
        self.specs = {op: moved[op] for op in self.specs}

    def _infer(self, progress: Progress) -> dict[str, object]:
        """Work out which inputs each of the user's ops takes, and return that by the op's name.

        Each spec calls its reference on variations of its example, to learn such things as which
        sizes must agree.
        """
        if not (ops := self.users_ops):
            return {}
        step, inferred = progress("infer the inputs", len(ops)), {}
        for op in ops:
            total_s = max(self.budget_s(op, on_gpu=False), _MIN_INFERENCE_S)
            with scratch_home():
                inferred[op] = self.specs[op].inferred(TimeLimits(self.settings.timeout, total_s))
            step()
        return inferred

    def _caveats(self) -> list[str]:
        """Return what inference could not explain about the inputs of the user's ops."""
        signatures = (s for op in self.users_ops for s in self.specs[op].inputs.signatures)
        return list(
            dict.fromkeys(caveat for signature in signatures for caveat in signature.caveats)
        )

    @property
    def users_ops(self) -> list[str]:
        """Return the chosen ops that come from a `--spec`."""
        return [
            op
            for op, spec in self.specs.items()
            if not op.startswith(ATEN) and spec is not BUILT_IN_SPECS.get(op)
        ]

    @property
    def ops_with_config_sweep(self) -> tuple[str, ...]:
        """Return the ops of which a check runs a few cases with every autotune config."""
        return () if self.settings.has_users_cases or self.only_reruns else tuple(self.users_ops)

    @property
    def checks_invariants(self) -> bool:
        """Return whether a check makes cases of its own for each op's invariants."""
        return not (
            self.settings.no_invariants or self.settings.has_users_cases or self.only_reruns
        )

    @property
    def ops_with_cases(self) -> list[str]:
        """Return the chosen ops that have a fixed case, or one that the user has chosen."""
        return [op for op in self.specs if self._cases_by_source(op).get(CaseSource.FIXED)]

    def budget_s(self, op: str, on_gpu: bool) -> float:
        """Return the seconds that the cases of one op may take together.

        Without `--budget` the profile decides, and on a GPU only an aten op has a limit.
        """
        profile = PROFILES[self.settings.profile]
        if self.settings.budget or op.startswith(ATEN):
            return self.settings.budget or profile.catalogue_s
        return math.inf if on_gpu else profile.interpreted_s

    def elements(self, case: Case) -> int:
        """Return the element count of the case's largest input, as a measure of its memory."""
        if case.tests_overflow:  # its tensors have addresses, but take no memory
            return 0
        # The argument "call" names a captured call's file. A case that stands for a kernel's launch
        # alone, or for a crash of the program, has none.
        if self.captured and not case.arg("call"):
            return case.numel
        return self.all_specs[case.op].inputs.elements(case)

    def _select_cases(self, op: str) -> dict[str, list[Case]]:
        """Return the cases to check for an op, grouped by their source."""
        settings, spec = self.settings, self.specs[op]
        if self.only_reruns or settings.failed:
            return {}
        if self.captured:
            cases = [case for case in self.call_counts if case.op == op]
            gradients = [c.replace(scenario=GRADIENT) for c in cases if spec.has_gradient(c)]
            return {CaseSource.FIXED: cases, CaseSource.GRADIENTS: gradients}
        return {
            CaseSource.FIXED: selection.fixed_cases(settings, spec),
            CaseSource.GENERATED: selection.generated_cases(settings, spec),
            CaseSource.GRADIENTS: selection.gradient_cases(settings, spec),
        }

    def _valid_and_chosen(self, cases: Iterable[Case], ops: Collection[str]) -> list[Case]:
        """Return those of the cases that are valid, of these ops, and of a chosen dtype."""
        chosen = selection.of_chosen_dtypes(self.settings, cases)
        return [c for c in chosen if c.op in ops and self.specs[c.op].inputs.is_valid(c)]

    def accuracy_groups(self, impl: str, ops: Collection[str]) -> dict[str, list[Case]]:
        """Return the cases by their source, each only once. Earlier failures count as fixed."""
        repeated = self._valid_and_chosen(
            [*self._earlier_failures(impl), *self.cases_to_rerun[Measure.ACCURACY]], ops
        )
        sources: dict[Case, str] = dict.fromkeys(repeated, CaseSource.FIXED)
        self._generate_catalogue_cases(ops)
        for op in ops:
            for source, cases in self._cases_by_source(op).items():
                sources |= {case: source for case in cases if case not in sources}
        return {source: [c for c in sources if sources[c] == source] for source in CaseSource}

    def accuracy_cases(self, impl: str, ops: Collection[str]) -> list[Case]:
        """Return the accuracy cases in the order in which to run them.

        The ops take turns. Each starts with the cases that failed before. Then comes one case of
        each group that a pass must cover, such as each dtype and strided inputs, and then the
        cases that are likeliest to show a fault.
        """
        failed_before = set(self._earlier_failures(impl))
        failed, quick, others = ({op: list[Case]() for op in ops} for _ in range(3))
        for source, cases in self.accuracy_groups(impl, ops).items():
            may_be_quick = source != CaseSource.GENERATED and not self.settings.has_users_cases
            for case in cases:
                forward = case.replace(scenario="") if source == CaseSource.GRADIENTS else case
                if case in failed_before:
                    failed[case.op].append(case)
                elif may_be_quick and self.specs[case.op].is_quick(forward):
                    quick[case.op].append(case)
                else:
                    others[case.op].append(case)
        ordered = []
        for op in ops:
            likeliest = [*most_varied_first(self.specs[op].inputs, quick[op]), *others[op]]
            ordered.append([*failed[op], *each_group_first(likeliest)])
        return self.spread([c for turn in itertools.zip_longest(*ordered) for c in turn if c])

    def _earlier_failures(self, impl: str) -> list[Case]:
        """Return the cases that the implementation failed in earlier checks.

        The older version of `--against` gets those of the version that it is compared with.
        """
        name = impl if impl in self.names_under_test else self.names_under_test[0]
        if self.settings.failed:
            return self.failed[name].cases
        if self.settings.has_users_cases:
            return []
        remembered = earlier_failures.remembered_failures(self.settings, name)
        return [c for c in remembered if not (c.invariant and self.settings.no_invariants)]

    def _generate_catalogue_cases(self, ops: Collection[str]) -> None:
        """Have the catalogue generate the cases of all these ops at once."""
        if not (self.only_reruns or self.settings.has_users_cases):
            catalogue.prepare(ops)

    def latency_cases(self, on_gpu: bool, ops: Collection[str] = ()) -> list[Case]:
        """Return the cases to time. If `ops` is given, aten operators outside it are left out."""
        if self.captured:
            return [case for case, count in self.workload.counts.items() if count]
        timed = [op for op in self.specs if not (ops and op.startswith(ATEN)) or op in ops]
        self._generate_catalogue_cases(timed)
        specs = () if self.only_reruns else [self.specs[op] for op in timed]
        cases = [c for spec in specs for c in selection.latency_cases(self.settings, spec, on_gpu)]
        return list(
            dict.fromkeys(
                [*cases, *self._valid_and_chosen(self.cases_to_rerun[Measure.LATENCY], self.specs)]
            )
        )

    def spread(self, cases: Sequence[Case]) -> list[Case]:
        """Return the cases with the huge ones, which run one at a time, spaced among the others."""
        huge = [case for case in cases if self.elements(case) >= HUGE]
        ordered = [case for case in cases if not huge or case not in huge]
        step = len(ordered) // (len(huge) + 1) + 1
        for turn, case in enumerate(huge, 1):
            ordered.insert(turn * step, case)
        return ordered
