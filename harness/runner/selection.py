"""Which cases a check or a sweep runs."""

import contextlib
import functools
import hashlib
import json
import math
import random
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..cases.strategies import draw_cases
from ..config import PROFILES, Settings
from ..errors import HarnessError
from ..model.case import HUGE, Case
from ..specs import load_specs
from ..specs.rows.row_spec import Spec
from ..store import find_run, writing_to
from ..workloads import workload
from ..workloads.workload import Workload

_QUICK_ELEMENTS = 2**13
_INTERPRETER_SWEEP = 2**15
_REMEMBERED = 200


def _wanted(settings: Settings, cases: Iterable[Case]) -> list[Case]:
    return [c for c in dict.fromkeys(cases) if not settings.dtype or c.dtype in settings.dtype]


def fixed_cases(settings: Settings, spec: Spec) -> list[Case]:
    limit = _QUICK_ELEMENTS if settings.profile == "quick" else math.inf
    return _wanted(
        settings, (c for c in spec.fixed_cases() if spec.is_well_defined(c) and c.numel <= limit)
    )


def generated_cases(settings: Settings, spec: Spec) -> list[Case]:
    profile = PROFILES[settings.profile]
    # Floats are what kernels are written for, so they are drawn more often.
    weighted = [dtype for dtype in spec.dtypes for _ in range(3 if "float" in dtype else 1)]
    dtypes = [dtype for dtype in weighted if not settings.dtype or dtype in settings.dtype]
    if not dtypes:
        return []
    return draw_cases(spec.strategy(profile.max_elements, dtypes), profile.generated, settings.seed)


def gradient_cases(settings: Settings, spec: Spec) -> list[Case]:
    cases = () if settings.own_cases else spec.gradient_cases()
    return _wanted(settings, (case for case in cases if len(case.shape) >= spec.min_rank))


def accuracy_cases(settings: Settings, spec: Spec) -> list[Case]:
    if settings.own_cases:
        return _own_cases(settings, spec, "accuracy")
    return list(dict.fromkeys([*fixed_cases(settings, spec), *generated_cases(settings, spec)]))


def latency_cases(settings: Settings, spec: Spec, on_card: bool) -> list[Case]:
    if settings.own_cases:
        return _own_cases(settings, spec, "latency")
    cases = [*spec.standard_cases(), *_generated_sweep(spec, settings.seed)]
    if not on_card or settings.profile == "quick":
        cases = [_cut(case) for case in cases]
    return _wanted(settings, (case for case in cases if spec.is_well_defined(case)))


def _generated_sweep(spec: Spec, seed: int) -> Iterator[Case]:
    """Shapes outside the standard list, half of them masked where the op takes -inf.

    They come from `random.random`, whose stream Python keeps: hypothesis's changes with its
    version, and a series of timings would lose its cases.
    """
    draw = random.Random(seed).random
    for turn in range(6):
        length, size = int(2 ** (2 + 2.6 * (turn + draw()))), 2 ** (22 + 4 * draw())
        shape = [max(1, int(size / length)), length]
        dim = 0 if draw() < 0.25 else 1
        dtype = ("float16", "float32", "bfloat16")[turn % 3]
        case = spec.case(shape if dim else shape[::-1], dim, dtype)
        yield case.replace(values="masked") if turn % 2 and "masked" in spec.recipes else case


def _cut(case: Case) -> Case:
    """The case with its sizes halved in turn until the interpreter can bear it."""
    shape = list(case.shape)
    target = min(_INTERPRETER_SWEEP, max(case.numel >> 12, 256))
    while math.prod(shape) > target:
        axis = 0 if shape[0] > 8 else shape.index(max(shape))
        shape[axis] = shape[axis] // 2 | shape[axis] % 2
    return case.replace(shape=shape)


def workload_of(settings: Settings) -> Workload | None:
    """What `--shape`, or a file given to `--cases`, holds."""
    spec_files = tuple(str(Path(file).resolve()) for file in settings.spec)
    if settings.shape:
        specs = [s for op, s in load_specs(spec_files).items() if op in (settings.op or [op])]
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


def _own_cases(settings: Settings, spec: Spec, measure: str) -> list[Case]:
    """From another run, they are those of this measure if it has any, and else all."""
    if own := workload_of(settings):
        return _wanted(settings, (case for case in own.counts if case.op == spec.name))
    run = find_run(Path(settings.store), settings.cases)
    if run is None:
        raise HarnessError(f"--cases {settings.cases}: no such file, run id or run folder")
    records = [r for r in run.records([]) if "shape" in r.get("case", {})]
    if run.header.get("evidence") == "imported":
        raise HarnessError(f"--cases {settings.cases}: an imported run has no inputs to replay")
    records = [record for record in records if record["measure"] == measure] or records
    return _wanted(settings, (Case.from_json(r["case"]) for r in records if r["op"] == spec.name))


def spread(cases: list[Case]) -> list[Case]:
    """The cases in order, with the huge ones, which run one at a time, spaced out among them."""
    ordered = [case for case in cases if case.numel < HUGE]
    huge = [case for case in cases if case.numel >= HUGE]
    step = len(ordered) // (len(huge) + 1) + 1
    for turn, case in enumerate(huge):
        ordered.insert(turn * step, case)
    return ordered


def _found_file(settings: Settings, impl: str) -> Path:
    return (
        Path(settings.store) / "found" / f"{hashlib.sha256(impl.encode()).hexdigest()[:12]}.jsonl"
    )


def found_before(settings: Settings, impl: str) -> list[Case]:
    """The shrunk failures of earlier checks of this implementation."""
    cases = []
    with contextlib.suppress(OSError):
        for line in _found_file(settings, impl).read_bytes().splitlines()[-_REMEMBERED:]:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                cases.append(Case.from_json(json.loads(line)))
    return _wanted(settings, cases)


def remember(settings: Settings, impl: str, cases: Iterable[Case]) -> None:
    known, path = set(found_before(settings, impl)), _found_file(settings, impl)
    if lines := [json.dumps(case.to_json()) + "\n" for case in cases if case not in known]:
        with writing_to(path):
            path.parent.mkdir(exist_ok=True)
            with path.open("a") as file:
                file.writelines(lines)
