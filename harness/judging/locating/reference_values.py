"""Finding where a kernel's intermediate values part from those of the reference.

On random inputs, two computations give the same float only if they compute the same thing. So a
value that the reference has too is right, and so is all that it was computed from.

A `PreparedCase` is one case with its tensors. `TapeEvidence` holds the operations that the kernels
ran on it in Triton's interpreter, and which of them the worst wrong element was computed from.
"""

import contextlib
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ...devices.triton_internals.interpreting.tape import Operation, TooLongError, Value
from ..oracles.decompositions import decomposition_of
from ..oracles.trace import QuietMode
from ..prepared_case import CPU, PreparedCase
from .dependencies import producers_behind
from .evidence import MOVES, TapeEvidence

_NEAR = 4e-6  # two floats are the same if they differ by less than this share
_MOST_VALUES = 40_000  # among more, nearly any float has a match


class _Intermediates(QuietMode):
    """Keeps the results of a reference's aten ops. Raises TooLongError after `most` ops."""

    def __init__(self, most: float) -> None:
        super().__init__()
        self.floats: list[np.ndarray] = []
        self.ops, self._most = 0, most

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an op, decomposed if possible, and keep the magnitudes of its float results."""
        if decomposition := decomposition_of(func):
            with self:
                if (result := decomposition(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        self.ops += 1
        if self.ops > self._most:
            raise TooLongError
        result = func(*args, **(kwargs or {}))
        for x in () if func.is_view else tree_leaves(result):
            if torch.is_tensor(x) and x.is_floating_point() and x.numel() <= _MOST_VALUES:
                self.floats.append(x.detach().double().abs().flatten().numpy())
        return result


def _run_reference(prepared: PreparedCase, most_ops: float) -> _Intermediates:
    """Run the reference on the CPU, and return what it computed until it ended or raised."""
    tensors, mode = prepared.tensors(CPU, "contiguous"), _Intermediates(most_ops)
    with contextlib.suppress(Exception, TooLongError), torch.random.fork_rng(devices=[]), mode:
        prepared.reference(tensors)
    return mode


def reference_ops(prepared: PreparedCase, most: float) -> int:
    """Return how many aten ops the reference runs, counting no further than one past `most`."""
    return _run_reference(prepared, most).ops


class Agreement:
    """Which of the steps behind the wrong element compute a value that the reference has too.

    Attributes:
        cleared: The operations that such a value is computed from, which must be right.
        parting: The first operations whose results the reference lacks.
        before_parting: The operations that `parting` is computed from, except the cleared ones.
    """

    def __init__(self, evidence: TapeEvidence, prepared: PreparedCase) -> None:
        computed = np.unique(np.concatenate([[0.0], *_run_reference(prepared, 5000).floats]))
        inputs = [
            x.double().abs().flatten().numpy() for x in prepared.values if x.is_floating_point()
        ]
        self._known = np.setdiff1d(computed, np.concatenate([[], *inputs]))
        self.cleared: set[Operation] = set()
        self.parting: set[Operation] = set()
        self.before_parting: set[Operation] = set()
        if len(self._known) > _MOST_VALUES or prepared.case.dtype not in ("float32", "float64"):
            return
        agreeing, differing = [], set[Operation]()
        for operation, lanes in reversed(evidence.lanes.items()):
            operands = [x for x in operation.inputs if isinstance(x, Value)]
            if not operation.outputs or not operation.outputs[0].dtype.startswith("fp"):
                continue
            is_tainted = any(x.producer in differing for x in operands)
            values = np.unique(np.abs(operation.outputs[0].numbers[lanes]))
            floats = [np.abs(x.numbers).ravel() for x in operands if x.dtype.startswith("fp")]
            # A constant, or a value that is only passed on, shows nothing.
            values = np.setdiff1d(
                values[values != np.round(values, 3)], np.concatenate([[0], *floats])
            )
            if operation.name in MOVES or operation in evidence.accesses or not values.size:
                if is_tainted:
                    differing.add(operation)
            elif self._are_known(values):
                agreeing.append(operation)
            else:
                differing.add(operation)
        self.cleared = producers_behind(x for operation in agreeing for x in operation.inputs)
        differing -= self.cleared
        for operation in differing:
            if not any(getattr(x, "producer", None) in differing for x in operation.inputs):
                self.parting.add(operation)
        self.before_parting = (
            producers_behind(x for y in self.parting for x in y.inputs) - self.cleared
        )

    def _are_known(self, values: np.ndarray) -> bool:
        """Return whether the reference computes each of these magnitudes too, to within `_NEAR`."""
        low = np.searchsorted(self._known, values * (1 - _NEAR))
        return bool((np.searchsorted(self._known, values * (1 + _NEAR)) > low).all())
