"""A reference that draws random numbers, and an implementation that draws its own.

If each element of the result is one of two values, as in dropout, the draws are read back from the
result, and all else is judged as for any op. Other results are judged by distribution alone.
"""

import functools
from collections.abc import Iterator, Sequence

import torch

from ...inputs.bits import holds, same_bits
from ...model.faults import NO_BACKWARD, Fault, Kind, Obstacle, not_checked
from . import two_sample
from .bound import as_tensor, error_ratios
from .oracle import Distribution, Piece, Results, Sampler, Tally, Tolerance
from .replay import Draws, Replayer
from .shadow import Reference, ShadowPiece
from .trace import Step, record
from .values import ValueOracle, named

_CALLS, _FEW_CALLS = 48, 3
_REFERENCE_CALLS, _REFERENCE_ELEMENTS = 384, 2**24
_TWO_SIDED = {"bernoulli": 1.0, "rand": 1 - 2.0**-30, "rand_like": 1 - 2.0**-30}
_STEP, _SLOPE_TOLERANCE = 2.0**-7, 0.05


class _OnePiece(ValueOracle):
    def __init__(self, piece: Piece) -> None:
        super().__init__(lambda: None, False)
        self._piece = piece

    def pieces(self) -> Iterator[Piece]:
        yield self._piece


class RandomReference(Distribution):
    def __init__(
        self,
        reference: Reference,
        values: Sequence[torch.Tensor],
        tolerance: Tolerance,
        thorough: bool,
        slopes: Sequence[tuple[str, int]] = (),
        upstream: Sequence[tuple[str, int]] = (),
    ) -> None:
        """If `thorough`, the implementation is called often enough to judge each element.

        For a backward pass, `slopes` pairs each gradient with its input's place in `values`, and
        `upstream` each result with its own gradient's.
        """
        self._values, self._tolerance, self._thorough = values, tolerance, thorough
        self._slopes, self._upstream = slopes, upstream
        self._trace = record(reference, values)
        self._replayer = Replayer(self._trace)
        gradients = {name for name, _ in slopes}
        self._forward = [name for name in self._trace.results if name not in gradients]

    def _forced(self, high: torch.Tensor | bool) -> Draws:
        def draws(step: Step, like: torch.Tensor) -> torch.Tensor:
            chosen = torch.as_tensor(high, device=like.device)
            return (chosen.reshape(like.shape) if chosen.dim() else chosen) * _TWO_SIDED[step.name]

        return draws

    @functools.cached_property
    def _sides(self) -> tuple[str, torch.Tensor, torch.Tensor] | None:
        """The result that shows the draws, with its values if all are low and if all are high."""
        steps, forms = self._trace.random_steps, self._trace.forms
        if len(steps) != 1 or (step := steps[0]).name not in _TWO_SIDED:
            return None
        pieces = [
            ShadowPiece(self._trace, Tolerance(), draws=lambda _, h=high: self._forced(h))  # type: ignore[misc]
            for high in (False, True)
        ]
        drawn = [self._replayer.run().results for _ in range(4)]
        for name in self._forward:
            low, high = (piece.expected[name] for piece in pieces)
            if low.values.shape == forms[step.outputs[0] or 0].shape and low.values.numel():
                nearest = (
                    error_ratios(x[name], low).minimum(error_ratios(x[name], high)) for x in drawn
                )
                if all(ratios.max() <= 1 for ratios in nearest):
                    return name, low.values.double(), high.values.double()
        return None

    def _bits(self, results: Results) -> torch.Tensor:
        assert self._sides
        name, low, high = self._sides
        actual = as_tensor(results[name]).to(low.device).double()
        return (actual - high).abs() < (actual - low).abs()

    @functools.cached_property
    def _unknown(self) -> torch.Tensor:
        """Where the result cannot tell what was drawn."""
        assert self._sides
        name, low, high = self._sides
        dtype = self._trace.forms[self._trace.results[name]].dtype
        return (
            ~((low.to(dtype).double() - high.to(dtype).double()).abs() > 0)
            | ~(low + high).isfinite()
        )

    def check(self, calls: Sequence[Results], poison: Sequence[int] = ()) -> list[Tally]:
        return [self._check(results, poison) for results in calls]

    def _check(self, results: Results, poison: Sequence[int]) -> Tally:
        if self._sides:
            bits = self._bits(results)

            def draws(number: int) -> Draws:
                return self._forced(bits ^ self._unknown if number % 2 else bits)

            piece = ShadowPiece(self._trace, self._tolerance, draws=draws)
            (tally,) = _OnePiece(piece).check([results], poison)
            for kind, fault in tally.faults.items():
                if fault.result and fault.result not in self._forward:
                    hint = "the backward pass may use other draws than the forward pass"
                    tally.faults[kind] = fault.replace(hint=hint)
            return tally
        tally, drawn = Tally(), [self._replayer.run().results for _ in range(2)]
        for name in self._trace.results:
            actual = as_tensor(results[name])
            tally.compared += actual.numel()
            finite = all(each[name].isfinite().all() for each in drawn)
            if actual.itemsize > 1 and holds(actual, *poison).double().mean() > 0.001:
                tally.faults[Kind.UNWRITTEN] = named(
                    name, Kind.UNWRITTEN, "memory that was never written"
                )
            elif finite and not actual.double().isfinite().all():
                tally.faults[Kind.NON_FINITE] = named(
                    name, Kind.NON_FINITE, "NaN or an infinity", "none"
                )
        return tally

    def examine(self, sampler: Sampler) -> Iterator[Fault]:
        sampler.default.manual_seed(1234)
        first = sampler.draw()
        size = sum(as_tensor(first[name]).numel() for name in self._forward)
        if self._slopes:
            yield from () if self._sides else self._examine_slopes(sampler, first)
        elif size:
            # A reference with a generator of its own gives the same draws on each call.
            repeats = any(step.argument("generator") for step in self._trace.random_steps)
            count = 1 if repeats else _CALLS if self._thorough else _FEW_CALLS
            calls = [first, *(sampler.draw() for _ in range(count - 1))]
            wanted = _REFERENCE_CALLS if self._thorough else _REFERENCE_CALLS // 8
            count = max(12, min(wanted, _REFERENCE_ELEMENTS // size))
            yield from self._examine_draws(calls, count)

    def _examine_draws(self, calls: Sequence[Results], count: int) -> Iterator[Fault]:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(4321)
            drawn = [self._replayer.run().results for _ in range(count)]
        for name, event, ours, theirs in self._events(calls, drawn):
            ours, theirs = ours.cpu(), theirs.cpu()
            complaints = list(two_sample.compare_rates(ours, theirs, event))
            for kind, actual, expected in complaints or two_sample.compare_dependence(ours, theirs):
                yield named(name, kind, actual, expected)
                return

    def _events(
        self, calls: Sequence[Results], drawn: Sequence[Results]
    ) -> Iterator[tuple[str, str, torch.Tensor, torch.Tensor]]:
        if self._sides:
            name, low, high = self._sides
            kept = high.abs() >= low.abs()
            ours, theirs = (
                torch.stack([(self._bits(each) == kept) & ~self._unknown for each in side])
                for side in (calls, drawn)
            )
            yield name, "the value further from zero comes", ours, theirs
            return
        for name in self._forward:
            dtype = self._trace.forms[self._trace.results[name]].dtype
            ours = torch.stack([as_tensor(each[name]).double().cpu() for each in calls])
            theirs = torch.stack([each[name].to(dtype).double().cpu() for each in drawn])
            pilot, theirs = theirs.tensor_split([len(theirs) // 4])
            if not ours.numel():
                continue
            # Off any value that comes often, where rounding would decide the side.
            rounding = torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
            offset = pilot.std(0) * 0.0371 + pilot.abs().amax(0) * max(16 * rounding, 1e-4)
            ordered = pilot.sort(0).values
            for share, side in ((0.5, 1), (0.1, -1), (0.9, 1)):
                limit = ordered[int(share * len(ordered))] + side * offset
                event = f"values lie above the reference's {share:.0%} quantile"
                yield name, event, ours > limit, theirs > limit

    def _examine_slopes(self, sampler: Sampler, first: Results) -> Iterator[Fault]:
        """Under one seed, a gradient must be the slope of the implementation's own result."""
        if any(self._values[place].itemsize < 4 for _, place in self._slopes):
            raise not_checked(
                f"{NO_BACKWARD}: these random ones need float32 inputs", Obstacle.NO_SINGLE_ANSWER
            )

        def seeded(values: Sequence[torch.Tensor]) -> Results:
            sampler.default.manual_seed(1234)
            return sampler.draw(values)

        def weighted(results: Results) -> float:
            pairs = ((as_tensor(results[name]), self._values[at]) for name, at in self._upstream)
            return sum(float((x.double().cpu() * w.double().cpu()).sum()) for x, w in pairs)

        again = seeded(self._values)
        if not all(same_bits(as_tensor(again[n]), as_tensor(first[n])) for n, _ in self._upstream):
            raise not_checked(
                f"{NO_BACKWARD}: torch's seed does not decide the draws", Obstacle.NO_BACKWARD
            )
        for name, place in self._slopes:
            x = self._values[place]
            gradient = as_tensor(first[name]).to(x.device)
            if not gradient.any():
                continue
            move = gradient * (_STEP * x.abs().mean().clamp(min=0.01) / gradient.abs().max())
            sides = (
                [*self._values[:place], x + m, *self._values[place + 1 :]] for m in (move, -move)
            )
            above, below = (weighted(seeded(values)) for values in sides)
            claimed, actual = float((gradient.double() * move).sum()), (above - below) / 2
            noise = 1e-5 * sum(float(as_tensor(first[n]).norm()) for n, _ in self._upstream)
            if abs(claimed - actual) > _SLOPE_TOLERANCE * abs(claimed) + noise:
                hint = "the backward pass may use other draws than the forward pass"
                slope = f"{actual:.4g}, by finite differences under one seed"
                yield named(name, Kind.WRONG_VALUE, f"a slope of {claimed:.4g}", slope, hint)
