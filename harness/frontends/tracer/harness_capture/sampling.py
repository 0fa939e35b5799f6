"""Choosing the calls to capture. Each gets a priority, by which it is later judged too.

A call has unusual values if one of its tensors sets a new extreme among the calls of its signature:
a higher maximum, a lower minimum, a much smaller magnitude, or a first NaN or infinity. So if a
kernel is wrong only above some value, the first call with such a value is captured.

Calls have the same signature if they agree in op, shapes, strides, dtypes and options. A `Range` is
a tensor's lowest and highest value, which are both NaN if any element is. A `module` is the name of
the `nn.Module` in which a call is made.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from .host import Range

# After this many calls with unusual values, a new extreme must beat the last by a growing margin.
_CALLS_WITHOUT_MARGIN = 12
_MARGIN_STEP, _WIDEST_MARGIN = 1.25, 4.0
_SMALLER = 4.0  # a magnitude is much smaller from this factor on
# The most calls of the priority `ANY_SMALL_CALL`, and the most elements in a tensor of one.
_MOST_SMALL_CALLS, _SMALL_CALL_ELEMENTS = 1500, 2**16


class Priority(enum.IntEnum):
    """Why a call is captured, the most pressing reason first."""

    # The first call of its op and dtypes, or the first of its signature to make a NaN or infinity.
    FIRST = 0
    NEW_SIGNATURE = 1
    UNUSUAL_VALUES = 2
    NEW_MODULE_OR_STEP = 3  # the first of its signature in a module, or its 2nd, 4th, 8th and so on
    ANY_SMALL_CALL = 4  # any small call, so that a small program is judged whole


# Calls of each priority are captured until this share of the time or of the disk is spent. Judging
# a call takes several times as long as storing it, so with larger shares for the last two
# priorities, their calls would never be judged.
BUDGET_SHARES = (1.0, 0.9, 0.7, 0.12, 0.08)
OVER_BUDGET = "the budget of time or disk was spent"


@dataclass
class _Extremes:
    """The extreme values that one tensor has had in the captured calls of a signature."""

    highest: float = -math.inf
    lowest: float = math.inf
    smallest: float = math.inf  # the lowest magnitude that a whole tensor has had
    has_had_nan: bool = False

    def is_beaten(self, low: float, high: float, margin: float) -> bool:
        """Return whether this range has a new extreme. `margin` is a factor of at least 1."""
        if math.isnan(high):
            return not self.has_had_nan
        is_higher = high > 0 and high > self.highest * margin
        is_lower = low < 0 and low < self.lowest * margin
        return is_higher or is_lower or max(-low, high) * _SMALLER < self.smallest

    def update(self, low: float, high: float) -> None:
        if math.isnan(high):
            self.has_had_nan = True
        else:
            self.highest, self.lowest = max(self.highest, high), min(self.lowest, low)
            self.smallest = min(self.smallest, max(-low, high))


@dataclass
class Signature:
    """What has been captured of the calls with one op, shapes, strides, dtypes and options."""

    number: int
    op_and_dtypes: object
    calls: int = 0
    is_captured: bool = False
    unusual_calls: int = 0  # those that were captured for their unusual values
    modules: set[str] = field(default_factory=set)  # the modules in which a call was captured
    extremes: dict[str, _Extremes] = field(default_factory=dict)
    has_made_non_finite: bool = False

    def has_new_extreme(self, side: str, ranges: Sequence[Range]) -> bool:
        """Return whether the ranges of the "inputs", or of the "results", are unusual."""
        excess = max(self.unusual_calls - _CALLS_WITHOUT_MARGIN, 0)
        margin = min(_MARGIN_STEP ** min(excess, 10), _WIDEST_MARGIN)
        return any(
            self.extremes.setdefault(f"{side}{index}", _Extremes()).is_beaten(*each, margin)
            for index, each in enumerate(ranges)
        )

    def note_values(self, side: str, ranges: Sequence[Range]) -> None:
        """Update the extremes with the ranges of a call's "inputs", or of its "results"."""
        for index, each in enumerate(ranges):
            self.extremes.setdefault(f"{side}{index}", _Extremes()).update(*each)


def are_finite(ranges: Sequence[Range]) -> bool:
    return all(math.isfinite(low) and math.isfinite(high) for low, high in ranges)


class Sampler:
    """Gives each call its priority, or None if there is no reason to capture it."""

    def __init__(self) -> None:
        self._captured_ops: set[object] = set()
        self._small_calls = 0

    def is_first(self, signature: Signature) -> bool:
        """Return whether no call with this op and these dtypes has been captured yet."""
        return signature.op_and_dtypes not in self._captured_ops

    def by_inputs(
        self, signature: Signature, module: str, elements: int, inputs: Sequence[Range]
    ) -> Priority | None:
        """Return the priority of capturing a call, going by its inputs, or None to skip it."""
        if self.is_first(signature):
            return Priority.FIRST
        if not signature.is_captured:
            return Priority.NEW_SIGNATURE
        if signature.has_new_extreme("inputs", inputs):
            return Priority.UNUSUAL_VALUES
        if module not in signature.modules or signature.calls.bit_count() == 1:
            return Priority.NEW_MODULE_OR_STEP
        is_small = elements <= _SMALL_CALL_ELEMENTS and self._small_calls < _MOST_SMALL_CALLS
        return Priority.ANY_SMALL_CALL if is_small else None

    def by_results(
        self, signature: Signature, inputs: Sequence[Range], results: Sequence[Range]
    ) -> Priority | None:
        """Return the priority of capturing a call, going by its results, or None to skip it."""
        if are_finite(inputs) and not (are_finite(results) or signature.has_made_non_finite):
            return Priority.FIRST
        return Priority.UNUSUAL_VALUES if signature.has_new_extreme("results", results) else None

    def note_chosen(self, signature: Signature, module: str, inputs: Sequence[Range]) -> None:
        """Note that a call will be captured, so that others like it no longer count as new."""
        self._captured_ops.add(signature.op_and_dtypes)
        signature.is_captured = True
        signature.modules.add(module)
        signature.note_values("inputs", inputs)

    def note_captured(
        self,
        signature: Signature,
        priority: Priority,
        module: str,
        inputs: Sequence[Range],
        results: Sequence[Range],
    ) -> None:
        """Update the counts and value ranges that decide which later calls are captured."""
        self.note_chosen(signature, module, inputs)
        self._small_calls += priority is Priority.ANY_SMALL_CALL
        signature.unusual_calls += priority is Priority.UNUSUAL_VALUES
        signature.has_made_non_finite |= are_finite(inputs) and not are_finite(results)
        signature.note_values("results", results)
