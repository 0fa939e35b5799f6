"""What a job is to do: which cases, for which implementations. It starts no worker."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from ...frontends.aten import catalogue
from ...frontends.loading import BUILT_IN_SPECS, Specs, load_specs
from ...isolation.child import TimeLimits
from ...isolation.scratch import scratch_home
from ...isolation.time_limits import time_limit
from ...model.case import ATEN, HUGE, Case
from ...model.errors import HarnessError
from ...model.record import Measure
from ...model.settings import PROFILES, Settings
from ...project import implementations
from ..workloads.workload import Workload
from . import found, selection
from .policy import Policy
from .schedule import each_group_first, unlike_first

FIXED, GENERATED, GRADIENTS = "fixed", "generated", "gradient"
_LEAST_INFERENCE_S = 10.0  # however small the budget

# Called with a stage's title and its number of steps; what it returns is called after each step.
Progress = Callable[[str, int], Callable[[], None]]


def quietly(title: str, steps: int) -> Callable[[], None]:
    return lambda: None


def require_cases(cases: Sequence[Case]) -> None:
    if not cases:
        raise HarnessError("no case is left by this choice of --impl, --op, --dtype and --cases")


class Plan:
    def __init__(
        self,
        settings: Settings,
        sides: Sequence[implementations.Implementation] = (),
        progress: Progress = quietly,
    ) -> None:
        """With `sides`, they stand for `--impl` and `--against`, and the only cases are `again`."""
        self.settings, self.only_again = settings, bool(sides)
        self.again: dict[str, list[Case]] = {
            Measure.ACCURACY: [],
            Measure.LATENCY: [],
        }  # cases of earlier runs
        self.spec_files = tuple(str(Path(file).resolve()) for file in settings.spec)
        with scratch_home(), time_limit(settings.timeout):
            self.all_specs = Specs(load_specs(self.spec_files))
        self.implementations = list(sides) or implementations.resolve(
            settings.impl, settings.against
        )
        # Those whose faults are explained: a base is there only to be compared with.
        self.subjects = [each.name for each in self.implementations[: len(set(settings.impl))]]
        self.failed = {
            name: found.failed_last(settings, name) for name in self.subjects if settings.failed
        }
        self.workload = selection.workload_of(settings) or Workload({})
        failing = [case.op for own in self.failed.values() for case in own.cases]
        if unknown := [op for op in failing if op not in self.all_specs]:
            raise HarnessError(f"{unknown[0]} failed last time, and needs its --spec")
        self.specs = {
            op: self.all_specs[op]
            for op in failing or selection.chosen_ops(settings, self.workload)
        }
        self.all_specs |= self.specs
        self.policy = Policy(settings, self.all_specs)
        # Now, so that a spec that cannot work is refused before any other work.
        self.inferred = self._infer(progress)
        self.notes = [*self.policy.notes(), *self.workload.notes]
        self._groups = functools.cache(self._groups_of)
        if settings.emulate and not settings.vendor:
            raise HarnessError("--emulate needs --vendor: ascend, metax, rocm or cuda")

    def _infer(self, progress: Progress) -> dict[str, object]:
        if not (ops := self.users_ops):
            return {}
        step, inferred = progress("infer the inputs", len(ops)), {}
        for op in ops:
            total_s = max(self.budget_s(op, on_gpu=False), _LEAST_INFERENCE_S)
            with scratch_home():
                inferred[op] = self.specs[op].inferred(TimeLimits(self.settings.timeout, total_s))
            step()
        return inferred

    @property
    def users_ops(self) -> list[str]:
        """The chosen ops that come from a `--spec`."""
        return [
            op
            for op, spec in self.specs.items()
            if not op.startswith(ATEN) and spec is not BUILT_IN_SPECS.get(op)
        ]

    @property
    def ops_with_cases(self) -> list[str]:
        return [op for op in self.specs if self._groups(op).get(FIXED)]

    def budget_s(self, op: str, on_gpu: bool) -> float:
        profile = PROFILES[self.settings.profile]
        if self.settings.budget or op.startswith(ATEN):
            return self.settings.budget or profile.catalogue_s
        return math.inf if on_gpu else profile.interpreted_s

    def elements(self, case: Case) -> int:
        return self.all_specs[case.op].inputs.elements(case)

    def _groups_of(self, op: str) -> dict[str, list[Case]]:
        settings, spec = self.settings, self.specs[op]
        if self.only_again or settings.failed:
            return {}
        return {
            FIXED: selection.fixed_cases(settings, spec),
            GENERATED: selection.generated_cases(settings, spec),
            GRADIENTS: selection.gradient_cases(settings, spec),
        }

    def _chosen(self, cases: Iterable[Case], ops: Collection[str]) -> list[Case]:
        chosen = selection.of_chosen_dtypes(self.settings, cases)
        return [c for c in chosen if c.op in ops and self.specs[c.op].inputs.is_valid(c)]

    def accuracy_groups(self, impl: str, ops: Collection[str]) -> dict[str, list[Case]]:
        """No case is in two. What failed in earlier checks leads the fixed ones."""
        groups = dict.fromkeys(
            self._chosen([*self._earlier(impl), *self.again[Measure.ACCURACY]], ops), FIXED
        )
        self._prepare(ops)
        for op in ops:
            for group, cases in self._groups(op).items():
                groups |= {case: group for case in cases if case not in groups}
        return {g: [c for c in groups if groups[c] == g] for g in (FIXED, GENERATED, GRADIENTS)}

    def accuracy_cases(self, impl: str, ops: Collection[str]) -> list[Case]:
        """The ops take turns. Each has what failed before, then a case of each group, then the
        cases that are likeliest to show a fault."""
        earlier, turns = set(self._earlier(impl)), collections.defaultdict(list)
        for group, cases in self.accuracy_groups(impl, ops).items():
            for case in cases:
                asked = group != GENERATED and not self.settings.own_cases
                plain = case.replace(scenario="") if group == GRADIENTS else case
                quick = asked and self.specs[case.op].is_quick(plain)
                turns[case.op, 0 if case in earlier else 1 if quick else 2].append(case)
        ranked = []
        for op in ops:
            likeliest = [*unlike_first(self.specs[op].inputs, turns[op, 1]), *turns[op, 2]]
            ranked.append([*turns[op, 0], *each_group_first(likeliest)])
        return self.spread([c for turn in itertools.zip_longest(*ranked) for c in turn if c])

    def _earlier(self, impl: str) -> list[Case]:
        # Both sides of `--against` get the same cases: those of the first.
        name = impl if impl in self.subjects else self.subjects[0]
        if self.settings.failed:
            return self.failed[name].cases
        return [] if self.settings.own_cases else found.found_before(self.settings, name)

    def _prepare(self, ops: Collection[str]) -> None:
        if not (self.only_again or self.settings.own_cases):
            catalogue.prepare(ops)

    def latency_cases(self, on_gpu: bool, ops: Collection[str] = ()) -> list[Case]:
        """Of the catalogue, only `ops` if any are given."""
        own = [op for op in self.specs if not (ops and op.startswith(ATEN)) or op in ops]
        self._prepare(own)
        specs = () if self.only_again else [self.specs[op] for op in own]
        cases = [c for spec in specs for c in selection.latency_cases(self.settings, spec, on_gpu)]
        return list(dict.fromkeys([*cases, *self._chosen(self.again[Measure.LATENCY], self.specs)]))

    def spread(self, cases: Sequence[Case]) -> list[Case]:
        """The cases in order, with the huge ones, which run one at a time, spaced among them."""
        huge = [case for case in cases if self.elements(case) >= HUGE]
        ordered = [case for case in cases if not huge or case not in huge]
        step = len(ordered) // (len(huge) + 1) + 1
        for turn, case in enumerate(huge, 1):
            ordered.insert(turn * step, case)
        return ordered
