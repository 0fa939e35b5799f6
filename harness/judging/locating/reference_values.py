"""Finding where a kernel's intermediate values diverge from those of the reference.

On random inputs, two computations give the same float only if they compute the same thing. So a
value that the reference has too is right, and so is all that it was computed from.

`TraceEvidence` holds the operations that the kernels ran in Triton's interpreter, and which of them
the worst wrong element was computed from.
"""

import contextlib
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ...devices.triton_internals.interpreting.kernel_trace import Operation, TooLongError, Value
from ..oracles.decompositions import decomposition_of
from ..oracles.trace import QuietMode
from ..prepared_case import CPU, PreparedCase
from .dependencies import producers_behind
from .evidence import DATA_MOVEMENTS, TraceEvidence

_RTOL = 4e-6  # two floats are the same if they differ by less than this share
_MAX_VALUES = 40_000  # among more, nearly any float has a match


class _Intermediates(QuietMode):
    """Keeps the results of a reference's aten ops. Raises TooLongError after `max_ops` ops."""

    def __init__(self, max_ops: float) -> None:
        super().__init__()
        self.floats: list[np.ndarray] = []
        self.ops, self._max_ops = 0, max_ops

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an op, decomposed if possible, and keep the magnitudes of its float results."""
        if decomposition := decomposition_of(func):
            with self:
                if (result := decomposition(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        self.ops += 1
        if self.ops > self._max_ops:
            raise TooLongError
        result = func(*args, **(kwargs or {}))
        for x in () if func.is_view else tree_leaves(result):
            if torch.is_tensor(x) and x.is_floating_point() and x.numel() <= _MAX_VALUES:
                self.floats.append(x.detach().double().abs().flatten().numpy())
        return result


def _run_reference(prepared: PreparedCase, max_ops: float) -> _Intermediates:
    """Run the reference on the CPU, and return what it computed until it ended or raised."""
    tensors, mode = prepared.tensors(CPU, "contiguous"), _Intermediates(max_ops)
    with contextlib.suppress(Exception, TooLongError), torch.random.fork_rng(devices=[]), mode:
        prepared.reference(tensors)
    return mode


def count_reference_ops(prepared: PreparedCase, max_ops: float) -> int:
    """Return how many aten ops the reference runs, counting no further than one past `max_ops`."""
    return _run_reference(prepared, max_ops).ops


class ReferenceAgreement:
    """Which of the steps behind the wrong element compute a value that the reference has too.

    All three sets stay empty if the dtype is neither float32 nor float64, or if the reference has
    so many values that a match would prove nothing.

    Attributes:
        known_right: The operations that such a value is computed from, which must be right.
        diverging: The first operations whose results the reference lacks.
        before_diverging: The operations that `diverging` is computed from, if not known right.
    """

    def __init__(self, evidence: TraceEvidence, prepared: PreparedCase) -> None:
        computed = np.unique(np.concatenate([[0.0], *_run_reference(prepared, 5000).floats]))
        inputs = [
            x.double().abs().flatten().numpy() for x in prepared.values if x.is_floating_point()
        ]
        self._reference_values = np.setdiff1d(computed, np.concatenate([[], *inputs]))
        self.known_right: set[Operation] = set()
        self.diverging: set[Operation] = set()
        self.before_diverging: set[Operation] = set()
        has_narrow_dtype = prepared.case.dtype not in ("float32", "float64")
        if len(self._reference_values) > _MAX_VALUES or has_narrow_dtype:
            return
        agreeing, differing = [], set[Operation]()
        for operation, lanes in reversed(evidence.lanes.items()):
            operands = [x for x in operation.inputs if isinstance(x, Value)]
            if not operation.outputs or not operation.outputs[0].dtype.startswith("fp"):
                continue
            # A value's `producer` is the operation that computed it, and `numbers` are its elements
            # as float64.
            has_differing_operand = any(x.producer in differing for x in operands)
            values = np.unique(np.abs(operation.outputs[0].numbers[lanes]))
            floats = [np.abs(x.numbers).ravel() for x in operands if x.dtype.startswith("fp")]
            # A constant, or a value that is only passed on, shows nothing.
            values = np.setdiff1d(
                values[values != np.round(values, 3)], np.concatenate([[0], *floats])
            )
            if (
                operation.name in DATA_MOVEMENTS
                or operation in evidence.accesses
                or not values.size
            ):
                if has_differing_operand:
                    differing.add(operation)
            elif self._are_in_reference(values):
                agreeing.append(operation)
            else:
                differing.add(operation)
        self.known_right = producers_behind(x for operation in agreeing for x in operation.inputs)
        differing -= self.known_right
        for operation in differing:
            if not any(getattr(x, "producer", None) in differing for x in operation.inputs):
                self.diverging.add(operation)
        self.before_diverging = (
            producers_behind(x for y in self.diverging for x in y.inputs) - self.known_right
        )

    def _are_in_reference(self, values: np.ndarray) -> bool:
        """Return whether the reference computes each of these magnitudes too, to within `_RTOL`."""
        low = np.searchsorted(self._reference_values, values * (1 - _RTOL))
        return bool((np.searchsorted(self._reference_values, values * (1 + _RTOL)) > low).all())
