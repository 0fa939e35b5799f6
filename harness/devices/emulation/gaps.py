"""Telling an error that the fake device caused from a bug in the code that ran on it.

The fake device stands in for a GPU on a machine that has none. A gap is something that it lacks.
"""

import traceback
from types import ModuleType

import torch

from ...model import foreign_messages
from ..triton_internals.interpreting.errors import NeedsGpuError

# These packages run only on a GPU, so a machine without one often does not have them either.
_GPU_PACKAGES = ("pynvml", "amdsmi", "cuda", "pycuda", "cupy", "cupyx", "cupy_backends")
# An exception that is raised inside one of these modules is due to the lack of a real GPU.
_GPU_MODULES = (
    *("torch.cuda.", "torch.accelerator.", "torch.backends.cuda.", "torch.backends.cudnn."),
    *("triton.backends.", "triton.runtime.driver.", "harness.devices.emulation.fake_device."),
    *(f"{package}." for package in _GPU_PACKAGES),
)
# Objects of classes from these modules stand in for a GPU's, and have only their usual attributes.
_STAND_INS = (
    *("harness.devices.emulation.fake_device", "harness.devices.triton_internals.driver"),
    "harness.devices.triton_internals.stand_in",
)
_TRITON_EXTRAS = "triton.language.extra."


def is_gap_in_the_fake_device(error: BaseException) -> bool:
    """Return whether `error` was raised only because the GPU is not a real one."""
    if isinstance(error, NeedsGpuError):
        return True
    if isinstance(error, ModuleNotFoundError) and error.name in _GPU_PACKAGES:
        return True
    if isinstance(error, AttributeError):
        owner, name = error.obj, error.name or ""
        if type(owner).__module__ in _STAND_INS or (owner is torch._C and "cuda" in name.lower()):
            return True
        if isinstance(owner, ModuleType) and owner.__name__.startswith(_TRITON_EXTRAS):
            return owner.__spec__ is None  # only the harness's stand-in modules have no spec
    modules = [
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    if modules and f"{modules[-1]}.".startswith(_GPU_MODULES):
        return True
    return foreign_messages.is_missing_gpu(error)
