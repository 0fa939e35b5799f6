"""Calling an implementation on tensors of many GB, in the interpreter and with no such memory.

The tensors are hollow, so the host code runs as it would on a GPU, and chooses its real grids and
strides. Only a few programs of each launch then run, which shows whether their offsets overflow.

A hollow tensor reads as zeros. A call's footprint lists the sizes of its tensors and grids.
"""

import collections
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec import UNSET
from torch.utils._pytree import tree_leaves

from ...devices.triton_internals.interpreting.kernel_trace import users_lines
from ...devices.triton_internals.interpreting.poison import LoadPoison
from ...devices.triton_internals.interpreting.program_choice import ProgramChoice
from ...devices.vendors.limits import Limit
from ...inputs.call import tensors_in
from ...inputs.hollow import HollowTensors, hollow, is_large
from ...inputs.layouts import place
from ...inputs.parameters import Domain
from ...model.case import GRADIENT, Case
from ...model.faults import (
    CaseEndedError,
    Fault,
    Flag,
    Kind,
    Obstacle,
    Outcome,
    Status,
    harness_work,
    not_checked,
    outcome_of,
    skipped,
)
from ..checks.calls import FunctionUnderTest, LaunchRefusedError, attempt
from ..checks.guards import custom_op_key
from ..checks.places import place_of
from ..gradient_case import PreparedGradientCase
from ..oracles.steps import UNWRITTEN
from ..prepared_case import CPU

_MAX_HOST_OPS = 4000  # host code with more aten calls than this is taken to loop over a size
_MAX_TENSORS_PER_LINE = 3  # in a footprint; a loop frees the tensors of its earlier passes
_MAX_PLACES = 24  # the source lines that a fault lists


@dataclass
class Footprint:
    """The tensors that a call is given or makes, and its grids, each under a key for its origin.

    Each tensor is recorded as its shape, its bytes per element, and whether it may hold indices.
    """

    tensors: dict[str, tuple[tuple[int, ...], int, bool]] = field(default_factory=dict)
    grids: dict[str, tuple[int, ...]] = field(default_factory=dict)
    failure: str = ""  # why the call ended before its first launch, if it did

    def add(self, key: str, tensor: torch.Tensor, holds_indices: bool) -> None:
        self.tensors[key] = tuple(tensor.shape), tensor.itemsize, holds_indices


class _HostCodeMode(HollowTensors):
    """Runs the user's host code on hollow tensors, and adds those that it makes to a footprint."""

    def __init__(self, footprint: Footprint) -> None:
        super().__init__()
        self._footprint, self._made = footprint, collections.Counter[str]()
        self._ops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an op on hollow tensors, and record each new tensor under the line that made it."""
        if key := custom_op_key(func, args, CPU):
            with self:
                return func.redispatch(torch._C.DispatchKeySet(key), *args, **(kwargs or {}))
        self._ops += 1
        if self._ops > _MAX_HOST_OPS:
            raise not_checked("its host code loops over these sizes")
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func.overloadpacket.__name__ in UNWRITTEN and not is_large(result):
            result.zero_()  # the program that writes it may not run, and it may hold a size
        if not (func.is_view or func._schema.is_mutable):
            origin = f"{func} {list(users_lines(sys._getframe()))}"
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                self._made[origin] += 1
                if self._made[origin] <= _MAX_TENSORS_PER_LINE:
                    self._footprint.add(f"{origin} {self._made[origin]}", tensor, False)
        return result


def _hollow(shape: Any, dtype: torch.dtype) -> torch.Tensor:
    return hollow(shape, place(shape, "contiguous").strides, dtype)


def _make_inputs(
    under_test: FunctionUnderTest, case: Case, footprint: Footprint
) -> list[torch.Tensor]:
    """Return the call's tensors, and add them to `footprint`.

    Integer tensors that may decide an address have valid values. All others are hollow.
    """
    inputs, tensors = under_test.spec.inputs, []
    parameters = {
        parameter.name: parameter for parameter in inputs.signature(case).tensors_of(case)
    }
    for index, arg in enumerate(inputs.call(case).tensors):
        dtype, parameter = getattr(torch, arg.dtype), parameters.get(arg.name)
        # Integers are data if any value is valid, or if they are a module's parameter or buffer.
        is_data = parameter and parameter.domain in (Domain.ANY, Domain.NUMBERS, Domain.STATE)
        # An argument that the op only writes has no input distribution (`values`).
        holds_indices = dtype in (torch.int32, torch.int64) and bool(arg.values) and not is_data
        if not holds_indices:
            tensors.append(_hollow(arg.shape, dtype))
        else:
            with HollowTensors():
                if parameter:
                    tensors.append(inputs.make_tensor(case, parameter, index, CPU).contiguous())
                else:  # an aten op's backward takes the indices that its forward op gives
                    tensors.append(inputs.make_tensors(case, CPU)[index].contiguous())
        footprint.add(arg.name, tensors[-1], holds_indices)
    return tensors


def _runner_for(
    under_test: FunctionUnderTest, case: Case, footprint: Footprint
) -> Callable[[], None]:
    """Return a function that makes the forward pass and, for a gradient case, the backward pass."""
    with harness_work("make inputs of these sizes"):
        tensors = _make_inputs(under_test, case, footprint)
    differentiated: Sequence[int] = ()
    changed: Sequence[int] = ()
    if case.scenario == GRADIENT:
        small = under_test.spec.inputs.miniature(case).replace(invariant="")
        prepared = PreparedGradientCase(under_test.spec, small, under_test.adapter)
        differentiated = prepared.differentiated_inputs
        changed = prepared.forward.contract.effects.changes

    def run() -> None:
        leaves = [tensors[index].requires_grad_() for index in differentiated]
        for index in changed:  # a leaf may not be changed in place
            tensors[index] = tensors[index].clone()
        generator = under_test.adapter.new_generator()
        args, kwargs = under_test.spec.inputs.call(case).bind(tensors, generator, CPU)
        if outputs := [
            x for x in tensors_in(under_test.function(*args, **kwargs)) if x.requires_grad
        ]:
            grad_outputs = [torch.zeros_like(output) for output in outputs]
            torch.autograd.grad(outputs, leaves, grad_outputs, allow_unused=True)

    return run


def footprint_of(under_test: FunctionUnderTest, case: Case) -> Footprint:
    """Run only the host code of a call, and return the tensors and grids that it uses.

    If the host code raises, the footprint has those that came before the exception.
    """
    from ...devices.triton_internals.launch_log import logging_launches

    footprint = Footprint()
    no_programs = ProgramChoice(lambda grid, tensors: ())
    with logging_launches() as launches, no_programs:
        try:
            run = _runner_for(under_test, case, footprint)
            with attempt(under_test), _HostCodeMode(footprint):
                run()
        except CaseEndedError as ended:  # a later step may fail on the zeros that it is given
            footprint.failure = "" if launches else _reason_for(ended)
    footprint.grids = {f"{launch.kernel} {launch.callers}": launch.grid for launch in launches}
    return footprint


def _reason_for(ended: CaseEndedError) -> str:
    """Return the reason why a case ended early, or else the text of its first fault."""
    return ended.outcome.reason or ended.outcome.faults[0].actual


def _overflow_fault(overflows: Any) -> Fault:
    """Return one fault for all the lines that overflow, in the order in which they ran.

    `overflows` maps each line to the load or store whose 32-bit offset wrapped round. Its `offset`
    is the right one, and its `excess` is the line's largest result over the 32-bit limit.
    """
    first = next(iter(overflows.values()))
    access = "store to" if first.is_store else "load from"
    actual = f"a {access} {first.tensor} uses the offset {first.wrapped_offset:,}"
    where = tuple(
        place_of(line, f"32-bit arithmetic overflows here, in an offset into {overflow.tensor}")
        for line, overflow in list(overflows.items())[:_MAX_PLACES]
    )
    hint = "convert the index with `.to(tl.int64)` before it is multiplied"
    excess = max(overflow.excess for overflow in overflows.values())
    return Fault(
        Kind.OFFSET_OVERFLOW, actual, f"{first.offset:,}", hint, where=where, excess=excess
    )


def judge_large_sizes(under_test: FunctionUnderTest, case: Case) -> Outcome:
    """Return the verdict on a huge case: an offset that overflows, or a grid past its limit."""
    from ...devices.triton_internals.interpreting.huge_launches import HugeLaunches
    from ...devices.triton_internals.launch_log import logging_launches

    huge, ended = HugeLaunches(), None
    with logging_launches() as launches, huge.watching(), LoadPoison():
        try:
            run = _runner_for(under_test, case, Footprint())
            with attempt(under_test), _HostCodeMode(Footprint()):
                run()
        except CaseEndedError as error:
            ended = error
    if isinstance(ended, LaunchRefusedError) and ended.limit is Limit.GRID:
        callers = launches[-1].callers[:1] if launches else ()
        where = tuple(place_of(line, "this launch's grid is too large", True) for line in callers)
        return outcome_of([ended.outcome.faults[0].replace(where=where or UNSET)])
    # At sizes whose tiles no GPU could run, an overflow in an earlier launch is no fault either.
    if huge.overflows and not (ended and ended.outcome.obstacle is Obstacle.NOT_EMULATED):
        return outcome_of([_overflow_fault(huge.overflows)])
    if ended:
        return skipped(
            Obstacle.NOT_EMULATED, f"it does not run at {case.shape_text}: {_reason_for(ended)}"
        )
    if not huge.has_passed_limit:
        reason = f"its grids fit at {case.shape_text}, and no offset that was tried passes 2^31"
        return Outcome(Status.PASS, reason=reason, flags=(Flag.BELOW_THE_LIMIT,))
    return Outcome(Status.PASS, reason=f"offsets past 2^31 are right at {case.shape_text}")
