"""What a job is to do: which cases, for which implementations. It starts no worker."""

import functools
from collections.abc import Collection, Sequence
from pathlib import Path

from .. import implementations
from ..config import one_of
from ..errors import HarnessError
from ..model.case import HUGE, Case
from ..model.settings import Settings
from ..specs import load_specs
from ..workloads.workload import Workload
from . import found, selection
from .policy import Policy

FIXED, GENERATED, GRADIENTS = "fixed", "generated", "gradient"


def require_cases(cases: Sequence[Case]) -> None:
    if not cases:
        raise HarnessError("no case is left by this choice of --impl, --op, --dtype and --cases")


class Plan:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.spec_files = tuple(str(Path(file).resolve()) for file in settings.spec)
        self.all_specs = load_specs(self.spec_files)
        wanted = [one_of("op", op, self.all_specs) for op in settings.op]
        self.specs = {op: s for op, s in self.all_specs.items() if not wanted or op in wanted}
        self.policy = Policy(settings, self.all_specs)
        self.implementations = implementations.resolve(settings.impl, settings.against)
        # Those whose faults are explained: a base is there only to be compared with.
        self.subjects = [each.name for each in self.implementations[: len(set(settings.impl))]]
        # Now, so that a spec that cannot work is refused before any other work.
        self.inferred = {op: spec.inferred() for op, spec in self.specs.items()}
        self.workload = selection.workload_of(settings) or Workload({})
        self.notes = [*self.policy.notes(), *self.workload.notes]
        self._groups = functools.cache(self._groups_of)
        if settings.emulate and not settings.vendor:
            raise HarnessError("--emulate needs --vendor: ascend, metax, rocm or cuda")

    def elements(self, case: Case) -> int:
        return self.all_specs[case.op].calls.elements(case)

    def _groups_of(self, op: str) -> dict[str, list[Case]]:
        settings, spec = self.settings, self.specs[op]
        return {
            FIXED: selection.fixed_cases(settings, spec),
            GENERATED: selection.generated_cases(settings, spec),
            GRADIENTS: selection.gradient_cases(settings, spec),
        }

    def accuracy_groups(self, impl: str, ops: Collection[str]) -> dict[str, list[Case]]:
        """No case is in two. What failed in earlier checks leads the fixed ones."""
        # Both sides of `--against` get the same cases: those of the first.
        name = impl if impl in self.subjects else self.subjects[0]
        earlier = () if self.settings.own_cases else found.found_before(self.settings, name)
        groups = {
            case: FIXED
            for case in selection.of_chosen_dtypes(self.settings, earlier)
            if case.op in ops and self.specs[case.op].calls.is_well_defined(case)
        }
        for op in ops:
            for group, cases in self._groups(op).items():
                groups |= {case: group for case in cases if case not in groups}
        return {g: [c for c in groups if groups[c] == g] for g in (FIXED, GENERATED, GRADIENTS)}

    def accuracy_cases(self, impl: str, ops: Collection[str]) -> list[Case]:
        return self.spread([c for cases in self.accuracy_groups(impl, ops).values() for c in cases])

    def latency_cases(self, on_card: bool) -> list[Case]:
        specs = self.specs.values()
        return [c for spec in specs for c in selection.latency_cases(self.settings, spec, on_card)]

    def spread(self, cases: Sequence[Case]) -> list[Case]:
        """The cases in order, with the huge ones, which run one at a time, spaced among them."""
        huge = [case for case in cases if self.elements(case) >= HUGE]
        ordered = [case for case in cases if case not in huge]
        step = len(ordered) // (len(huge) + 1) + 1
        for turn, case in enumerate(huge, 1):
            ordered.insert(turn * step, case)
        return ordered
