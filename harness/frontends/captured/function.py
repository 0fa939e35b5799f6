"""A user's op whose cases are real calls of its function."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...judging.contract import Contract
from ...judging.oracles.oracle import Oracle, Tolerance
from ...judging.oracles.values import ValueOracle
from ...judging.prepared_case import CPU, PreparedCase
from ...judging.spec import Arithmetic, Spec
from ...model.case import Case
from ..user.op import Op
from .inputs import CapturedInputs

_MOST_WORK_TRIED_ON_CPU = 2**19  # in terms that the reference computes, roughly


class CapturedSpec(Spec):
    """What the ops with captured calls have in common.

    Attributes:
        is_private: Whether a fault must quote no value that comes from a captured tensor.
    """

    inputs: CapturedInputs
    strict_refusals = False  # an implementation need not raise wherever the reference does
    is_private = True

    def may_change_result_types(self, prepared: PreparedCase) -> bool:
        """Return True, as if other values could change the results' shapes.

        The harness then does not repeat the call on a second set of values, which a real call
        lacks.
        """
        return True

    def gradient_cases(self) -> Mapping[Case, bool]:
        return {}

    def hiding_private_values(self, oracle: Oracle, case: Case) -> Oracle:
        """Return the oracle, made to keep private values out of its faults."""
        if isinstance(oracle, ValueOracle):
            oracle.quotes_values = not self.hides_values(case)
        return oracle

    def hides_values(self, case: Case) -> bool:
        return self.is_private and self.inputs.uses_captured_values(case)


class _PreparedOnItsDevice(PreparedCase):
    """A call whose reference may hold tensors of its own on the device, as a test's often does."""

    @functools.cached_property
    def contract(self) -> Contract:
        """Return the contract on the device, and note whether the CPU can run the reference too."""
        contract = self._contract_on(self.adapter.device)
        # The CPU computes a small call's error bound faster than a GPU can launch the kernels.
        is_small = self.spec.inputs.work(self.case) <= _MOST_WORK_TRIED_ON_CPU
        if self.adapter.on_gpu and is_small and not torch._C._is_any_autocast_enabled():
            # `_observe` runs the reference on a device, and returns its contract and its result.
            self.runs_on_cpu = not contract.raises and self._observe(CPU)[0] == contract
        return contract


class CapturedFunction(CapturedSpec):
    """An `Op` with real calls in place of the inputs that it describes.

    Parameters:
        in_a_test: Whether the call is the caller's own, in this process, as for `assert_matches`.
    """

    grad_output_values = Op.grad_output_values  # the input distribution of `grad_output`

    def __init__(self, op: Op, inputs: CapturedInputs, in_a_test: bool = False) -> None:
        self._op = copy.copy(op)
        self._op.inputs = self.inputs = inputs  # type: ignore[misc]
        self.name, self.aliases = op.name, op.aliases
        self.function, self.file = op.function, op.file
        self.is_private = not in_a_test
        self.prepared_case_type = _PreparedOnItsDevice if in_a_test else None

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        return self._op.reference(*args, **kwargs)

    def for_compiler(self) -> Callable[..., Any]:
        return self._op.for_compiler()

    def adapt(self, implementation: Any) -> Callable[..., Any]:
        return self._op.adapt(implementation)

    def oracle(self, prepared: PreparedCase, tolerance: Tolerance) -> Oracle:
        return self.hiding_private_values(self._op.oracle(prepared, tolerance), prepared.case)

    def oracle_bytes(self, case: Case) -> int:
        return self._op.oracle_bytes(case)

    def arithmetic(self, prepared: PreparedCase) -> Arithmetic | None:
        return self._op.arithmetic(prepared)

    def has_gradient(self, case: Case) -> bool:
        return any(tensor.requires_grad for tensor in self.inputs.captured(case).tensors)
