"""The oracle of a random op whose distribution is known only through draws of its reference.

If each element of the result takes one of two values, as in dropout, the random mask is read back
from the result. The values and gradients are then judged as for any op, given that mask. Any other
result is judged by its distribution alone.

The reference's trace is the list of its aten calls. `check` gives a `Tally` of the errors in each
call. Its `poison` lists the bytes that filled the results' memory before the call.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ...inputs.bits import holds
from ...model.faults import NO_BACKWARD, Fault, Kind, Obstacle, not_checked
from .bound import RESULT, Expected, as_tensor, error_ratios
from .fault_messages import result_fault
from .oracle import RandomOracle, Results, Tally, Tolerance
from .randomness import Sampler, SeededCalls, same_results
from .replay import Replayer
from .shadow import ShadowPiece
from .trace import Reference, record
from .two_sample_statistics import compare_dependence, compare_rates
from .values import ValueOracle

# The largest value that each of these random ops draws. The smallest is 0.
_HIGHEST_DRAW = {"bernoulli": 1.0, "rand": 1 - 2.0**-30, "rand_like": 1 - 2.0**-30}
_MAX_REFERENCE_ELEMENTS = 2**24  # in all calls of the reference together
_FINITE_DIFFERENCE_STEP = 2.0**-7  # relative to the input's mean magnitude
_GRADIENT_TOLERANCE = 0.05  # relative
_SMOOTHNESS_TRIALS = 8  # the seeds from which the reference's own gradient is tested
_BACKWARD_HINT = "the backward pass may use other draws than the forward pass"


class _MaskedResult(NamedTuple):
    """A result in which each element takes one of two values, depending on one random draw."""

    name: str
    low: torch.Tensor  # the values if every draw is low
    high: torch.Tensor  # the values if every draw is high
    ambiguous: torch.Tensor  # where no result can show what was drawn
    bounds: Sequence[Expected]  # around `low` and around `high`

    def read_mask(self, results: Results) -> torch.Tensor:
        """Return where the draws behind `results` were high."""
        actual = as_tensor(results[self.name]).to(self.low.device).double()
        return (actual - self.high).abs() < (actual - self.low).abs()

    def may_be_misread(self, results: Results) -> torch.Tensor:
        """Return where either draw could have given `results`, as in `dropout(x) + y` for a tiny x.

        Half of the bound is enough for that, and leaves more of the gradients to be judged.
        """
        actual = as_tensor(results[self.name]).to(self.low.device)
        fits_low, fits_high = (error_ratios(actual, bound) <= 0.5 for bound in self.bounds)
        return self.ambiguous | (fits_low & fits_high & actual.is_floating_point())


class TwoSampleOracle(RandomOracle):
    """Compares an implementation's draws with its reference's.

    Args:
        reference: Runs the reference on a list of tensors.
        values: The input tensors.
        tolerance: Applies to the values, once the mask is known.
        thorough: Whether to call the implementation often enough to judge each element.
        gradients: For a backward pass, each gradient's name and its input's index in `values`.
        grad_outputs: For a backward pass, each result's name and its gradient's index in `values`.
        check_seeding: Whether torch's generator must decide the draws, as it must for an aten op.
    """

    def __init__(
        self,
        reference: Reference,
        values: Sequence[torch.Tensor],
        tolerance: Tolerance,
        thorough: bool,
        gradients: Sequence[tuple[str, int]] = (),
        grad_outputs: Sequence[tuple[str, int]] = (),
        check_seeding: bool = False,
    ) -> None:
        self._values, self._tolerance, self._thorough = values, tolerance, thorough
        self._gradients, self._grad_outputs = dict(gradients), dict(grad_outputs)
        self._reference, self._check_seeding = reference, check_seeding
        self._trace = record(reference, values)
        self._replayer = Replayer(self._trace)
        self._forward = [name for name in self._trace.results if name not in self._gradients]

    def _draw_reference(self, count: int) -> list[Results]:
        """Return the results of `count` runs of the reference, each with new random numbers."""
        return [self._replayer.run().results for _ in range(count)]

    def _given_masks(self, tolerance: Tolerance, *masks: torch.Tensor) -> ShadowPiece:
        """Return the bound on the results when the shadows draw each of `masks` in turn.

        Where a mask is true, the reference's one random op draws its highest value, and elsewhere
        0.
        """
        highest = _HIGHEST_DRAW[self._trace.random_steps[0].name]
        return ShadowPiece(self._trace, tolerance, draws=[mask * highest for mask in masks])

    @functools.cached_property
    def _masked(self) -> _MaskedResult | None:
        """The result from which the random mask can be read, if there is one."""
        trace = self._trace
        if len(trace.random_steps) != 1 or trace.random_steps[0].name not in _HIGHEST_DRAW:
            return None
        shape = trace.first_output(trace.random_steps[0]).shape
        pieces = [self._given_masks(Tolerance(), torch.tensor(high)) for high in (False, True)]
        drawn = self._draw_reference(4)
        for name in self._forward:
            sides = [piece.expected[name] for piece in pieces]
            low, high = (side.values.double() for side in sides)
            if low.shape != shape or not low.numel():
                continue
            errors = (torch.minimum(*(error_ratios(x[name], s) for s in sides)) for x in drawn)
            if all(ratios.max() <= 1 for ratios in errors):
                dtype = trace.tensors[trace.results[name]].dtype
                differ = (low.to(dtype).double() - high.to(dtype).double()).abs() > 0
                return _MaskedResult(name, low, high, ~(differ & (low + high).isfinite()), sides)
        return None

    def check(self, calls: Sequence[Results], poison: Sequence[int] = ()) -> list[Tally]:
        # The reference's draws must not move the generator, or the sampler would be blamed.
        with torch.random.fork_rng(devices=[]):
            if self._masked:
                return [self._check_given_mask(self._masked, results, poison) for results in calls]
            return [self._check_written_and_finite(results, poison) for results in calls]

    def _check_given_mask(
        self, masked: _MaskedResult, results: Results, poison: Sequence[int]
    ) -> Tally:
        """Read the random mask from one call's results, and judge their values given that mask."""
        mask = masked.read_mask(results)
        piece = self._given_masks(self._tolerance, mask, mask ^ masked.may_be_misread(results))
        # The lambda says that the reference cannot be run on the device for comparison.
        (tally,) = ValueOracle(lambda: None, keep=True, pieces=[piece]).check([results], poison)
        for kind, fault in tally.faults.items():
            if fault.result in self._gradients:
                tally.faults[kind] = fault.replace(hint=_BACKWARD_HINT)
        return tally

    def _check_written_and_finite(self, results: Results, poison: Sequence[int]) -> Tally:
        """Check only that results are written, and are finite if the reference's are."""
        tally, drawn = Tally(), self._draw_reference(2)
        for name in self._trace.results:
            actual = as_tensor(results[name])
            tally.compared += actual.numel()
            must_be_finite = all(x[name].isfinite().all() for x in drawn)
            if actual.itemsize > 1 and holds(actual, *poison).double().mean() > 0.001:
                fault = result_fault(name, Kind.UNWRITTEN, "memory that was never written")
            elif must_be_finite and not actual.double().isfinite().all():
                fault = result_fault(name, Kind.NON_FINITE, "NaN or an infinity", "none")
            else:
                continue
            tally.faults[fault.kind] = fault
        return tally

    def examine(self, sampler: Sampler) -> Iterator[Fault]:
        """Call the sampler repeatedly, and yield the faults in its distribution and seeding.

        For a backward pass, only the gradients are examined, and only if no mask can be read.
        """
        calls = SeededCalls(sampler, 1234)  # the sampler is the implementation, and 1234 a seed
        if self._gradients:
            if not self._masked:
                yield from self._examine_gradients(calls)
            return
        size = sum(as_tensor(calls.results[0][name]).numel() for name in self._forward)
        if not size:
            return
        # A reference that makes a generator for itself gives the same draws in each call.
        if not any(step.argument("generator") for step in self._trace.random_steps):
            calls.extend_to(48 if self._thorough else 3)
        if self._check_seeding:
            # `replay` allows up to three more calls. Two calls may rightly give the same draws.
            replay = self._thorough or sampler.generator is not None
            yield from (
                result_fault(RESULT, *x) for x in calls.judge_seeding(replay, must_vary=False)
            )
        count = max(12, min(384 if self._thorough else 48, _MAX_REFERENCE_ELEMENTS // size))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(4321)
            drawn = self._draw_reference(count)
        for name, event, *sides in self._events(calls.results, drawn):
            actual, expected = (side.cpu() for side in sides)
            complaint = compare_rates(actual, expected, event)
            if complaint := complaint or compare_dependence(actual, expected):
                yield result_fault(name, *complaint)
                return

    def _events(
        self, calls: Sequence[Results], drawn: Sequence[Results]
    ) -> Iterator[tuple[str, str, torch.Tensor, torch.Tensor]]:
        """Yield yes-or-no events whose frequency can be compared between two sets of calls.

        Each is a result's name, a description, and two bool tensors with a row for each call. They
        say where the event happened in the implementation's `calls`, and in the reference's
        (`drawn`).
        """
        if masked := self._masked:
            kept = masked.high.abs() >= masked.low.abs()
            actual, expected = (
                torch.stack([(masked.read_mask(x) == kept) & ~masked.ambiguous for x in side])
                for side in (calls, drawn)
            )
            yield masked.name, "the value further from zero comes", actual, expected
            return
        for name in self._forward:
            dtype = self._trace.tensors[self._trace.results[name]].dtype
            actual = torch.stack([as_tensor(x[name]).double().cpu() for x in calls])
            expected = torch.stack([x[name].to(dtype).double().cpu() for x in drawn])
            # The first quarter of the reference's calls only sets the thresholds.
            pilot, expected = expected.tensor_split([len(expected) // 4])
            if not actual.numel():
                continue
            # The offset keeps a threshold off any frequent value, where rounding would decide.
            rounding = torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
            offset = pilot.std(0) * 0.0371 + pilot.abs().amax(0) * max(16 * rounding, 1e-4)
            ordered = pilot.sort(0).values
            for share, direction in ((0.5, 1), (0.1, -1), (0.9, 1)):
                threshold = ordered[int(share * len(ordered))] + direction * offset
                event = f"values lie above the reference's {share:.0%} quantile"
                yield name, event, actual > threshold, expected > threshold

    def _examine_gradients(self, calls: SeededCalls) -> Iterator[Fault]:
        """Compare each gradient with finite differences of the implementation, under one seed."""
        if any(self._values[index].itemsize < 4 for index in self._gradients.values()):
            reason = (
                f"{NO_BACKWARD}: those of this random op can only be checked in float32 or float64"
            )
            raise not_checked(reason, Obstacle.NO_SINGLE_ANSWER)
        first = {name: as_tensor(calls.results[0][name]) for name in self._grad_outputs}
        if not same_results(first, calls.redraw_first(self._values)):
            reason = f"{NO_BACKWARD}: torch's seed does not decide the draws"
            raise not_checked(reason, Obstacle.NO_BACKWARD)
        with torch.random.fork_rng(devices=[]):
            typical = self._reference_from(0, self._values)
            for name in self._gradients:
                mismatch = self._mismatch(name, calls.results[0], calls.redraw_first, typical)
                if mismatch:
                    self._require_smooth_reference(name, typical)
                    yield result_fault(name, Kind.WRONG_VALUE, *mismatch, _BACKWARD_HINT)

    def _reference_from(self, seed: int, values: Sequence[torch.Tensor]) -> Results:
        """Run the reference on copies of `values`, with the draws that follow `seed`."""
        torch.manual_seed(seed)
        return self._reference([x.clone() for x in values])

    def _require_smooth_reference(self, name: str, typical: Results) -> None:
        """End the case as not checked if the reference's gradient fails the same test.

        A straight-through estimator does, since its gradient is not its derivative.
        """
        for seed in range(_SMOOTHNESS_TRIALS):
            run = functools.partial(self._reference_from, seed)
            if self._mismatch(name, run(self._values), run, typical):
                reason = f"{NO_BACKWARD}: the reference's own do not match finite differences"
                raise not_checked(reason, Obstacle.NO_SINGLE_ANSWER)

    def _mismatch(
        self,
        name: str,
        results: Results,
        rerun: Callable[[Sequence[torch.Tensor]], Results],
        typical: Results,
    ) -> tuple[str, str] | None:
        """Describe a gradient and the finite difference that contradicts it, or return None.

        The input is moved along the gradient. That cannot show an element that is wrongly 0, so
        such elements are then moved along the reference's gradient.

        Parameters:
            name: The gradient among `results`.
            results: Those of one call.
            rerun: Repeats that call on other inputs, with the same draws.
            typical: The results of one call of the reference.
        """
        index = self._gradients[name]
        x = self._values[index]

        def loss(change: torch.Tensor) -> float:
            """Return the sum of each result times its `grad_output`, with the input changed."""
            values = list(self._values)
            values[index] = x + change
            changed = rerun(values)
            pairs = ((as_tensor(changed[n]), values[i]) for n, i in self._grad_outputs.items())
            return sum(float((y.double().cpu() * w.double().cpu()).sum()) for y, w in pairs)

        # The finite differences may be this far off from rounding alone.
        noise = 1e-5 * sum(float(as_tensor(results[n]).norm()) for n in self._grad_outputs)
        gradient, usual = (as_tensor(side[name]).to(x.device) for side in (results, typical))
        for along, where in ((gradient, gradient != 0), (usual, gradient == 0)):
            if not (along * where).any():
                continue
            step = _FINITE_DIFFERENCE_STEP * x.abs().mean().clamp(min=0.01) / along.abs().max()
            change = along * where * step
            claimed = float((gradient.double() * change).sum())
            measured = (loss(change) - loss(-change)) / 2
            size = float(along.double().square().sum() * step)  # of the whole derivative
            if abs(claimed - measured) > _GRADIENT_TOLERANCE * size + noise:
                actual = f"a directional derivative of {claimed:.4g}"
                return actual, f"{measured:.4g}, by finite differences under one seed"
        return None
