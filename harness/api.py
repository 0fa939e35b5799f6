"""The judge and the timer for a user's own tests. Both run the function in this process."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import interpreter
from .cases.values import RECIPES
from .config import dtype_named, one_of
from .errors import HarnessError
from .judging import judge as judging
from .judging.calls import Subject
from .model.case import LAYOUTS, Case
from .model.faults import PASS, Fault, Outcome
from .model.record import EMULATED, MEASURED
from .specs import load_specs
from .specs.rows.row_spec import Spec
from .timing.measure import time_case
from .vendors import adapters

_KEYWORDS = ("dtype", "layout", "values", "seed")
_FIGURES = ("method", "time_us", "time_low_us", "time_high_us", "host_us", "aten_time_us")


@dataclass(frozen=True)
class Result:
    """True if the case passed, so `assert harness.judge(...)` is a whole test."""

    case_id: str
    evidence: str
    status: str
    faults: tuple[Fault, ...]
    reason: str
    error_ratio: float | None
    method: str | None = None
    time_us: float | None = None
    time_low_us: float | None = None
    time_high_us: float | None = None
    host_us: float | None = None
    aten_time_us: float | None = None
    speedup: float | None = None
    share_of_copy: float | None = None
    flags: tuple[str, ...] | None = None

    def __bool__(self) -> bool:
        return self.status == PASS

    def __repr__(self) -> str:
        said = [f"{fault.kind}: {fault}" for fault in self.faults] or [self.reason or self.status]
        said += [f"{self.time_us:.4g} us by {self.method}"] if self.time_us else []
        return f"{self.case_id} ({self.evidence}): {'; '.join(said)}"


def judge(
    op: str | Spec, function: Callable[..., Any], shape: Sequence[int], **case: Any
) -> Result:
    """The verdict on `function` as `op`. docs/cli.md lists the keywords."""
    subject, made = _prepare(op, function, shape, **case)
    return _result(subject, made, judging.judge(subject, made))


def measure(
    op: str | Spec, function: Callable[..., Any], shape: Sequence[int], **case: Any
) -> Result:
    """As `judge`, and then time it beside aten. A wrong function gets no time."""
    subject, made = _prepare(op, function, shape, **case)
    timing = time_case({"": subject}, made)[""]
    names = (
        (*_FIGURES, "speedup", "share_of_copy", "flags") if timing.outcome.status == PASS else ()
    )
    return _result(subject, made, timing.outcome, **{n: timing.figures.get(n) for n in names})


def _result(subject: Subject, case: Case, outcome: Outcome, **figures: Any) -> Result:
    evidence = MEASURED if subject.adapter.on_card else EMULATED
    verdict = (outcome.status, outcome.faults, outcome.reason, outcome.error_ratio)
    return Result(case.id, evidence, *verdict, **figures)


@functools.cache
def _adapter(interpreted: bool) -> adapters.Adapter:
    adapter = adapters.adapter_for("cpu" if interpreted else adapters.detect())
    if interpreted:
        interpreter.patch(adapter.vendor)
    return adapter


def _prepare(
    op: str | Spec,
    function: Callable[..., Any],
    shape: Sequence[int],
    dtype: torch.dtype | str = "float32",
    layout: str = "contiguous",
    values: str = "",
    seed: int = 0,
    out_dtype: torch.dtype | str | None = None,
    **arguments: Any,
) -> tuple[Subject, Case]:
    spec = op if isinstance(op, Spec) else load_specs()[one_of("op", op, load_specs())]
    if not isinstance(shape, Sequence) or not all(type(n) is int and n >= 0 for n in shape):
        raise HarnessError(f"a shape is a sequence of sizes, such as (4, 33), not {shape!r}")
    own = [*spec.positional, *dict(spec.case((1,)).args), *["generator"] * spec.random]
    for name in [*arguments, *["out_dtype"] * bool(out_dtype)]:
        one_of(f"keyword for {spec.name}", name, [*own, *["out_dtype"] * spec.casts, *_KEYWORDS])
    named = {**arguments, "dtype": out_dtype}
    named = {k: dtype_named(v) if v and k.endswith("dtype") else v for k, v in named.items()}
    case = spec.case(shape, -1, dtype_named(dtype)).with_args(**named)
    values = one_of("value recipe", values or spec.recipes_for(case)[0], {*RECIPES, *spec.recipes})
    layouts = [one_of("layout", layout, LAYOUTS)] * len(spec.tensors)
    case = case.replace(layouts=layouts, values=values, seed=seed)
    if not spec.is_well_defined(case):
        raise HarnessError(f"{case.id} has no one right answer to judge")
    sample = getattr(sys.modules.get("triton.language"), "sum", None)
    interpreted = type(sample).__name__ == "InterpretedFunction"
    return Subject(spec, function, _adapter(interpreted)), case
