"""Choosing the ops of a run, and each op's cases, from the settings.

An op's *fixed* cases are the same in every run, and its *generated* cases are drawn from the seed.
The *profile* (`quick`, `default` or `long`) sets how many there are. A *workload* is the cases that
the user gives with `--shape` or in a file. The *catalogue* lists the aten operators that can be
checked without a spec.
"""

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


def chosen_ops(settings: Settings, users_workload: Workload | None = None) -> list[str]:
    """Return the names of the ops to run: those with a spec first, and then aten's operators."""
    specs = load_specs(spec_files_of(settings))
    ops = [op for op in specs if settings.chooses(op)]
    for pattern in settings.op:
        if not pattern.startswith(ATEN) and not fnmatch.filter(ops, pattern):
            one_of("op", pattern, specs)  # this raises an error that suggests a name
    if settings.cases:  # these cases describe their calls in full, and need no catalogue
        listed = _ops_of_users_cases(settings, users_workload)
        aten_ops = [
            op for op in listed if op.startswith(ATEN) and op in specs and settings.chooses(op)
        ]
        if aten_ops:
            return [op for op in ops if op in listed] + aten_ops
    patterns = [pattern for pattern in settings.op if pattern.startswith(ATEN)]
    matches = (op for pattern in patterns for op in catalogue.matching(pattern))
    return ops + list(dict.fromkeys(matches))


def spec_files_of(settings: Settings) -> tuple[str, ...]:
    """Return the absolute path of each `--spec`."""
    return tuple(str(Path(file).resolve()) for file in settings.spec)


def _ops_of_users_cases(settings: Settings, users_workload: Workload | None) -> list[str]:
    """Return each op of the file or the run that `--cases` names, once."""
    if users_workload and users_workload.counts:
        return list(dict.fromkeys(case.op for case in users_workload.counts))
    run = find_run(Path(settings.store), settings.cases)
    records = run.records([]) if run else []
    return list(dict.fromkeys(record.op for record in records if record.case))


def of_chosen_dtypes(settings: Settings, cases: Iterable[Case]) -> list[Case]:
    """Return each case once, if `--dtype` allows its dtype."""
    return [c for c in dict.fromkeys(cases) if not settings.dtype or c.dtype in settings.dtype]


def _in_chosen_dtypes(settings: Settings, inputs: OpInputs, cases: Iterable[Case]) -> list[Case]:
    """Return the valid cases in the dtypes of `--dtype`.

    Unless the op has cases in every dtype, most of them are in one. If that is not chosen, they
    move to one that is: a float case to a float dtype, and any other to a dtype that is no float.
    """
    if settings.dtype and not inputs.lists_every_dtype:
        supported = {case.dtype for case in generator_fixed.fixed_cases(inputs)}
        chosen = [
            dtype for dtype in inputs.dtypes if dtype in settings.dtype and dtype in supported
        ]

        def in_chosen_dtype(case: Case) -> Case:
            if case.dtype in chosen:
                return case
            similar_dtypes = (
                dtype for dtype in chosen if (dtype in FLOATS) == (case.dtype in FLOATS)
            )
            return case.replace(dtype=next(similar_dtypes, case.dtype))

        cases = map(in_chosen_dtype, cases)
    return of_chosen_dtypes(settings, filter(inputs.is_valid, cases))


def _of_profile(settings: Settings, spec: Spec, cases: Mapping[Case, bool]) -> list[Case]:
    """Return the cases that the profile runs. `cases` maps each to whether `quick` has it."""
    kept = (case for case, is_quick in cases.items() if is_quick or settings.profile != "quick")
    return _in_chosen_dtypes(settings, spec.inputs, kept)


def fixed_cases(settings: Settings, spec: Spec) -> list[Case]:
    """Return the op's fixed cases or, if the user has chosen cases, those."""
    if settings.has_users_cases:
        return _users_cases(settings, spec, Measure.ACCURACY)
    return _of_profile(settings, spec, generator_fixed.fixed_cases(spec.inputs))


def generated_cases(settings: Settings, spec: Spec) -> list[Case]:
    """Return the op's randomly drawn cases for the settings' seed.

    The op gets the fraction `random_share` of the profile's number, or none if the user has chosen
    the cases.
    """
    profile, inputs = PROFILES[settings.profile], spec.inputs
    # Floats are what kernels are written for, so they are drawn more often.
    weighted = [dtype for dtype in inputs.dtypes for _ in range(3 if "float" in dtype else 1)]
    dtypes = [dtype for dtype in weighted if not settings.dtype or dtype in settings.dtype]
    count = 0 if settings.has_users_cases else round(profile.generated * inputs.random_share)
    return drawn_cases(inputs, count, profile.max_elements, dtypes, settings.seed) if count else []


def gradient_cases(settings: Settings, spec: Spec) -> list[Case]:
    """Return the cases that check the op's backward pass."""
    if settings.has_users_cases:
        return _with_gradients(settings, spec, _users_cases(settings, spec, Measure.ACCURACY))
    cases = _of_profile(settings, spec, spec.gradient_cases())
    return [case.replace(scenario=GRADIENT) for case in cases]


def _with_gradients(settings: Settings, spec: Spec, cases: Iterable[Case]) -> list[Case]:
    """Return a gradient case for each of the user's cases that has a gradient."""
    if not workload_of(settings):  # a run that is replayed already has its gradient cases
        return []
    return [case.replace(scenario=GRADIENT) for case in cases if spec.has_gradient(case)]


def latency_cases(settings: Settings, spec: Spec, on_gpu: bool) -> list[Case]:
    """Return the cases to time. They are small with no GPU, and in the quick profile."""
    if settings.has_users_cases:
        cases = _users_cases(settings, spec, Measure.LATENCY)
        return cases + (_with_gradients(settings, spec, cases) if spec.times_gradients else [])
    small = not on_gpu or settings.profile == "quick"
    return _in_chosen_dtypes(settings, spec.inputs, spec.timed_cases(settings.seed, small))


def workload_of(settings: Settings) -> Workload | None:
    """Return the cases of `--shape` or of the file in `--cases`, or None if there is neither."""
    spec_files = spec_files_of(settings)
    if settings.shape:
        specs = [load_specs(spec_files)[op] for op in chosen_ops(settings)]
        return workload.from_shapes(settings.shape, settings.dim, specs, settings.dtype)
    if (path := Path(settings.cases)).is_file():
        version = (path.resolve(), path.stat().st_mtime_ns)
        return _read_workload(path, spec_files, settings.dtype, version)
    return None


@functools.lru_cache(maxsize=1)
def _read_workload(
    path: Path, spec_files: tuple[str, ...], dtypes: tuple[str, ...], version: object
) -> Workload:
    """Read a cases file. `version` changes when the file does, which renews the cache."""
    return workload.from_file(path, load_specs(spec_files), dtypes)


@functools.lru_cache(maxsize=1)
def _replayable_records(folder: Path, version: object) -> list[Record]:
    """Return a run's records that can be replayed. `version` changes when the run does."""
    return [r for r in Run.open(folder).records([]) if r.case and "shape" in r.case]


def _users_cases(settings: Settings, spec: Spec, measure: str) -> list[Case]:
    """Return the op's cases from `--shape` or `--cases`.

    From a stored run, they are the cases of `measure` if the run has any, and otherwise all.
    """
    if users_workload := workload_of(settings):
        return of_chosen_dtypes(
            settings, (case for case in users_workload.counts if case.op == spec.name)
        )
    run = find_run(Path(settings.store), settings.cases)
    if run is None:
        raise HarnessError(f"--cases {settings.cases}: no such file, run id or run folder")
    if run.header.evidence == Evidence.IMPORTED:
        raise HarnessError(f"--cases {settings.cases}: an imported run has no inputs to replay")
    records = _replayable_records(run.folder, run.header.records)
    records = [record for record in records if record.measure == measure] or records
    # A case that tests an invariant cannot be timed.
    records = [r for r in records if measure == Measure.ACCURACY or not r.invariant]
    cases = (record.to_case() for record in records if record.op == spec.name)
    return of_chosen_dtypes(settings, filter(spec.inputs.is_valid, cases))
