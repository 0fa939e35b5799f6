"""One bound for any reference: the spread of its float64 shadows. See docs/any-op.md."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import steps
from .bound import Expected, lean_sample, leans, stored, ulp
from .noise import Noise, finite
from .oracle import HALF_ACCUMULATOR, TF32, Piece, Results, Tolerance
from .replay import Replayer
from .trace import Step, Trace, record
from .values import ValueOracle

SPREADS = 6.0
# A few shadows may agree by chance, so more are drawn before an element is called wrong.
_FIRST, _ENOUGH, _MOST = 4, 32, 128
_MARGINAL = 1.5  # an error that more than `_ENOUGH` shadows may still clear
_LEAST_LEAN = 0.25
_HALVES = (torch.float16, torch.bfloat16)
_NAMES = {
    TF32: "tf32, in which `tl.dot` multiplies float32 by default",
    HALF_ACCUMULATOR: "a half-precision accumulator",
}

Reference = Callable[[list[torch.Tensor]], Results]


@dataclass(frozen=True)
class Part:
    """Slices of the inputs that give these slices of the results."""

    values: Sequence[torch.Tensor]
    slices: Mapping[str, tuple[slice, ...]]


class _Deviations:
    """Of the shadows of one tensor from its exact values."""

    def __init__(self, exact: torch.Tensor, dtype: torch.dtype) -> None:
        self.exact, self.dtype = exact if exact.is_floating_point() else exact.long(), dtype
        self._wide = exact.double()
        self._squares, self._reach = torch.zeros_like(self._wide), torch.zeros_like(self._wide)
        # In units of the value, or the squares of small and large float64 leave its range.
        self._unit = finite(self._wide).abs_().clamp_(min=1e-140)
        leaning = dtype.is_floating_point and dtype.itemsize == 2 and exact.numel() >= 64
        self._sample = lean_sample(exact, dtype) if leaning else None
        self._leans: list[torch.Tensor] = []

    def add(self, shadow: torch.Tensor) -> None:
        """A shadow that is finite where the exact value is not, or the reverse, leaves it open."""
        errors = (shadow - self._wide).abs_()
        if not errors.sum().isfinite():
            same = (shadow == self._wide) | (shadow.isnan() & self._wide.isnan())
            errors = errors.nan_to_num_(math.inf, math.inf).masked_fill_(same, 0.0)
        torch.maximum(self._reach, errors, out=self._reach)
        self._squares.addcmul_(errors.div_(self._unit), errors)
        if self._sample is not None and len(self._sample):
            self._leans.append(leans(shadow, self.exact, self.dtype, self._sample).mean(1))

    def allowed(self, count: int, rounded: bool) -> torch.Tensor:
        if not steps.is_float(self.dtype):
            return self._reach
        spread = (self._squares / count).sqrt_().mul_(self._unit)
        if rounded:
            dtype = self.dtype if self.dtype.itemsize < 8 else torch.float64
            flushed = 0.0 if dtype == torch.float16 else torch.finfo(dtype).tiny / SPREADS
            spread = spread.maximum(ulp(self._wide, dtype).mul_(0.5).clamp_(min=flushed))
        spread = spread.where(spread.isfinite(), self._reach)
        return spread.mul_(SPREADS).maximum(self._reach * 1.25)

    def lean_limit(self) -> float:
        if not self._leans:
            return math.inf
        return max(_LEAST_LEAN, SPREADS * float(torch.stack(self._leans).square().mean().sqrt()))


class ShadowPiece(Piece):
    def __init__(
        self,
        trace: Trace,
        tolerance: Tolerance,
        slices: Mapping[str, tuple[slice, ...]] | None = None,
        draws: Sequence[torch.Tensor | None] = (None,),
    ) -> None:
        """The runs take their random step's values from `draws` in turn, the exact run first."""
        self._replayer, self._scale = Replayer(trace, tolerance.precision), tolerance.scale
        self._trace, self._slices, self._draws, self._count = trace, slices or {}, draws, 0
        self.analysis = self._replayer.analysis
        exact = self._replayer.run(draws=draws[0])
        self._results = {
            name: _Deviations(values, trace.forms[trace.results[name]].dtype)
            for name, values in exact.results.items()
        }
        self._tables = {
            step: _Deviations(table.double(), torch.float64) for step, table in exact.tables.items()
        }
        self._draw(_FIRST)

    def refine(self, worst: float) -> bool:
        if worst <= 1 or self._count >= (_MOST if worst < _MARGINAL else _ENOUGH):
            return False
        self._draw(self._count)
        return True

    def _draw(self, more: int) -> None:
        for number in range(self._count + 1, self._count + more + 1):
            shadow = self._replayer.run(Noise(number), self._draws[number % len(self._draws)])
            for name, deviations in self._results.items():
                deviations.add(stored(shadow.results[name]).double())
            for step, deviations in self._tables.items():
                deviations.add(shadow.tables[step].double())
        self._count += more
        self.expected = {name: self._expected(name) for name in self._results}

    def _expected(self, name: str) -> Expected:
        slot, deviations, analysis = self._trace.results[name], self._results[name], self.analysis
        constant = slot in self._trace.given and slot >= self._trace.inputs
        rounded = (constant or analysis.is_computed(slot)) and not self._replayer.integral
        fields: dict[str, Any] = {
            "piece": self._slices.get(name, ()),
            "columns": (deviations.exact.dim() - 1,),
            "graded": steps.is_float(deviations.dtype),
            "lean_limit": deviations.lean_limit() * self._scale,
        }
        if (selection := analysis.selections.get(slot)) and deviations.exact.numel():
            fields |= self._any_valid(selection)
        for step in self._tables:
            if step.outputs[0] == slot and step.argument("sorted") is False:
                fields |= {"unordered": True, "dim": step.argument("dim") % deviations.exact.dim()}
        allowed = deviations.allowed(self._count, rounded) * self._scale
        return Expected(deviations.exact, allowed, **fields)

    def _any_valid(self, step: Step) -> dict[str, Any]:
        deviations, dim = self._tables[step], step.argument("dim")
        table, margin = deviations.exact, deviations.allowed(self._count, False) * self._scale
        if dim is None:
            table, margin, dim = table.reshape(-1), margin.reshape(-1), 0
        order = {"first": steps.picks_first(step), "unordered": step.argument("sorted") is False}
        return {"table": table, "margin": margin, "dim": dim % table.dim(), **order}


class ShadowOracle(ValueOracle):
    follows_reference = True

    def __init__(
        self,
        reference: Reference,
        parts: Callable[[], Iterable[Part]],
        tolerance: Tolerance,
        own: Callable[[], Results | None],
        keep: bool = False,
    ) -> None:
        super().__init__((lambda: None) if tolerance.is_reference else own, keep)
        self._reference, self._parts, self._tolerance = reference, parts, tolerance
        self._could_be: set[str] = set()
        self._has_half_inputs = False

    def pieces(self) -> Iterator[Piece]:
        for part in self._parts():
            trace = record(self._reference, part.values)
            piece = ShadowPiece(trace, self._tolerance, part.slices)
            families, half = piece.analysis.families, piece.analysis.half
            if not (half or piece.analysis.double):
                self._could_be |= {TF32 for step in families if step.name in steps.PRODUCTS}
            self._has_half_inputs = half is not None
            if steps.SUM in families.values():
                self._could_be.add(HALF_ACCUMULATOR)
            yield piece

    def explain(self, results: Results) -> str:
        suspects = set(self._could_be)
        if not (self._has_half_inputs or any(map(_fits_half, results.values()))):
            suspects.discard(HALF_ACCUMULATOR)
        for precision in (name for name in _NAMES if name in suspects):
            if precision not in self._tolerance.precision:
                declared = Tolerance(self._tolerance.scale, (*self._tolerance.precision, precision))
                lenient = ShadowOracle(self._reference, self._parts, declared, lambda: None)
                (tally,) = lenient.check([results])
                # A far smaller error than it gives has some other cause.
                if not tally.faults and (tally.ratio or 0) > 0.02:
                    return (
                        f"the error is of the size of {_NAMES[precision]}; if that is meant, "
                        f'declare the precision "{precision}"'
                    )
        return ""


def _fits_half(result: Any) -> bool:
    floats = torch.is_tensor(result) and result.is_floating_point()
    return floats and any((result.to(half).double() == result.double()).all() for half in _HALVES)
