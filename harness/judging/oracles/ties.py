"""References whose later steps depend on what `topk` or `sort` picks among equal values.

An MoE router may send a token to either of two experts with the same score, or with scores that
differ only by rounding. The reference is run again with each such choice, and only the elements
that then change get a wide bound. So one tied token does not stop the others from being judged.

A "selection" is such a `topk` or `sort` among the reference's aten calls, and a "tie" is a group of
values that it may order either way. A tie is rotated by shifting its members' places cyclically.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from . import steps
from .oracle import Results
from .trace import Reference, Step, record

_SMALL_TIE = 64  # in a tie of up to this many values, every rotation is tried
_MAX_ROTATIONS = 320
# Further runs in which each tie is rotated at random, for results that add up several rows.
_RANDOM_CHOICES = 8


class OtherChoices:
    """The results that a reference gives if its selections break their ties in other ways.

    Args:
        reference, values: The reference and its inputs.
        margins: For each selection in the order of the trace, the rounding error of each value
            that it chooses from. It is None for a selection whose ties do not matter.

    Attributes:
        is_complete: After `results`, whether each tied value has been picked.
    """

    def __init__(
        self,
        reference: Reference,
        values: Sequence[torch.Tensor],
        margins: Sequence[torch.Tensor | None],
    ) -> None:
        self._reference, self._values, self._margins = reference, values, margins
        self._largest_tie = 1
        self._fewest_picked = sys.maxsize  # the fewest values that are picked from a larger tie
        self.is_complete = True

    def results(self) -> Iterator[tuple[Results, Results]]:
        """Yield the usual results beside those of each other choice, if anything is tied."""
        first = self._run(rotation=0)
        if self._largest_tie == 1:
            return
        rotations = [
            *range(1, min(self._largest_tie, _SMALL_TIE)),
            *range(_SMALL_TIE, self._largest_tie, self._fewest_picked),
        ]
        self.is_complete = len(rotations) <= _MAX_ROTATIONS
        usual = self._run(rotation=None)
        yield usual, first
        for rotation in rotations if self.is_complete else rotations[:_SMALL_TIE]:
            yield usual, self._run(rotation)
        for seed in range(1, _RANDOM_CHOICES + 1):
            yield usual, self._run(0, seed)

    def _run(self, rotation: int | None, seed: int = 0) -> Results:
        """Run the reference with the values in each tie rotated, or at random if there is a seed.

        With no `rotation`, aten breaks the ties.
        """
        margins, results = iter(self._margins), dict[str, Any]()

        def choose(step: Step, candidates: torch.Tensor) -> torch.Tensor | None:
            """Return the indices that the next selection must pick, or None to leave it to aten."""
            margin = next(margins, None)
            if rotation is None or margin is None or not candidates.numel():
                return None
            if margin.shape != candidates.shape:  # an earlier choice has changed its shape
                margin = torch.zeros_like(candidates, dtype=torch.float64)
            return self._picks(step, candidates, margin, rotation, seed)

        def keep_results(tensors: list[torch.Tensor]) -> Mapping[str, Any]:
            results.update(self._reference(tensors))
            return results

        record(keep_results, self._values, choose)
        return results

    def _picks(
        self, step: Step, candidates: torch.Tensor, margin: torch.Tensor, rotation: int, seed: int
    ) -> torch.Tensor:
        """Return the indices that a selection gives if its tied values change places.

        Neighbours in sorted order are tied if they are closer than their `margin`s together. Each
        tie is rotated by `rotation` places, or at random if `seed` is not 0. The size of the
        largest tie is recorded.
        """
        dim = step.argument("dim", -1)
        descending = bool(step.argument("largest") or step.argument("descending"))
        wide = candidates.double() if candidates.is_floating_point() else candidates.long()
        ordered, order = wide.movedim(dim, -1).sort(dim=-1, descending=descending, stable=True)
        margin = margin.movedim(dim, -1).gather(-1, order)
        before, after = ordered[..., :-1], ordered[..., 1:]
        is_tied = (before == after) | ((after - before).abs() < margin[..., :-1] + margin[..., 1:])
        is_tied |= before.isnan() & after.isnan()
        # For each place in sorted order: the number of its tie, and that tie's start and size.
        ties = torch.nn.functional.pad((~is_tied).cumsum(-1), (1, 0)).contiguous()
        starts = torch.searchsorted(ties, ties)
        sizes = torch.searchsorted(ties, ties, right=True) - starts
        shifts: Any = rotation
        if seed:
            generator = torch.Generator(ties.device).manual_seed(seed)
            shifts = torch.randint(2**30, ties.shape, generator=generator, device=ties.device)
            shifts = shifts.gather(-1, starts)
        places = torch.arange(ties.shape[-1], device=ties.device)
        picked = order.gather(-1, starts + (places - starts + shifts) % sizes)
        taken = slice(step.argument("k")) if step.name == "topk" else slice(None)
        if sizes[..., taken].numel():
            self._largest_tie = max(self._largest_tie, int(sizes[..., taken].max()))
        in_large_ties = starts[..., taken][sizes[..., taken] > _SMALL_TIE]
        if in_large_ties.numel():
            picked_count = picked[..., taken].shape[-1] - int(in_large_ties.max())
            self._fewest_picked = min(self._fewest_picked, picked_count)
        return picked[..., taken].movedim(-1, dim).contiguous()


def selections_with_any_tie_order(analysis: steps.TraceAnalysis) -> list[Step]:
    """Return the selections that may break a tie either way, and whose indices later steps use."""
    return [
        step
        for step in dict.fromkeys(analysis.selections.values())
        if step.picked is not None  # only a `topk` or a `sort` has these indices
        and not steps.picks_first_of_ties(step)
        and analysis.feeds_other_steps(step)
    ]
