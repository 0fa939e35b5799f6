"""An aten overload whose cases are calls that were captured from a running program.

A large call is cut along independent axes (its `cuts`), such as its batch, and only parts of it are
judged. `inputs.captured(case)` is the stored call that a case names.
"""

import copy
import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import torch

from ...inputs.call import tensors_in
from ...judging.oracles.nan_reach import nan_reach
from ...judging.oracles.oracle import Oracle, Results, Tolerance
from ...judging.oracles.shadow import ShadowOracle
from ...judging.prepared_case import CPU, PreparedCase
from ...model.case import Case
from ...model.faults import NO_ROOM, Obstacle, not_checked
from ..aten import families, schemas
from ..aten.families import Family
from ..aten.op import AtenOp
from ..aten.prepared_case import PreparedAtenCase
from ..tracer.harness_capture.operators import operator_of
from ..tracer.harness_capture.reductions import sums_of
from .function import CapturedSpec
from .inputs import CapturedInputs
from .reductions import oracle_from_sums
from .references import reference_for

_MOST_ELEMENTS_IN_A_PART = 2**26
_MOST_SHADOWED = 2**20  # a larger reduction to one number is judged from its float64 sums


class _PreparedCapturedCase(PreparedAtenCase):
    spec: "CapturedAtenOp"

    @functools.cached_property
    def values(self) -> list[torch.Tensor]:
        # They are made on the CPU, since the device's own aten may be what is under test.
        return self.spec.inputs.make_tensors(self.case, CPU)

    @functools.cached_property
    def unspecified(self) -> Collection[str]:
        """Return the names of the results that are not judged."""
        # Some results depend on more than the stored part. A plain reference itself gives None for
        # those that PyTorch leaves unspecified.
        unjudged = self.spec.inputs.captured(self.case).unjudged
        return {*unjudged, *(() if self.spec.plain_reference else super().unspecified)}


class CapturedAtenOp(CapturedSpec, AtenOp):  # type: ignore[misc]
    """An overload whose cases are captured calls.

    Attributes:
        why_left_out: Why the catalogue does not judge the overload, if that is so.
        plain_reference: A reference in plain PyTorch, or None if the CPU's own kernel will do.
    """

    prepared_case_type = _PreparedCapturedCase

    def __init__(self, name: str, inputs: CapturedInputs) -> None:
        AtenOp.__init__(self, name)
        self.inputs, self.plain_reference = inputs, reference_for(self.op)
        self.why_left_out = "" if self.plain_reference else families.why_left_out(name)

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """Call the overload. On the CPU, plain PyTorch may stand in for a fused one."""
        if self.plain_reference and all(x.is_cpu or x.is_meta for x in tensors_in((args, kwargs))):
            return self.plain_reference(*args, **kwargs)
        return self.op(*args, **kwargs)

    def adapt(self, implementation: Any) -> Any:
        """Adapt it as for any aten op, unless the overload returns nothing."""
        return AtenOp.adapt(self, implementation) if self.op._schema.returns else implementation

    def is_random(self, case: Case) -> bool:
        """Return whether the call draws random numbers, so that one result cannot be judged."""
        if self.family != Family.RANDOM:
            return False
        named = schemas.by_name(self.op, *self.inputs.call(case).described())
        return named.get("train") is not False and named.get("training") is not False

    def _reference(self, prepared: PreparedCase, tensors: list[torch.Tensor]) -> Results:
        """Return the reference's results by name, for the whole call's tensors or a part's."""
        if (captured := self.inputs.captured(prepared.case)).cuts:  # the tensors may be a part
            leaves = captured.with_result_sizes(prepared.call.leaves, [x.shape for x in tensors])
            prepared = copy.copy(prepared)
            prepared.call = self.inputs.arrange(prepared.case, leaves)
        returns = len(self.op._schema.returns)
        # `AtenOp` calls the overload's variant that writes no argument, as `add` for `add_`. That
        # will do only if the op returns all that it writes.
        if not self.plain_reference and returns and returns >= len(schemas.written_names(self.op)):
            return AtenOp._reference(self, prepared, tensors)
        args, kwargs = prepared.call.bind(tensors, None, CPU)
        return prepared.results(self.reference(*args, **kwargs), tensors)

    def _precision(self, prepared: PreparedCase) -> tuple[str, ...]:
        """Return the reduced precisions that aten uses for the op, or that the program allowed."""
        allowed = self.inputs.captured(prepared.case).precision
        return (*AtenOp._precision(self, prepared), *allowed)

    def oracle(self, prepared: PreparedCase, tolerance: Tolerance) -> Oracle:
        """Return the oracle for a call, which quotes no private value.

        A random op has its usual oracle. A large reduction to one number is judged from float64
        sums of its input. Any other call is judged by shadows, a part at a time if it was cut.
        """
        if self.family == Family.RANDOM:
            return self.hiding_private_values(
                AtenOp.oracle(self, prepared, tolerance), prepared.case
            )
        # `is_summed` marks a reduction over the axes that were cut, so no part can be judged alone.
        if self.inputs.captured(prepared.case).is_summed and prepared.elements > _MOST_SHADOWED:
            named = schemas.by_name(self.op, *prepared.call.bind(prepared.values, None, CPU))
            # If aten's own CPU kernel is under test, it may add one term at a time.
            is_serial = tolerance.is_reference and not prepared.adapter.on_gpu
            sums = sums_of(operator_of(self.op).base_name, named, is_serial)
            return self.hiding_private_values(
                oracle_from_sums(prepared, sums, tolerance.scale), prepared.case
            )
        parts = list(self.inputs.parts_of(prepared))
        if any(x.numel() > _MOST_ELEMENTS_IN_A_PART for x in parts[0].values):
            raise not_checked(f"{NO_ROOM}: the reference's shadows are on the CPU", Obstacle.MEMORY)
        precision = (*tolerance.precision, *self._precision(prepared))
        reference = functools.partial(self._reference, prepared)
        # A NaN in the input was made by an earlier call, and a fused kernel may spread it further.
        reach = functools.partial(
            nan_reach, reference, reference, prepared.values, len(parts[0].values)
        )
        oracle = ShadowOracle(
            reference,
            lambda: parts,
            dataclasses.replace(tolerance, precision=precision),
            prepared.device_results,
            prepared.keep,
            nan_reach=reach if self.plain_reference else None,
        )
        return self.hiding_private_values(oracle, prepared.case)

    def oracle_bytes(self, case: Case) -> int:
        return 0 if self.inputs.captured(case).cuts else AtenOp.oracle_bytes(self, case)
