"""Calls whose results are compared with one another, and not with the reference's.

Such a call is "plain" because its inputs have no guard bands around them.
"""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ...devices.triton_internals.interpreting.kernel_trace import Line
from ...inputs.bits import exact_copy, other_bits
from ..checks.calls import FunctionUnderTest, attempt
from ..checks.guards import NAN, Allocations
from ..checks.kernel_writes import is_dense
from ..oracles.bound import as_tensor, label_of

if TYPE_CHECKING:
    from ...devices.triton_internals.launch_log import LoggedLaunch

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class PlainCall:
    """The results of one call, and the launches and aten ops that computed them.

    Attributes:
        atomics: In the interpreter, the lines of its atomics, each with whether it adds floats.
        aten_ops: The ops of aten that did arithmetic for it.
        interpreter_work: The work of Triton's interpreter, counted in kernel programs.
    """

    results: Tensors
    launches: Sequence["LoggedLaunch"]
    atomics: Mapping[Line, bool]
    aten_ops: Collection[str]
    interpreter_work: float


def plain_call(
    under_test: FunctionUnderTest,
    call: Callable[[], Mapping[str, Any]],
    names: Collection[str],
    is_reversed: bool = False,
) -> PlainCall:
    """Make a call with seeded random numbers, and return copies of the results in `names`.

    New tensors always hold the same bytes, so that elements which nobody writes do not differ.
    `is_reversed` makes the interpreter run each launch's programs from last to first.
    """
    # Triton's mode is fixed when it is imported, which the harness's own process must not do.
    from ...devices.triton_internals.launch_log import logging_launches

    adapter = under_test.adapter
    adapter.default_generator().manual_seed(0)
    order: Any = contextlib.nullcontext({})
    if not adapter.on_gpu:
        from ...devices.triton_internals.interpreting.bit_order import as_a_gpu_orders

        # This sums `tl.dot` in a GPU's order, and yields a dict that collects the atomics.
        order = as_a_gpu_orders(is_reversed)
    allocations = Allocations(adapter.device, NAN.fresh, under_test.spec.own_arithmetic)
    with (
        order as atomics,
        logging_launches() as launches,
        attempt(under_test) as budget,
        allocations,
    ):
        results = call()
    copies = {
        name: exact_copy(as_tensor(x))
        for name, x in results.items()
        if name in names and (is_dense(x) or isinstance(x, int | float))
    }
    return PlainCall(copies, launches, atomics, allocations.dispatches, budget.interpreter_work)


def difference(first: Tensors, second: Tensors) -> str:
    """Describe how the first result that differs does so, or return "" if all bits agree."""
    for name, a in first.items():
        label, b = label_of(name), second.get(name)
        if b is None or (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"{label} has another shape or dtype"
        if count := int((differs := other_bits(a, b)).sum()):
            one, other = (x[differs][0].item() for x in (a, b))
            return (
                f"{count:,} of {a.numel():,} elements of {label} differ, as {one!r} and {other!r}"
            )
    return ""
