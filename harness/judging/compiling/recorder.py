"""Recording the launches that a call makes, inside a worker, without running any.

Tensors are on torch's meta device, so a case of any size costs no memory.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...devices.emulation import fake_device
from ...devices.emulation.generators import GpuGenerator
from ...devices.triton_internals import recording
from ...devices.triton_internals.building.launch import Recorded
from ...devices.vendors.facts import Vendor
from ...model.case import Case
from ...model.faults import CaseEndedError, Obstacle, Outcome, skipped
from ..checks.calls import FunctionUnderTest, attempt
from ..checks.guards import custom_op_key
from ..gradient_case import NoBackwardError
from ..prepared_case import META


def target_for(vendor: Vendor, architecture: str) -> tuple[str, int | str, int]:
    """Return Triton's target for one of the vendor's architectures, such as ("cuda", 80, 32)."""
    backend, default, warp_size = vendor.target
    if architecture.startswith("sm_"):
        return backend, int(architecture[3:]), warp_size
    return backend, architecture if vendor.architectures else default, warp_size


def install(vendor: Vendor, architecture: str) -> None:
    """Make this process pose as the vendor's GPU, and record its launches."""
    fake_device.install(vendor, target_for(vendor, architecture))
    recording.install(vendor, architecture)


class _MetaGenerator(GpuGenerator):
    """A generator that claims to be on the meta device."""

    device = META  # host code may ask that it be on the tensors' device


class _OnMetaDevice(TorchDispatchMode):
    """A mode in which host code can read a value back from a meta tensor. It always gets 1."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1
        # A user's custom op is sent to its real kernel, since its meta kernel would launch nothing.
        if key := custom_op_key(func, args, META):
            with self:
                return func.redispatch(torch._C.DispatchKeySet(key), *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def record(under_test: FunctionUnderTest, case: Case) -> tuple[list[Recorded], Outcome | None]:
    """Return the Triton launches that the function under test makes in one case.

    The second value is a "skipped" outcome with the reason if the call raised, and else None. A
    case that the reference refuses has no launches, and a missing backward pass is not an error.
    """
    prepared = under_test.prepared(case)
    if prepared.contract.raises:
        return [], None
    generator = _MetaGenerator() if prepared.call.takes_generator else None
    call = prepared.bind(under_test.function, prepared.tensors(META), generator)
    recording.RECORDED.clear()
    try:
        with attempt(under_test), _OnMetaDevice():
            call()
    except CaseEndedError as ended:
        if isinstance(getattr(ended, "error", None), NoBackwardError):
            return list(recording.RECORDED), None
        reason = ended.outcome.reason or f"the call raised {ended.outcome.faults[0].actual}"
        return list(recording.RECORDED), skipped(Obstacle.HARNESS, reason)
    return list(recording.RECORDED), None
