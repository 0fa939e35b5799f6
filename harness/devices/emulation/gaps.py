"""Telling a gap in the fake device from a fault of the code that ran on it."""

import traceback

import torch

# An exception that is raised inside one of these modules comes of the lack of a real GPU.
_GPU_MODULES = (
    *("torch.cuda.", "torch.accelerator.", "torch.backends.cuda.", "torch.backends.cudnn."),
    *("triton.backends.", "triton.runtime.driver.", "harness.devices.emulation.fake_device."),
    *("pynvml.", "amdsmi.", "cuda.", "cupy.", "cupy_backends."),
)
# Where torch or the loader raises from C++, only the message tells.
_MESSAGES = (
    *("not compiled with CUDA", "no NVIDIA driver", "without ATen_cuda library"),
    *("Cannot access accelerator device", "CPU Generator does not use offset"),
    *(
        "with arguments from the 'CPU' backend",
        "Expected a cuda device",
    ),
    *("_FakeStream", "_FakeEvent"),  # torch's own C++ is given one of the stand-ins
    *("libcuda.so", "libnvidia-ml.so", "libcudart.so"),
)
# Objects of classes from these modules stand in for a GPU's, and have only their usual attributes.
_STAND_INS = (
    *("harness.devices.emulation.fake_device", "harness.devices.triton_internals.driver"),
    "harness.devices.triton_internals.stand_in",
)


def is_gap_in_the_fake_device(error: BaseException) -> bool:
    """Return whether `error` was raised only because the GPU is not a real one."""
    if isinstance(error, AttributeError):
        owner, name = error.obj, error.name or ""
        if type(owner).__module__ in _STAND_INS or (owner is torch._C and "cuda" in name.lower()):
            return True
    modules = [
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    if modules and f"{modules[-1]}.".startswith(_GPU_MODULES):
        return True
    return any(message in str(error) for message in _MESSAGES)
