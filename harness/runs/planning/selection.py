"""Which of one op's cases the settings choose."""

import fnmatch
import functools
from collections.abc import Iterable
from pathlib import Path

from ...frontends import load_specs
from ...frontends.aten import catalogue
from ...inputs.random_cases import draw_cases
from ...judging.spec import Spec
from ...model.case import ATEN, GRADIENT, Case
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
    return [c for c in dict.fromkeys(cases) if not settings.dtype or c.dtype in settings.dtype]


def _of_profile(settings: Settings, spec: Spec, cases: Iterable[Case]) -> list[Case]:
    calls, quick = spec.inputs, settings.profile == "quick"
    kept = [c for c in cases if calls.is_valid(c) and (not quick or calls.is_quick(c))]
    return of_chosen_dtypes(settings, calls.in_dtypes(kept, settings.dtype))


def fixed_cases(settings: Settings, spec: Spec) -> list[Case]:
    """Or the user's own."""
    if settings.own_cases:
        return _own_cases(settings, spec, Measure.ACCURACY)
    return _of_profile(settings, spec, spec.inputs.fixed_cases())


def generated_cases(settings: Settings, spec: Spec) -> list[Case]:
    profile = PROFILES[settings.profile]
    # Floats are what kernels are written for, so they are drawn more often.
    weighted = [dtype for dtype in spec.inputs.dtypes for _ in range(3 if "float" in dtype else 1)]
    dtypes = [dtype for dtype in weighted if not settings.dtype or dtype in settings.dtype]
    if not dtypes or settings.own_cases:
        return []
    if not (count := round(profile.generated * spec.inputs.share_drawn)):
        return []
    strategy = spec.inputs.strategy(profile.max_elements, dtypes)
    return [] if strategy.is_empty else draw_cases(strategy, count, settings.seed)


def gradient_cases(settings: Settings, spec: Spec) -> list[Case]:
    if settings.own_cases:
        return _with_gradients(settings, spec, _own_cases(settings, spec, Measure.ACCURACY))
    return [
        c.replace(scenario=GRADIENT) for c in _of_profile(settings, spec, spec.gradient_cases())
    ]


def _with_gradients(settings: Settings, spec: Spec, cases: Iterable[Case]) -> list[Case]:
    """Of typed cases. A run that is replayed has its own."""
    typed = cases if workload_of(settings) else ()
    return [case.replace(scenario=GRADIENT) for case in typed if spec.has_gradient(case)]


def latency_cases(settings: Settings, spec: Spec, on_gpu: bool) -> list[Case]:
    if settings.own_cases:
        own = _own_cases(settings, spec, Measure.LATENCY)
        return own + (_with_gradients(settings, spec, own) if spec.times_gradients else [])
    cases = list(spec.timed_cases(settings.seed, not on_gpu or settings.profile == "quick"))
    kept = (c for c in spec.inputs.in_dtypes(cases, settings.dtype) if spec.inputs.is_valid(c))
    return of_chosen_dtypes(settings, kept)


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
