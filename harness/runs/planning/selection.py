"""Which of one op's cases the settings choose."""

import fnmatch
import functools
from collections.abc import Iterable, Mapping
from pathlib import Path

from ...frontends.aten import catalogue
from ...frontends.loading import load_specs
from ...inputs.generator import fixed as generator_fixed
from ...inputs.generator.drawn import drawn_cases
from ...inputs.op_inputs import OpInputs
from ...judging.spec import Spec
from ...model.case import ATEN, FLOATS, GRADIENT, Case
from ...model.errors import HarnessError
from ...model.record import Evidence, Measure, Record
from ...model.settings import PROFILES, Settings
from ...project.config import one_of
from ...store.folder import Run, find_run
from ..workloads import workload
from ..workloads.workload import Workload


def chosen_ops(settings: Settings, own: Workload | None = None) -> list[str]:
    specs = load_specs(tuple(str(Path(file).resolve()) for file in settings.spec))
    ops = [op for op in specs if settings.chooses(op)]
    for pattern in (each for each in settings.op if not each.startswith(ATEN)):
        if not fnmatch.filter(ops, pattern):
            one_of("op", pattern, specs)
    if settings.cases:  # they say all of their calls, and need no catalogue
        run = None if own and own.counts else find_run(Path(settings.store), settings.cases)
        held = (
            [r.op for r in run.records([]) if r.case]
            if run
            else [c.op for c in own.counts]
            if own
            else []
        )
        named = [
            op
            for op in dict.fromkeys(held)
            if op.startswith(ATEN) and op in specs and settings.chooses(op)
        ]
        if named:
            return [op for op in ops if op in held] + named
    patterns = (each for each in settings.op if each.startswith(ATEN))
    return ops + list(dict.fromkeys(op for each in patterns for op in catalogue.matching(each)))


def of_chosen_dtypes(settings: Settings, cases: Iterable[Case]) -> list[Case]:
    """Return each case once, if `--dtype` allows its dtype."""
    return [c for c in dict.fromkeys(cases) if not settings.dtype or c.dtype in settings.dtype]


def _in_chosen_dtypes(settings: Settings, inputs: OpInputs, cases: Iterable[Case]) -> list[Case]:
    """Return the valid cases in the dtypes of `--dtype`.

    Most generated cases are in one dtype. If that is not chosen, they move to one that is.
    """
    if settings.dtype and not inputs.lists_every_dtype:
        taken = {case.dtype for case in generator_fixed.fixed_cases(inputs)}
        chosen = [dtype for dtype in inputs.dtypes if dtype in settings.dtype and dtype in taken]

        def moved(case: Case) -> Case:
            alike = (dtype for dtype in chosen if (dtype in FLOATS) == (case.dtype in FLOATS))
            return case if case.dtype in chosen else case.replace(dtype=next(alike, case.dtype))

        cases = map(moved, cases)
    return of_chosen_dtypes(settings, filter(inputs.is_valid, cases))


def _of_profile(settings: Settings, spec: Spec, cases: Mapping[Case, bool]) -> list[Case]:
    """Return those of the cases that the profile runs. Each comes with whether it is quick."""
    kept = (case for case, is_quick in cases.items() if is_quick or settings.profile != "quick")
    return _in_chosen_dtypes(settings, spec.inputs, kept)


def fixed_cases(settings: Settings, spec: Spec) -> list[Case]:
    """Return the op's fixed cases or, if the user has chosen cases, those."""
    if settings.own_cases:
        return _own_cases(settings, spec, Measure.ACCURACY)
    return _of_profile(settings, spec, generator_fixed.fixed_cases(spec.inputs))


def generated_cases(settings: Settings, spec: Spec) -> list[Case]:
    """Return the op's randomly drawn cases for the settings' seed."""
    profile, inputs = PROFILES[settings.profile], spec.inputs
    # Floats are what kernels are written for, so they are drawn more often.
    weighted = [dtype for dtype in inputs.dtypes for _ in range(3 if "float" in dtype else 1)]
    dtypes = [dtype for dtype in weighted if not settings.dtype or dtype in settings.dtype]
    count = 0 if settings.own_cases else round(profile.generated * inputs.share_drawn)
    return drawn_cases(inputs, count, profile.max_elements, dtypes, settings.seed) if count else []


def gradient_cases(settings: Settings, spec: Spec) -> list[Case]:
    if settings.own_cases:
        return _with_gradients(settings, spec, _own_cases(settings, spec, Measure.ACCURACY))
    cases = _of_profile(settings, spec, spec.gradient_cases())
    return [case.replace(scenario=GRADIENT) for case in cases]


def _with_gradients(settings: Settings, spec: Spec, cases: Iterable[Case]) -> list[Case]:
    """Of typed cases. A run that is replayed has its own."""
    typed = cases if workload_of(settings) else ()
    return [case.replace(scenario=GRADIENT) for case in typed if spec.has_gradient(case)]


def latency_cases(settings: Settings, spec: Spec, on_gpu: bool) -> list[Case]:
    if settings.own_cases:
        own = _own_cases(settings, spec, Measure.LATENCY)
        return own + (_with_gradients(settings, spec, own) if spec.times_gradients else [])
    small = not on_gpu or settings.profile == "quick"
    return _in_chosen_dtypes(settings, spec.inputs, spec.timed_cases(settings.seed, small))


def workload_of(settings: Settings) -> Workload | None:
    """What `--shape`, or a file given to `--cases`, holds."""
    spec_files = tuple(str(Path(file).resolve()) for file in settings.spec)
    if settings.shape:
        specs = [load_specs(spec_files)[op] for op in chosen_ops(settings)]
        return workload.from_shapes(settings.shape, settings.dim, specs, settings.dtype)
    if (path := Path(settings.cases)).is_file():
        stamp = (path.resolve(), path.stat().st_mtime_ns)
        return _read_workload(path, spec_files, settings.dtype, stamp)
    return None


@functools.lru_cache(maxsize=1)
def _read_workload(
    path: Path, spec_files: tuple[str, ...], dtypes: tuple[str, ...], stamp: object
) -> Workload:
    return workload.from_file(path, load_specs(spec_files), dtypes)


@functools.lru_cache(maxsize=1)
def _replayed(folder: Path, stamp: object) -> list[Record]:
    return [r for r in Run.open(folder).records([]) if r.case and "shape" in r.case]


def _own_cases(settings: Settings, spec: Spec, measure: str) -> list[Case]:
    """From another run, they are those of this measure if it has any, and else all."""
    if own := workload_of(settings):
        return of_chosen_dtypes(settings, (case for case in own.counts if case.op == spec.name))
    run = find_run(Path(settings.store), settings.cases)
    if run is None:
        raise HarnessError(f"--cases {settings.cases}: no such file, run id or run folder")
    if run.header.evidence == Evidence.IMPORTED:
        raise HarnessError(f"--cases {settings.cases}: an imported run has no inputs to replay")
    records = _replayed(run.folder, run.header.records)
    records = [record for record in records if record.measure == measure] or records
    cases = (record.to_case() for record in records if record.op == spec.name)
    return of_chosen_dtypes(settings, filter(spec.inputs.is_valid, cases))
